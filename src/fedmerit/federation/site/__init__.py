"""What a site holds: its table, its encoded rows and its secrets. Only queries read them."""
