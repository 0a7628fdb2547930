"""Measuring one round of a shared model. It reads the round, and never changes it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fedmerit.core.limits import chunks
from fedmerit.core.randomness import stream
from fedmerit.core.registry import load
from fedmerit.federation.averaging import LocalModels, path_nodes
from fedmerit.federation.messages import COORDINATOR
from fedmerit.federation.queries.masking import SelfReport, SelfReported
from fedmerit.models.training.records import Design, GameName, GameScores, Plan, Round, State
from fedmerit.models.training.scoring import Metrics, ModelStack, Scoring, score_request
from fedmerit.models.training.trainer import TrainingContext
from fedmerit.valuation import observed
from fedmerit.valuation.designs import Designer, coalition_weights
from fedmerit.valuation.measures import MEASURES, OWN_MEASURES, PER_ROUND_GAMES
from fedmerit.valuation.values import LINEAR

# From a stack of models to a row of scores for each.
Scorer = Callable[[np.ndarray], np.ndarray]
_GTG = "fedmerit.contrib.gtg:extend"
_MOST_ERROR_COLUMNS = 256


class Measuring:
    """Besides "models", it keeps these in the run's state:

    accumulated: Song's coalition models. learned: that measure's network. sketches: the last
    updates in brief. errors.initial and errors.previous: the group errors of those models.
    sums.MEASURE: the group errors of a measure's values so far.
    """

    def __init__(self, context: TrainingContext, layers: list[int]) -> None:
        self._federation, self._plan, self._layers = context.federation, context.plan, layers
        plan = context.plan
        self.scoring = Scoring(context.federation, plan)
        self._designer = Designer(plan.measures, plan.estimator, context.training.seed)
        self._with_intervals = [name for name in plan.measures if _has_intervals(plan, name)]

    def start(self, initial: np.ndarray) -> tuple[State, Metrics]:
        if self._federation.totals:
            return {}, self._total_scores(initial)[0]
        metrics, (errors, _) = self.scoring.shared_model(ModelStack(initial[None]), 0, True)
        state = {"errors.initial": errors, "errors.previous": errors}
        if design := self._plan.designs.get("accumulated"):
            state["accumulated"] = np.tile(initial, (len(design.coalitions) - 2, 1))
        return state, metrics

    def measure(
        self,
        before: State,
        models: ModelStack,
        updates: LocalModels,
        losses: Mapping[str, float],
        past: Sequence[Round],
        is_last: bool,
        whole: np.ndarray | None = None,
    ) -> tuple[State, dict[str, Any]]:
        federation, number, state = self._federation, updates.number, dict(before)
        plan, trained = self._plan.without(federation.lost), tuple(updates.local)
        if plan.epochs is None:  # Without local steps no site has an update, and all take part.
            trained = tuple(site for site in plan.sites if site not in federation.lost)
        if federation.totals:
            values = observed.observe_all(plan.measures, observed.RoundView(plan, trained), is_last)
            return state, {"model": self._total_scores(models.shared[0])[0], "observed": values}
        wanted = [name for name in self._with_intervals if is_last or MEASURES[name].per_round]
        with_errors = any(MEASURES[name].game == "retraining" for name in wanted)
        retrained = partial(self._retrained, number, with_errors, updates.start.nbytes)
        (metrics, (errors, guessing)), of_whole, of_others = federation.together(
            partial(self.scoring.shared_model, models[:1], number, is_last or bool(wanted)),
            partial(retrained, None if whole is None else ModelStack(whole)),
            partial(retrained, models[1:]),
        )
        state["errors.previous"], weights, games = errors, list(plan.scorers.values()), {}
        for game, budget in plan.evaluations.items():
            if game in PER_ROUND_GAMES and not updates.players(game):
                continue
            names = [name for name in wanted if MEASURES[name].game == game]
            scorer = partial(self.scoring.rows, number=number, with_errors=bool(names))
            empty = _empty(plan, game, past, before, guessing)
            ends = np.array([empty, [*plan.utilities(metrics), *errors]])
            if game in PER_ROUND_GAMES:
                design, rows = play(updates, game, self._designer, budget, ends, scorer, weights)
            elif game == "retraining":
                ends[1] = of_whole[0][0] if of_whole else ends[1]
                design, rows = plan.designs[game], np.concatenate([ends, *of_others])
            else:
                design = plan.designs[game]
                ended = updates.models("round", design.masks[2:], design.players)
                stack = state["accumulated"] = state["accumulated"] + (ended - updates.start)
                parts = chunks(len(stack), updates.start.nbytes)
                rows = np.concatenate([ends, *(scorer(stack[part]) for part in parts)])
            scores, group_errors = np.hsplit(rows, [len(weights)])
            games[game] = GameScores(**dict(design), scores=scores.tolist())
            for name in names:
                sums = np.einsum("nk,kg->ng", coalition_weights(design, name), group_errors)
                earlier = before.get(f"sums.{name}", 0)
                state[f"sums.{name}"] = earlier + plan.split(design.players) @ sums
        fields: dict[str, Any] = {"model": metrics, "games": games}
        # Privacy noise would pass for a random update.
        if updates.local and not plan.noises:
            signals = observed.read_signals(updates, list(plan.sites), before.get("sketches"))
            fields["signals"], state["sketches"] = signals
        view = observed.OpenRound(
            plan=plan,
            trained=trained,
            federation=federation,
            updates=updates,
            model=models.shared[0],
            losses=losses,
            layers=self._layers,
            state=state,
            utilities=partial(self._utilities, updates, weights),
            seed=self._designer.seed,
        )
        unplayed = (name for name in plan.measures if MEASURES[name].game not in plan.evaluations)
        fields["observed"] = observed.observe_all(unplayed, view, is_last)
        return state, fields | (self._final_errors(plan, state) if is_last else {})

    def _retrained(
        self, number: int, with_errors: bool, bytes_each: int, stack: ModelStack | None
    ) -> list[np.ndarray]:
        """The rows of these coalitions' models, in parts, if the study plays that game."""
        if stack is None or "retraining" not in self._plan.evaluations:
            return []
        parts = chunks(len(stack), bytes_each)
        return [self.scoring.rows(stack[part], number, with_errors) for part in parts]

    def measure_total(
        self, start: np.ndarray, step: np.ndarray, shares: Mapping[str, float], is_last: bool
    ) -> dict[str, Any]:
        plan, totals, end = self._plan, self._federation.totals, (start + step).astype(np.float32)
        path = path_nodes(start, step) if "path-own" in plan.measures else None
        metrics, gradient = self._total_scores(end, path)
        reports = {}
        if totals and (asked := set(plan.measures) & set(OWN_MEASURES)):
            measures, models = sorted(asked - {"path-own"}), np.stack([start, end])
            report = partial(SelfReport, models=models, utility=plan.utility, measures=measures)
            requests = {s: report(share=share, gradient=gradient) for s, share in shares.items()}
            reports = totals.summing.ask(requests, SelfReported)
        view = observed.MaskedRound(plan, tuple(shares), reports)
        values = observed.observe_all(plan.measures, view, is_last)
        unchanged = tuple(site for site, own in reports.items() if own.unchanged)
        fields: dict[str, Any] = {"model": metrics, "observed": values, "unchanged": unchanged}
        if gradient is not None and reports.keys() == shares.keys():
            claimed = list(values["path-own"].values())
            size = max(np.abs(claimed).sum(), 1e-4)
            fields["unexplained"] = (sum(claimed) + gradient @ step) / size
        return fields

    def _total_scores(self, model: np.ndarray, path: Any = None) -> tuple[Metrics, Any]:
        """With the loss's mean gradient along the `path`, if one is given."""
        assert self._federation.totals is not None
        request = score_request(self._plan, model[None])
        metrics, gradient = self._federation.totals.scores(request, path)
        return {COORDINATOR: metrics}, gradient

    def _utilities(
        self, updates: LocalModels, weights: Sequence[float], selections: np.ndarray
    ) -> np.ndarray:
        scorer = partial(self.scoring.rows, number=updates.number, with_errors=False)
        rows = _score_coalitions(updates, "round", list(updates.local), scorer, selections)
        return np.array(rows)[:, : len(weights)] @ weights

    def _final_errors(self, plan: Plan, state: State) -> dict[str, Any]:
        """Each scorer's standard error, and each measure's group errors as the utility weights them."""
        errors, places = state["errors.previous"], self.scoring.places
        grouped = {scorer: weight for scorer, weight in plan.scorers.items() if plan.groups[scorer]}
        scale, by_measure = np.zeros(len(errors)), {}
        for scorer, weight in grouped.items():
            scale[places[scorer]] = weight
        for name in self._with_intervals if grouped else ():
            sums = state.get(f"sums.{name}", np.zeros((len(plan.sites), len(scale))))
            # Sites too small to form groups are taken to be as noisy, row for row, as the rest.
            sums = sums * scale / np.sqrt(sum(grouped.values()))
            # Independent groups can be merged without changing the variance that they estimate.
            merged = observed.folded(sums, _MOST_ERROR_COLUMNS)
            by_measure[name] = [[float(f"{error:.6g}") for error in row] for row in merged]
        by_scorer = {scorer: float(np.linalg.norm(errors[places[scorer]])) for scorer in grouped}
        return {"row_errors": by_measure, "score_errors": by_scorer}


def play(
    updates: LocalModels,
    game: GameName,
    designer: Designer,
    budget: int,
    ends: np.ndarray,
    scorer: Scorer,
    weights: Sequence[float],
) -> tuple[Design, np.ndarray]:
    """A per-round game's design, and its rows of scores.

    Args:
        ends: The rows of the empty coalition and of the whole.
        weights: Turn the first scores of a row into one value.
    """
    players = updates.players(game)
    design = designer.design(game, players, budget, updates.number)
    evaluate = partial(_score_coalitions, updates, game, players, scorer)
    rows = np.array([*ends, *evaluate(design.masks[2:])])
    if "gtg" not in design.estimators.values():
        return design, rows
    random = stream(designer.seed, "gtg", updates.number)
    return load(_GTG)(design, rows, evaluate, weights, budget, random)


def _score_coalitions(
    updates: LocalModels, game: GameName, players: Sequence[str], scorer: Scorer, masks: np.ndarray
) -> list[np.ndarray]:
    parts = chunks(len(masks), 2 * updates.start.nbytes)
    return [row for part in parts for row in scorer(updates.models(game, masks[part], players))]


def _has_intervals(plan: Plan, name: str) -> bool:
    measure = MEASURES[name]
    if measure.rule == "shapley" and plan.estimator == "gtg":
        return False  # Its truncation adds an error that no interval here would cover.
    return measure.game in plan.evaluations and measure.reduction in LINEAR and plan.freedom > 0


def _empty(
    plan: Plan, game: GameName, past: Sequence[Round], state: State, guessing: np.ndarray
) -> list[float]:
    """The empty coalition's row of scores."""
    if game == "accumulated" or (game != "additive" and plan.baseline == "initial"):
        return [*plan.utilities(past[0].model), *state["errors.initial"]]
    if game == "retraining":
        return [*plan.utilities(plan.chance), *guessing]
    return [*plan.utilities(past[-1].model), *state["errors.previous"]]
