"""Sizes beyond which input is refused at once, or work is cut into parts, to bound memory and time."""

import os
from collections.abc import Iterator

from fedmerit.core.errors import InputError

# These follow the machine's memory, so its owner can raise them in the environment.
_ADJUSTABLE = {"ROWS": 20_000_000, "CELLS": 100_000_000, "SHEET_CELLS": 20_000_000, "SITES": 20_000}

COLUMNS = 5_000
CATEGORIES = 5_000
CLASSES = 200
CELL_CHARACTERS = 100_000
TEXT_BYTES = 2**32
COALITIONS = 65_536
PARAMETERS = 200_000_000
NEWTON_PARAMETERS = 3_000
COALITION_BYTES = 2**33
EPOCHS = 10_000
MAGNITUDE = 1e100
GROUP_CELLS = 2_000
REPAIRED_COLUMNS = 8_192
_CHUNK_BYTES = 2**27


def require_within(name: str, found: int, where: str, remedy: str) -> None:
    text = os.environ.get(f"FEDMERIT_MAX_{name}", str(_ADJUSTABLE[name]))
    if not text.isdecimal():
        raise InputError(
            f"FEDMERIT_MAX_{name} must be a whole number, in digits alone. Correct it."
        )
    if found > (most := int(text)):
        unit = name.lower().removeprefix("sheet_")
        raise InputError(
            f"{where}: it has at least {found:,} {unit}, and the limit is {most:,}. {remedy} With "
            f"enough memory, raise FEDMERIT_MAX_{name} in the environment."
        )


def chunks(count: int, bytes_each: int) -> Iterator[slice]:
    """Slices of a stack of models, small enough to hold and send at once."""
    step = max(1, _CHUNK_BYTES // bytes_each)
    return (slice(start, start + step) for start in range(0, count, step))
