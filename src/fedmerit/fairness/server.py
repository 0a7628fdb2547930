"""The server's requests for fairness: statistics by group, and a round of FedAvg on treated rows.

Counting by group and fair training under secure aggregation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fedmerit.core.limits import chunks
from fedmerit.data.schema import Schema, cell_count
from fedmerit.data.scoring.tasks import Metric
from fedmerit.data.treatment import Treatment
from fedmerit.fairness.gaps import View, views
from fedmerit.fairness.outcomes import Outcome, outcomes_compared
from fedmerit.fairness.queries import Count, CountCensus, TableCensus
from fedmerit.fairness.records import ERROR_SUMS, CountKind, flat
from fedmerit.fairness.settings import FairnessSettings
from fedmerit.federation.averaging import coefficients
from fedmerit.federation.coordinator.connection import require_finite
from fedmerit.federation.coordinator.secure_aggregation import Totals
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import COORDINATOR, Scores, Sums, Trained
from fedmerit.federation.queries.learning import Score, Train
from fedmerit.models.sgd.local_jobs import require_stable
from fedmerit.models.sgd.strategies import average, stepped
from fedmerit.models.training.records import Plan
from fedmerit.models.training.scoring import ModelStack, score_request
from fedmerit.models.training.settings import TrainingSettings
from fedmerit.models.training.trainer import TrainingContext


@dataclass(frozen=True)
class FairnessServer:
    """`initial` is the untrained model, from which retraining starts.

    `rounded` gathers the holders that rounded their held-out counts, each with its largest step, and
    `blurred` and `small` the cells that their total gives inexactly, or leaves out.
    `chosen` is the outcome to count, where a study compares several.
    """

    context: TrainingContext
    fairness: FairnessSettings
    schema: Schema
    initial: np.ndarray
    rounded: dict[str, int] = field(default_factory=dict, kw_only=True)
    blurred: set[int] = field(default_factory=set, kw_only=True)
    small: set[int] = field(default_factory=set, kw_only=True)
    _sizes: dict[tuple[str, int], np.ndarray] = field(default_factory=dict, kw_only=True)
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
        return self._ask_sites(self._training_request(kind, model, shape, treatment))

    def _training_request(
        self,
        kind: CountKind,
        model: np.ndarray,
        shape: tuple[int, ...],
        treatment: Treatment | None,
    ) -> Count:
        return Count(
            kind=kind,
            models=model[None],
            rows="training",
            shape=shape,
            treatment=treatment,
            outcome=self.outcome.value,
        )

    def _ask_sites(self, request: Count) -> dict[str, np.ndarray]:
        # Any other sum by group shows how many rows each label has.
        table = self._training_request("outcomes", self.initial, self.shape("outcomes", 1), None)
        census = self._census(
            dict.fromkeys(self.plan.sites, request if request.kind == "outcomes" else table)
        )
        asked = request.model_copy(update={"must_round": bool(census and census.must_round)})
        replies = self.federation.ask(dict.fromkeys(self.plan.sites, asked), Sums)
        return {site: reply.sums for site, reply in replies.items()}

    def _census(self, tables: Mapping[str, Count]) -> TableCensus | None:
        """None where there is no total of several sites to protect."""
        federation = self.federation
        if self.plan.vertical or federation.rule.is_off or len(tables.keys() - federation.lost) < 2:
            return None
        rows = next(iter(tables.values())).rows, len(federation.lost)
        census = TableCensus.of(federation, tables, CountCensus, self._sizes.get(rows))
        self._sizes[rows] = census.sizes
        return census

    def total(
        self,
        kind: CountKind,
        model: np.ndarray,
        shape: tuple[int, ...],
        treatment: Treatment | None = None,
    ) -> np.ndarray:
        tables = dict.fromkeys(
            self.plan.sites, self._training_request(kind, model, shape, treatment)
        )
        if kind == "outcomes" and (census := self._census(tables)):
            return census.total(tables)
        return np.sum(list(self.by_site(kind, model, shape, treatment).values()), axis=0)

    def training_total(self, model: np.ndarray, treatment: Treatment | None = None) -> np.ndarray:
        return self.total("outcomes", model, self.shape("outcomes", 1), treatment)[0]

    def training_outcomes(
        self, model: np.ndarray, treatment: Treatment | None = None
    ) -> dict[str, np.ndarray]:
        found = self.by_site("outcomes", model, self.shape("outcomes", 1), treatment)
        return {site: own[0] for site, own in found.items()}

    def site_sizes(self) -> dict[str, list[int]]:
        """Training rows by cell. Empty where a site's own counts are protected, or it has none."""
        if self.plan.vertical or self.federation.totals or self.federation.budget:
            return {}
        # A trained model's decisions would cut the groups into smaller cells, which sites withhold.
        tables = self.training_outcomes(self.initial)
        return {site: flat(own.sum(axis=(1, 2))) for site, own in tables.items()}

    def held_out(
        self, kind: CountKind, models: ModelStack, treatment: Treatment | None = None
    ) -> dict[str, np.ndarray]:
        """Outcomes, errors or consistency, over each holder's validation rows.

        Beside the outcomes of several sites, which may be rounded, the coordinator's entry is their total.
        """
        requests = self._held_out_requests(kind, models, treatment)
        census = None if kind == "consistency" else self._held_out_census(requests)
        if census is None or not census.must_round:
            found = self._own_tables(requests)
            is_summed = census is not None and kind == "outcomes"
            return found | (
                {COORDINATOR: np.sum(list(found.values()), axis=0)} if is_summed else {}
            )
        if kind == "errors":
            return {COORDINATOR: self._merged_errors(requests, census)}
        own = {
            s: request.model_copy(update={"must_round": True}) for s, request in requests.items()
        }
        return self._own_tables(own) | {COORDINATOR: self._held_out_total(requests, census)}

    def _held_out_requests(
        self, kind: CountKind, models: ModelStack, treatment: Treatment | None
    ) -> dict[str, Count]:
        return {h: self.held_out_request(kind, models.at(h), treatment) for h in self.plan.chance}

    def _held_out_census(self, requests: Mapping[str, Count]) -> TableCensus | None:
        return self._census(
            {
                site: own.model_copy(update={"shape": self.shape("outcomes", len(own.models))})
                for site, own in requests.items()
            }
        )

    def _own_tables(self, requests: Mapping[str, Count]) -> dict[str, np.ndarray]:
        replies = self.federation.ask(requests, Sums)
        for holder, reply in replies.items():
            self._note_rounding(holder, reply.rounded_to)
        return {holder: reply.sums for holder, reply in replies.items()}

    def _held_out_total(self, requests: Mapping[str, Count], census: TableCensus) -> np.ndarray:
        self.blurred.update(np.flatnonzero(census.cover.groups).tolist())
        self.small.update(census.cover.small)
        self._note_rounding(
            COORDINATOR, self.federation.rule.least * bool(self.blurred or self.small)
        )
        return census.total(requests)

    def _merged_errors(self, requests: Mapping[str, Count], census: TableCensus) -> np.ndarray:
        """A group of a few people counts as the largest, since the overall error would give theirs away."""
        into = {"merged_into": census.merged_groups}
        return self.federation.total(
            {s: own.model_copy(update=into) for s, own in requests.items()}
        )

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
        parts = chunks(len(models), models.shared[0].nbytes)
        return np.concatenate([self._summed_outcomes(models[part], treatment) for part in parts])

    def _summed_outcomes(self, models: ModelStack, treatment: Treatment | None) -> np.ndarray:
        requests = self._held_out_requests("outcomes", models, treatment)
        if census := self._held_out_census(requests):
            return census.total(requests)
        return np.sum(list(self.held_out("outcomes", models, treatment).values()), axis=0)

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
