"""An evaluation as tables of text, which the terminal and its page both show."""

from collections.abc import Iterator
from dataclasses import dataclass

from fedmerit.core.errors import quoted
from fedmerit.core.pages import fill
from fedmerit.core.text import Data, number, percent
from fedmerit.models.wording import UTILITY_NAMES
from fedmerit.validation import report
from fedmerit.validation.report import threshold_lines, with_interval
from fedmerit.validation.results import predicted

_NAMES = UTILITY_NAMES | {"loss": "loss", "brier": "Brier score", "mae": "MAE", "rmse": "RMSE"}
_RATES = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}
# A value, and its interval if it has one.
Cell = tuple[str, str]


@dataclass(frozen=True)
class Section:
    key: str
    title: str
    header: list[str]
    lines: list[tuple[str, list[Cell]]]
    note: str = ""


def headline(found: Data) -> str:
    people = f" of {found['people']:,} people" if found["people"] else ""
    return (
        f"The {found['model']['name']} model for {quoted(found['label'])}, judged on {found['rows']:,} "
        f"rows{people} ({found['file']}). Ranges are 95% confidence intervals."
    )


def sections(found: Data) -> Iterator[Section]:
    if found["metrics"]:
        yield _scores(found)
    yield _calibration(found)
    if "thresholds" in found:
        yield _thresholds(found)
    if "sites" in found:
        lines = [(s, [(f"{own['rows']:,}", ""), _cell(own)]) for s, own in found["sites"].items()]
        metric = _NAMES[next(iter(found["sites"].values()))["metric"]]
        yield Section("sites", "By site", ["Site", "Rows", metric], lines)


def _cell(own: Data) -> Cell:
    ends = "" if own["low"] is None else f"{_figure(own['low'])} to {_figure(own['high'])}"
    return _figure(own["value"]), ends


def _figure(value: float | None) -> str:
    return number(value) if value is None or abs(value) < 1000 else f"{value:,.0f}"


def _scores(found: Data) -> Section:
    run, lines, note = found.get("run"), [], ""
    for name, own in found["metrics"].items():
        before = [(_figure(run["model"][name]) if name in run["model"] else "", "")] if run else []
        lines.append((_NAMES[name], [_cell(own), *before, (_figure(own["chance"]), "")]))
    if run and run["validation"].startswith("sites"):
        note = (
            "The run's scores are means of each site's own. These pool the file's rows, which can raise "
            "them if it holds several sites."
        )
    if run and run["refit"]:
        note += " The run's scores are of the fit before it took in the held-out rows."
    header = ["Metric", "These rows", *(["The run"] if run else []), "Guessing"]
    return Section("scores", "Is the model good on these rows?", header, lines, note.strip())


def _calibration(found: Data) -> Section:
    own, run = found["calibration"], found.get("run", {}).get("calibration")
    what = f"risk by {own['time']:g}" if "time" in own else predicted(found["task"])
    if run and run.get("time") != own.get("time"):
        run = {name: value for name, value in run.items() if name.startswith("slope")}
    titles = {
        "mean_predicted": f"Mean {what}",
        "mean_observed": "Observed",
        "intercept": "Intercept",
        "slope": "Slope",
    }

    def cell(figures: Data, name: str) -> Cell:
        if name not in figures:
            return "", ""
        if not name.startswith("mean"):
            return with_interval(figures, name)
        ends = [figures.get(f"{name.removeprefix('mean_')}_{end}") for end in ("low", "high")]
        interval = "" if None in ends else " to ".join(map(percent, ends))
        return report.amount(found, figures[name]), interval

    names = [name for name in titles if name in own]
    parts = [("These rows", own), ("The run", run)] if run else [("These rows", own)]
    parts += [(f"Class {name}", figures) for name, figures in own.get("classes", {}).items()]
    note = "A slope under 1 means that the predictions are too extreme, and over 1 too timid."
    if "intercept" in own:
        note += " An intercept above 0 means that they are too low."
    return Section(
        "calibration",
        "Can its predictions be taken at face value?",
        ["", *(titles[name] for name in names)],
        [(title, [cell(figures, name) for name in names]) for title, figures in parts],
        note,
    )


def _thresholds(found: Data) -> Section:
    lines = []
    for line in threshold_lines(found):
        mark = " (the model's)" if line["threshold"] == report.threshold(found) else ""
        cells = []
        for name in _RATES:
            low, high = line[f"{name}_low"], line[f"{name}_high"]
            ends = "" if low is None else f"{100 * low:.1f} to {100 * high:.1f}"
            cells.append((percent(line[name]), ends))
        cells.append((number(line["net_benefit"]), ""))
        lines.append((f"{100 * line['threshold']:g}%{mark}", cells))
    header = ["Risk above", *_RATES.values(), "Net benefit"]
    return Section("thresholds", "What each threshold would do", header, lines)


def render_evaluation(found: Data) -> bytes:
    return fill(
        "fedmerit/runs/report/evaluation.html",
        found=found,
        headline=headline(found),
        sections=list(sections(found)),
        charts=report.charts(found, {}),
    )
