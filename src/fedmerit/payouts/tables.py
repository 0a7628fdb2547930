"""Reading a table that money depends on. What elsewhere is a warning is refused here.

Claims from a table of contributions that were measured elsewhere.

The money that has really been sent, from the treasurer's table.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from fedmerit.core.errors import InputError, listed, quoted, suggestion
from fedmerit.data.reading.columns import Column
from fedmerit.data.reading.table import Table, read_table
from fedmerit.data.settings import Dialect
from fedmerit.data.spelling import name_key, written_key
from fedmerit.payouts.claims import Claims, Period
from fedmerit.payouts.money import Cents, exact, spread
from fedmerit.payouts.run_claims import stated_costs
from fedmerit.payouts.terms import Terms


def read_payment_table(
    source: Any, dialect: Dialect, needed: Sequence[str], optional: Sequence[str]
) -> Table:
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


def names_in(table: Table, column: Column) -> list[str]:
    """Each row's cell, in the first spelling of those that differ only in case or spacing."""
    if (nameless := column.cells.is_in(["", "?"]).to_numpy()[column.codes]).any():
        table.refuse(column, nameless, "names nothing. Fill it in, or remove the row.")
    spellings: dict[str, str] = {}
    keys = list(map(written_key, column.cells))
    table.require_sound(column)
    for cell, key in sorted(zip(column.cells, keys, strict=True)):
        spellings.setdefault(key, cell)
    return [spellings[keys[code]] for code in column.codes]


def numbers_in(table: Table, name: str) -> np.ndarray:
    values = table.values(table.columns[name])
    if np.isnan(values).any():
        table.refuse(
            table.columns[name], np.isnan(values), "is empty. Write a number, or remove the row."
        )
    return values


def amounts_in(table: Table, name: str) -> list[Cents]:
    if name not in table.columns:
        return []
    cents = [100 * exact(value) for value in numbers_in(table, name).tolist()]
    if (bad := np.array([amount < 0 or amount.denominator > 1 for amount in cents])).any():
        table.refuse(table.columns[name], bad, "is negative, or finer than a cent. Correct it.")
    return [int(amount) for amount in cents]


_COLUMNS = ("site", "contribution", "period", "cost", "budget", "quality", "rows")
_YEAR_AND_PART = re.compile(r"((?:19|20)\d\d)[-./ ]+[QHWM]?(\d\d?)", re.IGNORECASE)


def file_claims(source: Any, dialect: Dialect, terms: Terms) -> Claims:
    table = read_payment_table(source, dialect, _COLUMNS[:2], _COLUMNS[2:])
    if terms.periods or (terms.cost and "cost" in table.columns):
        raise InputError(
            f"{table.where} gives the periods and its own costs. Remove --periods and --cost."
        )
    sites = names_in(table, table.columns["site"])
    values = list(map(exact, numbers_in(table, "contribution").tolist()))
    totals: dict[str, Fraction] = defaultdict(Fraction)
    for site, value in zip(sites, values, strict=True):
        totals[site] += value
    costs = amounts_in(table, "cost") or _spread_costs(terms, sites)
    budgets, periods = amounts_in(table, "budget"), []
    sizes = _row_counts(table)
    for name, rows in _period_rows(table).items():
        _require_once(table, sites, rows)
        period = Period(
            name,
            {sites[r]: values[r] for r in rows},
            {sites[r]: costs[r] for r in rows if costs},
            presence={sites[r]: Fraction(1) for r in rows},
            rows={sites[r]: sizes[r] for r in rows if sizes},
        )
        periods.append(
            replace(period, budget=_one_value(table, "budget", budgets, rows))
            if budgets
            else period
        )
    totals = dict(sorted(totals.items()))
    return Claims(
        totals=totals,
        measured=totals,
        periods=tuple(periods),
        quality=_qualities(table, sites),
        rows={s: Fraction(sum(p.rows.get(s, 0) for p in periods)) for s in totals if sizes},
        presence={s: Fraction(count, len(periods)) for s, count in Counter(sites).items()},
    )


def _row_counts(table: Table) -> list[Fraction]:
    if "rows" not in table.columns:
        return []
    counts = numbers_in(table, "rows")
    if (bad := (counts < 1) | (counts % 1 > 0)).any():
        table.refuse(table.columns["rows"], bad, "is not a whole number above zero. Correct it.")
    return [Fraction(int(count)) for count in counts]


def _spread_costs(terms: Terms, sites: list[str]) -> list[Cents]:
    stated = stated_costs(terms, sorted(set(sites)))
    bills = {
        site: iter(spread(cost, [Fraction(1)] * sites.count(site))) for site, cost in stated.items()
    }
    return [next(bills[site]) for site in sites if stated]


def _period_rows(table: Table) -> dict[str, list[int]]:
    """Numbers and dates are put in order; any other names keep the order of the file."""
    if (column := table.columns.get("period")) is None:
        return {"all": list(range(len(table)))}
    names, times = names_in(table, column), np.arange(len(table), dtype=float)
    written = [column.cells[int(code)].strip() for code in column.codes]
    matches = [_YEAR_AND_PART.fullmatch(cell) for cell in written]
    if parts := all(matches) and [100 * int(m[1]) + int(m[2]) for m in matches if m]:
        names, times = [written[parts.index(part)] for part in parts], np.array(parts, float)
    elif column.date_doubt is not None or np.isfinite(column.days[column.codes]).all():
        times = table.values(column, as_dates=True)
    elif np.isfinite(column.numbers[column.codes]).all():
        times = table.values(column)
    rows: dict[str, list[int]] = defaultdict(list)
    for row in np.argsort(times, stable=True).tolist():
        rows[names[row]].append(row)
    return rows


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


def _qualities(table: Table, sites: list[str]) -> dict[str, float]:
    if "quality" not in table.columns:
        return {}
    values = numbers_in(table, "quality").tolist()
    rows: dict[str, list[int]] = defaultdict(list)
    for row, site in enumerate(sites):
        rows[site].append(row)
    return {site: _one_value(table, "quality", values, own) for site, own in rows.items()}


def read_transfers(
    source: Any, dialect: Dialect, sites: Collection[str], currency: str | None
) -> dict[str, Cents]:
    """Each site's total. The columns `date` and `reference` are for the reader only."""
    table = read_payment_table(
        source, dialect, ("site", "amount"), ("currency", "date", "reference")
    )
    if "currency" in table.columns:
        for line, found in zip(
            table.lines, names_in(table, table.columns["currency"]), strict=True
        ):
            if found.casefold() != (currency or "").casefold():
                raise InputError(
                    f"{table.where}, line {line}: the currency is {quoted(found)}, and the runs have "
                    f"{currency or 'none'}. List only transfers in the runs' currency."
                )
    sent, names = dict.fromkeys(sites, 0), names_in(table, table.columns["site"])
    for line, name, cents in zip(table.lines, names, amounts_in(table, "amount"), strict=True):
        alike = [name] if name in sent else [s for s in sites if name_key(s) == name_key(name)]
        if len(alike) != 1:
            raise InputError(
                f"{table.where}, line {line}: no run has a site {quoted(name)}. "
                f"{suggestion(name, sites)}"
            )
        sent[alike[0]] += cents
    return sent
