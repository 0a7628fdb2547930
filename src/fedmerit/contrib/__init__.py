"""Less used methods. Nothing below imports them: registries name them, and load them on use."""
