"""Whether a column of Stata, SPSS or SAS holds levels or a quantity, and what its labels make of it."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import polars as pl

from fedmerit.data.harmonising import category_key, tidy
from fedmerit.data.reading.declared import Declared
from fedmerit.data.reading.stored import Stored, as_text
from fedmerit.data.settings import Dialect
from fedmerit.data.words import MISSING, UNKNOWN

_MANY_LEVELS, _MOST_ANCHORS = 20, 3
_WHOLE, _NUMBER = re.compile(r"-?\d+"), re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?")
_USUAL_STAND_IN = re.compile("9*[5-9]|7+|8+")
# Each is filled with the columns that it concerns.
_DEFAULTED = (
    "It calls {} nominal or ordinal, as SPSS does by default, but so many values without labels "
    "are read as a quantity. If they are codes, give --categorical."
)
_EMPTIED = (
    "In {}, values labelled as unknown, refused or not applicable are read as missing. "
    "To keep one as a number, give --not-missing COLUMN=CODE."
)
_KEPT = (
    "In {}, a labelled value may be a code, but is read as a number. "
    "If it stands for no value, give --missing COLUMN=CODE; if all are codes, give --categorical."
)


@dataclass(frozen=True)
class Variable:
    """
    Attributes:
        labels: By the text of their code, without those of declared missing codes.
        is_nominal: Whether its measure is nominal or ordinal.
        is_time: Whether it has a date or time format.
    """

    name: str
    values: pl.Series
    labels: dict[str, str]
    is_nominal: bool
    is_time: bool


def labelled(variable: Variable, dialect: Dialect) -> tuple[Stored, list[str]]:
    """The column, and the doubts about it."""
    name, values, labels = variable.name, variable.values, variable.labels
    is_text = values.dtype == pl.String
    # Text is nominal in SPSS whatever it holds, dates and amounts too.
    is_nominal = variable.is_nominal and not is_text and not variable.is_time
    if not labels and not is_nominal:
        return Stored(name, values), []
    cells = as_text(values)
    kept = {tidy(word).lower() for word in dialect.of_column("not_missing", name)}
    stand_ins = {
        c for c, own in labels.items() if _says_unknown(own) and not kept & {c, own.lower()}
    }
    named = labels.keys() - stand_ins
    seen = set() if dialect.by_cell else set(cells.drop_nulls().unique().to_list()) - {""}
    real, doubts = seen - stand_ins, []
    if variable.is_time or is_text:
        are_levels = is_text and bool(named)
    elif dialect.by_cell:
        are_levels = is_nominal or _are_consecutive(named)
    elif real and (real <= named or (real & named and real in ({"0", "1"}, {"1", "2"}))):
        are_levels = True
    elif not all(map(_WHOLE.fullmatch, real)):
        are_levels = False
    elif not is_nominal:
        are_levels = _name_most(named, real)
    elif len(seen) > _MANY_LEVELS and len(named & real) <= _MOST_ANCHORS:
        are_levels, doubts = False, [_DEFAULTED]
    else:
        are_levels = bool(labels) or not seen <= {"0", "1"}
    if are_levels:
        return _as_levels(name, cells, labels, seen, is_text), doubts
    if seen & stand_ins:
        doubts.append(_EMPTIED)
    if not is_text and _may_hold_codes({code: labels[code] for code in named & real}, real - named):
        doubts.append(_KEPT)
    return Stored(
        name, values.clone().scatter(cells.is_in(list(stand_ins)).arg_true(), None)
    ), doubts


def _says_unknown(label: str) -> bool:
    """
    >>> [_says_unknown(own) for own in ("9. Don’t know/not sure", "N/A", "Refused to answer", "None")]
    [True, True, True, False]
    """  # noqa: RUF002
    phrase = re.sub(r"^\W*\d+\W+", "", label.lower().replace("\u2019", "'")).strip("()[]. ")
    first = re.split(r" ?[/,;:(]| (?:or|to|-) ", phrase)[0]
    return any(own and (own in UNKNOWN or own in MISSING) for own in (phrase, first))


def _are_consecutive(codes: Collection[str]) -> bool:
    """Whether labels name levels, judged without the rows: their codes count up, with few gaps."""
    if len(codes) < 2 or not all(map(_WHOLE.fullmatch, codes)) or {"0", "1"}.isdisjoint(codes):
        return False
    span = max(map(int, codes)) - min(map(int, codes)) + 1
    return span == 2 or (len(codes) > 2 and 3 * len(codes) >= 2 * span)


def _name_most(named: set[str], seen: set[str]) -> bool:
    """Whether labels name two thirds of the values, and are more than the anchors of a scale."""
    if len(named & seen) < 2 or 3 * len(named & seen) < 2 * len(seen):
        return False
    low, high = min(map(float, named)), max(map(float, named))
    are_anchors = len(named) <= _MOST_ANCHORS and high - low >= 2 * (len(named) - 1)
    return not (are_anchors and any(low < float(code) < high for code in seen - named))


def _may_hold_codes(labels: dict[str, str], unlabelled: set[str]) -> bool:
    """Whether a label is another number, or is on a value such as -1 or 999 apart from the rest."""
    if not labels or not unlabelled:
        return False
    low, high = min(map(float, unlabelled)), max(map(float, unlabelled))
    return any(
        _is_another_number(code, label)
        or float(code) < 0 <= low
        or (_USUAL_STAND_IN.fullmatch(code) and float(code) > high + 1)
        for code, label in labels.items()
    )


def _is_another_number(code: str, label: str) -> bool:
    key = category_key(label)
    return bool(_NUMBER.fullmatch(key)) and key != category_key(code)


def _as_levels(
    name: str, cells: pl.Series, labels: dict[str, str], seen: set[str], is_text: bool
) -> Stored:
    """No two codes get cells that would be matched with each other."""
    uses = Counter(map(category_key, labels.values()))
    words = {
        code: own if uses[category_key(own)] == 1 or own.lower() in MISSING else f"{own} ({code})"
        for code, own in labels.items()
    }
    # Beside 1 labelled "2", a 2 without a label is neither that level nor that number.
    if is_text:
        clashes = pl.first().is_in([own for code, own in words.items() if own != code])
    else:
        clashes = pl.lit(any(_is_another_number(code, own) for code, own in labels.items()))
    bare = pl.when(clashes).then("code " + pl.first()).otherwise(pl.first())
    shown = pl.first().replace_strict(words, default=bare, return_dtype=pl.String)
    by_code = sorted(seen | labels.keys(), key=str if is_text else float)
    # A code such as -9 for "Refused" must not come first, and so be the reference.
    order = pl.Series(
        sorted(by_code, key=lambda code: _says_unknown(labels.get(code, ""))), dtype=pl.String
    )
    cells, levels = (own.to_frame().select(shown).to_series() for own in (cells, order))
    codes = {own: code for code, own in words.items()}
    return Stored(name, cells, Declared("", True, tuple(dict.fromkeys(levels)), codes))
