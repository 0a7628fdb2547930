from fedmerit.data.partition import id_style, read_ids, with_known_persons, with_persons  # noqa: F401
