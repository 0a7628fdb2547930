"""Sums by sensitive group.

The total of the sites' tables by sensitive group: exact, but for groups with a small cell.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import NonNegativeInt

from fedmerit.core.errors import DivergedError, quoted
from fedmerit.fairness import counting
from fedmerit.fairness.records import Counting
from fedmerit.fairness.small_cells import SCALES, Cover, SmallCells, cell_census, group_census
from fedmerit.federation.coordinator.server import Federation, Verdict
from fedmerit.federation.disclosure.rule import Rule
from fedmerit.federation.messages import Sums
from fedmerit.federation.query import Poll, Statistic, are_counts, registered
from fedmerit.federation.site.site_data import SiteData

BY_GROUP = (
    "If any site has a cell of too few people, this site withholds its own such cells, and rounds the rest "
    "of its table at random until the margins no longer give them."
)
IN_TOTAL = (
    "The total leaves out each group and cell that too few people of all sites are in, and has "
    "noise in the cells "
    "that would give it away."
)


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
        return self.kind in ("scores", "kernels", "waves", "wave-sums", "errors") or are_counts(
            sums
        )


class TablePoll(Poll):
    """The `group_census` of a table or, once it is known which groups are `small`, its `cell_census`."""

    small: tuple[bool, ...] | None = None

    @property
    def tells_anyone(self) -> bool:
        return self.small is not None

    def of_table(self, people: np.ndarray, has_persons: bool) -> np.ndarray:
        people = people.reshape(*people.shape[:2], -1)
        if self.small is None:
            return group_census(people, has_persons)
        return cell_census(people, np.array(self.small), Rule(self.needed))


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
    match request.kind:
        case "outcomes" | "histogram" | "values" | "complete" | "agreement":
            return sums
        case "consistency":
            return sums[1:]
        case "errors":
            return sums[..., 0].round()
    return np.zeros(0)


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
                pairs = zip(sums, people, strict=True)
                tables, steps = zip(
                    *(self.cells.table(own, request.rows, p) for own, p in pairs), strict=True
                )
                return np.array(tables), max(steps)
            case "histogram" | "values":
                # Rounding the running total keeps every quantile to within half a step.
                running = np.floor(sums.cumsum(axis=-1) / least + 0.5) * least
                enough = sums.sum(axis=-1, keepdims=True) >= least
                return np.diff(running * enough, prepend=0), least
            case "consistency":
                return sums * (sums[1] >= least), 0
            case "waves":
                return sums, 0  # Each is over all the rows.
        plain = request.model_copy(
            update={"kind": "outcomes", "models": request.models[:1], "treatment": None}
        )
        sizes = self.count(plain, False)[0].sum(axis=-1)
        if request.kind in ("complete", "agreement"):
            # Either these rows or all the others may be the few.
            shown = np.where(sizes.sum() - sums < least, sizes.sum(), sums) * (sums >= least)
            return shown, least * bool((shown != sums).any())
        people = self.count(plain, True)[0].max(axis=-1) if self.has_persons else sizes
        rounded, step = self.cells.table(sizes, f"{request.rows} sizes", people)
        if request.kind == "kernels":
            rounded, sizes = rounded.sum(axis=1, keepdims=True), sizes.sum(axis=1, keepdims=True)
        # Means stay exact, over a rounded number of rows.
        return sums * (rounded / sizes.clip(1))[..., None], step


@dataclass(frozen=True)
class TableCensus:
    """If some site has a small cell, all must round their own tables, or the total would give it away."""

    federation: Federation
    cover: Cover
    must_round: bool
    # How many of the `SCALES` each group reaches.
    sizes: np.ndarray

    @staticmethod
    def of(
        federation: Federation,
        tables: Mapping[str, Statistic],
        poll: type[TablePoll],
        sizes: np.ndarray | None = None,
    ) -> "TableCensus":
        """`poll` has the fields of the `tables`. `sizes` are those of an earlier census of the same rows."""
        shape = next(iter(tables.values())).shape

        def polled(**own: Any) -> Verdict:
            own["needed"], fields = federation.rule.least, poll.model_fields
            return federation.poll(
                {
                    s: poll(**{n: v for n, v in table if n in fields} | own)
                    for s, table in tables.items()
                }
            )

        if sizes is None:
            sizes = polled(shape=(shape[1], len(SCALES))).enough.sum(axis=1)
        cells = polled(shape=(math.prod(shape) + 2,), small=(sizes == 0).tolist())
        cover = Cover.of(sizes, cells.anyone, cells.enough, shape)
        return TableCensus(federation, cover, bool(cells.anyone[-1]), sizes)

    @property
    def merged_groups(self) -> tuple[int, ...]:
        """Each group itself, or the largest if it has too few people."""
        return tuple(np.where(self.sizes, np.arange(len(self.sizes)), self.sizes.argmax()).tolist())

    def total(self, tables: Mapping[str, Statistic]) -> np.ndarray:
        first, plain = min(tables.keys() - self.federation.lost), self.cover.without_noise()
        covered = {
            site: table.model_copy(update={"cover": self.cover if site == first else plain})
            for site, table in tables.items()
        }
        return self.cover.estimate(self.federation.total(covered), self.federation.rule)
