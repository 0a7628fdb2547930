from fedmerit.models.census.queries import Census, outweighed  # noqa: F401
