"""The query for sums by sensitive group, and how a site hides its small cells in each kind of them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from numpy.typing import ArrayLike
from pydantic import NonNegativeInt

from fedmerit.core.errors import DivergedError, quoted
from fedmerit.fairness import counting
from fedmerit.fairness.records import Counting
from fedmerit.fairness.small_cells import Cover, SmallCells, TablePoll
from fedmerit.federation.messages import Sums
from fedmerit.federation.query import NOBODY, Statistic, are_counts, registered
from fedmerit.federation.site.site_data import SiteData

BY_GROUP = (
    "If any site has a cell of too few people, this site withholds its own such cells, and rounds the rest "
    "of its table at random until the margins no longer give them."
)
IN_TOTAL = (
    "The total leaves out each group and cell that too few people of all sites are in, and has "
    "noise in the cells that would give it away."
)
# The kinds whose every number is a count of rows.
_OF_ROWS = ("outcomes", "histogram", "values", "complete", "agreement")


@registered
class Count(Counting, Statistic):
    name = permission = "count"
    is_exact_in_totals = True
    leaves = "Counts and sums of a model's decisions by sensitive group: its own, and masked for a total."
    behind = f"{BY_GROUP} {IN_TOTAL}"
    must_round: bool = False
    cover: Cover | None = None
    # For a total of errors: the group that each is counted in.
    merged_into: tuple[NonNegativeInt, ...] = ()

    def sums(self, site: SiteData) -> np.ndarray:
        sums = _counted(self, site)
        if self.merged_into:
            merged = np.zeros_like(sums)
            np.add.at(merged[:, 0], list(self.merged_into), sums.sum(axis=1))
            return merged
        if self.cover is None:
            return sums
        return self.cover.applied(sums, site.rule, site.learner.secret, self.rows)

    def suppress(self, reply: Sums, site: SiteData) -> Sums:
        has_persons = site.learner.rows(self.rows).persons is not None
        cells = SmallCells(site.rule, site.learner.secret, self.must_round)
        hiding = Hiding(cells, lambda other, people: _counted(other, site, people), has_persons)
        sums, step = hiding.sums(self, reply.sums)
        return Sums(sums=sums, rounded_to=step)

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return behind_counts(self, reply.sums)

    def is_plausible(self, sums: np.ndarray) -> bool:
        if self.cover is not None:
            return are_counts(np.abs(sums))
        if self.kind == "consistency":
            return bool(0 <= sums[0] <= 1)
        return self.kind not in _OF_ROWS or are_counts(sums)


@registered
class CountCensus(Counting, TablePoll):
    name = "count-census"
    permission = "count"
    only_in = ("exact", "horizontal")
    leaves = "The people in each group and cell of its decisions, and whether this site has a small cell."

    def sums(self, site: SiteData) -> np.ndarray:
        people = _counted(self.model_copy(update={"kind": "outcomes"}), site, people=True)
        return self.of_table(people, site.learner.rows(self.rows).persons is not None)


def _counted(request: Counting, site: SiteData, people: bool = False) -> np.ndarray:
    learner = site.learner.treated(request.treatment)
    learner.require_stack(request.models)
    rows, known = counting.with_known_outcome(learner.rows(request.rows), learner.schema)

    def predict(models: np.ndarray) -> np.ndarray:
        outputs = learner.predict(request.rows, models)[:, known]
        if not np.isfinite(outputs).all():
            raise DivergedError(
                f"The model's outputs at site {quoted(learner.name)} are not finite. Lower "
                "--learning-rate or leave it out, and use a new --out."
            )
        return outputs

    return counting.count(request, rows, learner.schema, predict, people)


def behind_counts(request: Counting, sums: np.ndarray) -> np.ndarray:
    if request.kind in _OF_ROWS:
        return sums
    if request.kind == "consistency":
        return sums[1:]
    return sums[..., 0].round() if request.kind == "errors" else NOBODY


@dataclass(frozen=True)
class Hiding:
    """`count` gives the site's exact sums for a request or, with its flag, the people in each cell."""

    cells: SmallCells
    count: Callable[[Counting, bool], np.ndarray]
    has_persons: bool = False

    def sums(self, request: Counting, sums: np.ndarray) -> tuple[np.ndarray, int]:
        """As they may leave, and the step to which counts were rounded, or 0."""
        least = self.cells.rule.least
        match request.kind:
            case _ if least == 1:
                return sums, 0
            case "outcomes":
                people = self.count(request, True) if self.has_persons else sums
                hidden = list(map(self.cells.table, sums, repeat(request.rows), people))
                return np.array([table for table, _ in hidden]), max(step for _, step in hidden)
            case "histogram" | "values":
                # Rounding the running total keeps every quantile to within half a step.
                running = np.floor(sums.cumsum(axis=-1) / least + 0.5) * least
                enough = sums.sum(axis=-1, keepdims=True) >= least
                return np.diff(running * enough, prepend=0), least
            case "consistency":
                return sums * (sums[1] >= least), 0
            case "waves":
                return sums, 0  # Each is over all the rows.
        untreated = {"kind": "outcomes", "models": request.models[:1], "treatment": None}
        plain = request.model_copy(update=untreated)
        sizes = self.count(plain, False)[0].sum(axis=-1)
        if request.kind in ("complete", "agreement"):
            # Either these rows or all the others may be the few.
            shown = np.where(sizes.sum() - sums < least, sizes.sum(), sums) * (sums >= least)
            return shown, least if (shown != sums).any() else 0
        people = self.count(plain, True)[0].max(axis=-1) if self.has_persons else sizes
        rounded, step = self.cells.table(sizes, f"{request.rows} sizes", people)
        if request.kind == "kernels":
            rounded, sizes = rounded.sum(axis=1, keepdims=True), sizes.sum(axis=1, keepdims=True)
        # Means stay exact, over a rounded number of rows.
        return sums * (rounded / sizes.clip(1))[..., None], step
