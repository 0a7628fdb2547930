"""A site's column names and codes that the other sites lack, with what each could be the same as."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from fedmerit.core.errors import InputError
from fedmerit.data.changes import Option, parse_change
from fedmerit.data.harmonising import category_key, name_key
from fedmerit.web.analyst.inspection import Reading

_MOST_MATCHES = 60


@dataclass(frozen=True)
class Match:
    """`choices` has, by its entry for the `option`, each of the others' names or codes."""

    option: Option
    column: str
    code: str
    choices: dict[str, str]


def matches(own: Reading, everyone: Sequence[Reading]) -> list[Match]:
    others = [other for other in everyone if other is not own and not other.problem]
    if own.problem or not others:
        return []
    found = (*_of_names(own, others), *_of_codes(own, others))
    return [match for match in found if match.choices][:_MOST_MATCHES]


def _of_names(own: Reading, others: Sequence[Reading]) -> Iterator[Match]:
    keys, theirs = {*map(name_key, own.columns)}, [{*map(name_key, o.columns)} for o in others]
    lacking = dict.fromkeys(n for other in others for n in other.columns if name_key(n) not in keys)
    for name in own.unchanged:
        if sum(name_key(name) in other for other in theirs) <= len(others) / 2:
            yield _match("rename", name, "", {f"{name}={new}": new for new in lacking})


def _of_codes(own: Reading, others: Sequence[Reading]) -> Iterator[Match]:
    for name in own.columns:
        codes = own.codes.get(name_key(name), ())
        theirs = {
            category_key(c): c for other in others for c in other.codes.get(name_key(name), ())
        }
        keys = {*map(category_key, codes)}
        lacking = [code for key, code in theirs.items() if key not in keys]
        for code in (code for code in codes if category_key(code) not in theirs):
            yield _match("recode", name, code, {f"{name}:{code}={new}": new for new in lacking})


def _match(option: Option, column: str, code: str, entries: dict[str, str]) -> Match:
    """Without those that an entry cannot hold, such as a code with a comma."""
    choices = {}
    for entry, new in entries.items():
        with suppress(InputError):
            change = parse_change(option, entry)
            if change.column == column and (change.name == new or change.codes == ((code, new),)):
                choices[entry] = new
    return Match(option, column, code, choices)
