"""The cautions that stop a run before it trains, and going on despite them."""

from collections.abc import Iterable, Sequence

from fedmerit.core.errors import InputError, Notice, shell_word
from fedmerit.data.harmonising import name_key

ALL = "all"
# Each stops only on evidence that clean data do not give, and is otherwise a plain caution.
KINDS = (
    "coarse-label",
    "coding",
    "constant-column",
    "encoding",
    "group-spelling",
    "identical-files",
    "no-events",
    "own-categories",
    "own-class",
    "reading",
    "repeating-id",
    "stand-in",
    "ticks",
    "times",
    "units",
    "untimed-rows",
    "unused-option",
    "wild",
)
_MOST_SHOWN = 12


class StoppedError(InputError):
    def __init__(self, notices: Sequence[Notice]) -> None:
        self.notices = tuple(notices)
        lines = [own.detail for own in notices[:_MOST_SHOWN]]
        if more := len(notices) - len(lines):
            lines.append(f"`fedmerit check` lists {more:,} more.")
        entries = dict.fromkeys(entry_for(own.kind, own.column) for own in notices[:_MOST_SHOWN])
        options = " ".join(f"--accept {shell_word(own)}" for own in entries)
        super().__init__(
            f"Nothing was trained, as the figures or the payouts would probably be wrong. {' '.join(lines)} "
            f"If the data are right as they are, go on with {options}."
        )


def entry_for(kind: str, column: str | None) -> str:
    """What --accept takes."""
    return f"{kind}:{column}" if column else kind


def stopping(notice: Notice, is_grave: bool = True) -> Notice:
    assert notice.kind in KINDS
    return notice.model_copy(update={"stops": bool(is_grave)})


def accepted(notices: Iterable[Notice], entries: Iterable[str]) -> list[Notice]:
    """Those that the user accepted stay cautions, and say so."""
    given = {(kind, name_key(name)) for kind, _, name in (own.partition(":") for own in entries)}

    def settled(own: Notice) -> Notice:
        covering = {(ALL, ""), (own.kind, ""), (own.kind, name_key(own.column or ""))}
        if not (own.stops and given & covering):
            return own
        detail = f"{own.detail} This would have stopped the run, but was accepted."
        return own.model_copy(update={"stops": False, "detail": detail})

    return list(map(settled, notices))


def require_none(notices: Iterable[Notice]) -> None:
    if stops := [own for own in notices if own.stops]:
        raise StoppedError(stops)
