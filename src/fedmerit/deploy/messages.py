"""All that a real site can be asked, and those messages as bytes.

A message is one safetensors blob, whose `json` entry holds all but the arrays. A bundle holds several
messages whole, in order.
"""

import json
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from fedmerit.core.frozen import Frozen
from fedmerit.federation.query import QUERIES, Query
from fedmerit.models.registry import FAMILIES
from fedmerit.runs.registry import analyses

AMONG_PEERS = ("share", "mix", "reveal")
# A real site answers these only if its policy lists them.
OPT_IN = ("count", "tabulate", "multiply", "histogram", "audit", "quantiles", "predict")
PERMISSIONS = (
    *("describe", "summarise", "prepare", "train", "score", "differentiate", "sum", "appraise"),
    *("align", "join", "move", *AMONG_PEERS, *OPT_IN),
)
# Those of no family and no analysis.
_OWN_QUERIES = (
    "fedmerit.federation.queries.reading",
    "fedmerit.federation.queries.masking",
    "fedmerit.federation.queries.summaries",
    "fedmerit.federation.queries.numbers",
    "fedmerit.runs.describe.queries",
    "fedmerit.models.census.queries",
    "fedmerit.federation.queries.learning",
)
# A blob begins with its header's length, which is never this.
_BUNDLE = b"bundled\xff"
Message = TypeVar("Message", bound=Frozen)


class MalformedError(ValueError):
    """The bytes are not a valid message of an expected type."""


@cache
def every_query() -> dict[str, type[Query]]:
    """By name, in the order in which a study asks them. Importing a query's module registers it."""
    of_features = [own for part in (*FAMILIES.values(), *analyses()) for own in part.queries]
    modules = [*_OWN_QUERIES, *of_features, "fedmerit.vertical.queries"]
    places = {import_module(module).__name__: modules.index(module) for module in modules}
    ordered = sorted(QUERIES.values(), key=lambda query: places.get(query.__module__, len(modules)))
    return {query.name: query for query in ordered}


def encode(message: Frozen) -> bytes:
    arrays: dict[str, np.ndarray] = {}
    paths: list[list[str]] = []

    def without_arrays(value: Any, path: list[str]) -> Any:
        if isinstance(value, np.ndarray):
            arrays[str(len(paths))] = np.ascontiguousarray(value)
            paths.append(path)
            return None
        if isinstance(value, dict):
            return {key: without_arrays(part, [*path, key]) for key, part in value.items()}
        return value

    body = without_arrays(message.model_dump(), [])
    header = json.dumps({"type": type(message).__name__, "body": body, "arrays": paths})
    return safetensors.numpy.save(arrays | {"json": np.frombuffer(header.encode(), np.uint8)})


def bundled(contents: Sequence[bytes]) -> bytes:
    """One message stays as it is."""
    if len(contents) == 1:
        return contents[0]
    return b"".join([_BUNDLE, *(part for own in contents for part in (len(own).to_bytes(8), own))])


def unbundled(content: bytes) -> list[bytes]:
    """What is no whole bundle passes for one message, which `decode` then judges."""
    found, start = [], len(_BUNDLE)
    while content.startswith(_BUNDLE) and start < len(content):
        size, start = int.from_bytes(content[start : start + 8]), start + 8
        found.append(content[start : start + size])
        start += size
    return found if found and start == len(content) else [content]


def decode(content: bytes, *expected: type[Message]) -> Message:
    try:
        arrays = safetensors.numpy.load(content)
        header = json.loads(arrays["json"].tobytes())
        for index, (*parents, key) in enumerate(header["arrays"]):
            place = header["body"]
            for parent in parents:
                place = place[parent]
            place[key] = arrays[str(index)]
        kinds = {kind.__name__: kind for kind in expected}
        return kinds[header["type"]].model_validate(header["body"])
    except (SafetensorError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise MalformedError(type(error).__name__) from error
