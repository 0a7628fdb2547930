"""Numbers in words, and printing users' text as text: no markup is read, and no control code passes."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Data = Mapping[str, Any]


def plain(text: str, style: str = "") -> Text:
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text), style)


def console(stderr: bool = False) -> Console:
    found = Console(stderr=stderr, highlight=False, emoji=False)
    if not found.is_terminal:
        found.width = 200
    return found


def say(text: str = "", style: str = "", stderr: bool = False) -> None:
    console(stderr).print(plain(text, style), soft_wrap=True)


@contextmanager
def shown_warnings() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", UserWarning)
        yield
    for doubt in doubts:
        say(f"Warning: {doubt.message}", "yellow", stderr=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(
            plain(title), justify="left" if index < text_columns else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(plain, row))
    console().print(table)


def number(value: float | None, digits: int = 3, signed: bool = False) -> str:
    """
    >>> number(None), number(-0.00001, signed=True), number(0.25, signed=True)
    ('undefined', '0.000', '+0.250')
    """
    if value is None:
        return "undefined"
    rounded = round(value, digits) + 0.0
    return f"{rounded:{'+' if signed and rounded else ''}.{digits}f}"


def difference(one: float, other: float) -> float:
    """Of the two as `number` prints them, so that a reader's own subtraction agrees.

    >>> difference(0.9146, 0.9084)
    0.007
    """
    return round(round(one, 3) - round(other, 3), 3)


def percent(share: float | None) -> str:
    return "undefined" if share is None else f"{share:.1%}"


def money(amount: str | None, currency: str | None = None) -> str:
    """
    >>> money("12345.60"), money("5.00", "EUR")
    ('12,345.60', '5.00 EUR')
    """
    return "" if amount is None else f"{Decimal(amount):,} {currency or ''}".strip()
