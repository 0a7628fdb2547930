"""Leaving harmful sites out, as an analysis: train again without them, and deliver the better model."""

import math
from collections.abc import Sequence
from functools import partial
from threading import Event
from typing import Any, ClassVar

import numpy as np

from fedmerit.analysis import Analysis, Session
from fedmerit.core.options import Need
from fedmerit.core.registry import Settings
from fedmerit.core.text import Data
from fedmerit.data.scoring.tasks import TASKS, Metric
from fedmerit.models.family import TooFewCasesError
from fedmerit.models.stored import model_vector
from fedmerit.models.training.records import (
    Alone,
    LeftOut,
    Plan,
    Record,
    Round,
    State,
    first_of,
    of_kind,
    own_rounds,
)
from fedmerit.models.training.scoring import ModelStack, Scoring
from fedmerit.models.training.trainer import Trainer
from fedmerit.runs.harmful import results as described
from fedmerit.validation.further import FurtherRounds, train_again
from fedmerit.valuation.aumann_shapley import results as by_rows
from fedmerit.valuation.flags import Evidence, clear_harms, free_riders
from fedmerit.valuation.values import margin, value_sites

_FEWEST_LEFT = 2


class _Without(Trainer):
    """The finished training without the harmful sites, in the place of the run's `own`."""

    def __init__(self, rounds: FurtherRounds, own: Trainer) -> None:
        self._trainer, self._state, self._own = rounds.trainer, rounds.own_state, own
        self.context = rounds.trainer.context

    def start(self) -> tuple[State, Round]:
        return self._trainer.start()

    def train_round(
        self, state: State, past: Sequence[Round], sites: Sequence[str]
    ) -> tuple[State, Round]:
        return self._trainer.train_round(state, past, sites)

    def tensors(self, state: State) -> dict[str, np.ndarray]:
        return self._trainer.tensors(self._state(state))

    def alone(self, state: State) -> Alone:
        return self._trainer.alone(self._state(state))

    def refit_settings(self, state: State) -> Settings:
        return self._trainer.refit_settings(self._state(state))

    def pooled(self, state: State, abandoned: Event) -> np.ndarray | None:
        return self._own.pooled(state, abandoned)

    def coalition_models(self, state: State) -> ModelStack | None:
        return self._own.coalition_models(state)


class HarmfulAnalysis(Analysis):
    records = (LeftOut,)
    sections: ClassVar = {25: "fedmerit/runs/harmful/left_out.html"}

    def after_training(self, run: Session) -> None:
        loop = run.loop
        if run.is_trial or run.options.option("harmful") == "keep":
            return
        if (record := first_of(loop.records, LeftOut)) is None:
            suspects, metric = _suspects(run)
            if not suspects:
                return
            loop.commit(record := _decided(run, suspects, metric))
        if record.sites:
            run.other_models[described.FOLDER] = run.tensors
            run.trainer = _Without(_trained(run, record.sites), run.trainer)
            run.tensors = loop.attempt(partial(run.trainer.tensors, loop.state))

    def add_results(self, results: dict[str, Any], plan: Plan, records: Sequence[Record]) -> None:
        if record := first_of(records, LeftOut):
            described.add_results(results, plan, records, record)

    def files(self, results: Data) -> dict[str, bytes]:
        return described.files(results)


HARMFUL = HarmfulAnalysis()


def _suspects(run: Session) -> tuple[tuple[str, ...], Metric]:
    """With the metric that judges them.

    Rows that fit too well are judged by the task's score, since cleaner labels than the others' would
    also raise the loss on theirs.
    """
    plan, records = run.plan, run.loop.records
    rows, played = by_rows.read(plan, records), [r for r in of_kind(records, Round) if r.number]
    loo = value_sites("loo", plan, played) if "loo" in plan.measures else None
    harms = clear_harms(plan, loo, rows.findings.evidence() if rows else Evidence())
    little, too_well = (
        (rows.findings.earning_little, rows.findings.fitting_too_well) if rows else ([], [])
    )
    # A site that sends nothing changes no model.
    idle = {site for site, _, _ in free_riders(plan, own_rounds(records)[1:]) if site not in harms}
    metric: Metric = "loss"
    if not (found := {*little, *harms} - {*too_well} - idle - run.federation.lost):
        found, metric = (
            {*too_well} - run.federation.lost,
            TASKS[run.stored.table.target.task].metrics[0],
        )
    return tuple(sorted(found)), metric


def _obstacle(run: Session, suspects: Sequence[str]) -> str:
    plan = run.plan
    for need in (Need.SHARED_MODEL, Need.SERVER, Need.FURTHER_MODELS, Need.COALITION_MODELS):
        for choice in (choice for choice in run.choices if need in choice.rules_out):
            return f"{choice.name} {choice.rules_out[need]}"
    if run.options.option("fair"):
        return "the mitigation is fitted on every site"
    rest = plan.sites.keys() - {*suspects} - run.federation.lost
    has_judges = run.federation.has_validator or rest & plan.scorers.keys()
    if len(rest) < _FEWEST_LEFT or not has_judges:
        return f"under {_FEWEST_LEFT} sites would be left to train and score"
    return ""


def _trained(run: Session, suspects: tuple[str, ...]) -> FurtherRounds:
    return train_again(run, "without-harmful", run.stored, left_out=suspects)


def _decided(run: Session, suspects: tuple[str, ...], metric: Metric) -> LeftOut:
    if obstacle := _obstacle(run, suspects):
        return LeftOut(suspects=suspects, obstacle=obstacle)
    try:
        rounds = _trained(run, suspects)
    except TooFewCasesError as error:
        return LeftOut(suspects=suspects, obstacle=str(error))
    tensors = rounds.trainer.tensors(rounds.own_state(run.loop.state)), run.tensors
    models = np.stack([model_vector(run.model, own) for own in tensors])
    lead, reach = run.loop.attempt(partial(_lead, run, models, suspects, metric))
    sites = suspects if lead > reach > 0 else ()
    return LeftOut(suspects=suspects, sites=sites, metric=metric, lead=lead, margin=reach)


def _lead(
    run: Session, models: np.ndarray, suspects: Sequence[str], metric: Metric
) -> tuple[float, float]:
    """Of the first model over the second on the others' held-out rows, and its margin, if it has one."""
    others = run.plan.without({*suspects, *run.federation.lost})
    rows = {s: count for s, count in others.validation_rows.items() if metric in others.chance[s]}
    if not any(others.groups[site] for site in rows):
        return 0, 0
    weights = {site: count / sum(rows.values()) for site, count in rows.items()}
    plan = others.model_copy(update={"utility": metric, "scorers": weights})
    scoring = Scoring(run.federation, plan)
    leads, errors = np.split(np.subtract(*scoring.rows(models, 0, True)), [len(weights)])
    error = math.hypot(*(w * np.linalg.norm(errors[scoring.places[s]]) for s, w in weights.items()))
    return float(leads @ [*weights.values()]), float(margin(error, plan.freedom))
