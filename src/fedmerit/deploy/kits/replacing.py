"""Moving a site to another kit without losing its policy, its privacy account or its logs.

Whoever provisions has none of these, so the site carries them over itself. It also keeps a note
outside the kit of what last served each file, so that forgetting to do so stops the site.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from fedmerit.core.errors import InputError, RunError, quoted
from fedmerit.core.files import state_folder, write_atomically, write_files
from fedmerit.core.frozen import Frozen
from fedmerit.deploy.kits.authority import REQUEST
from fedmerit.deploy.kits.kit import IDENTITY, KEYS, MEMBERS, Kit, named
from fedmerit.deploy.site.consent import SPENT
from fedmerit.deploy.site.policy import POLICY, read_policy

_NEW_POLICY, _RETIRED = "policy.new.toml", "replaced-by"
# All else in a kit is the site's memory, so a new kind of record needs no line here.
_KITS_OWN = {IDENTITY, KEYS, MEMBERS, REQUEST, POLICY, _NEW_POLICY, _RETIRED}
_FLARES_OWN = re.compile(
    r"\..*|startup|local|transfer|readme\.txt|(flare|audit)\.log|(error_)?log(_fl)?\.(txt|json).*"
    r"|.*\.fl|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
)


class _Note(Frozen):
    folder: str
    identity: str
    policy: str
    has_spent: bool


def carry_over(earlier: Kit, kit: Kit) -> bool:
    """Whether there was anything left to do. Safe to repeat, also after a crash."""
    old, new = earlier.folder, kit.folder
    if _identity(old) == _identity(new):
        raise InputError(f"--replaces {earlier.where} is this same kit. Name the earlier one.")
    if _read(old / _RETIRED).decode() == _identity(new):
        return False
    refuse_retired(earlier)
    if earlier.name != kit.name:
        raise InputError(
            f"--replaces {earlier.where} is the kit of {earlier.title}, not {quoted(kit.name)}. "
            "Name this site's earlier kit, or have it provisioned under its earlier name."
        )
    read_policy(old / POLICY)
    for path in sorted(old.iterdir()):
        if path.name not in _KITS_OWN and not _FLARES_OWN.fullmatch(path.name):
            _carry(path, new / path.name)
    if _read(old / POLICY) != _read(new / POLICY):
        write_atomically(new / _NEW_POLICY, _read(new / POLICY))
        write_atomically(new / POLICY, _read(old / POLICY))
    write_atomically(old / _RETIRED, _identity(new).encode())
    return True


def _carry(old: Path, new: Path) -> None:
    if old.is_dir():
        new.mkdir(exist_ok=True)
        for path in old.iterdir():
            _carry(path, new / path.name)
    elif old.suffix in (".jsonl", ".log"):
        # A line without its end was cut short by a crash, before the reply that it announced.
        earlier, later = b"".join(_read(old).rpartition(b"\n")[:2]), _read(new)
        if not later.startswith(earlier):
            write_atomically(new, earlier + later)
    elif not new.exists():
        write_atomically(new, _read(old))
        shutil.copymode(old, new)


def refuse_retired(kit: Kit) -> None:
    """Two kits with a copy of one account could each spend what is left of it."""
    if (kit.folder / _RETIRED).exists():
        raise InputError(
            f"The kit {kit.where} was replaced, and its privacy account has moved. Use the newer kit."
        )


def refuse_reset(kit: Kit, file: Path) -> None:
    """Stop a kit that would serve this file without the rules or the account of the last one."""
    try:
        note = _Note.model_validate_json(_note_path(kit, file).read_bytes())
    except (OSError, RuntimeError, ValidationError):
        return
    if note.identity == _identity(kit.folder):
        return
    old = Path(note.folder)
    if _identity(old) == note.identity:
        note, remedy = _note(old), f"Add --replaces {named(old)} to carry them over"
    else:
        remedy = "Restore that kit to another folder and name it with --replaces"
    # A kit unpacked over the old one leaves the account in place, but not the policy.
    loses_account = note.has_spent and not (old == kit.folder and (old / SPENT).exists())
    if loses_account or note.policy != _note(kit.folder).policy:
        raise InputError(
            f"This file was last served by another kit, in {named(old)}, whose policy or privacy "
            f"account this kit lacks. {remedy}, or add --fresh to go on without them."
        )


def remember(kit: Kit, file: Path, say: Callable[[str], None]) -> None:
    try:
        path = _note_path(kit, file)
        write_files(path.parent, {path.name: _note(kit.folder).model_dump_json().encode()})
    except (InputError, RunError, RuntimeError):
        say(
            "Warning: no note of this kit could be kept, so a later kit will not ask for "
            "--replaces. Check its policy, and that XDG_STATE_HOME is a writable folder."
        )


def _note(folder: Path) -> _Note:
    return _Note(
        folder=str(folder),
        identity=_identity(folder),
        policy=read_policy(folder / POLICY).model_dump_json(exclude_defaults=True),
        has_spent=bool(_read(folder / SPENT)),
    )


def _note_path(kit: Kit, file: Path) -> Path:
    key = hashlib.sha256(kit.name.encode() + b"\0" + os.fsencode(file.resolve())).hexdigest()
    return state_folder() / f"{key}.json"


def _identity(folder: Path) -> str:
    return hashlib.sha256(_read(folder / IDENTITY)).hexdigest()


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""
