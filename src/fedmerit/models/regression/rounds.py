"""Newton's method as an algorithm of the round loop. A round is one step for every coalition."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from fedmerit.core.errors import InputError
from fedmerit.federation.messages import Scores
from fedmerit.models.regression.final import firth
from fedmerit.models.regression.inference import asked_references, describe_fit, is_separated
from fedmerit.models.regression.model import Regression
from fedmerit.models.regression.narrowing import (
    NO_OWN_SUMS,
    census_of,
    fits_every_row,
    own_withheld,
    withheld_apart,
)
from fedmerit.models.regression.queries import FitAlone, ScoreAlone
from fedmerit.models.regression.records import Fit
from fedmerit.models.regression.solver import LEAST_PENALTY, NewtonSolver, Withheld
from fedmerit.models.summed import SummedRounds
from fedmerit.models.training.next_round import NextRound
from fedmerit.models.training.records import Alone, Round, State
from fedmerit.models.training.trainer import TrainingContext

Fitted = TypeVar("Fitted", bound=Regression)
# In the state: the columns that a site's own model must lack, to be compared with the shared one.
_LACKING = "newton.lacking"


def _own(state: State) -> State:
    """The solver's part."""
    return {n: own for n, own in state.items() if n == "models" or n.startswith("newton.")}


class NewtonRounds(SummedRounds[Fitted]):
    """It stops when every fit has converged."""

    def __init__(self, context: TrainingContext, model: Fitted) -> None:
        super().__init__(context, model)
        self.references = asked_references(model.design, context.options)
        self.penalty = context.settings["penalty"]
        self._next = NextRound(self.federation, lambda state, *_: self.advance(state))

    @cached_property
    def solver(self) -> NewtonSolver:
        """Where the coalitions leave columns out, a last fit does so with every site, for comparison."""
        withheld, bases = self._withheld(), self.references.columns
        coalitions = [*self.coalitions, self.coalitions[0]] if withheld.own else self.coalitions
        return NewtonSolver(self.federation, self.model, coalitions, self.penalty, bases, withheld)

    def first_state(self) -> State:
        return self.solver.start()

    def models(self, state: State) -> np.ndarray:
        return state["models"]

    def train_round(
        self, state: State, past: Sequence[Round], sites: Sequence[str]
    ) -> tuple[State, Round]:
        solver, is_limit = self.solver, len(past) == self.rounds
        if not np.array_equal(state["newton.withheld"], solver.withheld.signature):
            # Fits on other columns are no start, as after a resume without a site.
            others = {name: own for name, own in state.items() if not name.startswith("newton.")}
            state = others | solver.start()
        after, idle, is_last = self._next.done(_own(state), len(past), ())
        after = state | after
        lost = len(self.federation.lost)
        ending = self.conclude(after) if is_last or is_limit else None
        if len(self.federation.lost) != lost and solver.is_done(after):
            # A site left just now, so the next rounds must fit without it.
            after = solver.step(after)[0]
            ending = self.conclude(after) if is_limit else None
        after, fit = ending or (after, None)
        record = partial(self.recorded, state["models"][0], after, past, sites, fit, idle)
        return record() if ending else self._next.beside(record, _own(after), len(past) + 1, ())

    def advance(self, state: State) -> tuple[State, set[str], bool]:
        """The next state, the sites whose sums covered no row, and whether the fitting is over."""
        state, idle = self.solver.step(state)
        return state, idle, self.solver.is_done(state)

    def conclude(self, state: State) -> tuple[State, Fit]:
        """The final state, and what the fit found."""
        merged, design = self.solver.withheld.merged, self.model.design
        found = self.solver.estimate(state)
        fit = describe_fit(self.model, found, self.references, merged)
        if is_separated(self.model, found, self.references, merged):
            state, fit = self._by_firth(state, fit)
        lacking = self.solver.withheld.from_folds
        own = {"models": design.unmerged(state["models"], merged), _LACKING: np.array(lacking, int)}
        return state | own, fit.model_copy(update={"unscored": design.left_out(lacking)})

    def _by_firth(self, state: State, fit: Fit) -> tuple[State, Fit]:
        """The other coalitions keep their small ridge, so the earlier fit stays to be compared with them."""
        models, count = state["models"], len(self.coalitions)
        vector, ridge = firth.judged_fits(self.solver, state)
        whole = models[count:] if len(models) > count else models[:1]
        models = np.vstack([vector, models[1:count], whole])
        return state | {"models": models}, fit.model_copy(update={"firth": True, "ridge": ridge})

    def alone(self, state: State) -> Alone:
        model, plan, scoring = self.model, self.context.plan, self.observer.scoring
        penalties, shared = model.penalties(self.penalty, LEAST_PENALTY), state["models"][0]
        if not self.federation.has_validator:
            ask = partial(ScoreAlone, penalties=penalties, shared=shared, metric=plan.utility)
            lacking = np.asarray(state.get(_LACKING, ())).tolist()
            asked = {s: ask(groups=plan.groups[s], withheld=lacking) for s in self.scored_sites()}
            return scoring.compared(self.federation.ask(asked, Scores), {s: [s] for s in asked})
        query = FitAlone(
            penalties=penalties, free_parameters=model.free_parameters, shape=(1 + model.size,)
        )
        replies = self.federation.sums(dict.fromkeys(self.scored_sites(), query))
        return scoring.alone({s: sums[1:] for s, sums in replies.items() if sums[0]}, shared, {})

    def _withheld(self) -> Withheld:
        federation, model, own = self.federation, self.model, None
        if len(self.coalitions) > 1 and (own := own_withheld(federation, model)) is None:
            raise InputError(f"Fitting without some sites {NO_OWN_SUMS}. Start again without that.")
        if federation.rule.is_off:
            return Withheld(own=own)
        sides = (
            fits_every_row(self.context.options)
            and model.fits == 1
            and not federation.has_validator
        )
        if (left_out := self.context.plan.left_out) or sides:
            groups = self.present(left_out), self.present(self.coalitions[0])
            apart = withheld_apart(federation, model, groups, "both" if sides else "training")
            return replace(apart, own=own)
        if model.fits == 1 or own == ():
            return Withheld(own=own)
        folds = census_of(federation, model, "folds").withheld(model.design)[0]
        return Withheld(tuple(np.flatnonzero(folds).tolist()), own)
