"""The `coefficients` and `fit` keys of the results, and coefficients.csv.

The table and forest plot of a fit's coefficients. The plot is drawn in the table's own rows.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from scipy.special import ndtr, ndtri, stdtr, stdtrit

from fedmerit.core.errors import Notice, listed, quoted
from fedmerit.core.files import csv_bytes
from fedmerit.core.text import say, show_table
from fedmerit.data.design import MISSING, RARE
from fedmerit.data.spelling import category_key, name_key
from fedmerit.models.regression.inference import Fit, Term

COEFFICIENTS = "coefficients.csv"
FIELDS = ("estimate", "se", "low", "high", "p")
_DISPERSION_RATIO, _LARGEST_EXPONENT = 1.5, 700
# Below these, cluster-robust standard errors come out too small: in all, and behind one term.
_FEW_PEOPLE, _FEW_BEHIND_TERM = 50, 10
_PENALTY = "--set penalty=1"
_SEPARATION = (
    "Separation",
    "predict some rows' outcome perfectly, as when all rows of a level share it",
)
_MONOTONE = "Monotone likelihood", "put some events in perfect order, as when a level has none"


def add_coefficients(results: dict[str, Any], fit: Fit, rounds: int) -> None:
    # A level that only gaps or rare values would fill is of no interest when it is empty.
    terms = [t for t in fit.terms if not (t.status == "no-rows" and t.level in (MISSING, RARE))]
    left_out = {"terms", "survival", *["noise"] * (fit.noise is None)}
    results["coefficients"] = {term.name: _inference(term, fit.freedom) for term in terms}
    results["fit"] = fit.model_dump(mode="json", exclude=left_out) | {
        "terms": {
            t.name: t.model_dump(include={"column", "level", "outcome", "status"}) for t in terms
        }
    }
    results["settings"]["rounds"] = rounds
    results["warnings"][:0] = [
        notice.model_dump() for notice in _cautions(fit, terms, results["settings"])
    ]


def ratios(found: Mapping[str, float | None]) -> list[float | None]:
    """The exponential of the estimate, and of each end of its interval."""
    values = (found[field] for field in ("estimate", "low", "high"))
    return [None if v is None or abs(v) > _LARGEST_EXPONENT else math.exp(v) for v in values]


def coefficients_csv(results: Mapping[str, Any]) -> bytes:
    ratio = results["fit"]["ratio"].replace(" ", "_")
    extra = (ratio, f"{ratio}_low", f"{ratio}_high") if ratio else ()
    return csv_bytes(
        ("term", *FIELDS, *extra, "status"),
        (
            (
                name,
                *(found[field] for field in FIELDS),
                # The last digits of an exponential differ between machines, and `verify` compares bytes.
                *(value and float(f"{value:.10g}") for value in ratios(found) if ratio),
                results["fit"]["terms"][name]["status"],
            )
            for name, found in results["coefficients"].items()
        ),
    )


def _inference(term: Term, freedom: float | None) -> dict[str, float | None]:
    """Wald's interval and test: by Student's t where the variance was estimated."""
    estimate, se = term.estimate, term.se
    if estimate is None or not se:
        return dict.fromkeys(FIELDS) | {"estimate": estimate}
    below = -abs(estimate / se)
    reach = se * float(ndtri(0.975) if freedom is None else stdtrit(freedom, 0.975))
    p = 2 * float(ndtr(below) if freedom is None else stdtr(freedom, below))
    return {
        "estimate": estimate,
        "se": se,
        "low": estimate - reach,
        "high": estimate + reach,
        "p": p,
    }


def _cautions(fit: Fit, terms: list[Term], settings: Mapping[str, Any]) -> Iterator[Notice]:
    def named(status: str) -> list[str]:
        return [term.name for term in terms if term.status == status]

    # --drop is refused for a column that --keep names.
    leave_out = (
        "take a column out of --keep" if settings["keep"] else "leave a column out with --drop"
    )
    if named("not-converged"):
        detail = (
            f"The fit had not converged after {settings['rounds']} rounds, so no coefficient is given. "
            f"Raise --rounds, or give {_PENALTY}."
        )
        yield Notice(kind="not-converged", detail=detail)
    if hidden := named("too-noisy"):
        detail = (
            f"At this --epsilon, the noise hides {listed(hidden, 8)}: too few rows have that level or its "
            "reference, other columns nearly determine it, or the model has too many terms. Merge rare "
            f"levels in the files, name a common --reference, {leave_out}, or raise --epsilon."
        )
        yield Notice(kind="too-noisy", detail=detail)
    if moving := named("unsettled"):
        detail = (
            f"The estimates of {listed(moving, 8)} were still moving in the last round, so none is given. "
            "Raise --rounds. If that does not help, the columns predict some rows' outcome perfectly."
        )
        yield Notice(kind="not-converged", detail=detail)
    if fit.noise and fit.noise.cut:
        detail = (
            f"About {fit.noise.cut:.1%} of the labels lie so far from the fit that --epsilon cut their "
            "residuals off. The coefficients then describe typical rows, and can differ from the exact "
            "fit's by more than their intervals. Transform a skewed label in the files."
        )
        yield Notice(kind="cut-residuals", detail=detail)
    if separated := named("separated"):
        problem, cause = _MONOTONE if fit.survival else _SEPARATION
        detail = (
            f"{problem}: {listed(separated, 8)} cannot be estimated, since the columns {cause}. "
            "Merge that level with another "
            f"in the files, {leave_out}, or give {_PENALTY} for finite estimates. If it is the "
            "reference level, choose another --reference."
        )
        yield Notice(kind="separation", detail=detail)
    aliased: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for term in (term for term in terms if term.status == "aliased"):
        aliased.setdefault((term.column, term.partners), []).append(term.name)
    for (column, partners), names in aliased.items():
        cause = (
            f"it follows exactly from {listed(partners, 6)}, whose coefficients now include its effect"
            if partners
            else "it never varies among the rows at risk at one site, and sites are not compared"
            if fit.survival
            else "it has one value in all the rows fitted"
        )
        remedy = (
            "These missing values lie in the same rows, which does no harm to the other terms."
            if partners and all(f"[{MISSING}]" in name for name in (*names, *partners))
            else f"Either {leave_out}, or give {_PENALTY}."
            if partners or not fit.survival
            else "This does no harm to the other terms."
        )
        detail = f"Aliased: {listed(names, 6)} has no estimate, since {cause}. {remedy}"
        yield Notice(kind="aliased", column=column, detail=detail)
    if empty := named("no-rows"):
        detail = f"No fitted row has {listed(empty, 8)}, so there is no estimate for it."
        yield Notice(kind="empty-level", detail=detail)
    for entry in settings["reference"]:
        column, level = entry.split("=", 1)
        used = {name_key(name): own for name, own in fit.references.items()}[name_key(column)]
        if category_key(used) != category_key(level):
            lack = "site compares other levels with" if fit.survival else "fitted row has"
            detail = f"No {lack} {quoted(entry)}, so the reference is {quoted(used)}."
            yield Notice(kind="other-reference", column=column, detail=detail)
    if merged := sorted({term.column for term in terms if term.level == RARE}):
        detail = (
            f"In {listed(merged, 6)}, levels too rare to name under --epsilon share the term {RARE}."
            if fit.noise
            else f"In {listed(merged, 6)}, levels with under {settings['min_count']} rows at every "
            f"site share the term {RARE}. A lower --min-count gives each its own."
        )
        yield Notice(kind="merged-levels", detail=detail)
    if fit.penalty:
        detail = (
            f"The penalty of {fit.penalty:g} shrinks the coefficients toward zero, so their confidence "
            "intervals and p-values are approximate."
        )
        yield Notice(kind="penalised", detail=detail)
    if bound := named("penalty-dependent"):
        detail = (
            f"The figures of {listed(bound, 8)} depend heavily on the penalty: another one gives another "
            "estimate or interval. Do not report these as findings."
        )
        yield Notice(kind="penalty-dependent", detail=detail)
    if fit.people:
        # Robust standard errors do not rest on the Poisson variance.
        yield from _few_people(fit.people, terms)
        return
    if fit.dispersion and fit.dispersion < 1 / _DISPERSION_RATIO:
        detail = (
            f"The counts vary only {fit.dispersion:.2g} times as much as a Poisson model assumes, as a label "
            "of 0 and 1 does, so the standard errors are too large."
        )
        yield Notice(kind="underdispersed", detail=detail)
    if fit.dispersion and fit.dispersion > _DISPERSION_RATIO:
        detail = (
            f"The counts vary {fit.dispersion:,.1f} times as much as a Poisson model assumes, so the "
            f"standard errors are too small, by a factor of about {math.sqrt(fit.dispersion):,.1f}."
        )
        yield Notice(kind="overdispersed", detail=detail)


def _few_people(people: int, terms: list[Term]) -> Iterator[Notice]:
    thin = [t.name for t in terms if t.people is not None and t.people < _FEW_BEHIND_TERM]
    if people < _FEW_PEOPLE:
        detail = (
            f"The fit rests on {people} people. With under {_FEW_PEOPLE}, cluster-robust standard errors "
            "tend to be too small."
        )
        yield Notice(kind="few-clusters", detail=detail)
    elif thin:
        detail = (
            f"Under {_FEW_BEHIND_TERM} people stand on one side of {listed(thin, 8)}, so the cluster-robust "
            "standard error can be far too small. Do not report these as findings."
        )
        yield Notice(kind="few-clusters", detail=detail)


_STATUS = {
    "estimated": "",
    "penalty-dependent": "depends on the penalty",
    "aliased": "aliased",
    "separated": "not estimable: separation",
    "no-rows": "no rows",
    "not-converged": "not converged",
    "unsettled": "not converged",
    "too-noisy": "hidden by the privacy noise",
}
_FAMILIES = {
    "binomial": "Logistic",
    "multinomial": "Multinomial logistic",
    "gaussian": "Linear",
    "poisson": "Poisson",
    "cox": "Cox",
}
_BASELINES = {"binomial": "odds", "multinomial": "relative risk", "poisson": "mean count"}


@dataclass(frozen=True)
class Line:
    """`marks` are the estimate and its interval's ends, in percent of the plot's width."""

    term: str
    reference: str
    problem: str = ""
    estimate: str = ""
    se: str = ""
    effect: str = ""
    interval: str = ""
    p: str = ""
    marks: tuple[float, ...] = ()


def title(results: Mapping[str, Any]) -> str:
    return f"{_FAMILIES[results['fit']['family']]} regression"


def effect_name(results: Mapping[str, Any]) -> str:
    return str(results["fit"]["ratio"] or "coefficient").capitalize()


def reading_notes(results: Mapping[str, Any]) -> Iterator[str]:
    """What a reader must know before quoting the table."""
    fit = results["fit"]
    if "noise" in fit:
        yield "Standard errors include the privacy noise. Rows with unusual inputs weigh less."
    elif results["validation"] != "coordinator" and not fit["folds"] and "refit" not in results:
        held_out = sum(site["rows_validation"] for site in results["sites"].values())
        yield f"The {held_out:,} held-out rows are not in this fit: --refit or --holdout 0 fits on every row."
    if fit.get("people"):
        yield f"Standard errors are cluster-robust by person, from {fit['people']:,} people."
    if fit["family"] == "multinomial":
        label = results["label"]
        yield (
            f"Each class is compared with {quoted(fit['references'][label])}; --reference can name "
            f"another class of {quoted(label)}."
        )
    if fit["family"] == "cox":
        yield (
            f"The fit is stratified by site, with Efron's rule for ties, and rests on "
            f"{results['survival']['events']:,} events."
        )
    elif fit["ratio"]:
        baseline = _BASELINES[fit["family"]]
        yield f"The intercept shows the {baseline} at the reference levels, with every number at zero."


def coefficient_table(results: Mapping[str, Any]) -> dict[str, Any]:
    fit, found = results["fit"], results["coefficients"]
    # The intercept is no effect, and would squeeze the others together.
    plotted = {
        name: own
        for name, own in found.items()
        if own["se"] is not None
        and fit["terms"][name]["status"] == "estimated"
        and (fit["terms"][name]["column"], fit["terms"][name]["level"]) != ("intercept", "")
    }
    least = min([0, *(own["low"] for own in plotted.values())])
    most = max([0, *(own["high"] for own in plotted.values())])

    def place(value: float) -> float:
        return round(3 + 94 * (value - least) / (most - least or 1), 2)

    lines = []
    for name, own in found.items():
        term = fit["terms"][name]
        reference = fit["references"].get(term["column"], "") if term["level"] else ""
        problem = _STATUS[term["status"]]
        if own["estimate"] is None:
            lines.append(Line(name, reference, problem))
            continue
        ends = [own[field] for field in ("estimate", "low", "high")]
        effect, low, high = map(figure, ratios(own) if fit["ratio"] else ends)
        interval = "" if own["se"] is None else f"{low} to {high}"
        marks = tuple(map(place, ends)) if name in plotted else ()
        estimate, se = figure(own["estimate"]), figure(own["se"])
        lines.append(
            Line(name, reference, problem, estimate, se, effect, interval, p_value(own["p"]), marks)
        )
    shown = (lambda value: figure(math.exp(min(value, 700)))) if fit["ratio"] else figure
    return {"lines": lines, "null": place(0), "axis": (shown(least), shown(0), shown(most))}


def figure(value: float | None) -> str:
    """Three significant digits, and more near one, where a ratio for a small unit lies.

    >>> [figure(value) for value in (14.93, 1.00213, -0.000012345, 123456.7, 0)]
    ['14.9', '1.0021', '-1.23e-05', '123,457', '0']
    """
    if value is None:
        return ""
    if not value or 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    if 0 < abs(value - 1) < 0.1:
        return f"{value:.{min(9, 1 - math.floor(math.log10(abs(value - 1))))}f}"
    return f"{value:#.3g}".removesuffix(".")


def p_value(p: float | None) -> str:
    return "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


_MOST_SITES, _MOST_MEASURES, _MOST_CAUTIONS, _MOST_TERMS = 40, 5, 12, 30


def show_coefficients(results: Mapping[str, Any]) -> None:
    lines = coefficient_table(results)["lines"]
    say(f"{title(results)} on {results['fit']['rows']:,} rows:")
    show_table(
        ["Term", "Against", effect_name(results), "95% confidence interval", "p"],
        [
            [
                line.term,
                line.reference,
                line.effect,
                line.problem or line.interval,
                "" if line.problem else line.p,
            ]
            for line in lines[:_MOST_TERMS]
        ],
        text_columns=2,
    )
    if len(lines) > _MOST_TERMS:
        say(f"The other {len(lines) - _MOST_TERMS:,} terms are in coefficients.csv.")
    if notes := " ".join(reading_notes(results)):
        say(notes)
