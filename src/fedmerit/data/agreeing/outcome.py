"""Which of a label's two classes is the outcome. Its words say so, or the user does: never their order."""

import re
from collections.abc import Iterable, Mapping, Sequence

from fedmerit.core.errors import InputError, listed, quoted, shell_word
from fedmerit.data import words
from fedmerit.data.words import FLAGS

# A lone letter, such as the F beside an M, is no answer.
_FOR = words.EVENTS | {word for word in words.YES if len(word) > 1}
_AGAINST = words.NON_EVENTS | {word for word in words.NO - words.NEGATIONS if len(word) > 1}


class OutcomeError(InputError):
    """The user must choose among these `classes`."""

    def __init__(self, message: str, classes: Iterable[str]) -> None:
        super().__init__(message)
        self.classes = tuple(classes)


def outcome_of(label: str, shown: Mapping[str, str], codes: Mapping[str, str]) -> str:
    """The key of one of two classes, from each one's spelling and any code that a file stores for it."""
    if (found := _by_words(label, shown) or _by_number(codes, shown)) is not None:
        return found
    first, second = shown.values()
    raise OutcomeError(
        f"The label {quoted(label)} has {listed(shown.values())}, which do not show which is the outcome. "
        f"Every risk and ratio depends on that: give --positive {shell_word(first)} or --positive "
        f"{shell_word(second)}.",
        shown.values(),
    )


def event_of(label: str, title: str, shown: Mapping[str, str]) -> str:
    """The key of the class that ends a follow-up time, even if no row has it."""
    flags = {FLAGS.get(key, key): key for key in shown}
    are_coded = all(key.isdecimal() for key in flags)
    if are_coded and words.CENSORING_FLAG in label.lower():
        return flags.get("0", "0")
    if are_coded and "0" in flags and _says_censored(label, title):
        raise OutcomeError(
            f"By its name{title and f', {quoted(title)}'}, the label {quoted(label)} may mark those "
            "without the event. If so, give "
            f"--positive {shell_word(shown[flags['0']])}. If it marks the event, give --positive "
            f"{shell_word(shown[flags['1']] if '1' in flags else '1')}.",
            shown.values(),
        )
    if flags.keys() <= {"0", "1"}:
        return flags.get("1", "1")
    # The time may be to a remission or to its end, so a mere negation does not show the event.
    sides = sorted((_side(_split(text), _FOR, _AGAINST), key) for key, text in shown.items())
    if len(sides) == 2 and sides[0][0] < sides[1][0] and words.UNKNOWN.isdisjoint(shown):
        return sides[1][1]
    raise OutcomeError(
        f"With --time, the label {quoted(label)} must say whether the event happened, and it has "
        f"{listed(shown.values(), 8)}. Name the event with --positive: every other value then counts as "
        "censored, unless --competing names it.",
        shown.values(),
    )


def is_event(text: str) -> bool:
    return _side(_split(text), _FOR, _AGAINST) > 0


def is_harm(outcome: str, other: str) -> bool:
    """
    >>> is_harm("died", "discharged"), is_harm("1", "0"), is_harm("no fraud", "fraud")
    (True, False, False)
    """
    own, others = (_side(_split(text), words.HARMS, words.SPARED) for text in (outcome, other))
    return own > others


def _says_censored(label: str, title: str) -> bool:
    """A name such as dead_or_alive says nothing either way, and event_free says so."""
    texts = (
        re.sub(words.CENSORING_STEMS, " censored ", own, flags=re.IGNORECASE)
        for own in (label, title)
    )
    return any(_side(_split(text), words.EVENTS, words.CENSORING) < 0 for text in texts)


def _by_words(label: str, shown: Mapping[str, str]) -> str | None:
    """
    >>> pairs = ("died", "survived"), ("1:DECEASED", "0:LIVING"), ("NotHired", "hired"), ("<=50K", ">50K")
    >>> [_by_words("y", dict(zip("ab", own))) for own in (*pairs, ("1", "2"), ("M", "F"))]
    ['a', 'a', 'b', 'b', None, None]
    """
    if {FLAGS.get(key) for key in shown} == {"0", "1"}:
        return next(key for key in shown if FLAGS[key] == "1")
    if (found := _by_number({}, shown)) or any(key in words.UNKNOWN for key in shown):
        return found
    (one, first), (other, second) = ((key, _split(text)) for key, text in shown.items())
    for score in (_by_meaning, _by_difference):
        if lead := score(first, second) - score(second, first):
            return one if lead > 0 else other
    return next((key for key, text in shown.items() if _split(text) == _split(label) != []), None)


def _by_meaning(own: Sequence[str], other: Sequence[str]) -> int:
    return _side(own, _FOR, _AGAINST)


def _by_difference(own: Sequence[str], other: Sequence[str]) -> int:
    """Whether it is what the other denies, or the upper of two opposites."""
    mine, theirs = ([word for word in a if word not in b] for a, b in ((own, other), (other, own)))
    is_denied = (not mine and words.NEGATIONS & {*theirs}) or (
        other and {*other} <= words.NEGATIONS
    )
    return int(bool(is_denied) or (*theirs, *mine) in words.OPPOSITES)


def _by_number(codes: Mapping[str, str], shown: Mapping[str, str]) -> str | None:
    """Zero is the absence of something. 1 and 2 are yes and no as often as no and yes."""
    try:
        (low, _), (high, key) = sorted((float(codes.get(key, key)), key) for key in shown)
    except ValueError:
        return None
    return key if low == 0 or (low, high) == (-1, 1) else None


def _side(own: Sequence[str], events: frozenset[str], others: frozenset[str]) -> int:
    """1 for an event, -1 for its absence, and 0 where the words say neither or both."""
    side = bool(events & {*own}) - bool(others & {*own})
    return -side if sum(word in words.NEGATIONS for word in own) % 2 else side


def _split(text: str) -> list[str]:
    """
    >>> _split("NonFraud_2"), _split("nonsmoker"), _split("none"), _split(">=5")
    (['non', 'fraud'], ['non', 'smoker'], ['none'], ['>'])
    """
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()
    return re.findall(r"non(?=[^\W\d_]{3})|[^\W\d_]+|[<>≤≥]", apart)
