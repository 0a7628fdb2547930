"""Rewards in kind. Each scheme trains beside the shared model, and leaves every site its own."""
