"""The baseline table: what the sites are asked for it, and how it is laid out."""
