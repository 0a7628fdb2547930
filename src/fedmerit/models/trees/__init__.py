"""Gradient-boosted trees (Friedman 2001). Only `kernels` and its importers load the compiler."""
