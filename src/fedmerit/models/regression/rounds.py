"""The columns that the fits beside the reported one must leave out.

Newton's method as an algorithm of the round loop. A round is one step for every coalition.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fedmerit.core.errors import InputError
from fedmerit.federation.averaging import LocalModels
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import Scores
from fedmerit.models.census.polls import Census, own_columns
from fedmerit.models.census.queries import Summed
from fedmerit.models.regression import many_fits
from fedmerit.models.regression.identification import References
from fedmerit.models.regression.inference import Fit, describe_fit
from fedmerit.models.regression.model import Regression
from fedmerit.models.regression.queries import FitAlone, ScoreAlone
from fedmerit.models.regression.solver import NewtonSolver, Withheld
from fedmerit.models.training.records import Alone, Round, State
from fedmerit.models.training.scoring import ModelStack
from fedmerit.models.training.trainer import Trainer, TrainingContext

NO_OWN_SUMS = (
    "needs each site's own sums, and some site has fewer than --min-count people of one class, or "
    "in all"
)


def census_of(
    federation: Federation, model: Regression, rows: str, least: int | None = None
) -> Census:
    within_site = not model.has_intercept or bool(model.design.sites)
    parts = {"training": 1, "both": 2, "folds": model.fits - 1}[rows]
    summed = Summed.model_validate({"rows": rows, "within_site": within_site})
    return Census(
        federation,
        summed,
        parts,
        model.design.width,
        len(model.design.schema.target.classes),
        least,
    )


def own_withheld(federation: Federation, model: Regression) -> tuple[int, ...] | None:
    """None if some site can give no sums of its own."""
    if federation.rule.is_off:
        return ()
    found = own_columns(federation, Summed(rows="folds"), model.design.width)
    return None if found is None else tuple(np.flatnonzero(found).tolist())


def withheld_columns(federation: Federation, model: Regression, has_coalitions: bool) -> Withheld:
    if federation.budget:
        return Withheld()
    own = own_withheld(federation, model) if has_coalitions else None
    if has_coalitions and own is None:
        raise InputError(f"Fitting without some sites {NO_OWN_SUMS}. Start again without that.")
    if model.fits == 1 or own == () or federation.rule.is_off:
        return Withheld(own=own)
    folds = census_of(federation, model, "folds").withheld(model.design)[0]
    return Withheld(tuple(np.flatnonzero(folds).tolist()), own)


class NewtonRounds(Trainer):
    """It stops when every fit has converged, so the study's rounds are only a limit."""

    def __init__(self, context: TrainingContext, model: Regression, references: References) -> None:
        self.context, self.model, self._references = context, model, references
        sites = np.array(list(context.plan.sites), object)
        self._coalitions = [list(sites[mask]) for mask in context.plan.trained_masks]
        self._observer = context.observer(context, [model.size])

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
        return bool(past) and past[-1].summary is not None

    def first_state(self) -> State:
        return self.solver.start()

    def start(self) -> tuple[State, Round]:
        state = self.first_state()
        measured, metrics = self._observer.start(self.model.initial())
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
        updates = LocalModels(number, state["models"][0], {}, self.context.weights)
        models, whole = np.split(after["models"], [len(self._coalitions)])
        after, fields = self._observer.measure(
            after, ModelStack(models), updates, {}, past, is_last, whole if len(whole) else None
        )
        return after, Round(
            number=number,
            attended=tuple(site for site in sites if site not in self.context.federation.lost),
            unchanged=tuple(sorted(idle)),
            summary=fit and fit.model_dump(),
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
        federation, model, scoring = self.context.federation, self.model, self._observer.scoring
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
