"""Training again after the run's own training, on other rows or sites, in the same loop and ledger."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fedmerit.analysis import Session, Tensors
from fedmerit.models.stored import StoredSchema
from fedmerit.models.training.records import Record, Round, State, of_kind
from fedmerit.models.training.trainer import Algorithm, Trainer
from fedmerit.validation.records import FurtherRound, Stage

_TITLES = {
    "leave-site-out": "Without each site",
    "refit": "Refit on every row",
    "without-harmful": "Without the harmful sites",
}
_UNMEASURED: dict[str, Any] = {
    "measures": (),
    "evaluations": {},
    "designs": {},
    "owners": {},
    "basis": None,
}
# The trainer's own records, as lines of JSON in the state. They would be noise in the ledger.
_PAST = "past"


@dataclass(frozen=True)
class FurtherRounds(Algorithm[FurtherRound]):
    """The trainer's state lies in the run's, under the stage's name."""

    stage: Stage
    trainer: Trainer

    @property
    def rounds(self) -> int:
        return self.trainer.rounds

    def owns(self, record: Record) -> bool:
        return isinstance(record, FurtherRound) and record.stage == self.stage

    def is_done(self, state: State, past: Sequence[FurtherRound]) -> bool:
        return bool(past) and past[-1].is_last

    def step(
        self, state: State, past: Sequence[FurtherRound], sites: Sequence[str]
    ) -> tuple[State, FurtherRound]:
        own, prefix = self.own_state(state), f"{self.stage}."
        lines = own.pop(_PAST, np.zeros(0, np.uint8)).tobytes().splitlines()
        earlier = [Round.model_validate_json(line) for line in lines]
        own, record = self.trainer.step(own, earlier, sites)
        is_last = self.trainer.is_done(own, [*earlier, record])
        # No later round reads these, and they grow with the number of sites.
        line = record.model_dump_json(exclude={"signals", "models_trained", "attended"}).encode()
        own = own | {_PAST: np.frombuffer(b"\n".join([*lines, line]), np.uint8)}
        rest = {name: array for name, array in state.items() if not name.startswith(prefix)}
        # The checkpoint's memory layout, so that sums round alike with and without a resume.
        state = rest | {prefix + name: np.ascontiguousarray(array) for name, array in own.items()}
        return state, FurtherRound(
            number=record.number,
            stage=self.stage,
            is_last=is_last,
            summary=record.summary,
            model=record.model if self.stage == "without-harmful" else {},
        )

    def own_state(self, state: State) -> State:
        prefix = f"{self.stage}."
        return {n.removeprefix(prefix): array for n, array in state.items() if n.startswith(prefix)}


def train_again(run: Session, stage: Stage, stored: StoredSchema, **changes: Any) -> FurtherRounds:
    """By the run's plan with these `changes`, and without its measures."""
    context = replace(run.trainer.context, plan=run.plan.model_copy(update=_UNMEASURED | changes))
    if stage == "refit":
        kept = run.trainer.refit_settings(run.loop.state)
        context = replace(context, settings={**context.settings, **kept})
    rounds = FurtherRounds(stage, run.make_trainer(stored, context))
    run.loop.run(rounds, _TITLES[stage], context.training.participation, context.training.seed)
    return rounds


def finished(
    run: Session,
    stage: Stage,
    judged: Tensors,
    left_out: tuple[str, ...],
    beside: Callable[[], None] = lambda: None,
) -> Tensors:
    """The family's own last fit, as one step of the ledger. The work `beside` it is saved first."""
    loop, federation, prefix = run.loop, run.federation, f"{stage}."
    if not any(own.stage == stage for own in of_kind(loop.records, FurtherRound)):
        loop.status("Fitting the model that is delivered.")
        context = replace(
            run.trainer.context, plan=run.plan.model_copy(update={"left_out": left_out})
        )
        lost, finish = None, partial(run.family.finish, context, run.model, judged)
        # A secure sum goes on without a site by itself, and all sums must be of the same rows.
        while lost != federation.lost:
            lost = set(federation.lost)
            _, (tensors, summary) = loop.attempt(partial(federation.together, beside, finish))
        own = {"summary": summary.model_dump(mode="json"), "lost": tuple(sorted(federation.lost))}
        state = loop.state | {
            prefix + name: np.ascontiguousarray(one) for name, one in tensors.items()
        }
        loop.commit(FurtherRound(number=1, stage=stage, is_last=True, **own), state)
    return judged | {
        n.removeprefix(prefix): own for n, own in loop.state.items() if n.startswith(prefix)
    }
