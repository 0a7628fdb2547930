"""The baseline characteristics of the very rows that were fitted: in all, and by the label's classes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import NonNegativeInt

from fedmerit.data.design import DesignMatrix
from fedmerit.data.encoding import Rows
from fedmerit.data.schema import MISSING, RARE, NumberFeature
from fedmerit.federation.query import registered
from fedmerit.federation.site.learner import Learner
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.census.columns import with_commonest
from fedmerit.models.census.queries import Census, Summed
from fedmerit.models.regression.final.fitter import Fitter
from fedmerit.models.regression.final.queries import OnSample
from fedmerit.models.regression.model import Regression, in_parts
from fedmerit.models.regression.records import Characteristic

if TYPE_CHECKING:
    from fedmerit.data.sparse_inputs import SparseInputs

_MOST_CLASSES = 6


class PlainInputs(Summed):
    """Every input, whatever its role: of the rows fitted, or of each class among them."""

    rows: Literal["plain"] = "plain"  # type: ignore[assignment]
    every_row: bool = False
    by_class: bool = False

    def row_sets(self, site: SiteData) -> list[Rows]:
        learner = site.learner
        rows = learner.fitted_rows(self.every_row)
        classes = range(len(learner.schema.target.classes))
        return [rows.take(rows.targets == own) for own in classes] if self.by_class else [rows]

    def inputs(self, rows: Rows, learner: Learner) -> tuple["SparseInputs", range]:
        design = DesignMatrix(learner.schema)
        return design.as_sparse(rows), design.number_columns


@registered
class BaselineSums(OnSample):
    """`[1 + classes, 2, width]`: the plain design's sums and squares, without those that are `withheld`."""

    name = "baseline-sums"
    leaves = "For the table of baseline characteristics, each input's sum and squares, in all and by outcome."
    behind = (
        "A column is not given by outcome if too few people of one outcome have it, or lack it."
    )
    classes: NonNegativeInt
    withheld: tuple[NonNegativeInt, ...]

    def of(self, model: Regression, rows: Rows, fit: np.ndarray, site: SiteData) -> np.ndarray:
        plain = DesignMatrix(model.design.schema)
        found = np.zeros((1 + self.classes, 2, plain.width))
        sums, first = np.zeros((1, len(found), plain.width)), plain.width - rows.numbers.shape[1]
        for part in in_parts(rows, plain.width):
            are_in = np.c_[np.ones(len(part)), part.targets[:, None] == np.arange(self.classes)]
            plain.as_sparse(part).add_sums(sums, are_in, np.zeros(len(part), int))
            found[:, 1, first:] += are_in.T @ np.square(part.numbers)
        found[:, 0] = sums[0]
        found[1:, :, list(self.withheld)] = 0
        return found.ravel()


def baseline_of(fitter: Fitter) -> tuple[tuple[Characteristic, ...], dict[str, int]]:
    """With the rows that lack each input, by its key."""
    model, federation = fitter.model, fitter.federation.among(fitter.sites)
    plain, classes = DesignMatrix(model.design.schema), len(model.target.classes)
    merged = np.isin(np.arange(plain.width) + len(model.design.sites), fitter.sample["merged"])
    withheld = hidden = with_commonest(merged, plain)
    if 0 < classes <= _MOST_CLASSES and not federation.rule.is_off:
        summed = PlainInputs(every_row=fitter.sample["every_row"], by_class=True)
        few = Census(federation, summed, classes, plain.width, classes).few(plain.number_columns)[0]
        withheld = with_commonest(few | hidden, plain)
    for key, place in zip(
        (own.key for own in plain.schema.numbers), plain.number_columns, strict=True
    ):
        # A mean is over the rows that have a value, and so would give their number.
        for own in (hidden, withheld):
            own[place] |= own[plain.missing_columns.get(key, place)]
    classes = 0 if withheld[0] or classes > _MOST_CLASSES else classes
    fit, shape = np.zeros((1, model.parameters)), (1 + classes, 2, plain.width)
    asked = {"classes": classes, "withheld": np.flatnonzero(withheld).tolist()}
    sums = fitter.total(BaselineSums, fit, int(np.prod(shape)), **asked).reshape(shape)
    missing = {key: round(sums[0, 0, column]) for key, column in plain.missing_columns.items()}
    sums[1:, :, withheld], sums[0][:, hidden] = np.nan, np.nan
    return tuple(_lines(plain, *sums.swapaxes(0, 1))), missing


def _lines(plain: DesignMatrix, sums: np.ndarray, squares: np.ndarray) -> Iterator[Characteristic]:
    def counts(values: np.ndarray) -> list[int | None]:
        return [None if np.isnan(own) else round(own) for own in values]

    def figures(values: np.ndarray) -> list[float | None]:
        return [own if np.isfinite(own) else None for own in values.tolist()]

    yield Characteristic(column="", kind="rows", counts=counts(sums[:, 0]))
    inputs = {own.key: own for own in plain.schema.features if own.role not in ("weight", "offset")}
    products = {own.key for own in plain.schema.numbers if own.factors}
    for block in sorted(plain.blocks[1:], key=lambda block: block.key):
        if (feature := inputs.get(block.key)) is None or block.key in products:
            continue
        if isinstance(feature, NumberFeature) and block.kind == "number":
            lacking = plain.missing_columns.get(block.key)
            rows = sums[:, 0] - (0 if lacking is None else sums[:, lacking])
            with np.errstate(all="ignore"):
                centres = sums[:, block.start] / rows
                spreads = (squares[:, block.start] / rows - centres**2).clip(0) * feature.scale**2
                means, deviations = (
                    feature.mean + feature.scale * centres,
                    np.sqrt(spreads * rows / (rows - 1)),
                )
            # Only zeros and ones have the variance p(1 - p).
            if abs(spreads[0] - means[0] * (1 - means[0])) < 1e-9:
                level = "yes" if feature.in_words else "1"
                yield Characteristic(
                    column=block.name, kind="level", level=level, counts=counts(means * rows)
                )
                continue
            own = {
                "counts": counts(rows),
                "means": figures(means),
                "deviations": figures(deviations),
            }
            yield Characteristic(
                column=block.name, kind="date" if feature.is_date else "number", **own
            )
            continue
        pairs = sorted(
            zip(block.columns, block.levels, strict=True), key=lambda pair: pair[1] == MISSING
        )
        for column, level in pairs:
            if sums[0, column] or level not in (MISSING, RARE):
                kind: Literal["missing", "level"] = "missing" if level == MISSING else "level"
                yield Characteristic(
                    column=block.name, kind=kind, level=level, counts=counts(sums[:, column])
                )
