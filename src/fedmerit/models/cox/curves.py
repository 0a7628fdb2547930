"""The curves by group as the user reads them: charts, numbers at risk, sentences and a spreadsheet."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fedmerit.core.charts import Chart, pen
from fedmerit.core.errors import listed, quoted
from fedmerit.core.files import csv_bytes
from fedmerit.core.text import Data, percent
from fedmerit.models.regression.coefficients import p_sentence
from fedmerit.models.survival import moment_in

_BANDS = ("survival", "incidence", "competing_incidence")
_TITLES = {
    "survival": ("Kaplan-Meier curves, with 95% bands", "Free of the event"),
    "incidence": ("Cumulative incidence of the event, with 95% bands", "Had the event"),
    "competing_incidence": (
        "Cumulative incidence of the competing events",
        "Had a competing event",
    ),
}
_MOST_COLUMNS, _MOST_BANDS = 8, 4


def _comparisons(results: Data) -> Data:
    return results["survival"].get("kaplan_meier", {})


def _risks(table: Data) -> list[float]:
    if table["incidence"]:
        return list(table["incidence"]["estimate"])
    return [1 - own for own in table["survival"]["estimate"]]


def shown_times(results: Data, comparison: Data) -> list[float]:
    """Round times, at which as many of the groups' curves as may be have a step."""
    survival, tables = results["survival"], comparison["groups"].values()
    steps = [time for own in tables for time in own["times"]]
    times = [time for time in survival["grid"] if 2 * steps.count(time) >= len(tables)]
    times = times or sorted(set(steps))
    # The early ones crowd together.
    times = (
        [time for time in times if time >= times[-1] / _MOST_COLUMNS]
        if len(times) > _MOST_COLUMNS
        else times
    )
    chosen = times[::-1][:: -(-len(times) // _MOST_COLUMNS) or 1]
    return sorted({*chosen, *[survival["horizon"]] * (survival["horizon"] in steps)})


def cells(table: Data, times: list[float]) -> Iterator[tuple[str, str]]:
    """At each time, the rows at risk and the observed risk. Between two steps neither is known."""
    for time in times:
        place = table["times"].index(time) if time in table["times"] else None
        yield (
            ("", "")
            if place is None
            else (f"{table['at_risk'][place]:,}", percent(_risks(table)[place]))
        )


def observed_risks(results: Data) -> str:
    """At the horizon, or else the last round time at which half the rows are still at risk."""
    survival = results["survival"]
    for column, own in _comparisons(results).items():
        tables = own["groups"]
        times = [
            t
            for t in shown_times(results, own)
            if all(t in one["times"] for one in tables.values())
        ]
        if not tables or not times:
            continue
        left = {
            t: sum(one["at_risk"][one["times"].index(t)] for one in tables.values()) for t in times
        }
        time = max((t for t in times if 2 * left[t] >= results["fit"]["rows"]), default=times[0])
        time = survival["horizon"] if survival["horizon"] in times else time
        risks = {
            name: percent(_risks(one)[one["times"].index(time)]) for name, one in tables.items()
        }
        each = ", ".join(
            f"{risk} for {quoted(name)}" if column else risk for name, risk in risks.items()
        )
        where = f" in {quoted(column)}" if column else ""
        risk = "cumulative incidence" if results["settings"].get("competing") else "observed risk"
        return f"By {moment_in(results, time)}, the event's {risk} is {each}{where}."
    return ""


def log_rank_sentence(column: str, comparison: Data) -> str:
    few = comparison["withheld"]
    found = [f"There is no curve for {listed(few)}, with too few events." if few and column else ""]
    if test := comparison["log_rank"]:
        found.append(
            f"The log-rank test of {quoted(column)}, stratified by site, gives a chi-square of "
            f"{test['chi_square']:,.2f} on {test['freedom']} df: {p_sentence(test['p'])}."
        )
    elif len(comparison["groups"]) > 1:
        found.append(
            f"No site has two groups of {quoted(column)}, so there is no log-rank test within sites."
        )
    return " ".join(filter(None, found))


def log_rank_sentences(results: Data) -> Iterator[str]:
    return filter(None, (log_rank_sentence(*own) for own in _comparisons(results).items()))


def charts(number: int, comparison: Data, has_every_event: bool) -> Iterator[dict[str, Any]]:
    """Steps would claim that nothing happened between two times, so those are only for exact curves."""
    tables = list(comparison["groups"].values())
    for band in _BANDS[1:] if tables[0]["incidence"] else _BANDS[:1]:
        end = max((time for table in tables for time in table["times"]), default=0) or 1
        chart = Chart(f"{band}-{number}", "Time", _TITLES[band][1], x_span=(0, 1.05 * end))
        for place, table in enumerate(tables):
            times = np.array([0, *table["times"]])
            lines = np.array([[band == "survival", *own] for own in table[band].values()], float)
            if has_every_event:
                times, lines = times.repeat(2)[1:], lines.repeat(2, axis=1)[:, :-1]
            chart.line(times, lines[0], pen(place))
            if len(tables) <= _MOST_BANDS:
                chart.band(times, lines[1], lines[2], pen(place))
        yield {"title": _TITLES[band][0], "svg": chart.svg()}


def methods(results: Data) -> Iterator[str]:
    settings, found = results["settings"], _comparisons(results)
    if settings.get("start"):
        yield f"Time was counted in days from {quoted(settings['start'])} to {quoted(settings['time'])}."
    if any(own["groups"] for own in found.values()):
        what = "Cumulative incidence was estimated by Aalen and Johansen's method"
        what = (
            what
            if settings.get("competing")
            else "Survival was estimated by Kaplan and Meier's method"
        )
        steps = f", in steps of at least {settings['min_count']} events" * (
            settings["min_count"] > 1
        )
        yield f"{what}{steps}{', without the weights' * bool(settings.get('weights'))}."
    if tested := [column for column, own in found.items() if own["log_rank"]]:
        yield f"The groups of {listed(tested)} were compared by a log-rank test stratified by site."
    if results["survival"]["proportional_hazards"]["terms"]:
        yield "Proportional hazards were checked by Grambsch and Therneau's score test."


def files(results: Data) -> dict[str, bytes]:
    lines, bands = [], _BANDS if results["settings"].get("competing") else _BANDS[:1]
    for column, comparison in _comparisons(results).items():
        for group, own in comparison["groups"].items():
            # The last digits differ between machines.
            figures = np.round(
                [part for band in bands for part in own[band].values()], 10
            ).T.tolist()
            each = zip(own["times"], own["events"], own["at_risk"], figures, strict=True)
            lines += [(column, group, *counts, *values) for *counts, values in each]
    ends = (f"{band}{end}" for band in bands for end in ("", "_low", "_high"))
    return {
        "survival.csv": csv_bytes(("column", "group", "time", "events", "at_risk", *ends), lines)
    }
