"""Writing files so that a crash leaves the old content or the new, never a part."""

import csv
import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

from fedmerit.core.errors import InputError, RunError, quoted

PARTIAL = ".partial"
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {quoted(str(path), 300)}: {error.strerror}. Nothing saved earlier is "
            "lost. Free some space or fix the permissions and try again; a run needs --resume."
        ) from None


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}{PARTIAL}")
    with _writing(path):
        try:
            _write(partial, "wb", content)
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()
        if os.name == "posix":
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        with _writing(folder / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, content)


def write_secret(folder: Path, name: str, content: bytes) -> None:
    write_files(folder, {name: content})
    (folder / name).chmod(0o600)


def staged(name: str) -> str:
    """Where a file's next content waits."""
    path = PurePosixPath(name)
    return str(path.with_name(f".{path.name}.next"))


def require_new_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
        raise InputError(
            f"--out {quoted(str(folder), 300)} already exists and is not empty. Name a new folder."
        )


def append(path: Path, content: bytes) -> None:
    with _writing(path):
        _write(path, "ab", content)


def _write(path: Path, mode: str, content: bytes) -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def file_hash(source: Any) -> str | None:
    """The SHA-256 of a file's bytes. None for anything but the path of a file that can be read."""
    if not isinstance(source, str | os.PathLike):
        return None
    try:
        with Path(source).open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    except OSError:
        return None


def json_bytes(document: Any) -> bytes:
    return (json.dumps(document, indent=1, allow_nan=False) + "\n").encode()


def csv_bytes(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(
        [visible(_inert(cell)) if isinstance(cell, str) else cell for cell in row]
        for row in chain([header], rows)
    )
    return text.getvalue().encode(errors="backslashreplace")


def visible(text: str) -> str:
    r"""With control characters spelt out, those that reverse text or cannot be encoded among them.

    >>> print(visible("São\x1b[2J\nPaulo"))
    São\x1b[2J\nPaulo
    """
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def _inert(text: str) -> str:
    """Text that a spreadsheet will not run as a formula.

    >>> [_inert(text) for text in ("=1+1", "-1", "+", "<=50K")]
    ["'=1+1", '-1', '+', '<=50K']
    """
    is_formula = re.match(r"\s*[=+\-@]|[\t\r]", text) and not re.fullmatch(r"[-+][\d.]*", text)
    return "'" + text if is_formula else text


def state_folder() -> Path:
    """What this machine's user must remember between commands, outside any kit or run."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "fedmerit")
