"""What boosting grew, as the ledger holds it.

The `trees` and `importance` keys of the results.

What the terminal and the report say of boosted trees.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from fedmerit.core.errors import Notice
from fedmerit.core.frozen import Frozen
from fedmerit.core.text import Data


class Forest(Frozen):
    """
    Attributes:
        trees: Those kept of the `grown`, for each output.
        stopped: By the stopping rows' loss, by the limit, because these rows are too few to tell,
            or at a number that the user fixed.
        gains, splits: Of the kept trees, for each of the plan's columns.
    """

    trees: int
    grown: int
    stopped: Literal["early", "limit", "few-rows", "fixed"]
    depth: int
    min_leaf: int
    rows_fitted: int
    rows_stopping: int
    gains: tuple[float, ...]
    splits: tuple[int, ...]


def add_trees(
    results: dict[str, Any], forest: Forest, judged: Forest, columns: Sequence[str]
) -> None:
    """`forest` is delivered. After a refit it is not the `judged` one, which chose its size."""
    total = math.fsum(forest.gains)
    ranked = sorted(zip(columns, forest.gains, forest.splits, strict=True), key=lambda c: -c[1])
    results["trees"] = forest.model_dump(exclude={"gains", "splits"})
    results["importance"] = {
        column: {"share": gain / total if total else 0.0, "splits": splits}
        for column, gain, splits in ranked
    }
    results["warnings"][:0] = [notice.model_dump() for notice in _cautions(judged)]


def _cautions(forest: Forest) -> Iterator[Notice]:
    if forest.stopped == "limit":
        detail = (
            f"Boosting reached its limit of {forest.grown:,} trees before it had stopped improving. "
            "Raise --set trees or shrinkage for a better model."
        )
        yield Notice(kind="tree-limit", detail=detail)
    if forest.stopped == "few-rows":
        detail = (
            f"{forest.rows_stopping} rows are too few to tell when boosting should stop, so the model "
            f"has {forest.trees:,} trees, untested. With so few rows, prefer --model glm."
        )
        yield Notice(kind="few-stopping-rows", detail=detail)


_MOST_NAMED = 5


def size(results: Data) -> str:
    found = results["trees"]
    each = " for each class" * (results["task"] == "multiclass")
    return f"{found['trees']:,} tree{'s' * (found['trees'] != 1)}{each}, up to {found['depth']} splits deep"


def stopping(results: Data) -> str:
    found = results["trees"]
    if "refit" in results:
        return "Their number is that of the model that was judged."
    if found["stopped"] == "fixed":
        return "Their number was fixed beforehand."
    if found["stopped"] == "few-rows":
        return "Too few rows were left to choose their number."
    return (
        f"Of the {found['grown']:,} grown, that number gave the lowest loss on {found['rows_stopping']:,} "
        "other training rows. The rows that judge the model had no say in it."
    )


def summary(results: Data) -> str:
    used = [(name, found) for name, found in results["importance"].items() if found["splits"]]
    named = ", ".join(f"{name} {found['share']:.0%}" for name, found in used[:_MOST_NAMED])
    return f"{size(results)}. " + (f"Most important: {named}." if used else "No column is used.")
