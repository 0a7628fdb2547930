"""Which spellings of a name, a category or a code mean the same thing."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from fedmerit.data.words import IDENTIFIED, IDENTIFIER_ENDS, SAME_ANSWERS, any_of

_INVISIBLE = re.compile("[\x00\u200b\ufeff]")
_SHORT_NUMBER = re.compile(r"(-?)0*(\d+)(?:[.,](\d{1,2}))?")
_ID_ENDING = re.compile(f"{any_of(IDENTIFIED)}id$|nummer$")


def tidy(text: str) -> str:
    """One Unicode form and single spaces, keeping the case."""
    return " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFKC", text)).split())


@lru_cache(maxsize=2**13)
def name_key(name: str) -> str:
    """What column names are matched by.

    >>> name_key(" Blood_Pressure ") == name_key("blood pressure")
    True
    """
    folded = tidy(name).casefold()
    # Q1_1 and Q11 are different questions.
    return re.sub(r"(?<!\d)_|_(?!\d)", "", re.sub(r"[\s_.,\-]+", "_", folded)) or folded


@lru_cache(maxsize=2**13)
def category_key(value: str) -> str:
    """What categories and labels are matched by.

    >>> [category_key(value) for value in (">50K.", "New  York", "new_york", "020,0", "A-", "1-2")]
    ['>50k', 'new york', 'new york', '20', 'a-', '1-2']
    """
    folded = written_key(value)
    if number := _SHORT_NUMBER.fullmatch(folded):
        return f"{number[1]}{number[2]}.{number[3] or ''}".rstrip("0").rstrip(".")
    return SAME_ANSWERS.get(folded, folded)


def written_key(value: str) -> str:
    """What sites' names and codes are matched by. They are no numbers, and no answers.

    >>> [written_key(value) for value in ("1.10", "042", "N", "St_Mary")]
    ['1.10', '042', 'n', 'st mary']
    """
    folded = tidy(value).casefold()
    folded = folded.removesuffix(".") or folded
    return re.sub(r"(?<=[^\W\d_]) ?[_\-] ?(?=[^\W\d_])", " ", folded)


def code_key(cell: str) -> str:
    """What codes are matched by, where 042 is not 42."""
    return written_key(cell) if re.fullmatch(r"[\d.,]+", cell) else category_key(cell)


def loose_places(known: Sequence[str]) -> dict[str, int]:
    """By `category_key`, the places of those names that no other shares it with."""
    keys = list(map(category_key, known))
    counts = Counter(keys)
    return {key: place for place, key in enumerate(keys) if counts[key] == 1}


def name_words(name: str) -> list[str]:
    """
    >>> name_words("PatientID"), name_words("case_no")
    (['patient', 'id'], ['case', 'no'])
    """
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def looks_like_identifier(name: str) -> bool:
    """
    >>> [looks_like_identifier(name) for name in ("PatientID", "case_no", "paid")]
    [True, True, False]
    """
    words = name_words(name) or [""]
    has_word = words[0] == "id" or words[-1] in IDENTIFIER_ENDS
    return bool(has_word or _ID_ENDING.search(name.lower()))
