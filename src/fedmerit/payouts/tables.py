"""The tables that money depends on: contributions measured elsewhere, and the transfers made.

What elsewhere is a warning is refused here.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from fedmerit.core.errors import InputError, listed, quoted, suggestion
from fedmerit.data.harmonising import name_key, written_key
from fedmerit.data.reading.table import Table, read_table
from fedmerit.data.settings import Dialect
from fedmerit.payouts.claims import Cents, Claims, Period, exact, spread
from fedmerit.payouts.run_claims import stated_costs
from fedmerit.payouts.terms import Terms

_COLUMNS = ("site", "contribution", "period", "cost", "budget", "quality", "rows")
_YEAR_AND_PART = re.compile(r"((?:19|20)\d\d)[-./ ]+[QHWM]?(\d\d?)", re.IGNORECASE)


def _read(source: Any, dialect: Dialect, needed: Sequence[str], optional: Sequence[str]) -> Table:
    table, known = read_table(source, dialect, expected=tuple(needed)), {*needed, *optional}
    # A misspelt cost column would otherwise change the payouts without a word.
    if unknown := [column.name for key, column in table.columns.items() if key not in known]:
        raise InputError(
            f"{table.where}: the column {listed(unknown)} is not known. Name the columns "
            f"{' and '.join(needed)} and, if needed, {', '.join(optional[:-1])} and {optional[-1]}."
        )
    if missing := [name for name in needed if name not in table.columns]:
        raise InputError(f"{table.where}: there is no column {listed(missing)}. Add it.")
    for doubt in (doubt for doubt in table.doubts if doubt.startswith("Line ")):
        raise InputError(
            f"{table.where}: {doubt} No one may go unpaid by a guess: remove that line or, if it is a "
            "site, complete it and move it to the top."
        )
    return table


def _refuse_any(table: Table, name: str, bad: Any, problem: str) -> None:
    if np.any(bad):
        table.refuse(table.columns[name], np.asarray(bad), problem)


def _names(table: Table, name: str) -> list[str]:
    """Each row's cell, in the first spelling of those that differ only in case or spacing."""
    column = table.columns[name]
    nameless = column.cells.is_in(["", "?"]).to_numpy()[column.codes]
    _refuse_any(table, name, nameless, "names nothing. Fill it in, or remove the row.")
    spellings: dict[str, str] = {}
    keys = list(map(written_key, column.cells))
    table.require_sound(column)
    for cell, key in sorted(zip(column.cells, keys, strict=True)):
        spellings.setdefault(key, cell)
    return [spellings[keys[code]] for code in column.codes]


def _numbers(table: Table, name: str) -> np.ndarray:
    values = table.values(table.columns[name])
    _refuse_any(table, name, np.isnan(values), "is empty. Write a number, or remove the row.")
    return values


def _amounts(table: Table, name: str) -> list[Cents]:
    if name not in table.columns:
        return []
    cents = [100 * exact(value) for value in _numbers(table, name).tolist()]
    bad = [amount < 0 or amount.denominator > 1 for amount in cents]
    _refuse_any(table, name, bad, "is negative, or finer than a cent. Correct it.")
    return [int(amount) for amount in cents]


def file_claims(source: Any, dialect: Dialect, terms: Terms) -> Claims:
    table = _read(source, dialect, _COLUMNS[:2], _COLUMNS[2:])
    if terms.periods or (terms.cost and "cost" in table.columns):
        raise InputError(
            f"{table.where} gives the periods and its own costs. Remove --periods and --cost."
        )
    sites = _names(table, "site")
    values = list(map(exact, _numbers(table, "contribution").tolist()))
    costs = _amounts(table, "cost") or _spread_costs(terms, sites)
    budgets, sizes, periods = _amounts(table, "budget"), _row_counts(table), []
    for name, rows in _period_rows(table).items():
        _require_once(table, sites, rows)
        period = Period(
            name,
            {sites[r]: values[r] for r in rows},
            {sites[r]: costs[r] for r in rows if costs},
            presence={sites[r]: Fraction(1) for r in rows},
            rows={sites[r]: sizes[r] for r in rows if sizes},
            budget=_one_value(table, "budget", budgets, rows) if budgets else None,
        )
        periods.append(period)
    by_site = _grouped(sites, range(len(sites)))
    totals = {s: Fraction(sum(values[row] for row in by_site[s])) for s in sorted(by_site)}
    qualities = _numbers(table, "quality").tolist() if "quality" in table.columns else []
    return Claims(
        totals=totals,
        measured=totals,
        periods=tuple(periods),
        quality={
            s: _one_value(table, "quality", qualities, by_site[s]) for s in by_site if qualities
        },
        rows={s: Fraction(sum(sizes[row] for row in by_site[s])) for s in totals if sizes},
        presence={s: Fraction(len(rows), len(periods)) for s, rows in by_site.items()},
    )


def _grouped(names: Sequence[str], rows: Iterable[int]) -> dict[str, list[int]]:
    found = defaultdict(list)
    for row in rows:
        found[names[row]].append(row)
    return found


def _row_counts(table: Table) -> list[Fraction]:
    if "rows" not in table.columns:
        return []
    counts = _numbers(table, "rows")
    bad = (counts < 1) | (counts % 1 > 0)
    _refuse_any(table, "rows", bad, "is not a whole number above zero. Correct it.")
    return [Fraction(int(count)) for count in counts]


def _spread_costs(terms: Terms, sites: list[str]) -> list[Cents]:
    stated = stated_costs(terms, sorted(set(sites)))
    bills = {site: iter(spread(cost, [1] * sites.count(site))) for site, cost in stated.items()}
    return [next(bills[site]) for site in sites if stated]


def _period_rows(table: Table) -> dict[str, list[int]]:
    """Numbers and dates are put in order; any other names keep the order of the file."""
    if (column := table.columns.get("period")) is None:
        return {"all": list(range(len(table)))}
    names, times = _names(table, "period"), np.arange(len(table), dtype=float)
    written = [column.cells[int(code)].strip() for code in column.codes]
    matches = [_YEAR_AND_PART.fullmatch(cell) for cell in written]
    if parts := all(matches) and [100 * int(m[1]) + int(m[2]) for m in matches if m]:
        names, times = [written[parts.index(part)] for part in parts], np.array(parts, float)
    elif column.date_doubt is not None or np.isfinite(column.days[column.codes]).all():
        times = table.values(column, as_dates=True)
    elif np.isfinite(column.numbers[column.codes]).all():
        times = table.values(column)
    return _grouped(names, np.argsort(times, stable=True).tolist())


def _require_once(table: Table, sites: list[str], rows: list[int]) -> None:
    seen: set[str] = set()
    for row in rows:
        if sites[row] in seen:
            raise InputError(
                f"{table.where}, line {table.lines[row]}: site {quoted(sites[row])} is listed twice "
                "in one period. Merge the rows, or add a period column."
            )
        seen.add(sites[row])


def _one_value(table: Table, name: str, values: list[Any], rows: list[int]) -> Any:
    if differing := [row for row in rows if values[row] != values[rows[0]]]:
        problem = f"differs from line {table.lines[rows[0]]}. A period has one budget, a site one quality."
        table.refuse(table.columns[name], np.arange(len(table)) == differing[0], problem)
    return values[rows[0]]


def read_transfers(
    source: Any, dialect: Dialect, sites: Collection[str], currency: str | None
) -> dict[str, Cents]:
    """Each site's total. The columns `date` and `reference` are for the reader only."""
    table = _read(source, dialect, ("site", "amount"), ("currency", "date", "reference"))
    if "currency" in table.columns:
        for line, found in zip(table.lines, _names(table, "currency"), strict=True):
            if found.casefold() != (currency or "").casefold():
                raise InputError(
                    f"{table.where}, line {line}: the currency is {quoted(found)}, and the runs have "
                    f"{currency or 'none'}. List only transfers in the runs' currency."
                )
    sent, names = dict.fromkeys(sites, 0), _names(table, "site")
    for line, name, cents in zip(table.lines, names, _amounts(table, "amount"), strict=True):
        alike = [name] if name in sent else [s for s in sites if name_key(s) == name_key(name)]
        if len(alike) != 1:
            raise InputError(
                f"{table.where}, line {line}: no run has a site {quoted(name)}. "
                f"{suggestion(name, sites)}"
            )
        sent[alike[0]] += cents
    return sent
