"""The baseline table: a line for each site, column and level, and the rows in which a page shows them.

`baseline.csv` has a `column`, a `level`, a `site` (empty for all sites) and a `kind`: `rows`, `number`,
`date`, `level`, `other` or `missing`. Its figures are `count` and `percent`; over all sites, the range
from `count_low` to `count_high`; and `mean`, `sd`, `q1`, `median` and `q3`. A withheld one is empty.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

from fedmerit.core.files import csv_bytes
from fedmerit.core.pages import fill
from fedmerit.core.text import Data
from fedmerit.data.agreeing.features import pool_moments
from fedmerit.data.agreeing.summaries import Moments
from fedmerit.runs.describe.queries import Cell, Spread, pooled_quartiles

BASELINE = "baseline.csv"
TEXTS = ("column", "kind", "level", "site")
COUNTS = ("count", "count_low", "count_high")
VALUES = ("mean", "q1", "median", "q3")
FIELDS = (*TEXTS, *COUNTS, "percent", "mean", "sd", "q1", "median", "q3")
Line = dict[str, Any]
# One column's cells at each site, as `BaselineCells` orders them.
Counts = Mapping[str, Sequence[Cell]]
HIDDEN = "*"
_MOST_SITES = 30


class Tabulation:
    """By site, its `rows` and its smallest cell. If `totals_only`, the one site stands for all."""

    def __init__(
        self, rows: Mapping[str, int], least: Mapping[str, int], totals_only: bool
    ) -> None:
        self._rows, self._least, self._totals_only = rows, max(least.values()), totals_only
        sizes = {site: [_site_rows(count, least[site])] for site, count in rows.items()}
        self._everyone = _total(sizes, 0).exact
        self.lines = self._lines(None, "rows", sizes, 0)

    def add_numbers(
        self,
        name: str,
        kind: str,
        moments: Mapping[str, Moments],
        spreads: Mapping[str, Spread],
        whole: bool,
        counts: Counts,
    ) -> None:
        # Overall figures rest on just the sites that show theirs, so none can be had by subtraction.
        known = {s: moments[s] for s in self._rows if s in moments and moments[s].mean is not None}
        overall, *by_site = self._lines(name, kind, counts, 0)
        if pooled := pool_moments(known.values()):
            has_all, count = known.keys() <= spreads.keys(), sum(m.count for m in known.values())
            quartiles = pooled_quartiles(spreads.values(), whole, self._least) if has_all else None
            _add_figures(overall, count, *pooled, quartiles, whole)
        for line in (line for line in by_site if line["site"] in known):
            own, spread = known[line["site"]], spreads.get(line["site"])
            mean, deviation = own.mean or 0, math.sqrt(own.variance or 0)
            quartiles = list(spread.quartiles or ()) if spread else None
            _add_figures(line, own.count, mean, deviation, quartiles, whole)
        self.lines += [overall, *by_site, *self._lines(name, "missing", counts, -1)]

    def add_categories(
        self, name: str, levels: Mapping[str, str], counts: Counts, has_other: bool
    ) -> None:
        """`levels` has the spelling of each."""
        for place, level in enumerate(levels):
            text = level if _is_number(level) else levels[level]
            lines = self._lines(name, "level", counts, place)
            self.lines += [line | {"level": text} for line in lines]
        if has_other:
            self.lines += self._lines(name, "other", counts, -2)
        self.lines += self._lines(name, "missing", counts, -1)

    def _lines(self, column: str | None, kind: str, counts: Counts, place: int) -> list[Line]:
        """Of the cells at that place: over all sites, and then each site's."""

        def line(cell: Cell, rows: int | None, **more: Any) -> Line:
            percent = 100 * cell.low / rows if cell.exact is not None and rows else None
            found = {"column": column, "kind": kind, "count": cell.exact, "percent": percent}
            return dict.fromkeys(FIELDS) | found | more

        total, sites = _total(counts, place), {} if self._totals_only else self._rows
        overall = line(total, self._everyone, count_low=total.low, count_high=total.high)
        return [overall, *(line(counts[site][place], n, site=site) for site, n in sites.items())]


@dataclass(frozen=True)
class Row:
    """`cells` start with the one for all sites. Each is a figure and what goes in brackets after it."""

    column: str
    title: str
    is_level: bool
    cells: list[tuple[str, str]]


def render_description(found: Data) -> bytes:
    sites = shown_sites(found, _MOST_SITES)
    page = "fedmerit/runs/describe/description.html"
    return fill(page, results=found, sites=sites, rows=list(rows(found, sites)))


def shown_sites(found: Data, most: int) -> list[str]:
    """The largest, in the order of their names."""
    lines = (line for line in found["table"] if line["kind"] == "rows" and line["site"] is not None)
    sizes = {line["site"]: line["count"] or 0 for line in lines}
    return sorted(sorted(sizes, key=lambda site: -sizes[site])[:most])


def rows(found: Data, sites: list[str]) -> Iterator[Row]:
    grouped: list[dict[str | None, Data]] = []
    for line in found["table"]:
        if line["site"] is None:
            grouped.append({})
        grouped[-1][line["site"]] = line
    everyone = grouped[0][None]
    for by_site in grouped:
        lines = [by_site[site] for site in (None, *sites)]
        column, kind = lines[0]["column"] or "", lines[0]["kind"]
        column = found.get("labels", {}).get(column, column)
        if kind in ("number", "date"):
            digits = _digits(lines[0])
            title = "Mean (SD in days)" if kind == "date" else "Mean (SD)"
            yield Row(column, title, False, [_mean(line, digits) for line in lines])
            if any(line["median"] is not None for line in lines):
                medians = [_median(line, digits) for line in lines]
                yield Row(column, "Median (quartiles)", False, medians)
        elif kind != "missing" or lines[0]["count_high"]:
            named = {"rows": "Rows", "other": "Rarer values", "missing": "Missing"}.get(kind)
            counts = [_count(line, everyone["count_high"]) for line in lines]
            yield Row(column, named or lines[0]["level"], named is None, counts)


def baseline_csv(lines: Iterable[Line]) -> bytes:
    return csv_bytes(FIELDS, ([shown(line, name) for name in FIELDS] for line in lines))


def shown(line: Mapping[str, Any], name: str) -> Any:
    """A field of a line, with days since 1970 as a date."""
    if line["kind"] == "date" and name in VALUES and line[name] is not None:
        return (date(1970, 1, 1) + timedelta(round(line[name]))).isoformat()
    return line[name]


def _site_rows(rows: int, least: int) -> Cell:
    return Cell(rows, rows) if rows >= least else Cell(0, least - 1)


def _total(counts: Counts, place: int) -> Cell:
    cells = [own[place] for own in counts.values()]
    return Cell(sum(cell.low for cell in cells), sum(cell.high for cell in cells))


def _add_figures(
    line: Line,
    count: int,
    mean: float,
    deviation: float,
    quartiles: Iterable[float] | None,
    whole: bool,
) -> None:
    sd = deviation * math.sqrt(count / (count - 1)) if count > 1 else None
    if line["count"] is None and sd:
        # The last digits of a mean or a quartile would give away the count behind it.
        digits = 2 - math.floor(math.log10(sd))
        digits = min(digits, math.floor(math.log10(count))) if whole else digits
        mean, sd = round(mean, digits), round(sd, digits)
        quartiles = [round(q, min(digits, 0) if whole else digits) for q in quartiles or ()]
    line.update(zip(VALUES[1:], quartiles or (), strict=False), mean=mean, sd=sd)


def in_order(level: str) -> tuple[float, str]:
    """Numbers by their value, and then words."""
    return float(level) if _is_number(level) else math.inf, level


def _is_number(level: str) -> bool:
    return level.removeprefix("-").replace(".", "", 1).isdecimal()


def _digits(overall: Data) -> int:
    """Two digits of the deviation, and at least one after the point unless it is large."""
    spread = overall["sd"] or abs(overall["mean"] or 0) or 1
    return max(int(spread < 100), 1 - math.floor(math.log10(spread)))


def _value(line: Data, name: str, digits: int, trim: bool = False) -> str:
    if isinstance(value := shown(line, name), str):
        return value
    # Beside a hidden count the figures are rounded, and a zero would claim more.
    trim = trim or line["count"] is None
    text = f"{round(value, digits) + 0.0:,.{digits}f}"
    return text.rstrip("0").rstrip(".") if trim and digits else text


def _mean(line: Data, digits: int) -> tuple[str, str]:
    if line["mean"] is None:
        return _absent(line), ""
    return _value(line, "mean", digits), "" if line["sd"] is None else _value(line, "sd", digits)


def _median(line: Data, digits: int) -> tuple[str, str]:
    if line["median"] is None:
        return _absent(line), ""
    low, middle, high = (_value(line, name, digits, True) for name in ("q1", "median", "q3"))
    return middle, f"{low} to {high}"


def _absent(line: Data) -> str:
    return "none" if line["count"] == 0 else HIDDEN


def _count(line: Data, rows: int) -> tuple[str, str]:
    if line["count"] is None and line["site"] is not None:
        return HIDDEN, ""
    if line["count"] is not None:
        has_share = line["kind"] != "rows" and line["percent"] is not None and line["count"]
        return f"{line['count']:,}", f"{line['percent']:.1f}%" if has_share else ""
    ends = line["count_low"], line["count_high"]
    shares = dict.fromkeys(f"{min(100, 100 * end / rows):.1f}" for end in ends)
    return f"{ends[0]:,} to {ends[1]:,}", "" if line[
        "kind"
    ] == "rows" else f"{' to '.join(shares)}%"
