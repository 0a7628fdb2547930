"""A measure is a game, a utility and an estimator. Measuring never changes training."""
