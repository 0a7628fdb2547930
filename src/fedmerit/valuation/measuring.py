"""Measuring one round of a shared model. It reads the round, and never changes it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fedmerit.core import limits
from fedmerit.federation.averaging import LocalModels, path_nodes
from fedmerit.federation.coordinator.secure_aggregation import Totals
from fedmerit.federation.messages import COORDINATOR, SelfReported
from fedmerit.federation.queries.masking import SelfReport
from fedmerit.models.training.records import Design, GameName, GameScores, Plan, Round, State
from fedmerit.models.training.scoring import Metrics, ModelStack, Scoring, score_request
from fedmerit.models.training.trainer import TrainingContext
from fedmerit.valuation.coalitions.designs import Designer, coalition_weights
from fedmerit.valuation.coalitions.games import play, score_coalitions
from fedmerit.valuation.measures import MEASURES, OWN_MEASURES, PER_ROUND_GAMES
from fedmerit.valuation.observed import MaskedRound, OpenRound, RoundView, observe_all, read_signals
from fedmerit.valuation.values import LINEAR

_MOST_ERROR_COLUMNS = 256


class Measuring:
    """Besides "models", it keeps these in the run's state:

    accumulated: Song's coalition models. learned: that measure's network. sketches: the last
    updates in brief. errors.initial and errors.previous: the group errors of those models.
    sums.MEASURE: the group errors of a measure's values so far.
    """

    def __init__(self, context: TrainingContext, layers: list[int]) -> None:
        federation, plan, training = context.federation, context.plan, context.training
        self._federation, self._first_plan = federation, plan
        self._training, self._layers = training, layers
        self.scoring, self._designer = (
            Scoring(federation, plan),
            Designer(plan.measures, plan.estimator, training.seed),
        )
        # GTG's truncation adds an error that no interval here would cover.
        self._with_intervals = [
            name
            for name, measure in ((name, MEASURES[name]) for name in plan.measures)
            if measure.game in plan.evaluations and measure.reduction in LINEAR and plan.freedom > 0
            and not (measure.rule == "shapley" and plan.estimator == "gtg")
        ]  # fmt: skip
        self._errors_each_round = any(MEASURES[name].per_round for name in self._with_intervals)

    @property
    def _plan(self) -> Plan:
        return self._first_plan.without(self._federation.lost)

    def start(self, initial: np.ndarray) -> tuple[State, Metrics]:
        if self._federation.totals:
            return {}, self._total_scores(initial[None])[0]
        metrics, (errors, _) = self.scoring.shared_model(
            ModelStack(initial[None]), 0, with_errors=True
        )
        state = {"errors.initial": errors, "errors.previous": errors}
        if design := self._first_plan.designs.get("accumulated"):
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
        if self._federation.totals:
            observed = observe_all(
                self._first_plan.measures, RoundView(self._first_plan, ()), is_last
            )
            return before, {"model": self._total_scores(models.shared[:1])[0], "observed": observed}
        plan, number, state = self._plan, updates.number, dict(before)
        metrics, (errors, guessing) = self.scoring.shared_model(
            models[:1], number, is_last or self._errors_each_round
        )
        state["errors.previous"] = errors
        fields: dict[str, Any] = {"model": metrics, "games": {}}
        for game, budget in plan.evaluations.items():
            if game in PER_ROUND_GAMES and not updates.players(game):
                continue
            empty = self._empty(game, past, before, guessing)
            ends = np.array([empty, [*plan.utilities(metrics), *errors]])
            wanted = [name for name in self._with_intervals if MEASURES[name].game == game]
            wanted = wanted if is_last or game in PER_ROUND_GAMES else []
            if whole is not None and game == "retraining":
                ends[1] = self.scoring.rows(whole, number, bool(wanted))[0]
            design, rows = self._play(game, budget, ends, state, models, updates, bool(wanted))
            fields["games"][game] = GameScores(
                **dict(design), scores=rows[:, : len(plan.scorers)].tolist()
            )
            for name in wanted:
                sums = plan.split(design.players) @ np.einsum(
                    "nk,kg->ng", coalition_weights(design, name), rows[:, len(plan.scorers) :]
                )
                state[f"sums.{name}"] = before.get(f"sums.{name}", 0) + sums
        # Privacy noise would pass for a random update.
        if updates.local and not plan.noises:
            fields["signals"], state["sketches"] = read_signals(
                updates, list(plan.sites), before.get("sketches")
            )
        fields["observed"] = self._observe(state, models.shared[0], updates, losses, is_last)
        if is_last:
            fields["row_errors"] = self._row_errors(state)
            places = {
                scorer: self.scoring.places[scorer]
                for scorer in plan.scorers
                if plan.groups[scorer]
            }
            fields["score_errors"] = {
                s: float(np.linalg.norm(errors[place])) for s, place in places.items()
            }
        return state, fields

    def measure_total(
        self, start: np.ndarray, step: np.ndarray, shares: Mapping[str, float], is_last: bool
    ) -> dict[str, Any]:
        plan, end = self._first_plan, (start + step).astype(np.float32)
        path = path_nodes(start, step) if "path-own" in plan.measures else None
        metrics, gradient = self._total_scores(end[None], path)
        reports = self._reports(start, end, shares, gradient)
        observed = observe_all(plan.measures, MaskedRound(plan, tuple(shares), reports), is_last)
        unexplained = None
        if gradient is not None and reports.keys() == shares.keys():
            claimed = list(observed["path-own"].values())
            unexplained = (sum(claimed) + gradient @ step) / max(np.abs(claimed).sum(), 1e-4)
        unchanged = tuple(site for site, report in reports.items() if report.unchanged)
        return {
            "model": metrics,
            "observed": observed,
            "unchanged": unchanged,
            "unexplained": unexplained,
        }

    @property
    def _totals(self) -> Totals:
        assert self._federation.totals is not None
        return self._federation.totals

    def _total_scores(
        self, models: np.ndarray, path: Any = None
    ) -> tuple[Metrics, np.ndarray | None]:
        metrics, gradient = self._totals.scores(score_request(self._first_plan, models), path)
        return {COORDINATOR: metrics}, gradient

    def _reports(
        self,
        start: np.ndarray,
        end: np.ndarray,
        shares: Mapping[str, float],
        gradient: np.ndarray | None,
    ) -> dict[str, SelfReported]:
        if not (asked := set(self._first_plan.measures) & set(OWN_MEASURES)):
            return {}
        common: dict[str, Any] = {
            "utility": self._first_plan.utility,
            "measures": sorted(asked - {"path-own"}),
        }
        requests = {
            site: SelfReport(
                models=np.stack([start, end]), share=share, gradient=gradient, **common
            )
            for site, share in shares.items()
        }
        return self._totals.summing.ask(requests, SelfReported)

    def _empty(
        self, game: GameName, past: Sequence[Round], state: State, guessing: np.ndarray
    ) -> list[float]:
        if game == "accumulated" or (game != "additive" and self._plan.baseline == "initial"):
            return [*self._plan.utilities(past[0].model), *state["errors.initial"]]
        if game == "retraining":
            return [*self._plan.utilities(self._plan.chance), *guessing]
        return [*self._plan.utilities(past[-1].model), *state["errors.previous"]]

    def _play(
        self,
        game: GameName,
        budget: int,
        ends: np.ndarray,
        state: State,
        models: ModelStack,
        updates: LocalModels,
        with_errors: bool,
    ) -> tuple[Design, np.ndarray]:
        scorer = partial(self.scoring.rows, number=updates.number, with_errors=with_errors)
        if game in PER_ROUND_GAMES:
            weights = np.pad(
                list(self._plan.scorers.values()), (0, ends.shape[1] - len(self._plan.scorers))
            )
            return play(updates, game, self._designer, budget, ends, scorer, weights)
        design, stack = self._plan.designs[game], models[1:]
        if game == "accumulated":
            steps = updates.models("round", design.masks[2:], design.players) - updates.start
            state["accumulated"] = state["accumulated"] + steps
            stack = ModelStack(state["accumulated"])
        parts = limits.chunks(len(stack), updates.start.nbytes)
        return design, np.concatenate([ends, *(scorer(stack[part]) for part in parts)])

    def _observe(
        self,
        state: State,
        model: np.ndarray,
        updates: LocalModels,
        losses: Mapping[str, float],
        is_last: bool,
    ) -> dict[str, dict[str, float]]:
        plan = self._plan
        view = OpenRound(
            plan=plan,
            trained=tuple(updates.local),
            federation=self._federation,
            updates=updates,
            model=model,
            losses=losses,
            layers=self._layers,
            state=state,
            utilities=partial(self._utilities, updates),
            seed=self._training.seed,
        )
        unplayed = (name for name in plan.measures if MEASURES[name].game not in plan.evaluations)
        return observe_all(unplayed, view, is_last)

    def _utilities(self, updates: LocalModels, selections: np.ndarray) -> np.ndarray:
        scorer = partial(self.scoring.rows, number=updates.number, with_errors=False)
        rows, weights = (
            score_coalitions(updates, "round", selections, list(updates.local), scorer),
            list(self._plan.scorers.values()),
        )
        return np.array(rows)[:, : len(weights)] @ weights

    def _row_errors(self, state: State) -> dict[str, list[list[float]]]:
        """Each measure's group errors, weighted as the utility weights their scorers."""
        plan, scale = self._plan, np.zeros(len(state["errors.previous"]))
        for scorer, weight in plan.scorers.items():
            scale[self.scoring.places[scorer]] = weight
        # Sites too small to form groups are taken to be as noisy, row for row, as the rest.
        covered = sum(weight for scorer, weight in plan.scorers.items() if plan.groups[scorer])
        found = {}
        for name in self._with_intervals if covered else ():
            errors = (
                state.get(f"sums.{name}", np.zeros((len(plan.sites), len(scale))))
                * scale
                / np.sqrt(covered)
            )
            # Independent groups can be merged without changing the variance that they estimate.
            width = min(errors.shape[1], _MOST_ERROR_COLUMNS)
            merged = (
                np.pad(errors, ((0, 0), (0, -errors.shape[1] % width)))
                .reshape(len(errors), -1, width)
                .sum(axis=1)
            )
            found[name] = [[float(f"{error:.6g}") for error in row] for row in merged]
        return found
