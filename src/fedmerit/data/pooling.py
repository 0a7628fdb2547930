from fedmerit.data.kinds import common_spellings  # noqa: F401
