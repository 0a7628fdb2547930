"""95% intervals, from independent sources of error.

From each round's numbers to a measure's history and value.

Contributions from the ledger's scores and observations, and from nothing else.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from fedmerit.federation.messages import COORDINATOR
from fedmerit.models.training.records import GameName, GameScores, Plan, Round
from fedmerit.valuation import settings
from fedmerit.valuation.aumann_shapley.records import GROUPS, RowValues
from fedmerit.valuation.coalitions.designs import (
    ESTIMATORS,
    SAMPLED,
    coalition_weights,
    sampling_errors,
)
from fedmerit.valuation.measures import MEASURES, Reduction
from fedmerit.valuation.settings import shares


@dataclass(frozen=True)
class Source:
    """`errors @ errors.T` is the covariance of the sites' values that this source causes."""

    errors: np.ndarray
    freedom: float


@dataclass(frozen=True)
class Uncertainty:
    sources: dict[str, Source]

    def variances(self, combinations: np.ndarray) -> np.ndarray:
        """`[sources, Q]`, for `[Q, sites]` linear combinations of the values."""
        return np.array(
            [np.square(combinations @ s.errors).sum(axis=1) for s in self.sources.values()]
        )

    def margins(self, combinations: np.ndarray) -> np.ndarray:
        """Half-widths, with Welch and Satterthwaite's degrees of freedom."""
        return self._margins(self.variances(combinations))

    def own_margins(self) -> np.ndarray:
        """Those of the values themselves."""
        return self._margins(
            np.array([np.square(s.errors).sum(axis=1) for s in self.sources.values()])
        )

    def _margins(self, parts: np.ndarray) -> np.ndarray:
        total, freedoms = parts.sum(axis=0), np.array([[s.freedom] for s in self.sources.values()])
        weights = parts / np.where(total > 0, total, 1)
        return margin(np.sqrt(total), 1 / (weights**2 / freedoms).sum(axis=0).clip(1e-9))

    def share_ranges(self, values: np.ndarray) -> np.ndarray:
        """The lower and upper ends of each share, `[2, sites]`.

        Among clearly positive values the delta method applies, and what raises them together
        cancels. A value that may be clipped at zero is taken at the ends of its own interval.
        """
        ends = (values + np.outer([-1, 1], self.own_margins())).clip(0)
        clear = ends[0] > 0
        others = (ends.sum(axis=1, keepdims=True) - ends)[::-1]
        ranges = ends / (ends + others).clip(1e-300)
        if clear.any():
            total, doubtful = values[clear].sum(), ends[:, ~clear].sum(axis=1)[::-1]
            of_shares = {
                name: Source(
                    (s.errors - np.outer(values / total, clear @ s.errors)) / total, s.freedom
                )
                for name, s in self.sources.items()
            }
            margins = Uncertainty(of_shares).own_margins()
            totals = ends[:, clear].sum(axis=1)
            within = (values / total + np.outer([-1, 1], margins)).clip(0, 1)
            ranges[:, clear] = (within * (totals / (totals + doubtful))[:, None])[:, clear]
        return ranges

    def told_apart(self, values: np.ndarray) -> np.ndarray:
        """`[sites, sites]`: whether the interval of each pair's difference excludes zero."""
        each = np.eye(len(values))
        return np.array(
            [
                np.abs(values - value) > self.margins(each - row) + 1e-12
                for value, row in zip(values, each, strict=True)
            ]
        )


def margin(error: np.ndarray | float, freedom: np.ndarray | float) -> np.ndarray:
    return error * stdtrit(freedom, 0.975)


# Reductions under which the value is a fixed weighted sum of scores, and so has an interval.
LINEAR: tuple[Reduction, ...] = ("last", "sum")
_SONG_DISCOUNT, _FEDADP_STEEPNESS, _FEDCM_MEMORY = 0.8, 5.0, 0.7
_NOTHING = 1e-12


def reduce_rounds(
    kind: Reduction, rounds: np.ndarray, attended: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The history and the values, from `[rounds, sites]` numbers and attendance.

    >>> reduce_rounds("discounted", np.array([[3.0, 1], [5, -1]]), np.ones((2, 2), bool))[1].round(2)
    array([0.92, 0.52])
    """
    if kind == "last":
        return rounds, rounds[-1]
    if kind == "share":
        history = np.nan_to_num([shares(values) for values in rounds])
        return history, history[-1]
    if kind == "angle":
        counts = attended.cumsum(axis=0)
        mean = rounds.cumsum(axis=0) / counts.clip(1)
        history = (
            (counts > 0) * _FEDADP_STEEPNESS * -np.expm1(-np.exp(-_FEDADP_STEEPNESS * (mean - 1)))
        )
        return history, history[-1]
    if kind == "decay":
        history = rounds.copy()
        for index in range(1, len(history)):
            history[index] += _FEDCM_MEMORY * history[index - 1]
        return history, history[-1]
    if kind == "unit-sum":
        lengths = np.linalg.norm(rounds, axis=1, keepdims=True)
        rounds = rounds / np.where(lengths > _NOTHING, lengths, np.inf)
    if kind == "discounted":
        usable = (rounds.min(axis=1) > -_NOTHING) & (rounds.sum(axis=1) > _NOTHING)
        parts = np.where(usable[:, None], rounds, attended)
        discounts = _SONG_DISCOUNT ** np.arange(1, len(rounds) + 1)
        rounds = parts * (discounts / parts.sum(axis=1).clip(_NOTHING))[:, None]
    return rounds, rounds.sum(axis=0) / (attended.sum(axis=0).clip(1) if kind == "mean" else 1)


_ROUNDING_ERROR = 1e-12
# In standard errors. The jackknife overstates them where there is no signal, so this is a strict test.
_LEAST_GAIN = 1.0


@dataclass(frozen=True)
class Valuation:
    """Means over the repeats of a run.

    Attributes:
        history: Each round's values, `[rounds, sites]`.
        by_scorer: The values as each scorer's rows see them, `[sites, scorers]`, where that applies.
        scorer_history: Each round's, `[rounds, sites, scorers]`; kept for peers only.
        uncertainty: None unless every source of error within a training run is covered.
        is_noise: Whether the values' total cannot be told from zero.
    """

    history: np.ndarray
    values: np.ndarray
    by_scorer: np.ndarray | None
    scorer_history: np.ndarray | None
    estimator: str
    evaluations: int
    uncertainty: Uncertainty | None
    is_noise: bool = False

    @property
    def shares(self) -> np.ndarray:
        """NaN where there is nothing to share."""
        return settings.shares(self.values * (not self.is_noise))


def value_by_rows(plan: Plan, record: RowValues, rounds: Sequence[Round]) -> Valuation:
    """The Aumann-Shapley value. It is taken once, so it stands the same in every round."""
    scorers, found = list(plan.without(rounds[-1].lost).scorers), record.sites
    if not (
        has_judges := any(
            own.by_judge and own.by_judge.keys() >= {*scorers} for own in found.values()
        )
    ):
        scorers = []
    table = np.zeros((len(plan.sites), 1 + GROUPS + len(scorers)))
    for row, site in zip(table, plan.sites, strict=True):
        if own := found.get(site):
            row[:] = own.value, *own.errors, *(own.by_judge.get(scorer, 0) for scorer in scorers)
    if plan.owners:
        split = plan.split(sorted({plan.owners.get(site, site) for site in plan.sites}))
        table = split @ ((split > 0).T @ table)
    values, errors, by_scorer = table[:, 0], table[:, 1 : 1 + GROUPS], table[:, 1 + GROUPS :]
    return Valuation(
        history=np.tile(values, (len(rounds), 1)),
        values=values,
        by_scorer=by_scorer if has_judges else None,
        scorer_history=None,
        estimator="path integral",
        evaluations=0,
        uncertainty=Uncertainty(
            {"sampling of rows and choice of folds": Source(errors, GROUPS - 1)}
        ),
        is_noise=bool(values.sum() <= _LEAST_GAIN * np.linalg.norm(errors.sum(axis=0))),
    )


def value_sites(name: str, plan: Plan, rounds: Sequence[Round]) -> Valuation:
    """`rounds` are those from round 1 on, of every repeat."""
    # Every round is scored on the rows of those who stayed to the end, so that rounds add up.
    stayed = plan.without(rounds[-1].lost)
    repeats = [
        _Repeat(
            name, plan, stayed, [r for r in rounds if r.repeat == repeat][: plan.settings["rounds"]]
        )
        for repeat in sorted({record.repeat for record in rounds})
    ]
    first, is_linear = repeats[0], MEASURES[name].reduction in LINEAR
    return Valuation(
        history=np.mean([repeat.history for repeat in repeats], axis=0),
        values=np.mean([repeat.values for repeat in repeats], axis=0),
        by_scorer=np.mean([r.by_scorer for r in repeats], axis=0)
        if is_linear and not first.is_observed
        else None,
        scorer_history=np.array(first.scorer_history) if first.scorer_history else None,
        estimator=first.estimator,
        evaluations=first.evaluations,
        uncertainty=_uncertainty(stayed, repeats),
    )


def choose_collaborators(plan: Plan, rounds: Sequence[Round]) -> dict[str, tuple[str, ...]]:
    """Each peer's neighbours of positive value to it, best first. A peer with no score keeps all."""
    chosen = dict(plan.graph or {})
    found = np.asarray(value_sites(plan.measures[0], plan, rounds).by_scorer)
    for peer, column in zip(plan.without(rounds[-1].lost).scorers, found.T, strict=True):
        values = dict(zip(plan.sites, column, strict=True))
        helpful = (other for other in chosen[peer] if values[other] > _ROUNDING_ERROR)
        chosen[peer] = tuple(sorted(helpful, key=values.__getitem__, reverse=True))
    return chosen


class _Repeat:
    """One measure over one training run."""

    def __init__(self, name: str, plan: Plan, stayed: Plan, rounds: Sequence[Round]) -> None:
        self._name, self._measure, self._plan, self._stayed = name, MEASURES[name], plan, stayed
        self._weights = np.array(list(stayed.scorers.values()))
        self.is_observed = self._measure.game is None or any(name in r.observed for r in rounds)
        self.estimator, self.evaluations = "exact", 0
        if self.is_observed:
            self.estimator = "gradient-path" if self._measure.game else "direct"
        self.by_scorer = np.zeros((len(plan.sites), len(self._weights)))
        self.scorer_history: list[np.ndarray] = []
        self.sampling: list[np.ndarray] = []
        self.row_errors = rounds[-1].row_errors.get(name)
        numbers = np.array([self._round(record, record is rounds[-1]) for record in rounds])
        attended = np.array([np.isin(list(plan.sites), record.attended) for record in rounds])
        self.history, self.values = reduce_rounds(self._measure.reduction, numbers, attended)

    def _round(self, record: Round, is_last: bool) -> np.ndarray:
        if self.is_observed:
            observed = record.observed.get(self._name, {})
            return np.array([observed.get(site, 0.0) for site in self._plan.sites])
        values, adds_up = np.zeros_like(self.by_scorer), self._measure.reduction == "sum"
        columns = {scorer: place for place, scorer in enumerate(self._stayed.scorers)}
        for scorers, game in _games(self._measure.game, self._plan, record):
            places = [columns[scorer] for scorer in scorers if scorer in columns]
            scores = np.array(game.scores)[:, [scorer in columns for scorer in scorers]]
            if self._measure.rule != "individual":
                # The other rules ignore a common level; removing it keeps equal scores at zero.
                scores = scores - scores[0]
            weights, split = coalition_weights(game, self._name), self._plan.split(game.players)
            values[:, places] = split @ np.einsum("nk,ks->ns", weights, scores)
            estimator = game.estimators[self._name]
            self.estimator = max(self.estimator, estimator, key=list(ESTIMATORS).index)
            self.evaluations = max(self.evaluations, int(weights[:, 1:].any(axis=0).sum()))
            if estimator in SAMPLED and self.row_errors is not None and (adds_up or is_last):
                pooled = scores @ self._weights[places]
                self.sampling.append(
                    split @ sampling_errors(estimator, game.masks, game.draws[estimator], pooled)
                )
        self.by_scorer = values + self.by_scorer * adds_up
        self.scorer_history += [values] * (self._plan.graph is not None)
        return np.einsum("ns,s->n", values, self._weights)


def _uncertainty(plan: Plan, repeats: Sequence[_Repeat]) -> Uncertainty | None:
    if any(repeat.row_errors is None for repeat in repeats):
        return None
    # Repeats share their validation rows and their draws, so neither error averages away.
    sources = {
        "privacy noise"
        if plan.noises and COORDINATOR not in plan.scorers
        else "validation rows": Source(
            np.mean([r.row_errors or [] for r in repeats], axis=0), plan.freedom
        )
    }
    if sampling := [errors for repeat in repeats for errors in repeat.sampling]:
        freedom = sum(errors.shape[1] - 1 for errors in repeats[0].sampling)
        sources["coalition sampling"] = Source(
            np.hstack(sampling) / math.sqrt(len(repeats)), max(1, freedom)
        )
    if len(repeats) > 1:
        values = np.array([repeat.values for repeat in repeats]).T
        spread = (values - values.mean(axis=1, keepdims=True)) / math.sqrt(
            len(repeats) * (len(repeats) - 1)
        )
        sources["training seed"] = Source(spread, len(repeats) - 1)
    return Uncertainty(sources)


def _games(
    game: GameName | None, plan: Plan, record: Round
) -> Iterator[tuple[list[str], GameScores]]:
    if game is not None and game in record.games:
        yield list(plan.without(record.lost).scorers), record.games[game]
    for peer, scores in record.peer_games.items():
        yield [peer], scores
