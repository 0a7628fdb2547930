"""Failures and notices that a user can meet. Each message says where, what, and how to fix it.

A message names an option by its flag, as a noun. The command prints that, and a page shows the option's
title in its place.
"""

import re
from ast import literal_eval
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches

from fedmerit.core.frozen import Frozen

# Users' text is quoted, so what looks like a flag in it is none.
QUOTATION = r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_FLAG = re.compile(rf"{QUOTATION}|(?<![\w-])--(?P<name>[a-z][a-z-]*)")
_ENTRY = re.compile(rf"{QUOTATION}|([-+.:=\w]*\w)")


def flags_in(message: str) -> Iterator[tuple[str, int, int]]:
    """The name and place of each option that a message concerns.

    >>> list(flags_in("Give '--drop' to --min-count."))
    [('min_count', 17, 28)]
    """
    for found in _FLAG.finditer(message):
        if found["name"]:
            yield found["name"].replace("-", "_"), *found.span()


class FedmeritError(Exception):
    """Any failure that fedmerit can explain."""

    exit_code = 1

    @property
    def options(self) -> tuple[str, ...]:
        """Those that it concerns, as keywords."""
        return tuple(dict.fromkeys(name for name, _, _ in flags_in(str(self))))


class InputError(FedmeritError):
    """The files or settings cannot be used as they are."""

    exit_code = 2


class RunError(FedmeritError):
    """The input was accepted, but the run or its verification failed."""


class DivergedError(RunError):
    """Training blew up."""


class SitesLostError(RunError):
    """Some sites did not answer in time."""

    def __init__(self, sites: Iterable[str], problem: str) -> None:
        self.sites = sorted(sites)
        super().__init__(
            f"Site {listed(self.sites)} {problem}. Finished rounds are saved. Bring it back or raise "
            "--timeout, then --resume; or add --absent continue to go on without it."
        )


class ContentError(InputError):
    """An input error that quotes a file. Only `redacted` may leave the site that holds it."""

    def __init__(self, before: str, quote: str, after: str) -> None:
        super().__init__(f"{before}{quote}{after}")
        self.redacted = f"{before}(see the site's own log){after}"


class Notice(Frozen):
    """Something the user should know. A `caution` may change what they do with the result.

    One that `stops` means that the result would probably be wrong, so a run does not train.
    """

    kind: str
    detail: str
    site: str | None = None
    column: str | None = None
    caution: bool = True
    stops: bool = False


def quoted(text: str, limit: int = 60) -> str:
    """Users' text, shortened and with control characters escaped."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


def typed(option: str, name: str, value: str) -> str:
    """An option as it would be typed.

    >>> print(typed("--missing", "age", "-99"), typed("--missing", "y", "not known"))
    --missing age=-99 --missing 'y=not known'
    """
    return f"{option} {shell_word(f'{name}={value}')}"


def typed_entries(option: str, message: str) -> list[str]:
    """Those that `typed` put into a message, without placeholders.

    >>> typed_entries("--missing", "Give --missing age=-99 --missing 'y=not known' or --missing x=VALUE.")
    ['age=-99', 'y=not known']
    """
    starts = (end + 1 for _, start, end in flags_in(message) if message[start:end] == option)
    found = (_ENTRY.match(message, start) for start in starts)
    entries = (own[0] if own[1] else literal_eval(own[0]) for own in found if own)
    return [own for own in entries if "=" in own and not own.endswith("=VALUE")]


def shell_word(entry: str) -> str:
    return entry if re.fullmatch(r"[-+.:=0-9A-Za-z_]+", entry) else quoted(entry, 200)


def listed(names: Iterable[str], limit: int = 12) -> str:
    """
    >>> listed("abc", limit=2)
    "'a', 'b' and 1 more"
    """
    names = list(names)
    shown = ", ".join(quoted(name) for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    known = list(known)
    nearest = get_close_matches(name, known, n=1)
    return f"Did you mean {quoted(nearest[0])}?" if nearest else f"Choose from {listed(known, 30)}."


def either(names: Sequence[str]) -> str:
    """
    >>> either(["mlp", "linear", "glm"])
    'mlp, linear or glm'
    """
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))
