"""What the families have in common that are fitted by Newton's method, with what they tell the user."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, cast

import numpy as np

from fedmerit.core.errors import Notice, listed, quoted
from fedmerit.core.options import Need
from fedmerit.core.registry import setting
from fedmerit.core.text import Data, say
from fedmerit.data.design import MISSING, RARE
from fedmerit.data.harmonising import category_key, name_key
from fedmerit.federation.coordinator.server import Federation
from fedmerit.models.export.portable import Affine, Layers
from fedmerit.models.family import Setup
from fedmerit.models.regression import coefficients
from fedmerit.models.regression.inference import Fit, asked_references
from fedmerit.models.regression.model import Regression
from fedmerit.models.regression.narrowing import NO_OWN_SUMS, census_of, narrow, own_withheld
from fedmerit.models.stored import StoredSchema
from fedmerit.models.summed import SummedFamily

PENALTY = setting(0, "A ridge penalty on the standardised coefficients; 1 is mild.")
BY_NEWTON = {Need.TREES: "has none"} | dict.fromkeys(
    (Need.LOCAL_SGD, Need.SITE_UPDATES, Need.AVERAGED_UPDATES),
    "is fitted by Newton's method on summed statistics",
)
# Below these, cluster-robust standard errors come out too small: in all, and behind one term.
_FEW_PEOPLE, _FEW_BEHIND_TERM = 50, 10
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
    "estimates. If it is the reference level, choose another --reference."
)
# A key is a caution's kind and, after a colon, which case of it.
_CAUTIONS = {
    "not-converged": "The fit had not converged after {rounds} rounds, so no coefficient is given. "
    "Raise --rounds, or give --set penalty=1.",
    "separation": "Separation: {names} cannot be estimated, since the columns predict some rows' "
    "outcome perfectly, as when all rows of a level share it. " + SEPARATION_REMEDY,
    "aliased": "Aliased: {names} has no estimate, since it follows exactly from {partners}, whose "
    "coefficients now include its effect. Either {leave_out}, or give --set penalty=1.",
    "aliased:missing": "Aliased: {names} has no estimate, since it follows exactly from {partners}, "
    "whose coefficients now include its effect. These missing values lie in the same rows, which does "
    "no harm to the other terms.",
    "aliased:constant": "Aliased: {names} has no estimate, since it has one value in all the rows "
    "fitted. Either {leave_out}, or give --set penalty=1.",
    "merged-inputs": "Without the harmful sites, the fit has no term for {names}: fewer than --min-count "
    "people stand behind each, at those sites or at the rest, and the two fits together would show them. "
    "Such a level counts as its column's commonest.",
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
}

# A caution's key, and the values for its sentence.
Finding = tuple[str, dict[str, Any]]


class RegressionFamily(SummedFamily):
    permission, clips, usual_steps = "differentiate", "extreme", 10
    traits: ClassVar[tuple[str, ...]] = ("regression",)
    queries: ClassVar[tuple[str, ...]] = ("fedmerit.models.regression.queries",)
    method = "be fitted by Newton's method, until convergence"
    sections: ClassVar = {20: "fedmerit/models/regression/coefficients.html"}
    problems: ClassVar[dict[str, str]] = _PROBLEMS
    cautions: ClassVar[dict[str, str]] = _CAUTIONS

    def prepare(self, setup: Setup) -> None:
        # A mistyped reference is named as such, before merging can take its level away.
        asked_references(cast(Regression, setup.model).design, setup.options)
        asked_references(narrow(setup, self.build).design, setup.options)

    def coalition_limits(self, setup: Setup) -> tuple[str, str]:
        model = cast(Regression, setup.model)
        if not (withheld := own_withheld(setup.federation, model)):
            return NO_OWN_SUMS if withheld is None else "", ""
        return "", (
            f"the regression is fitted without {listed(model.design.left_out(withheld), 6)}: at some site, "
            "fewer than --min-count people would stand behind its own sums. Such a level counts as its "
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
        fit, shown = Fit.model_validate(delivered), {"column", "level", "outcome", "status"}
        # A level that only missing or rare values would fill is of no interest when it is empty.
        terms = [t for t in fit.terms if not (t.status == "no-rows" and t.level in (MISSING, RARE))]
        results["coefficients"] = {t.name: coefficients.wald(t, fit.freedom) for t in terms}
        results["fit"] = fit.model_dump(mode="json", exclude={"terms", "survival", "noise"})
        results["fit"]["terms"] = {term.name: term.model_dump(include=shown) for term in terms}
        results["settings"]["rounds"] = rounds
        findings = self.findings(fit.model_copy(update={"terms": terms}), results["settings"])
        results["warnings"][:0] = [self.warning(*own, results["settings"]) for own in findings]

    def findings(self, fit: Fit, settings: Data) -> Iterator[Finding]:
        yield from with_status(fit, "not-converged", "not-converged")
        yield from with_status(fit, "separated", "separation")
        yield from _aliased(fit)
        yield from with_status(fit, "no-rows", "empty-level")
        yield from with_status(fit, "merged", "merged-inputs")
        levels = {name_key(column): level for column, level in fit.references.items()}
        for entry in settings["reference"]:
            column, level = entry.split("=", 1)
            used = quoted(found := levels[name_key(column)])
            if category_key(found) != category_key(level):
                yield "other-reference", {"column": column, "asked": quoted(entry), "used": used}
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

    def warning(self, key: str, values: Mapping[str, Any], settings: Data) -> dict[str, Any]:
        """As the results hold it. Its sentence may also name any of the study's settings."""
        way = "leave a column out with --drop"
        # --drop is refused for a column that --keep names.
        way = "take a column out of --keep" if settings["keep"] else way
        detail = self.cautions[key].format_map({**settings, **values, "leave_out": way})
        kind, column = key.split(":")[0], values.get("column")
        return Notice(kind=kind, detail=detail, column=column).model_dump()

    @abstractmethod
    def heading(self, results: Data) -> str:
        """Such as "Logistic regression"."""

    def basis(self, results: Data) -> str:
        """Completes "Logistic regression on"."""
        return f"{results['fit']['rows']:,} rows, equal to the fit on those rows pooled"

    def notes(self, results: Data) -> Iterator[str]:
        """What a reader must know before quoting the table."""
        fit = results["fit"]
        is_whole = results["validation"] == "coordinator" or fit["folds"] or "refit" in results
        if not is_whole:
            fitted = results["sites"].keys() - results.get("left_out", {}).get("sites", ())
            held_out = sum(results["sites"][site]["rows_validation"] for site in fitted)
            remedy = "--refit or --holdout 0 fits on every row"
            yield f"The {held_out:,} held-out rows are not in this fit: {remedy}."
        if "left_out" in results:
            other = results["left_out"]["with_all_sites"]["folder"]
            yield (
                f"The rows of {listed(results['left_out']['sites'])} are left out as harmful, and "
                f"{other}/coefficients.csv has the fit with them."
            )
        if fit.get("people"):
            yield f"Standard errors are cluster-robust by person, from {fit['people']:,} people."

    def table(self, results: Data) -> dict[str, Any]:
        return coefficients.coefficient_table(results, self.problems)

    def show(self, results: Data) -> None:
        say(f"{self.heading(results)} on {results['fit']['rows']:,} rows:")
        coefficients.show_coefficients(self.table(results))
        if notes := " ".join(self.notes(results)):
            say(notes)

    def files(self, results: Data) -> dict[str, bytes]:
        return {"coefficients.csv": coefficients.coefficients_csv(results)}

    def portable(
        self, model: Regression, vector: np.ndarray, stored: StoredSchema, site: str | None
    ) -> Layers:
        design, weights = model.design, model.tensors(vector)["coefficients"].T
        if model.target.task == "multiclass":
            weights = model.outputs(weights)
        # Codes that no training row had lie past the end, and add nothing.
        padded = np.vstack([weights, np.zeros(weights.shape[1])])
        sites = dict(zip(design.sites, weights[1:], strict=False))
        first = Affine(
            intercept=weights[0] + sites.get(site or "", 0),
            numbers=weights[design.number_columns.start :],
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
