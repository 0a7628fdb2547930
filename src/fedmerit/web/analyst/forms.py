"""The options that the app offers, and how a submitted form becomes a study's options and back.

The study itself judges the values.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from flask import abort
from werkzeug.datastructures import MultiDict

from fedmerit.core.options import flag
from fedmerit.data.changes import CHANGES
from fedmerit.web.analyst.studies import BY_SITE, COLUMN_USES, EARLIER


@dataclass(frozen=True)
class Field:
    """`lines` holds one value a line, and `column` one of the study's columns."""

    title: str
    hint: str = ""
    kind: Literal["text", "number", "lines", "column", "choice", "switch"] = "text"
    choices: dict[str, str] = field(default_factory=dict)


_FOUND = {"": "Find out from the file"}
# fmt: off
OF_ONE_FILE = {
    "separator": Field("Separator", "", "choice", _FOUND | {
        "comma": "Comma", "semicolon": "Semicolon", "tab": "Tab", "pipe": "Bar (|)", "space": "Space"}),
    "decimal": Field("Decimal mark", "", "choice", _FOUND | {"point": "Point: 1.5", "comma": "Comma: 1,5"}),
    "dates": Field("Order of dates", "", "choice", _FOUND | {
        "day-first": "Day first: 31/12/2025", "month-first": "Month first: 12/31/2025"}),
    "sheet": Field("Sheet", "Its name, in a workbook with several."),
    "encoding": Field("Encoding", "Such as cp1250, if letters look wrong."),
}
OF_ALL_FILES = {
    "missing": Field(
        "Missing values", "Further ways of writing “unknown”, one on each line: -999 for every column, or "
        "age=-999 for one. north:age=-999 is for one site.", "lines"),
    "rename": Field(
        "Rename columns", "One on each line: north:gender=sex for one site, or gender=sex for all.", "lines"),
    "recode": Field("Recode values", "One column on each line, such as north:sex:1=M,2=F.", "lines"),
    "scale": Field("Change units", "A factor on each line, such as north:glucose=18.016.", "lines"),
    "columns": Field("Column names", "Only for files without a header row. One on each line.", "lines"),
    "site_column": Field(
        "Site column", "If one file holds every site, the column that names them.", "column"),
}
QUESTION = {
    "label": Field("Column to predict", "The outcome, such as a diagnosis or a default.", "column"),
    "positive": Field(
        "Values that count as yes", "One on each line; all others count as no. Leave it empty for a plain "
        "yes or no.", "lines"),
    "task": Field("Kind of outcome", "", "choice", {
        "": "Find out from the column", "binary": "Yes or no", "multiclass": "One of several classes",
        "regression": "A number"}),
    "time": Field(
        "Follow-up time", "For survival: the time to the event or the last contact. The column to predict "
        "is then the event.", "column"),
    "start": Field("Start of follow-up", "If follow-up is given as two dates, the first of them.", "column"),
    "entry": Field("Late entry", "The time from which a row was observed, if after the start.", "column"),
    "competing": Field(
        "Competing events", "Values of the outcome that rule the event out, one a line.", "lines"),
    "person": Field(
        "Person column", "If a person has several rows, the column that identifies them.", "column"),
}
ANALYSIS = {
    "where": Field("Only these rows", "Such as: age >= 70 and sex == 'F'"),
    "formula": Field("Terms", "An R formula, such as: age * sex + cr(weight, df=4). If empty, every column."),
    "by": Field("Subgroups", "Also fit each group of this column, and test whether they differ.", "column"),
    "weights": Field("Weights", "A column that says how much each row counts.", "column"),
    "site_effects": Field("Differences between sites", "", "choice", {
        "": "None", "fixed": "An intercept for each site", "random": "A random intercept"}),
    "cluster": Field("Standard errors", "", "choice", {"": "Usual", "site": "Clustered by site"}),
    "impute": Field("Imputations", "Of missing inputs. If empty, 5 to 20. With 0, none.", "number"),
    "holdout_after": Field("Test on later rows", "After a date or number, such as: admitted=2022-12-31"),
}
FAIRNESS = {
    "favourable": Field("Favourable outcome", "The value that is good for a person. If empty, “yes” is."),
    "fair": Field("Close the gap", "This changes the model, and may cost accuracy.", "choice", {
        "": "No, only measure it", "statistical-parity": "Equal rates of favourable decisions",
        "equal-opportunity": "Equal rates among those who qualify",
        "equalized-odds": "Equal rates of both kinds of error",
        "predictive-parity": "Favourable decisions are right equally often"}),
}
MONEY = {
    "pool": Field("Amount to share", "Such as 10000.00, with a point and no separators."),
    "currency": Field("Currency", "Three letters, such as EUR."),
    "costs_first": Field("Repay costs first", "What is left is then shared by the rule.", "switch"),
    "since": Field(
        "Pay for rows new since", "If the files still hold rows that an earlier study paid for.", "choice"),
}
FURTHER = {
    "holdout": Field("Share held out", "Of each site's rows, to test the model. If empty, 0.3.", "number"),
    "min_count": Field(
        "Smallest group", "The fewest rows behind any figure of a site's. If empty, 5.", "number"),
    "rounds": Field("Rounds", "Of training. If empty, the model's usual number.", "number"),
    "seed": Field("Seed", "Another number holds out other rows. If empty, 0.", "number"),
    "reference": Field("Reference levels", "For regression, such as sex=female. One on each line.", "lines"),
    "set": Field("Model settings", "Such as penalty=1. One on each line.", "lines"),
    "complete_cases": Field(
        "Complete rows only", "Leave out rows with a missing input.", "switch"),
    "leave_site_out": Field(
        "Test on unseen sites", "Train again without each site, and test there.", "switch"),
    "harmful": Field("A harmful site", "One without which the model is clearly better.", "choice", {
        "": "Leave it out of the model", "keep": "Keep it in"}),
}
ASKING = {
    "analyst": Field("Who asks", "Your name or your organisation's."),
    "purpose": Field("Why", "Each site reads this before it decides."),
    **{name: OF_ALL_FILES[name] for name in ("missing", *CHANGES)},
}
FIELDS = ASKING | OF_ONE_FILE | OF_ALL_FILES | QUESTION | ANALYSIS | FAIRNESS | MONEY | FURTHER
MODELS = {
    "auto": ("Choose for me", "Tries the other three, and keeps the simplest that does as well as the best."),
    "glm": ("Regression", "Quick, and easy to explain: an effect for each column, with its 95% CI."),
    "trees": ("Boosted trees", "Usually the most accurate on tables."),
    "mlp": ("Neural network", "A small one, trained in rounds."),
}
RULES = {
    "merit=100": ("By merit", "Each site is paid for how much its rows improve the model."),
    "base=10,rows=30,merit=60": (
        "A blend", "10% equally, 30% by rows, 60% by merit. Steadier for small sites."),
    "rows=100": ("By rows", "In proportion to each site's number of rows."),
    "base=100": ("Equally", "The same for every site."),
}
PARTS = {"base": "Equally", "rows": "By rows", "merit": "By merit"}
AMOUNTS = {"cost": "Cost", "floor": "At least", "cap": "At most"}
USES = {"": "Automatic", "numeric": "Number", "categorical": "Category", "drop": "Leave out"}
# fmt: on

_TITLES = {
    **{name: found.title for name, found in FIELDS.items()},
    **AMOUNTS,
    **USES,
    "model": "Model",
    "sensitive": "Groups to compare",
    "split": "Payment rule",
    "pay_anyway": "Pay anyway",
    "resume": "Resume",
}
_FLAGS = {flag(name): f"“{title}”" for name, title in _TITLES.items() if name}
_PHRASES = {
    "Give --decimal point or --decimal comma (SITE=comma for one site).": "Set its --decimal.",
    "Give --dates day-first or --dates month-first (SITE=day-first for one site).": "Set its --dates.",
    "--model auto": "“Choose for me”",
    "Give --pool, such as --pool 10000.00.": "Give the --pool.",
    "or --drop it": "or set it to --drop",
    "or --drop them": "or set them to --drop",
    "or --drop the column": "or set the column to --drop",
    ", --drop it": ", set it to --drop",
    "give --set penalty=1": "write penalty=1 under --set",
    "Cut it into bands, such as --sensitive": "Cut it into bands under --sensitive, as in",
    "`fedmerit pay`": "the payment page",
    "--harmful keep delivers that one": "to deliver that one, change --harmful in a copy of the study",
    "--validation file": "validation file",
}
_QUOTATION = r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_WORDING = re.compile("|".join([_QUOTATION, *map(re.escape, _PHRASES), r"--[a-z][a-z-]*"]))


def in_app_words(message: str) -> str:
    """A message of the library's, naming the app's fields in place of flags.

    >>> in_app_words("The site's column '--drop' has blanks. Name them with --missing, or --drop it.")
    "The site's column '--drop' has blanks. Name them with “Missing values”, or set it to “Leave out”."
    """

    def reworded(found: re.Match[str]) -> str:
        text = found.group()
        return in_app_words(_PHRASES[text]) if text in _PHRASES else _FLAGS.get(text, text)

    return _WORDING.sub(reworded, message)


def named_in(message: str) -> set[str]:
    """The fields that a message points to, which a page should not keep folded away."""
    return {name for name in FIELDS if flag(name) in message}


def chosen_analysis(given: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The title and value of each choice that changes which rows and terms are fitted, and how."""
    found = []
    for name in (
        own for own in (*CHANGES, "start", "entry", "competing", *ANALYSIS) if own in given
    ):
        text = "; ".join(own) if isinstance(own := given[name], list) else str(own)
        found.append((FIELDS[name].title, FIELDS[name].choices.get(text, text)))
    return found


Form = MultiDict[str, str]
OWN_MIX = "own"


def read_fields(form: Form, names: Iterable[str]) -> dict[str, Any]:
    return {name: _value(form.get(name, ""), FIELDS[name].kind) for name in names}


def _value(text: str, kind: str) -> Any:
    """
    >>> _value(" 7 ", "number"), _value("0.25", "number"), _value("many", "number")
    (7, 0.25, 'many')
    """
    text = text.strip()
    if kind == "switch":
        return bool(text)
    if kind == "lines":
        return lines(text)
    if kind == "number" and re.fullmatch(r"\d{1,15}(\.\d+)?", text, re.ASCII):
        return float(text) if "." in text else int(text)
    return text


def lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def read_uses(form: Form) -> dict[str, list[str]]:
    chosen = _pairs(form, "column", "use") | dict.fromkeys(
        lines(form.get("typed_drop", "")), "drop"
    )
    return {use: [name for name in chosen if chosen[name] == use] for use in COLUMN_USES}


def read_sensitive(form: Form) -> list[str]:
    cuts = {
        name: text.removeprefix(f"{name}:") for name, text in _pairs(form, "banded", "cuts").items()
    }
    # A comma between digits may be a decimal mark, so it is left for the study to refuse.
    return [
        ":".join([name, *filter(None, re.split(r",\s+|[\s;:]+", cuts.get(name, "")))])
        for name in form.getlist("sensitive")
    ] + lines(form.get("typed_sensitive", ""))


def shown_sensitive(entries: Iterable[str], columns: Iterable[str]) -> dict[str, str]:
    """The cuts of each chosen column.

    >>> shown_sensitive(["age:25:60", "a:b", "gone"], ["age", "a", "a:b"])
    {'age': '25, 60', 'a:b': '', 'gone': ''}
    """
    names, shown = sorted(columns, key=len, reverse=True), {}
    for entry in entries:
        name = next((name for name in names if f"{entry}:".startswith(f"{name}:")), entry)
        shown[name] = entry[len(name) + 1 :].replace(":", ", ")
    return shown


def read_terms(form: Form) -> dict[str, Any]:
    rule = form.get("rule", "merit=100")
    mix = [f"{part}={form.get(part, '').strip() or 0}" for part in PARTS]
    amounts = {
        name: {
            site: text.strip() for site, text in _pairs(form, "site", name).items() if text.strip()
        }
        for name in BY_SITE
    }
    if (since := form.get("since")) and not EARLIER.fullmatch(since):
        abort(400)
    return (
        read_fields(form, MONEY) | {"split": mix if rule == OWN_MIX else rule.split(",")} | amounts
    )


def shown_rule(split: Iterable[str]) -> tuple[str, Mapping[str, str]]:
    """Which rule is ticked, and the percentage of each part.

    >>> shown_rule(["base=0", "rows=100"])[0], shown_rule([])[0], shown_rule(["base=5", "rows=95"])[0]
    ('rows=100', 'merit=100', 'own')
    """
    given = dict(entry.partition("=")[::2] for entry in split) or {"merit": "100"}
    percents = {part: given.get(part, "0") for part in PARTS}
    rule = ",".join(f"{part}={size}" for part, size in percents.items() if size != "0")
    return rule if rule in RULES else OWN_MIX, percents


def _pairs(form: Form, keys: str, values: str) -> dict[str, str]:
    """Names of sites and columns travel as values, so that none can collide with a field's name."""
    return dict(zip(form.getlist(keys), form.getlist(values), strict=False))
