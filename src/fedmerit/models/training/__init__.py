"""The one round loop, and the algorithms that it runs."""
