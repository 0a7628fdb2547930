from fedmerit.core.runtime import compiled, vectorised  # noqa: F401
