"""Counting by group and fair training under secure aggregation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedmerit.fairness.server import FairnessServer
from fedmerit.federation.secure_aggregation import Totals
from fedmerit.models.treatment import Treatment
from fedmerit.protocol import COORDINATOR, CountKind, Metric
from fedmerit.queries import Count, Train
from fedmerit.training.scoring import ModelStack
from fedmerit.training.secure import score_request


@dataclass(frozen=True)
class SecureFairnessServer(FairnessServer):
    totals: Totals

    def reporters(self, sites: Sequence[str]) -> Sequence[str]:
        return [COORDINATOR]

    def _ask_sites(self, request: Count) -> dict[str, np.ndarray]:
        return {COORDINATOR: self.federation.total(request)}

    def held_out(
        self, kind: CountKind, models: ModelStack, treatment: Treatment | None = None
    ) -> dict[str, np.ndarray]:
        if self.federation.has_validator:
            return super().held_out(kind, models, treatment)
        if kind == "consistency":
            return {}  # It is one site's own figure.
        return self._ask_sites(self.held_out_request(kind, models.shared, treatment))

    def metrics(self, model: np.ndarray, treatment: Treatment) -> dict[str, dict[Metric, float]]:
        return {
            COORDINATOR: self.totals.scores(score_request(self.plan, model[None], treatment))[0]
        }

    def train_round(
        self,
        sites: Sequence[str],
        model: np.ndarray,
        number: int,
        rounds: int,
        treatment: Treatment | Mapping[str, Treatment],
        weights: Mapping[str, float] | None = None,
    ) -> np.ndarray:
        assert isinstance(treatment, Treatment)
        step = self.context.step(number, rounds)
        request = Train(models=model[None], step=step, treatment=treatment)
        sizes = {site: self.context.weights[site] for site in sites}
        update, _ = self.totals.mean_update(request, sizes, self.context.normalisation(step))
        return (model + update).astype(np.float32)
