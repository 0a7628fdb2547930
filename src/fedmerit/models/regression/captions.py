"""What a table of coefficients must say of its rows, missing values, standard errors and saved model."""

from collections.abc import Iterator

from fedmerit.core.errors import listed, quoted
from fedmerit.core.text import Data
from fedmerit.models.regression.coefficients import figure
from fedmerit.models.regression.final.imputing import MOST_PARAMETERS
from fedmerit.models.regression.records import Fit

_MOST_NAMED = 8


def of_the_rows(results: Data) -> Iterator[str]:
    fit, settings = results["fit"], results["settings"]
    if settings.get("where"):
        yield f"Only rows with {quoted(settings['where'], 500)} are used."
    if held_out := held_out_rows(results):
        yield f"The {held_out:,} held-out rows are not in this fit."
    if "left_out" in results:
        yield (
            f"The rows of {listed(results['left_out']['sites'])} are left out, after a look at the data: the "
            "model was clearly better on the others' rows without them."
        )
    if fit.get("interacts"):
        yield "A column that interacts has its own effect where the other is zero or at its reference level."
    if offsets := [name.removeprefix("offset(")[:-1] for name in fit.get("offsets", ())]:
        yield f"The offset is {listed(offsets)}."
    if settings.get("weights"):
        yield f"Rows are weighted by {quoted(settings['weights'])}."


def held_out_rows(results: Data) -> int:
    """Those of the fit's sites that it does not rest on."""
    fit = results["fit"]
    if results.get("baseline"):
        return int(fit["held_out"])
    if results["validation"] == "coordinator" or fit["folds"] or "refit" in results:
        return 0
    fitted = results["sites"].keys() - results.get("left_out", {}).get("sites", ())
    return sum(results["sites"][site]["rows_validation"] for site in fitted)


def _counted(columns: Data) -> str:
    each = [f"{quoted(name)} ({rows:,} rows)" for name, rows in columns.items()]
    more = f" and {len(each) - _MOST_NAMED} more columns" if len(each) > _MOST_NAMED else ""
    return ", ".join(each[:_MOST_NAMED]) + more


def of_missing_values(results: Data) -> Iterator[str]:
    missing, found = results.get("missing"), results["fit"].get("imputation")
    if missing:
        sites = missing["sites"].keys() - results.get("left_out", {}).get("sites", ())
        bound = "Up to " * bool(sites & set(missing.get("at_most", ())))
        rows = f"{bound}{sum(missing['sites'][site] for site in sites):,} rows"
        if missing["handling"] == "complete-cases":
            yield f"{rows} with a missing input are left out."
            return
        filled = "" if found else ", which counts as its column's mean or as a level"
        yield f"{rows} have a missing input{filled}."
    if found and found["imputed"]:
        yield (
            f"Missing values of {_counted(found['imputed'])} were imputed {found['count']} times by chained "
            "equations over all sites, taking them to be missing at random, "
            "and the fits pooled by Rubin's rules."
        )
    if found and found["kept"]:
        kept = _counted(found["kept"])
        yield f"Missing values of {kept} count as the mean with an indicator, or as a level."


def why_not_imputed(settings: Data, fit: Fit) -> str:
    if settings.get("fair"):
        return "--fair delivers the model that it repaired"
    if len(fit.terms) > MOST_PARAMETERS / 2 and not (fit.imputation and fit.imputation.imputed):
        return f"imputation takes up to {MOST_PARAMETERS} parameters, and needs more such people than that"
    return "the sums would show those rows unless more people lacked it, and had it, than the model has terms"


def of_the_errors(results: Data) -> Iterator[str]:
    fit, random = results["fit"], results.get("random_effects")
    if fit.get("people"):
        yield f"Standard errors are cluster-robust by person, from {fit['people']:,} people."
    elif count := fit.get("sites"):
        is_imputed = bool((fit.get("imputation") or {}).get("imputed"))
        yield (
            f"Standard errors are cluster-robust by site, with a factor for few clusters, and intervals use "
            f"Student's t on {count - 1:,} degrees of freedom"
            f"{', lowered for imputation by the rule of Barnard and Rubin' * is_imputed}."
        )
    elif fit.get("errors") == "row" and results["settings"].get("weights"):
        yield "Standard errors are robust (sandwich)."
    elif fit.get("errors") == "row" or fit.get("is_scaled"):
        how = "scaled to match" if fit["is_scaled"] else "robust (sandwich)"
        times = figure(fit["dispersion"])
        yield f"The counts vary {times} times as much as Poisson's, so standard errors are {how}."
    if random:
        how = "REML" if random["residual_sd"] else "Laplace's approximation"
        yield (
            f"Each site has a random intercept, fitted by {how}. Their standard deviation is "
            f"{figure(round(random['sd'], 6))}{' on the logarithmic scale' * bool(fit['ratio'])}."
        )


def of_the_saved_model(results: Data) -> Iterator[str]:
    fit = results["fit"]
    if not fit.get("firth"):
        return
    how = ["Firth's penalty"]
    if fit["ridge"]:
        how.append(f"a ridge penalty of {fit['ridge']:g} on the standardised coefficients")
    if (fit.get("imputation") or {}).get("imputed"):
        how.append("indicators in place of imputation")
    refitted = ""
    if "survival" not in results:
        refitted = ", and its intercept was then refitted so that the mean prediction is as observed (FLIC)"
    which = (
        "the model before --fair" if results["settings"].get("fair") else "the model that predicts"
    )
    yield (
        f"Because of separation, {which} was fitted with {' and '.join(how)}{refitted}. "
        "The table's estimates have no penalty."
    )
