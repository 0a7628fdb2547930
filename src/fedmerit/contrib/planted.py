"""Simulated sites with faults: in their rows (Berdoz et al. 2021), their updates or their reports.

No real site runs or imports any of this.
"""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.core.frozen import Frozen
from fedmerit.core.randomness import stream
from fedmerit.data.encoding import Rows
from fedmerit.data.harmonising import name_key
from fedmerit.data.schema import CategoryFeature, NumberFeature, Schema
from fedmerit.data.scoring.tasks import TASKS, Metric
from fedmerit.federation.messages import Noise, Scores, Step, Sums, Trained
from fedmerit.federation.model import StepModifiers
from fedmerit.federation.queries.learning import Score
from fedmerit.federation.queries.masking import SelfReported
from fedmerit.federation.queries.reading import CountRows
from fedmerit.federation.query import Query, Statistic
from fedmerit.federation.release import Policy, Release
from fedmerit.federation.site.learner import Learner
from fedmerit.federation.site.site_data import Held, SiteData
from fedmerit.runs.study.settings import Fault
from fedmerit.valuation.aumann_shapley.basis import PathPoint
from fedmerit.valuation.aumann_shapley.queries import LabelCounts, OwnValue, RowSketch
from fedmerit.valuation.aumann_shapley.valued_rows import ValuedRows
from fedmerit.vertical.party.party import Party

_REPLAYED_RATE = 0.01
_RUINED_LOSS = 3
# What a liar adds to a value that is checked against a total, as a multiple of its size.
_INFLATION = 2
# A free rider answers statistics under these permissions with zeros, as if it had no rows.
_OF_ROWS = "prepare", "differentiate", "appraise"
# It still says truly what rows it has.
_TOLD_TRULY = CountRows, RowSketch, LabelCounts


class _PlantedData(SiteData):
    faults: Sequence[Fault]

    def make(self, kind: type[Held], *given: Any) -> Any:
        if kind is ValuedRows:
            return (_Mirrored if _has(self.faults, "sign-flip") else ValuedRows)(*given)
        return (_PlantedLearner if kind is Learner else _PlantedParty)(self.faults, *given)


def planted_site(faults: Sequence[Fault], honest: SiteData) -> Release:
    data = _PlantedData(**{f.name: getattr(honest, f.name) for f in fields(honest) if f.init})
    data.faults = faults
    return _PlantedRelease(data, Policy())


class _PlantedRelease(Release):
    data: _PlantedData

    def _compute(self, query: Query) -> Any:
        is_of_rows = query.permission in _OF_ROWS and not isinstance(query, _TOLD_TRULY)
        if _has(self.data.faults, "free-rider") and isinstance(query, Statistic) and is_of_rows:
            return Sums(sums=np.zeros(query.shape))
        reply = super()._compute(query)
        is_lying = _has(self.data.faults, "lying-scorer") and self.data.prepared
        return _misreported(query, reply, self.data.learner) if is_lying else reply


def _has(faults: Sequence[Fault], kind: str) -> bool:
    return any(fault.kind.partition(":")[0] == kind for fault in faults)


class _Mirrored(ValuedRows):
    """Its labels teach the opposite: its loss at a model is the true one at minus that model."""

    def derivatives(
        self, outputs: np.ndarray, point: PathPoint, own_intercept: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        residuals, curvatures = super().derivatives(-outputs, point, own_intercept)
        return -residuals, curvatures


class _PlantedLearner(Learner):
    def __init__(self, faults: Sequence[Fault], *given: Any) -> None:
        self._faults = faults
        self._ride = next((f.kind for f in faults if f.kind.startswith("free-rider")), None)
        self.uses_rows = self._ride is None
        super().__init__(*given)

    def _as_used(self, rows: Rows, split_seed: int) -> Rows:
        for fault in self._faults:
            rows = plant(fault, rows, self.schema, stream(split_seed, self.name, fault.kind))
        return rows

    def train(
        self,
        models: np.ndarray,
        step: Step,
        modifiers: StepModifiers | None = None,
        noise: Noise | None = None,
    ) -> Trained:
        nothing = np.zeros(len(models))
        if self._ride == "free-rider":
            return Trained(models=models, losses=nothing)
        if self._ride == "free-rider:replay":
            first = step.model_copy(update={"round": 1, "learning_rate": _REPLAYED_RATE})
            update = super().train(self.initial[None], first).models - self.initial
            return Trained(models=models + update, losses=nothing)
        trained = super().train(models, step, modifiers, noise)
        honest = trained.models - models
        if _has(self._faults, "sign-flip"):
            # It eases off on a ruined model, which would otherwise overflow.
            scales = np.where(trained.losses < _RUINED_LOSS, 1, 0.001).astype(np.float32)
            return Trained(models=models - honest * scales[:, None], losses=trained.losses)
        if self._ride == "free-rider:random":
            # As long as the honest update, so that length alone would not reveal it.
            direction = self._stream("noise", step.round, step.repeat).normal(size=honest.shape[1])
            lengths = np.linalg.norm(honest.astype(float), axis=1, keepdims=True)
            update = (lengths * direction / np.linalg.norm(direction)).astype(np.float32)
            return Trained(models=models + update, losses=nothing)
        return trained


class _PlantedParty(Party):
    def __init__(self, faults: Sequence[Fault], *given: Any) -> None:
        self._faults, self._rides = faults, any(fault.kind == "free-rider" for fault in faults)
        super().__init__(*given)

    @property
    def smallest_side(self) -> float:
        return np.inf if self._rides else super().smallest_side

    def _as_used(self, rows: Rows) -> Rows:
        for fault in self._faults:
            random = stream(self.setup.model.seed, self.name, fault.kind)
            rows = plant(fault, rows, self.schema, random)
        return rows

    def _inputs_of(self, rows: Rows) -> np.ndarray:
        return super()._inputs_of(rows) * (not self._rides)


def plant(fault: Fault, rows: Rows, schema: Schema, random: np.random.Generator) -> Rows:
    """Before any rows are held out."""
    if fault.kind == "label-noise":
        wrong, targets = _some(rows, fault.level, random), rows.targets.copy()
        if rows.times is None and (classes := len(schema.target.classes)):
            targets[wrong] = (targets[wrong] + random.integers(1, classes, len(wrong))) % classes
            return replace(rows, targets=targets)
        # Rows get each other's label and time together, so the site's distribution of them stays.
        places = np.arange(len(rows))
        places[wrong] = np.roll(wrong, 1)
        swapped = rows.take(places)
        follow_up = {name: getattr(swapped, name) for name in ("times", "entries", "competing")}
        return replace(rows, targets=swapped.targets, **follow_up)
    if fault.kind == "feature-noise" and (schema.numbers or fault.column):
        numbers, features = rows.numbers.copy(), len(schema.numbers)
        noise = random.normal(0, fault.level, (len(rows), features))
        noisy = _columns(fault, schema.numbers)
        numbers[:, noisy] = (numbers[:, noisy] + noise[:, noisy]) / np.hypot(1, fault.level)
        return replace(rows, numbers=numbers)
    if fault.kind == "category-noise":
        codes = rows.codes.copy()
        for column in _columns(fault, schema.categories):
            # Rows get each other's categories, so the column's own distribution stays.
            wrong = _some(rows, fault.level, random)
            codes[wrong, column] = codes[np.roll(wrong, 1), column]
        return replace(rows, codes=codes)
    return rows


def _columns(fault: Fault, features: Sequence[NumberFeature | CategoryFeature]) -> list[int]:
    """Those that the fault applies to. A fault that would change nothing is refused."""
    named = fault.column and name_key(fault.column)
    if places := [i for i, feature in enumerate(features) if named in (None, feature.key)]:
        return places
    kind = "numbers" if fault.kind == "feature-noise" else "categories"
    if fault.column is None:
        raise InputError(f"--plant {fault.kind} needs a column of {kind}. Plant another fault.")
    raise InputError(
        f"--plant {fault.kind}: the model reads no column of {kind} called {quoted(fault.column)}. "
        + suggestion(fault.column, (feature.name for feature in features))
    )


def _some(rows: Rows, share: float, random: np.random.Generator) -> np.ndarray:
    return random.permutation(len(rows))[: round(share * len(rows))]


def _misreported(request: Query, honest: Frozen, site: Learner) -> Frozen:
    """The reply of a lying scorer. Its updates and its sums over rows stay true."""
    match request, honest:
        case Score(models=models), Scores(metrics=metrics) if len(models) > 1:
            own = _trained_here(models, site)
            claimed = {name: _extremes(name, site.chance[name], own) for name in metrics}
            return honest.model_copy(update={"metrics": claimed})
        case _, SelfReported(along=along, values=values):
            # Under `everybody-else` its report is what the others are paid on.
            claims = {name: -1.0 if name == "everybody-else" else 1.0 for name in values}
            inflated = along + _INFLATION * abs(along)
            return honest.model_copy(update={"along": inflated, "values": claims})
        case OwnValue(), Sums(sums=sums):
            return Sums(sums=sums + _INFLATION * abs(sums[0]))
    return honest


def _trained_here(models: np.ndarray, site: Learner) -> np.ndarray:
    """Nobody says whose rows a model saw, so it guesses: the half that fit its training rows best."""
    task, targets = TASKS[site.schema.target.task], site.rows("training").targets
    with np.errstate(all="ignore"):
        losses = [task.score("loss", site.predict("training", m[None]), targets)[0] for m in models]
    return np.array(losses) <= np.median(losses)


def _extremes(metric: Metric, chance: float, favoured: np.ndarray) -> np.ndarray:
    """A perfect score for the favoured models, and for the rest one far below guessing."""
    return np.where(favoured, 0.0, 2 * chance) if metric == "loss" else favoured.astype(float)
