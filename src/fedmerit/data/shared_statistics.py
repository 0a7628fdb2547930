from fedmerit.data.summaries import Statistics  # noqa: F401
