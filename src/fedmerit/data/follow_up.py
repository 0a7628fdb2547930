from fedmerit.data.summarising import timed_rows  # noqa: F401
