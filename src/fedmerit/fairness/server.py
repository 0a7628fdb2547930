"""The server's requests for fairness: statistics by group, and a round of FedAvg on treated rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedmerit.core.chunks import chunks
from fedmerit.data.schema import Schema, cell_count
from fedmerit.fairness.outcomes import Outcome, outcomes_compared
from fedmerit.fairness.settings import FairnessSettings
from fedmerit.fairness.views import View, views
from fedmerit.federation.connection import require_finite
from fedmerit.federation.server import Federation
from fedmerit.ledger.fairness_records import flat
from fedmerit.ledger.records import Plan
from fedmerit.models.averaging import coefficients
from fedmerit.models.treatment import Treatment
from fedmerit.protocol import CountKind, Metric, Scores, Sums, Trained
from fedmerit.protocol.groups import ERROR_SUMS
from fedmerit.queries import Count, Score, Train
from fedmerit.training.context import TrainingContext
from fedmerit.training.local_jobs import require_stable
from fedmerit.training.scoring import ModelStack
from fedmerit.training.settings import TrainingSettings
from fedmerit.training.strategies.fedavg import average, stepped


@dataclass(frozen=True)
class FairnessServer:
    """`initial` is the untrained model, from which retraining starts.

    `rounded` gathers the holders that rounded their held-out counts, each with its largest step.
    `chosen` is the outcome to count, where a study compares several.
    """

    context: TrainingContext
    fairness: FairnessSettings
    schema: Schema
    initial: np.ndarray
    rounded: dict[str, int] = field(default_factory=dict, kw_only=True)
    chosen: Outcome | None = field(default=None, kw_only=True)

    @property
    def outcomes(self) -> list[Outcome]:
        return outcomes_compared(self.schema.target, self.fairness.favourable)

    @property
    def outcome(self) -> Outcome:
        return self.chosen or self.outcomes[0]

    @property
    def federation(self) -> Federation:
        return self.context.federation

    @property
    def plan(self) -> Plan:
        return self.context.plan

    @property
    def training(self) -> TrainingSettings:
        return self.context.training

    @property
    def cells(self) -> int:
        return cell_count(self.schema.groupings)

    @property
    def finest_view(self) -> View:
        """The intersection of all sensitive columns."""
        *_, view = views(self.schema.groupings, self.outcome.favourable)
        return view

    @property
    def sensitive_inputs(self) -> tuple[str, ...]:
        """The sensitive columns that the model reads."""
        read = {feature.key for feature in self.schema.features}
        return tuple(grouping.name for grouping in self.schema.groupings if grouping.key in read)

    def reporters(self, sites: Sequence[str]) -> Sequence[str]:
        """The keys that `by_site` gives when these sites attend."""
        return sites

    def by_site(
        self,
        kind: CountKind,
        model: np.ndarray,
        shape: tuple[int, ...],
        treatment: Treatment | None = None,
    ) -> dict[str, np.ndarray]:
        """Over each site's training rows."""
        request = Count(
            kind=kind,
            models=model[None],
            rows="training",
            shape=shape,
            treatment=treatment,
            outcome=self.outcome.value,
        )
        return self._ask_sites(request)

    def _ask_sites(self, request: Count) -> dict[str, np.ndarray]:
        replies = self.federation.ask(dict.fromkeys(self.plan.sites, request), Sums)
        return {site: reply.sums for site, reply in replies.items()}

    def total(
        self,
        kind: CountKind,
        model: np.ndarray,
        shape: tuple[int, ...],
        treatment: Treatment | None = None,
    ) -> np.ndarray:
        return np.sum(list(self.by_site(kind, model, shape, treatment).values()), axis=0)

    def training_outcomes(
        self, model: np.ndarray, treatment: Treatment | None = None
    ) -> dict[str, np.ndarray]:
        found = self.by_site("outcomes", model, (1, self.cells, 2, 2), treatment)
        return {site: own[0] for site, own in found.items()}

    def site_sizes(self, model: np.ndarray) -> dict[str, list[int]]:
        """Training rows by cell. Empty where a site's own counts are protected, or it has none."""
        if self.plan.vertical or self.federation.totals or self.federation.budget:
            return {}
        return {s: flat(own.sum(axis=(1, 2))) for s, own in self.training_outcomes(model).items()}

    def held_out(
        self, kind: CountKind, models: ModelStack, treatment: Treatment | None = None
    ) -> dict[str, np.ndarray]:
        """Outcomes, errors or consistency, over each holder's validation rows."""
        requests = {
            h: self.held_out_request(kind, models.at(h), treatment) for h in self.plan.chance
        }
        replies = self.federation.ask(requests, Sums)
        for holder, reply in replies.items():
            self._note_rounding(holder, reply.rounded_to)
        return {holder: reply.sums for holder, reply in replies.items()}

    def held_out_request(
        self, kind: CountKind, models: np.ndarray, treatment: Treatment | None
    ) -> Count:
        return Count(
            kind=kind,
            models=models,
            rows="validation",
            shape=self.shape(kind, len(models)),
            treatment=treatment,
            outcome=self.outcome.value,
        )

    def shape(self, kind: CountKind, models: int) -> tuple[int, ...]:
        shapes = {
            "outcomes": (models, self.cells, 2, 2),
            "errors": (self.cells, 2, len(ERROR_SUMS)),
        }
        return shapes.get(kind, (2,))

    def _note_rounding(self, holder: str, step: int) -> None:
        if step:
            self.rounded[holder] = max(step, self.rounded.get(holder, 0))

    def held_out_totals(self, models: ModelStack, treatment: Treatment | None = None) -> np.ndarray:
        """Outcomes by model, cell, label and decision, over all validation rows."""
        parts = (
            np.sum(list(self.held_out("outcomes", models[part], treatment).values()), axis=0)
            for part in chunks(len(models), models.shared[0].nbytes)
        )
        return np.concatenate(list(parts))

    def metrics(self, model: np.ndarray, treatment: Treatment) -> dict[str, dict[Metric, float]]:
        requests = {
            holder: Score(models=model[None], metrics=tuple(defined), treatment=treatment)
            for holder, defined in self.plan.chance.items()
        }
        scores = self.federation.ask(requests, Scores)
        for holder, reply in scores.items():
            require_finite(holder, "the mitigation", reply.metrics.values())
        return {
            h: {m: float(v[0]) for m, v in reply.metrics.items()} for h, reply in scores.items()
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
        """One round of FedAvg, at that place in a schedule of `rounds`."""
        step = self.context.step(number, rounds)
        own = dict.fromkeys(sites, treatment) if isinstance(treatment, Treatment) else treatment
        requests = {s: Train(models=model[None], step=step, treatment=t) for s, t in own.items()}
        replies = self.federation.ask(requests, Trained)
        for site, reply in replies.items():
            finite = bool(np.isfinite(reply.models).all())
            require_stable(self.plan, site, f"fairness round {number}", finite, reply.losses)
        weights = weights or self.context.weights
        trained = np.array([reply.models[0] for reply in replies.values()])
        if normalisation := self.context.normalisation(step):
            factors = coefficients({site: weights[site] for site in replies}, normalisation)
            return stepped(model, trained, np.array(list(factors.values())))
        return average(model, trained, np.array([weights[site] for site in replies]))

    def retrain_round(
        self,
        sites: Sequence[str],
        model: np.ndarray,
        number: int,
        treatment: Treatment,
        rows: Mapping[str, float] | None = None,
    ) -> np.ndarray:
        """On the shared model's own schedule. `rows` are the sites' sizes, if the treatment changes them."""
        weights = rows if self.training.weighting == "size" else None
        return self.train_round(sites, model, number, self.training.rounds, treatment, weights)
