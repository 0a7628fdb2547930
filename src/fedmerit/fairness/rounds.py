"""Mitigating, and retraining with a preprocessing stage changed, as algorithms of the round loop."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmerit.core.errors import DivergedError
from fedmerit.core.registry import load
from fedmerit.data.treatment import Stage, Treatment
from fedmerit.fairness.mitigator import MITIGATED, MitigatedModel, Mitigator, Problem
from fedmerit.fairness.records import MitigationRound, Outcomes, flat
from fedmerit.fairness.server import FairnessServer
from fedmerit.fairness.settings import MITIGATIONS
from fedmerit.models.training.records import Record, State
from fedmerit.models.training.scoring import ModelStack
from fedmerit.models.training.trainer import Algorithm

# Prefixes in the run's state: of the work in progress, and of retrained models until they are audited.
_WORKING, RETRAINED = "mitigation.", "without."

RoundOutput = tuple[State, MitigationRound]


@dataclass(frozen=True)
class FairnessRounds(Algorithm[MitigationRound]):
    """Round 0 counts the attending sites' rows, and later rounds rest on those counts.

    So if the loop goes on without a site, the training starts again with those that are left.
    `stage` is its name in the ledger.
    """

    server: FairnessServer
    shared: np.ndarray
    stage: str

    @abstractmethod
    def advance(self, state: State, number: int, sites: Sequence[str]) -> RoundOutput:
        """From its working state to the next one. The last round returns what the run's state keeps."""

    def owns(self, record: Record) -> bool:
        return isinstance(record, MitigationRound) and record.stage == self.stage

    def is_done(self, state: State, past: Sequence[MitigationRound]) -> bool:
        return bool(past) and past[-1].is_last

    def step(
        self, state: State, past: Sequence[MitigationRound], sites: Sequence[str]
    ) -> RoundOutput:
        number = past[-1].number + 1 if past and past[-1].attended == tuple(sites) else 0
        own = {n.removeprefix(_WORKING): a for n, a in state.items() if n.startswith(_WORKING)}
        rest = {name: array for name, array in state.items() if not name.startswith(_WORKING)}
        own, record = self.advance(own, number, sites)
        prefix = "" if record.is_last else _WORKING
        # The checkpoint's memory layout, so that sums round alike with and without a resume.
        own = {prefix + name: np.ascontiguousarray(array) for name, array in own.items()}
        return rest | own, record.model_copy(update={"attended": tuple(sites)})


class MitigationRounds(FairnessRounds):
    """`stage` names the method. Beside its arrays, the state holds the shared model's outcomes."""

    @cached_property
    def _method(self) -> Mitigator:
        return load(MITIGATIONS[self.stage].code)()

    @property
    def rounds(self) -> int:
        return self._method.rounds(self.server.context)

    def advance(self, state: State, number: int, sites: Sequence[str]) -> RoundOutput:
        server, shared = self.server, self.shared
        if number:
            held_out, total = state.pop("held out"), state.pop("total")
        else:
            held_out = server.held_out_totals(ModelStack(shared[None]))[0]
            total = server.training_total(shared)
        problem = Problem(server, sites, shared, self.rounds, total, held_out)
        if number:
            found, tried = self._method.step(problem, state, number)
        else:
            found, tried = self._method.start(problem), [problem.baseline]
        points = [(evaluation.gap, evaluation.accuracy) for evaluation in tried]
        record = MitigationRound(number=number, stage=self.stage, tried=points)
        if not isinstance(found, MitigatedModel):
            return found | {"held out": held_out, "total": total}, record
        closing = {"aim": problem.aim, "unsteered": problem.unsteered, "figures": found.figures}
        record = MitigationRound.model_validate(dict(record) | closing | {"is_last": True})
        return {MITIGATED: found.model, **found.treatment.tensors}, record


@dataclass(frozen=True)
class StageRetraining(FairnessRounds):
    """Shows a stage's part in the gap (Biswas and Rajan 2021). It leaves no model if none can be trained."""

    without: Stage

    @property
    def rounds(self) -> int:
        return self.server.training.rounds

    def advance(self, state: State, number: int, sites: Sequence[str]) -> RoundOutput:
        found = self._train(state, number, sites) if number else self._start()
        is_last = not found or number == self.rounds
        if is_last:
            found = {f"{RETRAINED}{self.without}.{name}": array for name, array in found.items()}
        return found, MitigationRound(number=number, stage=self.stage, is_last=is_last)

    def outcomes(self, state: State) -> Outcomes | None:
        """Of the retrained model on the validation rows."""
        model, hidden = (state.get(f"{RETRAINED}{self.without}.{n}") for n in ("model", "hidden"))
        if model is None:
            return None
        treatment = Treatment(without=self.without, hidden=hidden)
        return flat(self.server.held_out_totals(ModelStack(model[None]), treatment))

    def _start(self) -> State:
        server, state = self.server, {"model": self.server.initial}
        if self.without == "feature-selection":
            state["hidden"] = self._weaker_columns()
        elif self.without == "sampling":
            sizes = (own.sum((0, 2)) for own in server.training_outcomes(server.initial).values())
            state["rows"] = np.array([2 * own.min() or own.sum() for own in sizes])
        elif self.without == "gap-filling":
            complete = server.by_site("complete", server.initial, (1,))
            state["rows"] = np.concatenate(list(complete.values()))
            return state if state["rows"].any() else {}
        return state

    def _weaker_columns(self) -> np.ndarray:
        """The half of the columns that the shared model's training loss misses least."""
        count, shape = len(self.server.schema.features), (self.server.cells, 2, 3)
        hidden = (Treatment(hidden=own) for own in np.eye(count))
        losses = [self.server.total("scores", self.shared, shape, t)[..., 1].sum() for t in hidden]
        return (np.argsort(np.argsort(losses, stable=True)) < count // 2).astype(float)

    def _train(self, state: State, number: int, sites: Sequence[str]) -> State:
        treatment = Treatment(without=self.without, hidden=state.get("hidden"))
        rows = dict(zip(sites, state["rows"].tolist(), strict=True)) if "rows" in state else None
        try:
            model = self.server.retrain_round(sites, state["model"], number, treatment, rows)
        except DivergedError:
            return {}
        return state | {"model": model}


def stage_retrainings(server: FairnessServer, shared: np.ndarray) -> list[StageRetraining]:
    """One for each stage that applies to these columns."""
    schema = server.schema
    used: dict[Stage, bool] = {
        "gap-filling": any(feature.has_missing for feature in schema.features),
        "scaling": bool(schema.numbers),
        "rare-categories": any(feature.has_rare for feature in schema.categories),
        "sensitive-inputs": bool(server.sensitive_inputs),
        "encoding": any(len(feature.categories) > 2 for feature in schema.categories),
        "sampling": True,
        "feature-selection": len(schema.features) > 1,
    }
    return [StageRetraining(server, shared, f"without {s}", s) for s in used if used[s]]
