"""A fit's coefficients for the reader: in the results, coefficients.csv, a table and a forest plot."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedmerit.core.errors import quoted
from fedmerit.core.files import csv_bytes
from fedmerit.core.special import ndtr, ndtri, stdtr, stdtrit
from fedmerit.core.text import Data, say, show_table
from fedmerit.data.schema import MISSING, RARE
from fedmerit.models.regression.records import Fit, Term

FIELDS = ("estimate", "se", "low", "high", "p")
_ENDS = ("estimate", "low", "high")
_LARGEST_EXPONENT, _MOST_TERMS, _AS_GOOD_AS_NORMAL = 700, 30, 1e5


def reach_of(se: float, freedom: float | None) -> float:
    """Half of a 95% interval."""
    return se * float(ndtri(0.975) if freedom is None else stdtrit(freedom, 0.975))


def wald(term: Term, freedom: float | None) -> dict[str, float | None]:
    """Its interval and test: by Student's t where the variance was estimated."""
    estimate, se = term.estimate, term.se
    if estimate is None or not se:
        return dict.fromkeys(FIELDS) | {"estimate": estimate}
    below = -abs(estimate / se)
    reach = reach_of(se, freedom := term.freedom or freedom)
    p = 2 * float(ndtr(below) if freedom is None else stdtr(freedom, below))
    return dict(zip(FIELDS, (estimate, se, estimate - reach, estimate + reach, p), strict=True))


def with_shown_terms(fit: Fit) -> Fit:
    """A level that only missing or rare values would fill is of no interest when it is empty."""
    terms = [t for t in fit.terms if not (t.status == "no-rows" and t.level in (MISSING, RARE))]
    return fit.model_copy(update={"terms": terms})


def results_of(fit: Fit) -> dict[str, Any]:
    """The keys that a fit adds to the results."""
    shown, terms = {"column", "level", "group", "outcome", "status"}, with_shown_terms(fit).terms
    apart = "tests", "splines", "random_effects", "baseline"
    own = fit.model_dump(
        mode="json", exclude={"terms", "survival", "noise", "subgroups", "competing"}
    )
    found = {"coefficients": {term.name: wald(term, fit.freedom) for term in terms}, "fit": own}
    found |= {name: part for name in apart if (part := own.pop(name))}
    own["terms"] = {
        t.name: t.model_dump(include=shown | ({"lost", "freedom"} if t.freedom else set()))
        for t in terms
    }
    if subgroups := fit.subgroups:
        found["subgroups"] = subgroups.model_dump(mode="json", exclude={"fits"})
        found["subgroups"]["levels"] = {
            level: results_of(one) for level, one in subgroups.fits.items()
        }
    return found | ({"competing": results_of(fit.competing)} if fit.competing else {})


def _ratios(found: Mapping[str, float | None]) -> list[float | None]:
    """The exponential of the estimate, and of each end of its interval."""
    values = (found[field] for field in _ENDS)
    return [None if v is None or abs(v) > _LARGEST_EXPONENT else math.exp(v) for v in values]


def _csv_table(results: Data) -> tuple[tuple[str, ...], list[tuple[Any, ...]]]:
    ratio, terms, lines = results["fit"]["ratio"].replace(" ", "_"), results["fit"]["terms"], []
    for name, found in results["coefficients"].items():
        # The last digits of an exponential differ between machines, and `verify` compares bytes.
        ratios = [value and float(f"{value:.10g}") for value in _ratios(found) if ratio]
        lines.append((name, *(found[field] for field in FIELDS), *ratios, terms[name]["status"]))
    extra = (ratio, f"{ratio}_low", f"{ratio}_high") if ratio else ()
    return ("term", *FIELDS, *extra, "status"), lines


def coefficients_csv(results: Data) -> bytes:
    return csv_bytes(*_csv_table(results))


def subgroups_csv(results: Data) -> bytes:
    found, lines = results["subgroups"], []
    for level, own in found["levels"].items():
        for line in _csv_table(own)[1]:
            test = found["tests"].get(own["fit"]["terms"][line[0]]["group"], {})
            lines.append((level, own["fit"]["rows"], *line, test.get("p")))
    return csv_bytes(("subgroup", "rows", *_csv_table(results)[0], "p_interaction"), lines)


@dataclass(frozen=True)
class Line:
    """`marks` are the estimate and its interval's ends, in percent of the plot's width."""

    term: str
    title: str
    reference: str
    problem: str
    estimate: str
    se: str
    p: str
    effect: str
    interval: str
    marks: tuple[float, ...]


def of_outcome(results: Data) -> str:
    """Completes "Logistic regression"."""
    label, classes = quoted(labelled(results, results["label"])), results["classes"]
    event = (
        f"{label} being {quoted(classes[1])}"
        if results["task"] in ("binary", "survival")
        else label
    )
    return f"of the time to {event}" if results["task"] == "survival" else f"of {event}"


def labelled(results: Data, column: str) -> str:
    """As its file's own label calls it."""
    return str(results.get("labels", {}).get(column, column))


def term_title(name: str, term: Data, labels: Data) -> str:
    """
    >>> term_title("q1[old]", {"column": "q1", "level": "old"}, {"q1": "Age group"})
    'Age group[old]'
    """
    start = len(outcome) + 1 if (outcome := term.get("outcome")) else 0
    # A product names its columns one after another.
    parts = (re.fullmatch(r"([^\[]*)(.*)", own, re.DOTALL) for own in name[start:].split(":"))
    return name[:start] + ":".join(labels.get(own[1], own[1]) + own[2] for own in parts if own)


def is_of_a_spline(term: str) -> bool:
    """Such a coefficient means nothing by itself."""
    return bool(re.search(r"(^|:)(cr|ns|rcs)\(.*\)\[\d+\]", term))


def coefficient_table(
    results: Data, problems: Mapping[str, str], labels: Data | None = None
) -> dict[str, Any]:
    """`problems` has the words for each status. The plot is drawn in the table's own rows."""
    fit, found, titles = (
        results["fit"],
        results["coefficients"],
        labels or results.get("labels", {}),
    )
    # The intercept is no effect, and would squeeze the others together.
    plotted = [
        name
        for name, term in fit["terms"].items()
        if found[name]["se"] is not None
        and term["status"] == "estimated"
        and (term["column"], term["level"]) != ("intercept", "")
        and not is_of_a_spline(name)
    ]
    least = min([0, *(found[name]["low"] for name in plotted)])
    most = max([0, *(found[name]["high"] for name in plotted)])

    def place(value: float) -> float:
        return round(3 + 94 * (value - least) / (most - least or 1), 2)

    def line(name: str, own: Data, term: Data) -> Line:
        reference = fit["references"].get(term["column"], "") if term["level"] else ""
        ends = [own[field] for field in _ENDS]
        effect, low, high = with_like_digits(_ratios(own) if fit["ratio"] else ends)
        interval = "" if own["se"] is None else f"{low} to {high}"
        marks = tuple(map(place, ends)) if name in plotted else ()
        numbers = figure(own["estimate"]), figure(own["se"]), p_value(own["p"])
        return Line(
            name,
            term_title(name, term, titles),
            reference,
            problems[term["status"]],
            *numbers,
            effect,
            interval,
            marks,
        )

    axis = [math.exp(min(v, _LARGEST_EXPONENT)) if fit["ratio"] else v for v in (least, 0, most)]
    return {
        "effect": str(fit["ratio"] or "coefficient").capitalize(),
        "lines": [line(name, own, fit["terms"][name]) for name, own in found.items()],
        "null": place(0),
        "axis": list(map(figure, axis)),
    }


def show_coefficients(table: Data) -> None:
    lines = [
        [
            own.title,
            own.reference,
            own.effect,
            own.problem or own.interval,
            "" if own.problem else own.p,
        ]
        if not is_of_a_spline(own.term) or own.problem
        else [own.title, "", "", "part of a spline", ""]
        for own in table["lines"]
    ]
    header = ["Term", "Against", table["effect"], "95% confidence interval", "p"]
    show_table(header, lines[:_MOST_TERMS], text_columns=2)
    if len(lines) > _MOST_TERMS:
        say(f"The other {len(lines) - _MOST_TERMS:,} terms are in coefficients.csv.")


def test_lines(tests: Data) -> list[list[str]]:
    """Each joint test's term, statistic, degrees of freedom and p."""
    lines = []
    for name, own in tests.items():
        below, freedom = own["denominator"], own["freedom"]
        below = below if below and below < _AS_GOOD_AS_NORMAL else None
        statistic = (
            f"F = {own['chi_square'] / freedom:,.2f}" if below else f"χ² = {own['chi_square']:,.2f}"
        )
        df = f"{freedom} and {below:,.0f}" if below else str(freedom)
        lines.append([name, statistic, df, p_value(own["p"])])
    return lines


def show_tests(results: Data) -> None:
    if tests := results.get("tests"):
        show_table(["Joint test of", "Statistic", "df", "p"], test_lines(tests)[:_MOST_TERMS])
    if (found := results.get("subgroups")) and found["overall"]:
        say(
            f"Do the effects differ by {quoted(found['column'])}? The subgroups' own are in subgroups.csv."
        )
        lines = test_lines(found["tests"])[:_MOST_TERMS] + test_lines(
            {"All together": found["overall"]}
        )
        show_table(["Interaction with", "Statistic", "df", "p"], lines)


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


def with_like_digits(values: Sequence[float | None]) -> list[str]:
    """An estimate and its interval's ends, to two digits of its width where that is short.

    >>> with_like_digits([1.1399, 1.039, 1.25]), with_like_digits([0.9983, 0.99, 1.0068])
    (['1.14', '1.04', '1.25'], ['0.998', '0.990', '1.007'])
    """
    known = [own for own in values if own is not None]
    if len(known) == 3 and 1e-5 < (width := known[2] - known[1]) < 1000:
        digits = max(2, 1 - math.floor(math.log10(width)))
        # No figure may be rounded to nothing.
        if all(10 ** (1 - digits) <= abs(own) < 1000 for own in known):
            return [f"{own:.{digits}f}" for own in known]
    return list(map(figure, values))


def p_value(p: float | None) -> str:
    return "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


def p_sentence(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"
