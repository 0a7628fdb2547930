"""What a site gives for Kaplan-Meier curves by group, and for the log-rank test between the groups."""

from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from pydantic import NonNegativeInt

from fedmerit.core.frozen import Frozen
from fedmerit.data.encoding import Rows
from fedmerit.data.scoring.risk_sets import RiskSets
from fedmerit.federation.disclosure import owners_of
from fedmerit.federation.messages import Sums
from fedmerit.federation.query import Poll, Query, Statistic, are_sums, registered
from fedmerit.federation.site.site_data import SiteData

# The lines of `CutCensus` and of `LifeSums`, for each group.
FOLLOWED, BEFORE, AFTER, CENSUS_LINES = 0, slice(1, 3), slice(3, 5), 5
EVENTS, COMPETING, EXPOSED, LEFT, ROWS, LIFE_LINES = range(6)
MOST_TIMES = 20_000


class Groups(Frozen):
    """The rows with each of these `codes`, in a `category` or a `sensitive` column. With neither, all."""

    every_row: bool
    category: NonNegativeInt | None = None
    sensitive: NonNegativeInt | None = None
    codes: tuple[NonNegativeInt, ...] = (0,)

    def rows(self, site: SiteData) -> tuple[Rows, np.ndarray]:
        """With the place of each one's group, or -1."""
        learner = site.learner
        rows = learner.fitted_rows(self.every_row)
        if rows.times is None:
            raise learner.mismatch()
        own = np.zeros(len(rows), int) if self.category is None else rows.codes[:, self.category]
        if self.sensitive is not None:
            own = np.unravel_index(rows.cells, [len(g.names) for g in learner.schema.groupings])[
                self.sensitive
            ]
        matches = own[:, None] == np.array(self.codes)
        return rows, np.where(matches.any(axis=1), matches.argmax(axis=1), -1)


class _OfGroups(Statistic):
    permission = "differentiate"
    only_in: ClassVar[tuple[str, ...]] = ("exact", "cox")
    groups: Groups

    @property
    def every_row(self) -> bool:
        return self.groups.every_row

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        """They are only ever asked for in a total, so alone they count as one person's."""
        return [1]


class _OnGrid(_OfGroups):
    """Each step of the `grid` ends at one of its times, and each group's intervals at its `cuts`."""

    grid: np.ndarray
    cuts: np.ndarray

    def running(self, times: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """A zero, and then how many of these times lie up to each of the grid's."""
        size = len(self.grid)
        return np.append(
            0, np.bincount(self.grid.searchsorted(times), weights, size + 1)[:size].cumsum()
        )

    def bounds(self, group: int) -> tuple[np.ndarray, np.ndarray]:
        """For each step, where its interval starts and ends within `running`. The last may have no end."""
        ends = np.concatenate([[0], np.flatnonzero(self.cuts[group]) + 1, [len(self.grid)]])
        which = ends[1:-1].searchsorted(np.arange(1, len(self.grid) + 1))
        return ends[which], ends[which + 1]


def _causes(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    return rows.targets > 0, np.zeros(len(rows), bool) if rows.competing is None else rows.competing


@registered
class CutCensus(Poll, _OnGrid):
    """`[groups, 5, grid]`: who is followed to each time, and has each kind of event before and after it."""

    name = "cut-census"
    leaves = "To choose the times of a Kaplan-Meier curve, the people with an event before and after each."

    def sums(self, site: SiteData) -> np.ndarray:
        (rows, groups), found = self.groups.rows(site), np.zeros(self.shape)
        assert rows.times is not None
        times, owners = rows.times, owners_of(rows.persons)

        def people(chosen: np.ndarray, shift: float = 0) -> np.ndarray:
            """A person's rows count as one between them."""
            weights = None if owners is None else 1 / np.bincount(owners[chosen])[owners[chosen]]
            return self.running(times[chosen] + shift, weights)

        for group, own in enumerate(found):
            (starts, ends), inside = self.bounds(group), groups == group
            everyone = inside.sum() if owners is None else len(np.unique(owners[inside]))
            own[FOLLOWED] = everyone - people(inside, 1e-9 * self.grid[-1])[1:]
            events = np.array([people(inside & cause) for cause in _causes(rows)])
            own[BEFORE], own[AFTER] = (
                events[:, 1:] - events[:, starts],
                events[:, ends] - events[:, 1:],
            )
        return np.floor(found + 1e-6)

    @property
    def tells_anyone(self) -> bool:
        return False


@registered
class LifeSums(_OnGrid):
    """`[groups, 5, grid]`. At each cut: both kinds of event, the rows exposed, those left, and all."""

    name = "life-sums"
    is_total = True
    leaves = "For Kaplan-Meier curves, each group's events and rows at risk between agreed times."
    behind = "Each interval has the events of enough people at all sites together."

    def sums(self, site: SiteData) -> np.ndarray:
        (rows, groups), found = self.groups.rows(site), np.zeros(self.shape)
        assert rows.times is not None
        for group, own in enumerate(found):
            inside, (cuts,) = groups == group, np.nonzero(self.cuts[group])
            starts, entered = self.bounds(group)[0], np.full(len(self.grid) + 1, inside.sum())
            if rows.entries is not None:
                # Someone who enters at a time is at risk only after it.
                entries = np.where(rows.entries > 0, np.nextafter(rows.entries, np.inf), 0)
                entered = self.running(entries[inside])
            events = np.array([self.running(rows.times[inside & cause]) for cause in _causes(rows)])
            gone, ended = self.running(rows.times[inside]), events.sum(axis=0)
            # As in an actuarial life table, someone who comes or is censored counts for part of the interval.
            exposed = np.append(0, (entered[1:] - gone[:-1] + ended[:-1] - ended[starts]).cumsum())
            own[EVENTS : COMPETING + 1, cuts] = events[:, cuts + 1] - events[:, starts[cuts]]
            own[EXPOSED, cuts] = (exposed[cuts + 1] - exposed[starts[cuts]]) / (
                cuts + 1 - starts[cuts]
            )
            own[LEFT, cuts], own[ROWS, cuts] = (entered - gone)[cuts + 1], inside.sum()
        return found


@registered
class LogRankSums(_OfGroups):
    """`[1 + groups, groups]`: each group's events less those expected at this site, and their covariance."""

    name = "log-rank-sums"
    is_total = True
    leaves = "For the log-rank test, each group's events less those expected, with their variances."
    behind = "Each group has the events of enough people at all sites together."

    def sums(self, site: SiteData) -> np.ndarray:
        rows, groups = self.groups.rows(site)
        rows, groups = rows.take(groups >= 0), groups[groups >= 0]
        assert rows.times is not None
        if not rows.targets.any():
            return np.zeros(self.shape)
        sets = RiskSets(rows.times, rows.targets > 0, rows.entries)
        members = np.eye(len(self.groups.codes))[groups[sets.order]]
        shares = sets.at_risk(np.zeros(len(rows)), members)
        ties = (sets.sizes - sets.tied) / np.maximum(sets.sizes - 1, 1)
        covariance = np.diag(ties @ shares) - shares.T * ties @ shares
        return np.vstack([(members[sets.events] - shares).sum(axis=0), covariance])


@registered
class DistinctTimes(Query):
    """So that the curves are exact. There are none if they are too many."""

    name = "distinct-times"
    permission = "differentiate"
    reply = Sums
    only_in = ("exact", "cox", "open", "no rule")
    leaves = "The different times that its rows have."
    behind = "One person may be behind a time, so it is refused unless the smallest count is 1."
    groups: Groups

    @property
    def every_row(self) -> bool:
        return self.groups.every_row

    def compute(self, site: SiteData) -> Sums:
        times = np.unique(np.asarray(self.groups.rows(site)[0].times, float))
        return Sums(sums=times[: len(times) * (len(times) <= MOST_TIMES)])

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return [1]

    def accepts(self, reply: Sums) -> bool:
        return reply.sums.size <= MOST_TIMES and are_sums(reply.sums, (reply.sums.size,))
