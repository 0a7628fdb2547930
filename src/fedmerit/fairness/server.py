"""The server's requests for fairness: sums by group, and a round of FedAvg on treated rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from fedmerit.core.limits import chunks
from fedmerit.data.schema import Schema, cell_count
from fedmerit.data.scoring.tasks import Metric
from fedmerit.data.treatment import Treatment
from fedmerit.fairness.outcomes import Outcome, outcomes_compared
from fedmerit.fairness.queries import Count, CountCensus, CountKind
from fedmerit.fairness.records import View, flat, views
from fedmerit.fairness.settings import FairnessSettings
from fedmerit.fairness.small_cells import TableCensus
from fedmerit.federation.averaging import coefficients
from fedmerit.federation.coordinator.connection import require_finite
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import COORDINATOR, Scores, Sums, Trained
from fedmerit.federation.queries.learning import Score, Train
from fedmerit.models.sgd.rounds import require_stable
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
        return views(self.schema.groupings, self.outcome.favourable)[-1]

    @property
    def sensitive_inputs(self) -> tuple[str, ...]:
        """The sensitive columns that the model reads."""
        read = {feature.key for feature in self.schema.features}
        return tuple(grouping.name for grouping in self.schema.groupings if grouping.key in read)

    def shape(self, kind: CountKind, models: int) -> tuple[int, ...]:
        """Of outcomes, errors or consistency."""
        shapes = {"outcomes": (models, self.cells, 2, 2), "errors": (self.cells, 2, 6)}
        return shapes.get(kind, (2,))

    def by_site(
        self,
        kind: CountKind,
        model: np.ndarray,
        shape: tuple[int, ...],
        treatment: Treatment | None = None,
    ) -> dict[str, np.ndarray]:
        """Over each site's training rows. A study that needs these refuses secure aggregation."""
        assert not self.federation.totals
        request = self._request("training", kind, model[None], treatment, shape)
        # Any other sum by group shows how many rows each label has.
        sizes = self._request("training", "outcomes", self.initial[None])
        table = request if kind == "outcomes" else sizes
        census = self._census(dict.fromkeys(self.plan.sites, table))
        request = request.model_copy(update={"must_round": bool(census and census.must_round)})
        replies = self.federation.ask(dict.fromkeys(self.plan.sites, request), Sums)
        return {site: reply.sums for site, reply in replies.items()}

    def total(
        self,
        kind: CountKind,
        model: np.ndarray,
        shape: tuple[int, ...],
        treatment: Treatment | None = None,
    ) -> np.ndarray:
        """Over all training rows."""
        request = self._request("training", kind, model[None], treatment, shape)
        tables = dict.fromkeys(self.plan.sites, request)
        if kind == "outcomes" and (census := self._census(tables)):
            return census.total(tables)
        if self.federation.totals:
            return self.federation.total(request)
        return np.sum(list(self.by_site(kind, model, shape, treatment).values()), axis=0)

    def training_total(self, model: np.ndarray, treatment: Treatment | None = None) -> np.ndarray:
        return self.total("outcomes", model, self.shape("outcomes", 1), treatment)[0]

    def training_outcomes(self, model: np.ndarray) -> dict[str, np.ndarray]:
        found = self.by_site("outcomes", model, self.shape("outcomes", 1))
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
        if kind == "consistency":
            return {} if self._only_totals else self._own_tables(requests)
        if (census := self._census(requests)) is None:
            if self._only_totals:
                return {COORDINATOR: self.federation.total(requests)}
            return self._own_tables(requests)
        if not (self._only_totals or census.must_round):
            own = self._own_tables(requests)
            return own if kind == "errors" else own | {COORDINATOR: np.sum(list(own.values()), 0)}
        if kind == "errors":
            # A group of a few people counts as the largest, since the overall error would give theirs away.
            merged = _with(requests, merged_into=census.merged_groups)
            return {COORDINATOR: self.federation.total(merged)}
        own = {} if self._only_totals else self._own_tables(_with(requests, must_round=True))
        self.blurred.update(census.cover.blurred)
        self.small.update(census.cover.small)
        if self.blurred or self.small:
            self._note_rounding(COORDINATOR, self.federation.rule.least)
        return own | {COORDINATOR: census.total(requests)}

    def held_out_totals(self, models: ModelStack, treatment: Treatment | None = None) -> np.ndarray:
        """Outcomes by model, cell, label and decision, over all validation rows."""
        totals = []
        for part in chunks(len(models), models.shared[0].nbytes):
            requests = self._held_out_requests("outcomes", models[part], treatment)
            if census := self._census(requests):
                totals.append(census.total(requests))
            else:
                own = self.held_out("outcomes", models[part], treatment)
                totals.append(np.sum(list(own.values()), axis=0))
        return np.concatenate(totals)

    def metrics(self, model: np.ndarray, treatment: Treatment) -> dict[str, dict[Metric, float]]:
        if totals := self.federation.totals:
            return {COORDINATOR: totals.scores(score_request(self.plan, model[None], treatment))[0]}
        requests = {
            holder: Score(models=model[None], metrics=tuple(defined), treatment=treatment)
            for holder, defined in self.plan.chance.items()
        }
        found = {}
        for holder, reply in self.federation.ask(requests, Scores).items():
            require_finite(holder, "the mitigation", reply.metrics.values())
            found[holder] = {metric: float(own[0]) for metric, own in reply.metrics.items()}
        return found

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
        normalisation = self.context.normalisation(step)
        if totals := self.federation.totals:
            assert isinstance(treatment, Treatment)
            request = Train(models=model[None], step=step, treatment=treatment)
            sizes = {site: self.context.weights[site] for site in sites}
            return (model + totals.mean_update(request, sizes, normalisation)[0]).astype(np.float32)
        own = dict.fromkeys(sites, treatment) if isinstance(treatment, Treatment) else treatment
        requests = {s: Train(models=model[None], step=step, treatment=t) for s, t in own.items()}
        replies = self.federation.ask(requests, Trained)
        for site, reply in replies.items():
            finite = bool(np.isfinite(reply.models).all())
            require_stable(self.plan, site, f"fairness round {number}", finite, reply.losses)
        weights = weights or self.context.weights
        trained = np.array([reply.models[0] for reply in replies.values()])
        if normalisation:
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

    @property
    def _only_totals(self) -> bool:
        """Whether secure aggregation hides the figures of those who hold the validation rows."""
        return bool(self.federation.totals) and not self.federation.has_validator

    def _request(
        self,
        rows: Literal["training", "validation"],
        kind: CountKind,
        models: np.ndarray,
        treatment: Treatment | None = None,
        shape: tuple[int, ...] = (),
    ) -> Count:
        shape, outcome = shape or self.shape(kind, len(models)), self.outcome.value
        return Count(
            kind=kind, models=models, rows=rows, shape=shape, treatment=treatment, outcome=outcome
        )

    def _held_out_requests(
        self, kind: CountKind, models: ModelStack, treatment: Treatment | None
    ) -> dict[str, Count]:
        if self._only_totals:
            request = self._request("validation", kind, models.shared, treatment)
            return dict.fromkeys(self.plan.sites, request)
        return {
            h: self._request("validation", kind, models.at(h), treatment) for h in self.plan.chance
        }

    def _census(self, tables: Mapping[str, Count]) -> TableCensus | None:
        """None where there is no total of several sites to protect."""
        federation, first = self.federation, next(iter(tables.values()))
        if self.plan.vertical or federation.rule.is_off or len(tables.keys() - federation.lost) < 2:
            return None
        if first.kind != "outcomes":
            tables = _with(tables, kind="outcomes", shape=self.shape("outcomes", 1))
        rows = first.rows, len(federation.lost)
        census = TableCensus.of(federation, tables, CountCensus, self._sizes.get(rows))
        self._sizes[rows] = census.sizes
        return census

    def _own_tables(self, requests: Mapping[str, Count]) -> dict[str, np.ndarray]:
        replies = self.federation.ask(requests, Sums)
        for holder, reply in replies.items():
            self._note_rounding(holder, reply.rounded_to)
        return {holder: reply.sums for holder, reply in replies.items()}

    def _note_rounding(self, holder: str, step: int) -> None:
        if step:
            self.rounded[holder] = max(step, self.rounded.get(holder, 0))


def _with(requests: Mapping[str, Count], **fields: Any) -> dict[str, Count]:
    return {holder: request.model_copy(update=fields) for holder, request in requests.items()}
