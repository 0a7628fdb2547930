"""Kaplan-Meier curves and cumulative incidence over all sites, by group, and the log-rank test.

The curves step only at times that have enough events between them. They are exact wherever nobody enters
or is censored inside such a step, and otherwise as close as an actuarial life table.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress, pairwise

import numpy as np

from fedmerit.core.frozen import Frozen
from fedmerit.data.schema import FollowUp, Schema
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import Sums
from fedmerit.models.cox import group_queries as lines
from fedmerit.models.cox.group_queries import (
    CutCensus,
    DistinctTimes,
    Groups,
    LifeSums,
    LogRankSums,
)
from fedmerit.models.regression.coefficients import reach_of
from fedmerit.models.regression.estimate import joint_test
from fedmerit.models.regression.final.subgroups import subgroup_levels
from fedmerit.models.regression.records import JointTest

_MOST_STEPS, _MOST_POLLS = 1000, 12
EVERYONE = "all rows"


class Band(Frozen):
    """With a pointwise 95% interval."""

    estimate: tuple[float, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]


class LifeTable(Frozen):
    """At each of `times`: the `events` since the one before, and the rows still `at_risk` after it.

    With competing events, `survival` is of both kinds, and each kind has a cumulative incidence.
    """

    rows: int
    times: tuple[float, ...]
    events: tuple[int, ...]
    at_risk: tuple[int, ...]
    survival: Band
    incidence: Band | None = None
    competing_incidence: Band | None = None


class Comparison(Frozen):
    """The groups of one column. Those `withheld` have too few events for a curve."""

    groups: dict[str, LifeTable]
    withheld: tuple[str, ...] = ()
    log_rank: JointTest | None = None


def comparisons(
    federation: Federation, schema: Schema, by: str | None, every_row: bool
) -> dict[str, Comparison]:
    """By column. Without any to compare by, all rows are one group under an empty name."""
    follow_up, asked = schema.target.time, dict(_groupings(schema, by, every_row))
    assert follow_up is not None
    asked = asked or {"": (Groups(every_row=every_row), [EVERYONE])}
    grid = _grid(federation, follow_up, every_row)
    each = (partial(_compared, federation, follow_up, grid, *own) for own in asked.values())
    return dict(zip(asked, federation.together(*each), strict=True))


def _groupings(
    schema: Schema, by: str | None, every_row: bool
) -> Iterator[tuple[str, tuple[Groups, list[str]]]]:
    for place, own in enumerate(schema.groupings):
        codes = tuple(compress(range(len(own.values)), own.compared))
        yield (
            own.name,
            (
                Groups(every_row=every_row, sensitive=place, codes=codes),
                [own.values[c] for c in codes],
            ),
        )
    if by:
        place, names = subgroup_levels(schema, by)
        groups = Groups(every_row=every_row, category=place, codes=tuple(names))
        yield schema.categories[place].name, (groups, list(names.values()))


def _grid(federation: Federation, follow_up: FollowUp, every_row: bool) -> np.ndarray:
    if federation.rule.is_off and not federation.totals:
        query = DistinctTimes(groups=Groups(every_row=every_row))
        each = [own.sums for own in federation.ask(federation.to_all(query), Sums).values()]
        times = np.unique(np.concatenate([*each, follow_up.grid]))
        if all(map(len, each)) and len(times) <= lines.MOST_TIMES:
            return times
    # The usual grid ends three deviations out, and a long tail goes further.
    reach = 2 * follow_up.grid[-1]
    power = 10.0 ** math.floor(math.log10(reach / _MOST_STEPS))
    step = next(n * power for n in (1, 2, 5, 10) if reach <= n * power * _MOST_STEPS)
    step = max(1, step) if follow_up.is_whole else step
    steps = [float(f"{count * step:.9g}") for count in range(math.ceil(reach / step) + 1)]
    return np.unique([*steps, *follow_up.grid])


def _compared(
    federation: Federation,
    follow_up: FollowUp,
    grid: np.ndarray,
    groups: Groups,
    names: Sequence[str],
) -> Comparison:
    cuts = _cuts(federation, follow_up, grid, groups)
    is_shown, found, test = np.asarray(cuts.any(axis=1)), {}, None
    groups = groups.model_copy(update={"codes": tuple(compress(groups.codes, is_shown))})
    if count := len(groups.codes):
        query = LifeSums(
            groups=groups,
            grid=grid,
            cuts=cuts[is_shown],
            shape=(count, lines.LIFE_LINES, len(grid)),
        )
        for name, sums, own in zip(
            compress(names, is_shown), federation.total(query), cuts[is_shown], strict=True
        ):
            found[name] = life_table(grid[own], sums[:, own], follow_up.competing is not None)
    if count > 1:
        sums = federation.total(LogRankSums(groups=groups, shape=(1 + count, count)))
        # Groups that no site has together cannot be compared.
        values, vectors = np.linalg.eigh(sums[1:])
        if (kept := values > 1e-8 * max(1, values.max())).any():
            test = joint_test(
                float(np.square(sums[0] @ vectors[:, kept]) @ (1 / values[kept])), int(kept.sum())
            )
    return Comparison(groups=found, withheld=tuple(compress(names, ~is_shown)), log_rank=test)


def _cuts(
    federation: Federation, follow_up: FollowUp, grid: np.ndarray, groups: Groups
) -> np.ndarray:
    """`[groups, grid]`. Intervals are split for as long as both parts have enough events of each kind."""
    cuts, least = np.zeros((len(groups.codes), len(grid)), bool), federation.rule.least
    kinds, shape = 1 + (follow_up.competing is not None), (len(cuts), lines.CENSUS_LINES, len(grid))
    # Round times come first, so that the table of those at risk has them.
    ranks = np.isin(grid, follow_up.grid) + 2 * (grid == follow_up.horizon)
    for number in range(_MOST_POLLS):
        enough = federation.poll(
            CutCensus(groups=groups, grid=grid, cuts=1.0 * cuts, shape=shape, needed=least)
        ).enough
        before, after = (
            np.asarray(enough[:, side][:, :kinds].all(axis=1))
            for side in (lines.BEFORE, lines.AFTER)
        )
        if federation.rule.is_off:
            return np.ones_like(cuts) & enough[:, lines.BEFORE, -1:].any(axis=1)
        earlier = cuts.copy()
        for own, followed, left, right in zip(
            cuts, enough[:, lines.FOLLOWED], before, after, strict=True
        ):
            if not number:
                own[np.flatnonzero(followed & left)[-1:]] = True
                continue
            for start, end in pairwise([0, *np.flatnonzero(own)]):
                if len(places := start + np.flatnonzero((left & right)[start:end])):
                    places = places[ranks[places] == ranks[places].max()]
                    own[places[np.abs(places - (start + end) / 2).argmin()]] = True
        if (cuts == earlier).all():
            break
    return cuts


def life_table(times: np.ndarray, sums: np.ndarray, has_competing: bool) -> LifeTable:
    """Kaplan and Meier's (1958) product, with Greenwood's variance on the scale of log(-log S)."""
    has_events = sums[lines.EVENTS] + sums[lines.COMPETING] > 0
    times, sums = times[has_events], sums[:, has_events]
    causes, exposed = sums[lines.EVENTS : lines.COMPETING + 1], sums[lines.EXPOSED].clip(1e-12)
    ended = np.minimum(causes.sum(axis=0), exposed)
    survival, greenwood = (
        np.cumprod(1 - ended / exposed),
        ended / exposed / (exposed - ended).clip(1e-12),
    )
    bands = {"survival": _band(survival, survival**2 * greenwood.cumsum())}
    before = np.append(1, survival[:-1])
    for name, own in zip(
        ("incidence", "competing_incidence"), causes if has_competing else (), strict=False
    ):
        # By Aalen and Johansen (1978), with the delta method's variance.
        rising, jumps = np.cumsum(before * own / exposed), before * own / exposed**2
        variance = rising**2 * greenwood.cumsum() - 2 * rising * np.cumsum(
            rising * greenwood + jumps
        )
        variance += np.cumsum(
            rising**2 * greenwood + 2 * rising * jumps + before * jumps * (1 - own / exposed)
        )
        bands[name] = _band(rising, variance.clip(0))
    counts = {
        "events": causes[0].round().astype(int).tolist(),
        "at_risk": sums[lines.LEFT].round().astype(int).tolist(),
    }
    return LifeTable(rows=round(sums[lines.ROWS, 0]), times=times.tolist(), **counts, **bands)


def _band(values: np.ndarray, variances: np.ndarray) -> Band:
    values = values.clip(0, 1)
    with np.errstate(all="ignore"):
        powers = np.exp(
            np.nan_to_num(
                reach_of(1, None) * np.sqrt(variances) / -(values * np.log(values)), posinf=0
            ).clip(-50, 50)
        )
    return Band(
        estimate=values.tolist(),
        low=(values**powers).tolist(),
        high=(values ** (1 / powers)).tolist(),
    )
