"""Newton's method as an algorithm of the round loop. A round is one step for every coalition."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fedmerit.contribution.games import RoundUpdates
from fedmerit.contribution.observed import RoundView, observe_all
from fedmerit.ledger.fit_records import Fit
from fedmerit.ledger.records import Alone, Round, State
from fedmerit.models.glm import Glm
from fedmerit.protocol import COORDINATOR, Scores
from fedmerit.queries.regression import FitAlone, ScoreAlone
from fedmerit.training.context import TrainingContext
from fedmerit.training.measuring import Measuring
from fedmerit.training.newton import many_fits
from fedmerit.training.newton.identification import References
from fedmerit.training.newton.inference import describe_fit
from fedmerit.training.newton.solver import NewtonSolver, Withheld
from fedmerit.training.newton.withholding import withheld_columns
from fedmerit.training.scoring import ModelStack
from fedmerit.training.trainer import Trainer


class NewtonRounds(Trainer):
    """It stops when every fit has converged, so the study's rounds are only a limit."""

    def __init__(self, context: TrainingContext, model: Glm, references: References) -> None:
        self.context, self.model, self._references = context, model, references
        sites = np.array(list(context.plan.sites), object)
        self._coalitions = [list(sites[mask]) for mask in context.plan.trained_masks]
        self._measuring = Measuring(context, [model.size])

    @cached_property
    def solver(self) -> NewtonSolver:
        """Where the coalitions leave columns out, a last fit does so with every site, for comparison."""
        federation = self.context.federation
        withheld = withheld_columns(federation, self.model, len(self._coalitions) > 1)
        return NewtonSolver(
            federation,
            self.model,
            self._coalitions + self._coalitions[:1] * bool(withheld.own),
            self.context.settings["penalty"],
            self._references.columns,
            withheld,
        )

    def is_done(self, state: State, past: Sequence[Round]) -> bool:
        return bool(past) and past[-1].fit is not None

    def first_state(self) -> State:
        return self.solver.start()

    def start(self) -> tuple[State, Round]:
        state = self.first_state()
        if self.context.federation.totals:
            return state, Round(number=0, **self._securely_scored(state))
        measured, metrics = self._measuring.start(self.model.initial())
        return measured | state, Round(number=0, model=metrics)

    def train_round(
        self, state: State, past: Sequence[Round], sites: Sequence[str]
    ) -> tuple[State, Round]:
        if not np.array_equal(
            state.get("newton.withheld", Withheld().signature), self.solver.withheld.signature
        ):
            # Fits on other columns are no start, as after a resume without a site.
            state = {
                name: own for name, own in state.items() if not name.startswith("newton.")
            } | self.solver.start()
        # Scoring many coalitions costs more than fitting them, so one round takes all their steps.
        is_many, number = many_fits.are_many(self.solver), len(past)
        after, idle = (
            many_fits.fit_all(self.solver, state, self.rounds)
            if is_many
            else self.solver.step(state)
        )
        is_last = is_many or number == self.rounds or self.solver.is_done(after)
        lost = len(self.context.federation.lost)
        ending = self.conclude(after) if is_last else None
        if len(self.context.federation.lost) != lost and self.solver.is_done(after):
            # A site left just now, so the next rounds must fit without it.
            after, is_last = self.solver.step(after)[0], number == self.rounds
            ending = self.conclude(after) if is_last else None
        after, fit = ending or (after, None)
        return self.recorded(state, after, past, sites, fit, idle)

    def recorded(
        self,
        state: State,
        after: State,
        past: Sequence[Round],
        sites: Sequence[str],
        fit: Fit | None,
        idle: set[str],
    ) -> tuple[State, Round]:
        """The step from `state` to `after`, scored and measured. The last one has a `fit`."""
        number, is_last = len(past), fit is not None
        if self.context.federation.totals:
            view = RoundView(self.context.plan, trained=())
            observed = observe_all(view.plan.measures, view, is_last)
            fields = self._securely_scored(after) | {"observed": observed}
        else:
            updates = RoundUpdates(number, state["models"][0], {}, self.context.weights)
            models, whole = np.split(after["models"], [len(self._coalitions)])
            after, fields = self._measuring.measure(
                after, ModelStack(models), updates, {}, past, is_last, whole if len(whole) else None
            )
        return after, Round(
            number=number,
            attended=tuple(site for site in sites if site not in self.context.federation.lost),
            unchanged=tuple(sorted(idle)),
            fit=fit,
            **fields,
        )

    def conclude(self, state: State) -> tuple[State, Fit]:
        """The final state, and what the fit found."""
        by_person = self.context.plan.settings.get("person")
        scores = self.solver.person_scores(state) if by_person else None
        return state, describe_fit(self.solver, state, self._references, scores)

    def alone(self, state: State) -> Alone:
        lost = self.context.federation.lost
        plan = self.context.plan.without(lost)
        wanted = [s for s in plan.sites if plan.scorer_of(s) in plan.scorers and s not in lost]
        federation, model, scoring = self.context.federation, self.model, self._measuring.scoring
        penalties = NewtonSolver(
            federation, model, [], self.context.settings["penalty"], {}
        ).penalties(False)
        if not federation.has_validator:
            asked = {
                s: ScoreAlone(
                    penalties=penalties,
                    shared=state["models"][0],
                    metric=plan.utility,
                    groups=plan.groups[s],
                )
                for s in wanted
            }
            return scoring.compared(
                federation.ask(asked, Scores), {site: [site] for site in wanted}
            )
        query = FitAlone(
            penalties=penalties, free_parameters=model.free_parameters, shape=(1 + model.size,)
        )
        own = {
            s: sums[1:]
            for s, sums in federation.sums(dict.fromkeys(wanted, query)).items()
            if sums[0]
        }
        return scoring.alone(own, state["models"][0], {})

    def coalition_models(self, state: State) -> ModelStack | None:
        is_tracked = "retraining" in self.context.plan.designs
        return ModelStack(state["models"][: len(self._coalitions)]) if is_tracked else None

    def tensors(self, state: State) -> dict[str, np.ndarray]:
        return self.model.tensors(state["models"][0])

    def _securely_scored(self, state: State) -> dict[str, Any]:
        from fedmerit.training.secure import score_request

        plan, totals = self.context.plan, self.context.federation.totals
        assert totals is not None
        metrics, _ = totals.scores(score_request(plan, state["models"][:1]))
        return {"model": {COORDINATOR: metrics}}
