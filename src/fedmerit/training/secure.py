"""Rounds under secure aggregation, and the measures that sites can work out for themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmerit.contribution.measures import OWN_MEASURES
from fedmerit.contribution.observed import MaskedRound, observe_all
from fedmerit.core.quadrature import path_nodes
from fedmerit.federation.secure_aggregation import Totals
from fedmerit.ledger.records import Plan, Round, State
from fedmerit.models.interface import Model, StepModifiers
from fedmerit.models.treatment import Treatment
from fedmerit.protocol import COORDINATOR, SelfReported
from fedmerit.queries import Score, SelfReport, Train
from fedmerit.training.context import TrainingContext
from fedmerit.training.trainer import Trainer


@dataclass(frozen=True)
class SecureRounds(Trainer):
    context: TrainingContext
    totals: Totals
    model: Model

    @property
    def plan(self) -> Plan:
        return self.context.plan

    def start(self) -> tuple[State, Round]:
        models = self.model.initial()[None]
        metrics, _ = self.totals.scores(score_request(self.plan, models))
        return {"models": models}, Round(number=0, model={COORDINATOR: metrics})

    def train_round(
        self, state: State, past: Sequence[Round], sites: Sequence[str]
    ) -> tuple[State, Round]:
        context, plan, start, number = self.context, self.plan, state["models"], len(past)
        proximal = np.array([context.settings.get("mu", 0)], np.float32)
        modifiers = (
            StepModifiers(
                rate_scales=np.ones(1, np.float32), proximal_weights=proximal, anchors=start
            )
            if proximal
            else None
        )
        request = Train(models=start, step=context.step(number), modifiers=modifiers)
        step, shares = self.totals.mean_update(
            request, context.weights, context.normalisation(request.step)
        )
        models = (start + step).astype(np.float32)
        path = path_nodes(start[0], step) if "path-own" in plan.measures else None
        metrics, gradient = self.totals.scores(score_request(plan, models), path)
        reports = self._reports(start[0], models[0], shares, gradient)
        view, is_last = MaskedRound(plan, tuple(shares), reports), number == context.training.rounds
        observed = observe_all(plan.measures, view, is_last)
        unexplained = None
        if gradient is not None and reports.keys() == shares.keys():
            claimed = list(observed["path-own"].values())
            unexplained = (sum(claimed) + gradient @ step) / max(np.abs(claimed).sum(), 1e-4)
        return {"models": models}, Round(
            number=number,
            attended=tuple(shares),
            unchanged=tuple(site for site, report in reports.items() if report.unchanged),
            model={COORDINATOR: metrics},
            observed=observed,
            unexplained=unexplained,
        )

    def tensors(self, state: State) -> dict[str, np.ndarray]:
        return self.model.tensors(state["models"][0])

    def _reports(
        self,
        start: np.ndarray,
        end: np.ndarray,
        shares: Mapping[str, float],
        gradient: np.ndarray | None,
    ) -> dict[str, SelfReported]:
        if not (asked := set(self.plan.measures) & set(OWN_MEASURES)):
            return {}
        common: dict[str, Any] = {
            "utility": self.plan.utility,
            "measures": sorted(asked - {"path-own"}),
        }
        requests = {
            site: SelfReport(
                models=np.stack([start, end]), share=share, gradient=gradient, **common
            )
            for site, share in shares.items()
        }
        return self.totals.summing.ask(requests, SelfReported)


def score_request(plan: Plan, models: np.ndarray, treatment: Treatment | None = None) -> Score:
    return Score(models=models, metrics=tuple(plan.chance[COORDINATOR]), treatment=treatment)
