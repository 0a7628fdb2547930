"""Kits of keys and settings, and the authority that says whose they are."""
