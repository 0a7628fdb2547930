"""Each measure's values and 95% intervals, from the ledger's scores and observations alone.

An interval adds up to three errors. For the held-out rows, each site sums its rows' influence within
random groups. For sampled coalitions, there is a jackknife over the draws. With `--repeats`, there is the
spread over training seeds, on the same split. No interval covers which rows a site happened to collect.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from fedmerit.federation.messages import COORDINATOR
from fedmerit.models.training.records import Plan, Round
from fedmerit.valuation import designs
from fedmerit.valuation.measures import MEASURES, Reduction

# Reductions under which the value is a fixed weighted sum of scores, and so has an interval.
LINEAR: tuple[Reduction, ...] = ("last", "sum")
_SONG_DISCOUNT, _FEDADP_STEEPNESS, _FEDCM_MEMORY = 0.8, 5.0, 0.7
ROUNDING_ERROR = 1e-12


class Source(NamedTuple):
    """`errors @ errors.T` is the covariance of the sites' values that this source causes."""

    errors: np.ndarray
    freedom: float


@dataclass(frozen=True)
class Uncertainty:
    """Independent sources of error, by name."""

    sources: dict[str, Source]

    def margins(self, combinations: np.ndarray | None = None) -> np.ndarray:
        """Half-widths for the values, or for `[Q, sites]` linear combinations of them.

        The degrees of freedom are Welch and Satterthwaite's.
        """
        errors, freedoms = zip(*self.sources.values(), strict=True)
        combined = errors if combinations is None else [combinations @ own for own in errors]
        parts = np.array([np.square(own).sum(axis=1) for own in combined])
        total = parts.sum(axis=0)
        weights = parts / np.where(total > 0, total, 1)
        return margin(np.sqrt(total), 1 / (weights**2 / np.c_[[*freedoms]]).sum(axis=0).clip(1e-9))

    def lead_margins(self, sites: int) -> np.ndarray:
        """`[sites, sites]`: for the difference of each pair."""
        each = np.eye(sites)
        return np.array([self.margins(each - row) for row in each])

    def share_ranges(self, values: np.ndarray) -> np.ndarray:
        """The lower and upper ends of each share, `[2, sites]`.

        Among clearly positive values the delta method applies, and what raises them together
        cancels. A value that may be clipped at zero is taken at the ends of its own interval.
        """
        ends = (values + np.outer([-1, 1], self.margins())).clip(0)
        clear = ends[0] > 0
        others = (ends.sum(axis=1, keepdims=True) - ends)[::-1]
        ranges = ends / (ends + others).clip(1e-300)
        if clear.any():
            total, doubtful = values[clear].sum(), ends[:, ~clear].sum(axis=1)[::-1]
            of_shares = {
                name: Source((errors - np.outer(values / total, clear @ errors)) / total, freedom)
                for name, (errors, freedom) in self.sources.items()
            }
            margins, totals = Uncertainty(of_shares).margins(), ends[:, clear].sum(axis=1)
            within = (values / total + np.outer([-1, 1], margins)).clip(0, 1)
            ranges[:, clear] = (within * (totals / (totals + doubtful))[:, None])[:, clear]
        return ranges


class Draws(NamedTuple):
    """`[draws, sites]` values that the `source` of error makes likely, where they are not linear in it."""

    source: str
    values: np.ndarray

    @staticmethod
    def ends(estimates: np.ndarray, drawn: np.ndarray) -> np.ndarray:
        """`[2, sites]`, of 95% intervals that hold the estimates."""
        low, high = np.quantile(drawn, [0.025, 0.975], axis=0)
        return np.array([np.minimum(low, estimates), np.maximum(high, estimates)])

    @property
    def shares(self) -> np.ndarray:
        kept = self.values.clip(0)
        return kept / kept.sum(axis=1, keepdims=True).clip(1e-300)


@dataclass(frozen=True)
class Valuation:
    """Means over the repeats of a run.

    Attributes:
        history: Each round's values, `[rounds, sites]`.
        by_scorer: The values as each scorer's rows see them, `[sites, scorers]`, where that applies.
        uncertainty: None unless every source of error within a training run is covered.
        draws: In its place.
        is_noise: Whether the values' total cannot be told from zero.
    """

    history: np.ndarray
    values: np.ndarray
    estimator: str
    evaluations: int = 0
    by_scorer: np.ndarray | None = None
    uncertainty: Uncertainty | None = None
    draws: Draws | None = None
    is_noise: bool = False

    @property
    def shares(self) -> np.ndarray:
        """NaN where there is nothing to share."""
        return shares(np.zeros_like(self.values) if self.is_noise else self.values)

    @property
    def covers(self) -> list[str]:
        """The sources of error that its intervals cover."""
        if self.draws:
            return [self.draws.source]
        return list(self.uncertainty.sources) if self.uncertainty else []

    def intervals(self) -> np.ndarray:
        """`[4, sites]`: the ends of each value's, and then of each share's. NaN where there is none."""
        found, has_shares = np.full((4, len(self.values)), np.nan), not np.isnan(self.shares).any()
        if self.draws:
            found[:2] = Draws.ends(self.values, self.draws.values)
            found[2:] = Draws.ends(self.shares, self.draws.shares)
        elif self.uncertainty:
            found[:2] = self.values + np.outer([-1, 1], self.uncertainty.margins())
            found[2:] = self.uncertainty.share_ranges(self.values) if has_shares else np.nan
        return found

    def are_apart(self) -> np.ndarray:
        """`[sites, sites]`: whether the interval of each pair's difference leaves out zero."""
        leads = self.values - self.values[:, None]
        if self.draws:
            low, high = Draws.ends(leads, self.draws.values[:, None] - self.draws.values[..., None])
            return np.asarray((low > ROUNDING_ERROR) | (high < -ROUNDING_ERROR))
        assert self.uncertainty
        return np.asarray(
            np.abs(leads) > self.uncertainty.lead_margins(len(leads)) + ROUNDING_ERROR
        )


def margin(error: np.ndarray | float, freedom: np.ndarray | float) -> np.ndarray:
    return error * stdtrit(freedom, 0.975)


def shares(values: np.ndarray) -> np.ndarray:
    """Values clipped at zero, over their total; NaN if no value is above rounding error.

    >>> shares(np.array([3.0, 1.0, -2.0])).tolist()
    [0.75, 0.25, 0.0]
    """
    kept = values.clip(min=0)
    return kept / kept.sum() if kept.sum() > ROUNDING_ERROR else np.full(len(values), np.nan)


def reduce_rounds(
    kind: Reduction, rounds: np.ndarray, attended: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The history and the values, from `[rounds, sites]` numbers and attendance.

    >>> reduce_rounds("discounted", np.array([[3.0, 1], [5, -1]]), np.ones((2, 2), bool))[1].round(2)
    array([0.92, 0.52])
    """
    history = rounds.copy()
    if kind == "share":
        history = np.nan_to_num([shares(values) for values in rounds])
    elif kind == "angle":
        counts, steepness = attended.cumsum(axis=0), _FEDADP_STEEPNESS
        mean = rounds.cumsum(axis=0) / counts.clip(1)
        history = np.where(counts, steepness * -np.expm1(-np.exp(-steepness * (mean - 1))), 0)
    elif kind == "decay":
        for index in range(1, len(history)):
            history[index] += _FEDCM_MEMORY * history[index - 1]
    elif kind == "unit-sum":
        lengths = np.linalg.norm(rounds, axis=1, keepdims=True)
        history = rounds / np.where(lengths > ROUNDING_ERROR, lengths, np.inf)
    elif kind == "discounted":
        usable = (rounds.min(axis=1) > -ROUNDING_ERROR) & (rounds.sum(axis=1) > ROUNDING_ERROR)
        parts = np.where(usable[:, None], rounds, attended)
        discounts = _SONG_DISCOUNT ** np.arange(1, len(rounds) + 1)
        history = parts * (discounts / parts.sum(axis=1).clip(ROUNDING_ERROR))[:, None]
    if kind in ("last", "share", "angle", "decay"):
        return history, history[-1]
    return history, history.sum(axis=0) / (attended.sum(axis=0).clip(1) if kind == "mean" else 1)


def value_sites(name: str, plan: Plan, rounds: Sequence[Round]) -> Valuation:
    """`rounds` are those from round 1 on, of every repeat."""
    # Every round is scored on the rows of those who stayed to the end, so that rounds add up.
    stayed, repeats = plan.without(rounds[-1].lost), sorted({record.repeat for record in rounds})
    runs = [[r for r in rounds if r.repeat == n][: plan.settings["rounds"]] for n in repeats]
    found, sampling = zip(*(_one_run(name, plan, stayed, run) for run in runs), strict=True)
    values, uncertainty = np.array([own.values for own in found]), None
    if all(name in run[-1].row_errors for run in runs):
        row_errors = np.mean([run[-1].row_errors[name] for run in runs], axis=0)
        uncertainty = _uncertainty(stayed, row_errors, sampling, values.T)
    by_scorer = [own.by_scorer for own in found if own.by_scorer is not None]
    return replace(
        found[0],
        history=np.mean([own.history for own in found], axis=0),
        values=values.mean(axis=0),
        by_scorer=np.mean(by_scorer, axis=0) if by_scorer else None,
        uncertainty=uncertainty,
    )


def _one_run(
    name: str, plan: Plan, stayed: Plan, rounds: Sequence[Round]
) -> tuple[Valuation, list[np.ndarray]]:
    """One measure over one training run, and the errors of each sample of coalitions that counts."""
    measure, sites = MEASURES[name], list(plan.sites)
    attended = np.array([np.isin(sites, record.attended) for record in rounds])
    if measure.game is None or any(name in record.observed for record in rounds):
        numbers = np.array([[r.observed.get(name, {}).get(s, 0.0) for s in sites] for r in rounds])
        history, values = reduce_rounds(measure.reduction, numbers, attended)
        return Valuation(history, values, "gradient-path" if measure.game else "direct"), []
    columns = {scorer: place for place, scorer in enumerate(stayed.scorers)}
    weights, adds_up = np.array(list(stayed.scorers.values())), measure.reduction == "sum"
    numbers, by_scorer = np.zeros(attended.shape), np.zeros((len(sites), len(columns)))
    used, evaluations, sampling = {"exact"}, 0, []
    for row, record in zip(numbers, rounds, strict=True):
        games = [([peer], game) for peer, game in record.peer_games.items()]
        if measure.game in record.games:
            games.append((list(plan.without(record.lost).scorers), record.games[measure.game]))
        values = np.zeros_like(by_scorer)
        for scorers, game in games:
            places = [columns[scorer] for scorer in scorers if scorer in columns]
            scores = np.array(game.scores)[:, [scorer in columns for scorer in scorers]]
            if measure.rule != "individual":
                # The other rules ignore a common level; removing it keeps equal scores at zero.
                scores = scores - scores[0]
            factors, split = designs.coalition_weights(game, name), plan.split(game.players)
            values[:, places] = split @ np.einsum("nk,ks->ns", factors, scores)
            used.add(estimator := game.estimators[name])
            evaluations = max(evaluations, int(factors[:, 1:].any(axis=0).sum()))
            counts = name in rounds[-1].row_errors and (adds_up or record is rounds[-1])
            if counts and estimator in designs.SAMPLED:
                draws, pooled = game.draws[estimator], scores @ weights[places]
                errors = designs.sampling_errors(estimator, game.masks, draws, pooled)
                sampling.append(split @ errors)
        by_scorer = values + by_scorer if adds_up else values
        row[:] = np.einsum("ns,s->n", values, weights)
    history, values = reduce_rounds(measure.reduction, numbers, attended)
    roughest = max(used, key=list(designs.ESTIMATORS).index)
    seen = by_scorer if measure.reduction in LINEAR else None
    return Valuation(history, values, roughest, evaluations, seen), sampling


def _uncertainty(
    plan: Plan, row_errors: np.ndarray, sampling: Sequence[list[np.ndarray]], values: np.ndarray
) -> Uncertainty:
    """`sampling` is by repeat, and `values` are `[sites, repeats]`."""
    repeats, is_noised = len(sampling), plan.noises and COORDINATOR not in plan.scorers
    of_rows = "privacy noise" if is_noised else "validation rows"
    # Repeats share their validation rows and their draws, so neither error averages away.
    sources = {of_rows: Source(row_errors, plan.freedom)}
    if draws := [errors for own in sampling for errors in own]:
        freedom = max(1, sum(errors.shape[1] - 1 for errors in sampling[0]))
        sources["coalition sampling"] = Source(np.hstack(draws) / math.sqrt(repeats), freedom)
    if repeats > 1:
        spread = (values - values.mean(axis=1, keepdims=True)) / math.sqrt(repeats * (repeats - 1))
        sources["training seed"] = Source(spread, repeats - 1)
    return Uncertainty(sources)
