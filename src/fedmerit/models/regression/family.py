"""What the families have in common that are fitted by Newton's method, with what they tell the user."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, cast

import numpy as np

from fedmerit.core.errors import InputError, Notice, listed, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import Need, Options
from fedmerit.core.registry import setting
from fedmerit.core.text import Data, say
from fedmerit.data.harmonising import category_key, name_key
from fedmerit.data.schema import MISSING, RARE
from fedmerit.federation.coordinator.server import Federation
from fedmerit.models.export.portable import Affine, Layers
from fedmerit.models.family import Setup
from fedmerit.models.regression import captions, coefficients
from fedmerit.models.regression.final.fit import Final, final_fit
from fedmerit.models.regression.final.fitter import Fitter
from fedmerit.models.regression.final.imputing import MOST_PARAMETERS, is_small
from fedmerit.models.regression.final.subgroups import subgroup_levels
from fedmerit.models.regression.inference import asked_references
from fedmerit.models.regression.model import Regression
from fedmerit.models.regression.narrowing import (
    NO_OWN_SUMS,
    census_of,
    fits_every_row,
    narrow,
    own_withheld,
)
from fedmerit.models.regression.paper import Words, paper_files
from fedmerit.models.regression.records import Fit
from fedmerit.models.regression.terms import add_terms
from fedmerit.models.settings import ModelSettings
from fedmerit.models.stored import StoredSchema
from fedmerit.models.summed import SummedFamily
from fedmerit.models.training.records import State
from fedmerit.models.training.trainer import TrainingContext

PENALTY = setting(0, "A ridge penalty on the standardised coefficients; 1 is mild.")
BY_NEWTON = {Need.TREES: "has none"} | dict.fromkeys(
    (Need.LOCAL_SGD, Need.SITE_UPDATES, Need.AVERAGED_UPDATES),
    "is fitted by Newton's method on summed statistics",
)
OPTIONS = ("reference", "formula", "by", "weights", "impute", "cluster")
# Below these, cluster-robust standard errors come out too small: in all, and behind one term.
_FEW_PEOPLE, _FEW_BEHIND_TERM, _FEW_SITES = 50, 10, 20
# Above these shares: of a variance that comes from imputation, and of the rows that have an indicator.
_MOSTLY_IMPUTED, _MANY_MISSING = 0.5, 0.05
# What the table says of a term, by its status.
_PROBLEMS = {
    "estimated": "",
    "penalty-dependent": "depends on the penalty",
    "aliased": "aliased",
    "separated": "not estimable: separation",
    "no-rows": "no rows",
    "not-converged": "not converged",
    "merged": "too rare for this fit",
}
SEPARATION_REMEDY = (
    "Merge that level with another in the files, {leave_out}, or give --set penalty=1 for finite "
    "estimates. If it is the reference level, choose another --reference.{saved}"
)
# A key is a caution's kind and, after a colon, which case of it.
_CAUTIONS = {
    "not-converged": "The fit had not converged after {rounds} rounds, so no coefficient is given. "
    "Raise --rounds, or give --set penalty=1.",
    "separation": "Separation: {names} cannot be estimated, since the columns predict some rows' "
    "outcome perfectly, as when all rows of a level share it. " + SEPARATION_REMEDY,
    "unscored": "The cross-validated scores are of fits without {names}, since some fold has too few "
    "people (--min-count) behind its sums. The saved model has every term, and can score quite otherwise. "
    "A --validation file can score it.",
    "aliased": "Aliased: {names} has no estimate, since it follows exactly from {partners}, whose "
    "coefficients now include its effect. Either {leave_out}, or give --set penalty=1.",
    "aliased:missing": "Aliased: {names} has no estimate, since it follows exactly from {partners}, "
    "whose coefficients now include its effect. These missing values lie in the same rows, which does "
    "no harm to the other terms.",
    "aliased:constant": "Aliased: {names} has no estimate, since it has one value in all the rows "
    "fitted. Either {leave_out}, or give --set penalty=1.",
    "merged-inputs": "Without the harmful sites, the fit has no term for {names}: too few people "
    "(--min-count) stand behind each, at those sites or at the rest, and the two fits together would show "
    "them. Such a level counts as its column's commonest.",
    "empty-level": "No fitted row has {names}, so there is no estimate for it.",
    "other-reference": "No fitted row has {asked}, so the reference is {used}.",
    "merged-levels": "In {names}, levels with under {min_count} rows at every site share the term "
    f"{RARE}. A lower --min-count gives each its own.",
    "penalised": "The penalty of {penalty:g} shrinks the coefficients toward zero, so their confidence "
    "intervals and p-values are approximate.",
    "penalty-dependent": "The figures of {names} depend heavily on the penalty: another one gives "
    "another estimate or interval. Do not report these as findings.",
    "few-clusters": f"The fit rests on {{people}} people. With under {_FEW_PEOPLE}, cluster-robust "
    "standard errors tend to be too small.",
    "few-clusters:term": f"Under {_FEW_BEHIND_TERM} people stand on one side of {{names}}, so the "
    "cluster-robust standard error can be far too small. Do not report these as findings.",
    "few-clusters:sites": "The standard errors rest on {sites} sites. With under "
    f"{_FEW_SITES}, intervals can be too narrow even by Student's t, most of all if sites differ in size.",
    "mostly-imputed": "Over half of the variance of {names} comes from the missing values, so these figures "
    "rest on the imputation's assumptions. Raise --impute to steady them, or {leave_out}.",
    "not-imputed": "The missing values of {names} are not imputed, as {why}. Each counts as the mean or a "
    "level of its own, which can bias the coefficients.",
    "no-subgroup": "--by has no fit for {names}: too few people (--min-count), or cases, would stand behind "
    "its sums or behind those of the remaining rows.",
}

# A caution's key, and the values for its sentence.
Finding = tuple[str, dict[str, Any]]


class RegressionFamily(SummedFamily):
    permission, clips, usual_steps = "differentiate", "extreme", 10
    traits: ClassVar[tuple[str, ...]] = ("regression",)
    queries: ClassVar[tuple[str, ...]] = tuple(
        f"fedmerit.models.regression.{name}"
        for name in (
            "terms",
            "queries",
            "final.queries",
            "final.baseline",
            "final.subgroups",
            "final.firth",
        )
    )
    method = "be fitted by Newton's method, until convergence"
    sections: ClassVar = {
        20: "fedmerit/models/regression/coefficients.html",
        22: "fedmerit/models/regression/paper.html",
    }
    problems: ClassVar[dict[str, str]] = _PROBLEMS
    cautions: ClassVar[dict[str, str]] = _CAUTIONS

    def prepare(self, setup: Setup) -> None:
        # A mistyped reference is named as such, before merging can take its level away.
        asked_references(cast(Regression, setup.model).design, setup.options)
        asked_references(narrow(setup, self.build).design, setup.options)
        add_terms(setup, self.build)
        model = cast(Regression, setup.model)
        if by := setup.options.option("by"):
            subgroup_levels(model.design.schema, by)
        if setup.options.option("impute") and not is_small(model):
            raise InputError(
                f"--impute takes up to {MOST_PARAMETERS} parameters, and this model has "
                f"{model.parameters:,}. Use fewer columns with --keep or --drop."
            )

    def finishes(self, options: Options) -> bool:
        return options.option("epsilon") is None

    def finish(
        self, context: TrainingContext, model: Regression, judged: Mapping[str, np.ndarray]
    ) -> tuple[State, Frozen]:
        final = final_fit(
            context, model, self.fitter(context.options), judged["coefficients"].ravel()
        )
        fit, tensors, summary = self.delivered(context, model, final)
        tensors["coefficients"] = fit.reshape(model.shape)
        return tensors if fits_every_row(context.options) else {}, summary

    def fitter(self, options: Options) -> type[Fitter]:
        return Fitter

    def delivered(
        self, context: TrainingContext, model: Any, final: Final
    ) -> tuple[np.ndarray, State, Fit]:
        """The coefficients to store, any further tensors, and the summary."""
        return final.delivered, {}, final.fit

    def coalition_limits(self, setup: Setup) -> tuple[str, str]:
        model = cast(Regression, setup.model)
        if not (withheld := own_withheld(setup.federation, model)):
            return NO_OWN_SUMS if withheld is None else "", ""
        return "", (
            f"the regression is fitted without {listed(model.design.left_out(withheld), 6)}: at some site, "
            "too few people (--min-count) would stand behind its own sums. Such a level counts as its "
            "column's commonest. The delivered model has them all."
        )

    def unsafe_columns(self, federation: Federation, model: Regression) -> np.ndarray | None:
        if federation.rule.is_off:
            return None
        # A total over all rows, less the fit's over the training rows, is the held-out people's.
        few = census_of(federation, model, "both").few(model.design.number_columns)[0]
        return np.delete(few, range(1, 1 + len(model.design.sites)))

    def add_results(
        self, results: dict[str, Any], delivered: Data, judged: Data, rounds: int
    ) -> None:
        own = {**delivered, "unscored": judged.get("unscored", ())}
        fit = coefficients.with_shown_terms(Fit.model_validate(own))
        results |= coefficients.results_of(fit)
        results["settings"]["rounds"] = rounds
        if fit.imputation and fit.imputation.imputed and "missing" in results:
            results["missing"]["handling"] = "imputed"
        findings = self.findings(fit, results["settings"])
        results["warnings"][:0] = [self.warning(*own, results["settings"]) for own in findings]

    def findings(self, fit: Fit, settings: Data) -> Iterator[Finding]:
        yield from with_status(fit, "not-converged", "not-converged")
        saved = " Firth's penalty keeps the saved model finite." if fit.firth else ""
        for key, values in with_status(fit, "separated", "separation"):
            yield key, values | {"saved": saved}
        if fit.unscored:
            yield "unscored", {"names": listed(fit.unscored, 6), "caution": fit.firth}
        yield from _aliased(fit)
        yield from with_status(fit, "no-rows", "empty-level")
        yield from with_status(fit, "merged", "merged-inputs")
        levels = {name_key(column): level for column, level in fit.references.items()}
        asked = ModelSettings(reference=settings["reference"], formula=settings.get("formula"))
        for column, level in asked.references.items():
            used = quoted(found := levels.get(name_key(column), level))
            if category_key(found) != category_key(level):
                yield (
                    "other-reference",
                    {"column": column, "asked": quoted(f"{column}={level}"), "used": used},
                )
        if merged := sorted({term.column for term in fit.terms if term.level == RARE}):
            yield "merged-levels", {"names": listed(merged, 6)}
        if fit.penalty:
            yield "penalised", {"penalty": fit.penalty}
        yield from with_status(fit, "penalty-dependent", "penalty-dependent")
        thin = [t.name for t in fit.terms if t.people is not None and t.people < _FEW_BEHIND_TERM]
        if fit.people and fit.people < _FEW_PEOPLE:
            yield "few-clusters", {"people": fit.people}
        elif thin:
            yield "few-clusters:term", {"names": listed(thin, 8)}
        if fit.sites and fit.sites < _FEW_SITES:
            yield "few-clusters:sites", {"sites": fit.sites}
        if lost := [
            term.name for term in fit.terms if (term.lost or 0) > _MOSTLY_IMPUTED and term.group
        ]:
            yield "mostly-imputed", {"names": listed(lost, 8)}
        kept = fit.imputation.kept if fit.imputation and settings.get("impute") != 0 else {}
        if many := [name for name, rows in kept.items() if rows > _MANY_MISSING * fit.rows]:
            yield (
                "not-imputed",
                {"names": listed(many, 6), "why": captions.why_not_imputed(settings, fit)},
            )
        if fit.subgroups and fit.subgroups.unfitted:
            yield "no-subgroup", {"names": listed(fit.subgroups.unfitted, 8)}

    def warning(self, key: str, values: Mapping[str, Any], settings: Data) -> dict[str, Any]:
        """As the results hold it. Its sentence may also name any of the study's settings."""
        way = "leave a column out with --drop"
        # --drop is refused for a column that --keep names.
        way = "take a column out of --keep" if settings["keep"] else way
        way = "take a term out of --formula" if settings.get("formula") else way
        detail = self.cautions[key].format_map({**settings, **values, "leave_out": way})
        kind, column = key.split(":")[0], values.get("column")
        caution = values.get("caution", True)
        return Notice(kind=kind, detail=detail, column=column, caution=caution).model_dump()

    @abstractmethod
    def heading(self, results: Data) -> str:
        """Such as "Logistic regression"."""

    def basis(self, results: Data) -> str:
        """Completes "Logistic regression on"."""
        fit = results["fit"]
        is_imputed = (fit.get("imputation") or {}).get("imputed")
        return (
            f"{fit['rows']:,} rows{'' if is_imputed else ', equal to the fit on those rows pooled'}"
        )

    def notes(self, results: Data) -> Iterator[str]:
        """What a reader must know before quoting the table."""
        yield from captions.of_the_rows(results)
        yield from captions.of_missing_values(results)
        yield from captions.of_the_errors(results)
        yield from captions.of_the_saved_model(results)

    def methods(self, results: Data) -> Iterator[str]:
        """What the paper's methods say beside the `notes`."""
        yield from ()

    def table(self, results: Data, labels: Data | None = None) -> dict[str, Any]:
        return coefficients.coefficient_table(results, self.problems, labels)

    def show(self, results: Data) -> None:
        say(
            f"{self.heading(results)} {coefficients.of_outcome(results)}, on {results['fit']['rows']:,} rows:"
        )
        coefficients.show_coefficients(self.table(results))
        if notes := " ".join(self.notes(results)):
            say(notes)
        coefficients.show_tests(results)

    def files(self, results: Data) -> dict[str, bytes]:
        found = {"coefficients.csv": coefficients.coefficients_csv(results)}
        if "subgroups" in results:
            found["subgroups.csv"] = coefficients.subgroups_csv(results)
        if "competing" in results:
            found["competing.csv"] = coefficients.coefficients_csv(results["competing"])
        return found | paper_files(results, self.words(results), self.problems)

    def words(self, results: Data) -> Words:
        about = "about " * ("noise" in results["fit"])
        title = f"{self.heading(results)} {coefficients.of_outcome(results)}"
        lead = f"{title} on {about}{results['fit']['rows']:,} rows"
        return Words(lead, list(self.notes(results)), list(self.methods(results)))

    def portable(
        self, model: Regression, vector: np.ndarray, stored: StoredSchema, site: str | None
    ) -> Layers:
        design, weights = model.design, model.tensors(vector)["coefficients"].T
        if model.target.task == "multiclass":
            weights = model.outputs(weights)
        # Codes that no training row had lie past the end, and add nothing.
        padded = np.vstack([weights, np.zeros(weights.shape[1])])
        sites = dict(zip(design.sites, weights[1:], strict=False))
        numbers = weights[design.number_columns.start :].copy()
        numbers[model.offset_places] = model.offset_slopes[:, None]
        first = Affine(
            intercept=weights[0] + sites.get(site or "", 0),
            numbers=numbers,
            categories=[padded[columns] for columns in design.code_columns],
            sites=sites if site is None else {},
        )
        return Layers(first)


def with_status(fit: Fit, status: str, key: str) -> Iterator[Finding]:
    if names := [term.name for term in fit.terms if term.status == status]:
        yield key, {"names": listed(names, 8)}


def _aliased(fit: Fit) -> Iterator[Finding]:
    groups: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for term in (term for term in fit.terms if term.status == "aliased"):
        groups.setdefault((term.column, term.partners), []).append(term.name)
    for (column, partners), names in groups.items():
        are_missing = all(f"[{MISSING}]" in name for name in (*names, *partners))
        case = ":constant" if not partners else ":missing" if are_missing else ""
        key = "aliased" + case
        yield key, {"column": column, "names": listed(names, 6), "partners": listed(partners, 6)}
