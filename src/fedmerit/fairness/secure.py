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
        tables = dict.fromkeys(self.plan.sites, request)
        census = self._census(tables) if request.kind == "outcomes" else None
        return {COORDINATOR: census.total(tables) if census else self.federation.total(request)}

    def _held_out_requests(
        self, kind: CountKind, models: ModelStack, treatment: Treatment | None
    ) -> dict[str, Count]:
        holders = [COORDINATOR] if self.federation.has_validator else self.plan.sites
        return dict.fromkeys(holders, self.held_out_request(kind, models.shared, treatment))

    def held_out(
        self, kind: CountKind, models: ModelStack, treatment: Treatment | None = None
    ) -> dict[str, np.ndarray]:
        if self.federation.has_validator:
            return super().held_out(kind, models, treatment)
        if kind == "consistency":
            return {}  # It is one site's own figure.
        requests = self._held_out_requests(kind, models, treatment)
        if (census := self._held_out_census(requests)) is None:
            return {COORDINATOR: self.federation.total(requests)}
        total = self._merged_errors if kind == "errors" else self._held_out_total
        return {COORDINATOR: total(requests, census)}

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
