"""What `--rename`, `--recode` and `--scale` say: changes to one column, at one site or at all."""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, NoReturn

from pydantic import BeforeValidator

from fedmerit.core.errors import InputError
from fedmerit.core.frozen import Frozen
from fedmerit.data.expressions.syntax import Source
from fedmerit.data.harmonising import name_key, written_key

Option = Literal["rename", "recode", "scale"]
CHANGES: tuple[Option, ...] = ("rename", "recode", "scale")
_FORMS = {
    "rename": "[SITE:]OLD=NEW, such as north:gender=sex",
    "recode": "[SITE:]COLUMN:OLD=NEW,OLD=NEW, such as north:sex:1=M,2=F",
    "scale": "[SITE:]COLUMN=FACTOR, such as north:glucose=18.016",
}


def _entries(value: Any) -> list[str]:
    """
    >>> _entries({"north": {"sex": {1: "M", 2: "F"}}})
    ['north:sex:1=M', 'north:sex:2=F']
    """
    if isinstance(value, Mapping):
        each = ((key, one) for key, own in value.items() for one in _entries(own))
        return [f"{key}{':' if '=' in one else '='}{one}" for key, one in each]
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    return list(map(str, value)) if is_several else ["" if value is None else str(value)]


Entries = Annotated[tuple[str, ...], BeforeValidator(_entries)]


class Change(Frozen):
    """One `entry` of an option, in its parts. A `site` that is empty stands for all."""

    option: Option
    entry: str
    site: str = ""
    column: str
    name: str = ""
    codes: tuple[tuple[str, str], ...] = ()
    factor: float = 1

    @property
    def key(self) -> str:
        return name_key(self.column)

    @property
    def parts(self) -> list[str]:
        """The entry or, for a recoding, one for each of its codes."""
        head = f"{self.site and f'{self.site}:'}{self.column}"
        return [f"{head}:{old}={new}" for old, new in self.codes] or [self.entry]

    def fault(self, word: str, problem: str, start: int = 0) -> str:
        return _fault(self.option, self.entry, word, problem, max(0, start))


def _fault(option: str, entry: str, word: str, problem: str, start: int = 0) -> str:
    place = entry.find(word, start) if word else len(entry)
    return Source(f"--{option}", entry).fault(place, place + len(word), problem)


def parse_change(option: Option, entry: str) -> Change:
    """
    >>> found = parse_change("recode", "north:income:>=50K=high,9=")
    >>> found.site, found.column, found.codes
    ('north', 'income', (('>=50K', 'high'), ('9', '')))
    """

    def refuse(word: str, problem: str, start: int = 0) -> NoReturn:
        raise InputError(_fault(option, entry, word, f"{problem}. Write {_FORMS[option]}.", start))

    if "=" not in entry:
        refuse(entry.rpartition(":")[2], "has no =")
    head, _, value = entry.rpartition("=")
    if option == "recode":
        head = entry[: max(0, entry.rfind(":", 0, entry.index("=")))]
        value = entry[len(head) + 1 :]
    site, column = (part.strip() for part in (head.split(":", 1) if ":" in head else ("", head)))
    if not name_key(column):
        refuse(entry.partition(",")[0], "names no column")
    own: dict[str, Any] = {"option": option, "entry": entry, "site": site, "column": column}
    if option == "rename":
        if not name_key(value):
            refuse("", "needs the new name")
        return Change(**own, name=value.strip())
    if option == "scale":
        if not (factor := _factor(value)):
            refuse(value, "is no factor, such as 18.016 or 1/2.54", len(head))
        return Change(**own, factor=factor)
    codes, start = dict[str, tuple[str, str]](), len(head)
    for pair in value.split(","):
        old, _, new = (part.strip() for part in pair.rpartition("="))
        if not old:
            refuse(pair, "needs an old value, = and a new one", start)
        if written_key(old) in codes:
            refuse(old, "is recoded twice", start)
        codes[written_key(old)], start = (old, new), start + len(pair) + 1
    return Change(**own, codes=tuple(codes.values()))


def changes_in(options: Mapping[str, Any]) -> list[Change]:
    """Option by option, in the order in which they were given."""
    return [parse_change(name, entry) for name in CHANGES for entry in options.get(name, ())]


def _factor(text: str) -> float:
    above, mark, below = text.partition("/")
    try:
        factor = float(above) / float(below if mark else 1)
    except (ValueError, ZeroDivisionError):
        return 0
    return factor if math.isfinite(factor) else 0
