"""Federated SGD, for any family that sites train by local gradient steps."""
