"""`data/spelling.py` turned around: RE2 patterns for the cells that have a given key."""

import re
import unicodedata
from collections.abc import Iterable

from fedmerit.data.spelling import FLAGS, MAYBE_MISSING, MISSING

_SPACE = r"[\s\p{Z}\x0b\x85]"
_EDGE = r"[\s\p{Z}\x0b\x85\x{200b}\x{feff}]*"
_SHORT_NUMBER = re.compile(r"(-?)(\d+)(?:\.(\d\d?))?", re.ASCII)
_PIECES = re.compile(r"(?<=[^\W\d_])( )(?=[^\W\d_])|(s{2,}|i\u0307|.)", re.DOTALL)
_WORDS = {"yes": "yes|y|true", "no": "no|n|false"}


def category_pattern(key: str, spelling: str) -> str:
    """Any case and spacing, `_` or `-` between words, a last full stop, and 07 or 7,0 for 7."""
    if number := _SHORT_NUMBER.fullmatch(key):
        body = _number(*number.groups())
    else:
        body = _WORDS.get(key) or _text(key)
    stop = r"\." if key.endswith(".") else r"\.?"
    return _whole([f"(?:{body}){stop}", _literal(spelling)])


def code_pattern(spelling: str) -> str:
    """For 042 where 42 is another category."""
    return _whole([_literal(spelling)])


def missing_pattern(words: Iterable[str], numbers: Iterable[float]) -> str:
    """The usual words for a gap, and those that the run named."""
    codes = (_SHORT_NUMBER.fullmatch(f"{number:.15g}") for number in numbers)
    texts = map(_literal, sorted({*MISSING, *MAYBE_MISSING, *words}))
    return _whole([*texts, *(_number(*code.groups()) for code in codes if code)])


def flag_pattern(value: str) -> str:
    """The words for "1" or "0"."""
    return _whole(rf"{_literal(word)}\.?" for word, meant in FLAGS.items() if meant == value)


def _whole(options: Iterable[str]) -> str:
    return f"(?i){_EDGE}(?:{'|'.join(options)}){_EDGE}"


def _number(sign: str, whole: str, fraction: str | None) -> str:
    after = f"[.,]{fraction}{'0?' * (len(fraction) == 1)}" if fraction else "(?:[.,]00?)?"
    return f"{sign}0*{whole}{after}"


def _literal(text: str) -> str:
    return "".join(f"{_SPACE}+" if letter == " " else _escaped(letter) for letter in text)


def _escaped(text: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else rf"\x{{{ord(c):x}}}" for c in text)


def _text(key: str) -> str:
    def piece(found: re.Match[str]) -> str:
        if found[1]:
            return f"(?:{_SPACE}+|{_SPACE}*[_-]{_SPACE}*)"
        # RE2 folds one letter to one, and Python folds these to two.
        text, forms = found[2], [_literal(found[2])]
        if text.startswith("ss"):
            forms += [text[:i] + _escaped("ß") + text[i + 2 :] for i in range(len(text) - 1)]
        elif text == "i\u0307":
            forms.append(_escaped("\u0130"))
        elif (apart := unicodedata.normalize("NFD", text)) != text:
            forms.append(_escaped(apart))
        return forms[0] if len(forms) == 1 else f"(?:{'|'.join(forms)})"

    return _PIECES.sub(piece, key)
