from fedmerit.core.randomness import seeded  # noqa: F401
