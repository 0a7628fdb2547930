"""Rows that a table holds more than once: exactly, or with small changes."""
