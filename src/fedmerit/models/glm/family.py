"""Generalised linear models (Nelder and Wedderburn 1972): exact, or from noised sums."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.options import Need, Options, needing
from fedmerit.core.registry import setting
from fedmerit.core.text import Data
from fedmerit.data.schema import RARE, Schema, TaskName
from fedmerit.federation.model import Model, ModelSpec
from fedmerit.models.export.portable import Layers
from fedmerit.models.family import Factory, Setup
from fedmerit.models.glm.mixed import MixedFitter
from fedmerit.models.glm.model import Binomial, Gaussian, Glm, Multinomial, Poisson
from fedmerit.models.glm.noised_rounds import NoisedRounds
from fedmerit.models.likelihood import Likelihood
from fedmerit.models.regression.family import (
    BY_NEWTON,
    OPTIONS,
    PENALTY,
    Finding,
    RegressionFamily,
    with_status,
)
from fedmerit.models.regression.final.fit import Final
from fedmerit.models.regression.final.fitter import Fitter
from fedmerit.models.regression.model import Regression
from fedmerit.models.regression.records import Fit
from fedmerit.models.regression.rounds import NewtonRounds
from fedmerit.models.stored import SITE_INTERCEPTS, StoredSchema
from fedmerit.models.training.records import State
from fedmerit.models.training.trainer import Trainer, TrainingContext

_MODELS: dict[str, type[Glm]] = {
    own.name: own for own in (Binomial, Multinomial, Gaussian, Poisson)
}
# The first model of a task is its default.
_TASKS: dict[str, TaskName] = {
    "binomial": "binary",
    "multinomial": "multiclass",
    "gaussian": "regression",
    "poisson": "regression",
}
_FEW_SITES = 5
# The chord method needs so many coalitions to pay, and keeps every site's sums in memory.
_FEWEST_COALITIONS, _MOST_BYTES = 64, 2**28
_CAUTIONS = {
    "too-noisy": "At this --epsilon, the noise hides {names}: too few rows have that level or its "
    "reference, other columns nearly determine it, or the model has too many terms. Merge rare "
    "levels in the files, name a common --reference, {leave_out}, or raise --epsilon.",
    "not-converged:noised": "The estimates of {names} were still moving in the last round, so none is "
    "given. Raise --rounds. If that does not help, the columns predict some rows' outcome perfectly.",
    "cut-residuals": "About {cut:.1%} of the labels lie so far from the fit that --epsilon cut their "
    "residuals off. The coefficients then describe typical rows, and can differ from the exact "
    "fit's by more than their intervals. Transform a skewed label in the files.",
    "merged-levels:noised": f"In {{names}}, levels too rare to name under --epsilon share the term {RARE}.",
    "few-sites": "The deviation between sites rests on {sites} of them. With under "
    f"{_FEW_SITES} it is poorly known, and the intervals of the intercept and of anything that is constant "
    "within a site are too narrow. --site-effects fixed assumes less.",
}


class GlmRounds(NewtonRounds[Glm]):
    def advance(self, state: State) -> tuple[State, set[str], bool]:
        """Scoring many coalitions costs more than fitting them, so one round takes all their steps."""
        sums = len(self.coalitions[0]) * self.model.fits * Likelihood.length(self.model.parameters)
        are_few = len(self.solver.coalitions) < _FEWEST_COALITIONS
        if are_few or self.federation.totals or 8 * sums > _MOST_BYTES:
            return super().advance(state)
        # Imported on use, since it loads the compiler.
        from fedmerit.models.glm.chords import fit_all

        return *fit_all(self.solver, state, self.rounds), True


class GlmFamily(RegressionFamily):
    queries = (
        *RegressionFamily.queries,
        "fedmerit.models.glm.mixed",
        "fedmerit.models.glm.bounded_sums",
    )
    cautions: ClassVar = RegressionFamily.cautions | _CAUTIONS
    problems: ClassVar = RegressionFamily.problems | {
        "unsettled": "not converged",
        "too-noisy": "hidden by the privacy noise",
    }

    def spec(self, spec: ModelSpec, options: Options, sites: Sequence[str]) -> ModelSpec:
        own = {
            "family": "poisson" if options.method_settings.get("family") == "poisson" else None,
            "sites": tuple(sites) if options.option("site_effects") == "fixed" else (),
        }
        return spec.model_copy(update=own)

    def build(self, spec: ModelSpec, schema: Schema, factory: Factory | None) -> Model:
        of_task = [name for name, task in _TASKS.items() if task == schema.target.task]
        if not of_task:
            raise InputError("A glm cannot fit times to an event. Remove --time.")
        return _MODELS[spec.family or of_task[0]](spec, schema)

    def prepare(self, setup: Setup) -> None:
        if (
            setup.options.option("site_effects") == "random"
            and setup.stored.table.target.task == "multiclass"
        ):
            raise InputError(
                "--site-effects random is for a number or two classes. Name the event with --positive, or "
                "use --site-effects fixed."
            )
        super().prepare(setup)

    def fitter(self, options: Options) -> type[Fitter]:
        return MixedFitter if options.option("site_effects") == "random" else Fitter

    def delivered(
        self, context: TrainingContext, model: Glm, final: Final
    ) -> tuple[np.ndarray, State, Fit]:
        if not (known := final.estimate.intercepts):
            return super().delivered(context, model, final)
        own = [known[site][0] if site in known else 0 for site in context.plan.sites]
        return final.delivered, {SITE_INTERCEPTS: np.array(own, float)}, final.fit

    def trainer(self, context: TrainingContext, model: Glm) -> Trainer:
        return (NoisedRounds if context.federation.budget else GlmRounds)(context, model)

    def add_results(
        self, results: dict[str, Any], delivered: Data, judged: Data, rounds: int
    ) -> None:
        super().add_results(results, delivered, judged, rounds)
        if noise := delivered.get("noise"):
            results["fit"]["noise"] = dict(noise)

    def findings(self, fit: Fit, settings: Data) -> Iterator[Finding]:
        yield from with_status(fit, "too-noisy", "too-noisy")
        yield from with_status(fit, "unsettled", "not-converged:noised")
        if fit.noise and fit.noise["cut"]:
            yield "cut-residuals", fit.noise
        for key, values in super().findings(fit, settings):
            yield f"{key}:noised" if fit.noise and key == "merged-levels" else key, values
        if fit.random_effects and (count := len(fit.random_effects.sites)) < _FEW_SITES:
            yield "few-sites", {"sites": count}

    def heading(self, results: Data) -> str:
        return f"{_MODELS[results['fit']['family']].title} regression"

    def basis(self, results: Data) -> str:
        if "noise" not in (fit := results["fit"]):
            return super().basis(results)
        return f"about {fit['rows']:,} {fit['noise']['unit']}, from noised sums"

    def notes(self, results: Data) -> Iterator[str]:
        fit, label = results["fit"], results["label"]
        if "noise" in fit:
            yield "Standard errors include the privacy noise. Rows with unusual inputs weigh less."
            yield "A missing input counts as its column's mean, or as a level."
            if results["validation"] != "coordinator":
                yield "The held-out rows are not in this fit."
        else:
            yield from super().notes(results)
        if fit["family"] == Multinomial.name:
            yield f"Each class is compared with {quoted(fit['references'][label])}."
        if baseline := _MODELS[fit["family"]].baseline:
            zero = "every number and the offset" if fit.get("offsets") else "every number"
            yield f"The intercept shows the {baseline} at the reference levels, with {zero} at zero."

    def portable(
        self, model: Regression, vector: np.ndarray, stored: StoredSchema, site: str | None
    ) -> Layers:
        largest = model.largest_predictor if isinstance(model, Poisson) else None
        return replace(super().portable(model, vector, stored, site), largest_log=largest)


GLM = GlmFamily(
    "Generalised linear model",
    "The exact pooled logistic, linear, multinomial or Poisson regression, with standard errors.",
    "Nelder and Wedderburn 1972",
    {
        "family": setting(
            None,
            "binomial, multinomial, gaussian or poisson. Default: that of the task.",
            Literal[tuple(_TASKS)],
        ),
        "penalty": PENALTY,
    },
    options=(*OPTIONS, "site_effects"),
    tasks={"family": _TASKS},
    defaults={"rounds": 50},
    needs=needing(Need.HORIZONTAL, Need.SERVER),
    rules_out=BY_NEWTON,
)
