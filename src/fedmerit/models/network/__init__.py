"""Neural networks: the built-in linear model and MLP, and the user's own PyTorch module."""
