"""Filters and formulas: one closed grammar, which is parsed and never run as code."""
