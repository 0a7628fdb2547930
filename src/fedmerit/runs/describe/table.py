"""The baseline table, from the sites' summaries: a line for each site, column and level.

The baseline table as a page: a row for each figure, and a column for each site.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date, timedelta
from typing import Any

from fedmerit.core.files import csv_bytes
from fedmerit.core.pages import fill
from fedmerit.core.text import Data
from fedmerit.data.pooling import pool_moments
from fedmerit.data.summaries import Moments
from fedmerit.runs.describe.queries import Spread, pooled_quartiles
from fedmerit.runs.describe.suppression import Cell, ColumnCells, site_rows

BASELINE = "baseline.csv"
TEXTS = ("column", "kind", "level", "site")
COUNTS = ("count", "count_low", "count_high")
VALUES = ("mean", "q1", "median", "q3")
FIELDS = (*TEXTS, *COUNTS, "percent", "mean", "sd", "q1", "median", "q3")
Line = dict[str, Any]
# A cell's kind and its level.
Key = tuple[str, str | None]
_OTHER: Key = ("other", None)
_MISSING: Key = ("missing", None)
_NO_MOMENTS = Moments(count=0, mean=None, variance=None)

HIDDEN = "*"
_MOST_SITES = 30


@dataclass(frozen=True)
class Row:
    """`cells` start with the one for all sites. Each is a figure and what goes in brackets after it."""

    column: str
    title: str
    is_level: bool
    cells: list[tuple[str, str]]


def render_description(found: Data) -> bytes:
    sites = shown_sites(found, _MOST_SITES)
    return fill(
        "fedmerit/runs/describe/description.html",
        results=found,
        sites=sites,
        rows=list(rows(found, sites)),
    )


def shown_sites(found: Data, most: int) -> list[str]:
    """The largest, in the order of their names."""
    sizes = {
        line["site"]: line["count"] or 0
        for line in found["table"]
        if line["kind"] == "rows" and line["site"] is not None
    }
    return sorted(sorted(sizes, key=lambda site: -sizes[site])[:most])


def rows(found: Data, sites: list[str]) -> Iterator[Row]:
    grouped: list[dict[str | None, Data]] = []
    for line in found["table"]:
        grouped += [{}] * (line["site"] is None)
        grouped[-1][line["site"]] = line
    everyone = grouped[0][None]
    for by_site in grouped:
        lines = [by_site[site] for site in (None, *sites)]
        column, kind = lines[0]["column"] or "", lines[0]["kind"]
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


@dataclass(frozen=True)
class Tabulation:
    """By site, its `rows` and its smallest cell. If `totals_only`, the one site stands for all."""

    rows: Mapping[str, int]
    min_counts: Mapping[str, int]
    totals_only: bool = False
    lines: list[Line] = field(default_factory=list)

    def add_rows(self) -> None:
        key: Key = ("rows", None)
        cells = {s: {key: site_rows(rows, self.min_counts[s])} for s, rows in self.rows.items()}
        self.lines.extend(self._lines(None, key, cells))

    def add_numbers(
        self,
        name: str,
        kind: str,
        moments: Mapping[str, Moments],
        spreads: Mapping[str, Spread],
        whole: bool,
        counts: Mapping[str, ColumnCells],
    ) -> None:
        key, own = (kind, None), {site: moments.get(site, _NO_MOMENTS) for site in self.rows}
        cells = {
            site: dict(zip((key, _MISSING), counts[site].cells, strict=True)) for site in self.rows
        }
        # Overall figures rest on just the sites that show theirs, so none can be had by subtraction.
        known = {site: m for site, m in own.items() if m.mean is not None}
        pooled, count = pool_moments(known.values()), sum(m.count for m in known.values())
        quartiles = None
        if known.keys() <= spreads.keys():
            quartiles = pooled_quartiles(spreads.values(), whole, max(self.min_counts.values()))
        for line in self._lines(name, key, cells):
            site = line["site"]
            if site is None and pooled:
                line |= _figures(count, *pooled, quartiles, line["count"] is None, whole)
            elif site in known:
                found, middle = known[site], spreads[site].quartiles if site in spreads else None
                deviation = math.sqrt(found.variance or 0)
                line |= _figures(
                    found.count, found.mean or 0, deviation, middle, line["count"] is None, whole
                )
            self.lines.append(line)
        self.lines.extend(self._lines(name, _MISSING, cells))

    def add_categories(
        self,
        name: str,
        levels: Mapping[str, str],
        counts: Mapping[str, ColumnCells],
        has_other: bool,
    ) -> None:
        """`levels` has the spelling of each."""
        keys = (*(("level", level) for level in levels), _OTHER, _MISSING)
        cells = {site: dict(zip(keys, counts[site].cells, strict=True)) for site in self.rows}
        for level in sorted(levels, key=_in_order):
            for line in self._lines(name, ("level", level), cells):
                self.lines.append(line | {"level": level if _is_number(level) else levels[level]})
        for key in (*[_OTHER] * has_other, _MISSING):
            self.lines.extend(self._lines(name, key, cells))

    def _lines(
        self, column: str | None, key: Key, cells: Mapping[str, Mapping[Key, Cell]]
    ) -> Iterator[Line]:
        """Over all sites, and then each site's."""
        blank = dict.fromkeys(FIELDS) | {"column": column, "kind": key[0], "level": key[1]}
        total = _added(own[key] for own in cells.values())
        everyone = _added(site_rows(n, self.min_counts[s]) for s, n in self.rows.items()).count
        ends = {"count_low": total.low, "count_high": total.high}
        yield blank | _counted(total.count, everyone) | ends
        for site, own in () if self.totals_only else cells.items():
            yield blank | {"site": site} | _counted(own[key].count, self.rows[site])


def baseline_csv(lines: Iterable[Line]) -> bytes:
    return csv_bytes(FIELDS, ([shown(line, name) for name in FIELDS] for line in lines))


def shown(line: Mapping[str, Any], name: str) -> Any:
    """A field of a line, with days since 1970 as a date."""
    if line["kind"] == "date" and name in VALUES and line[name] is not None:
        return (date(1970, 1, 1) + timedelta(round(line[name]))).isoformat()
    return line[name]


def _added(cells: Iterable[Cell]) -> Cell:
    lows, highs = zip(*((cell.low, cell.high) for cell in cells), strict=True)
    return Cell(sum(lows), sum(highs))


def _counted(count: int | None, rows: int | None) -> Line:
    return {"count": count, "percent": 100 * count / rows if count is not None and rows else None}


def _figures(
    count: int,
    mean: float,
    deviation: float,
    quartiles: Iterable[float] | None,
    is_hidden: bool,
    whole: bool,
) -> Line:
    sd = deviation * math.sqrt(count / (count - 1)) if count > 1 else None
    if is_hidden and sd:
        # The last digits of a mean or a quartile would give away the count behind it.
        digits = 2 - math.floor(math.log10(sd))
        digits = min(digits, math.floor(math.log10(count))) if whole else digits
        mean, sd = round(mean, digits), round(sd, digits)
        quartiles = [round(q, min(digits, 0) if whole else digits) for q in quartiles or ()]
    return {"mean": mean, "sd": sd, **dict(zip(VALUES[1:], quartiles or (), strict=False))}


def _in_order(level: str) -> tuple[float, str]:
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
    # Beside a withheld count the figures are rounded, and a zero would claim more.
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
    return f"{ends[0]:,} to {ends[1]:,}", f"{' to '.join(shares)}%" * (line["kind"] != "rows")
