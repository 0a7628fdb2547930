"""Generalised linear models: logistic, multinomial, linear and Poisson, exact or private."""
