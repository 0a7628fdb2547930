"""Cutting a request for a stack of models into parts, and joining their replies.

No model's result depends on the others in its stack, so this changes no bit.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedmerit.protocol import Scores, Sums, Trained
from fedmerit.queries import NewtonSums, Query, Score, Train


def split(request: Query, ways: int) -> list[Query]:
    if isinstance(request, NewtonSums) and not (request.is_first_order or request.ring):
        return [_some_fits(request, part) for part in _slices(len(request.fits), ways)]
    # Noised scores are accounted by the request.
    if (
        ways == 1
        or not isinstance(request, Train | Score)
        or (isinstance(request, Score) and request.noise)
    ):
        return [request]
    parts = list[Query]()
    for part in _slices(len(request.models), ways):
        modifiers = getattr(request, "modifiers", None)
        changes = {"models": request.models[part]} | (
            {"modifiers": modifiers.part(part)} if modifiers else {}
        )
        parts.append(request.model_copy(update=changes))
    return parts


def _slices(count: int, ways: int) -> list[slice]:
    size = -(-count // ways)
    return [slice(start, start + size) for start in range(0, count, size)]


def _some_fits(request: NewtonSums, part: slice) -> NewtonSums:
    fits = request.fits[part]
    shape = len(fits), *request.shape[1:]
    return request.model_copy(
        update={"fits": fits, "left_out": request.left_out[part], "shape": shape}
    )


def join(replies: Sequence[Any]) -> Any:
    first, *rest = replies
    if not rest:
        return first
    if isinstance(first, Sums):
        return Sums(sums=np.concatenate([reply.sums for reply in replies]))
    if isinstance(first, Trained):
        names = (name for name, array in first if array is not None)
        return Trained(
            **{name: np.concatenate([getattr(reply, name) for reply in replies]) for name in names}
        )
    # Each part ends with the errors of guessing.
    errors = (
        None
        if first.errors is None
        else np.concatenate([*(r.errors[:-1] for r in replies), first.errors[-1:]])
    )
    return Scores(
        metrics={m: np.concatenate([r.metrics[m] for r in replies]) for m in first.metrics},
        errors=errors,
    )
