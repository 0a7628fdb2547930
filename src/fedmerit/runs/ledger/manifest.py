"""study.json: the settings, inputs and versions of a run, and the check that a resumed one has the same."""

import json
import os
import platform
from collections.abc import Collection, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedmerit.core.errors import InputError, RunError, listed, quoted
from fedmerit.core.files import file_hash
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import flag
from fedmerit.core.version import __version__
from fedmerit.data.agreeing.summaries import Profile
from fedmerit.data.reading.table import read_table
from fedmerit.federation.messages import COORDINATOR
from fedmerit.runs import migrations
from fedmerit.runs.migrations import FORMAT
from fedmerit.runs.study.build import make_study
from fedmerit.runs.study.settings import Study

MANIFEST = "study.json"
# The hashes of a private simulation's files, which a finished run must not hold.
HASHES = "hashes.json"
_REMEDY = "Restore what the run started with, or start again with a new --out."


class Input(Frozen):
    """A private site gives no count of rows and no hash. A real one numbers its file's versions."""

    file: str
    sha256: str
    rows: int | None
    reading: dict[str, str]


class Manifest(Frozen):
    """`paths` and `kit` are relative to the run folder, and null for data frames."""

    format: int
    settings: dict[str, Any]
    inputs: dict[str, Input]
    paths: dict[str, str | None]
    versions: dict[str, str]
    kit: str | None = None
    approval: dict[str, Any] | None = None


def read_manifest(folder: Path) -> Manifest:
    where = f"Folder {quoted(str(folder), 300)}"
    try:
        document = json.loads((folder / MANIFEST).read_bytes())
        if document["format"] > FORMAT:
            raise InputError(
                f"{where} has format {document['format']}, and this fedmerit reads up to "
                f"{FORMAT}. Upgrade fedmerit."
            )
        return Manifest.model_validate(migrations.manifest(document))
    except OSError:
        failure = RunError if (folder / "ledger.jsonl").exists() else InputError
        raise failure(
            f"{where} has no readable {MANIFEST}. Name the --out folder of a run."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise RunError(f"{where}: {MANIFEST} is damaged. Restore it from a copy.") from None


def make_manifest(
    study: Study, profiles: Mapping[str, Profile], sources: Mapping[str, Any], folder: Path | None
) -> Manifest:
    kit = None if study.engine.kit is None else _relative(study.engine.kit, folder)
    libraries = {name: version(name) for name in ("numpy", "polars")}
    return Manifest(
        format=FORMAT,
        settings=study.settings,
        inputs={
            site: Input(
                file=found.file, sha256=found.sha256, rows=found.rows or None, reading=found.reading
            )
            for site, found in profiles.items()
        },
        paths={name: _relative(sources[name], folder) for name in sorted(sources)},
        kit=kit,
        versions={"fedmerit": __version__, "python": platform.python_version(), **libraries},
    )


def stored_options(manifest: Manifest, folder: Path) -> dict[str, Any]:
    """The options and files with which a run was started."""
    if None in manifest.paths.values():
        raise InputError("This run was given data frames. Resume it with the same call in Python.")
    files = {site: (folder / str(path)).resolve() for site, path in manifest.paths.items()}
    remote = {} if manifest.kit is None else {"engine": "flare", "kit": folder / manifest.kit}
    return manifest.settings | remote | {"validation": files.pop(COORDINATOR, None), "files": files}


def require_same(
    stored: Manifest,
    current: Manifest,
    left_out: Collection[str],
    open_options: Collection[str] = (),
) -> None:
    """Refuse to resume with anything that could change the result."""
    # Only real sites are invited by name, and a run does not store its engine.
    engine = "flare" if stored.settings.get("sites") else None
    before = make_study(stored.settings | {"engine": engine}).settings
    # The algorithm comes last, since another option's change can change its default.
    for name, now in sorted(current.settings.items(), key=lambda item: item[0] == "algorithm"):
        if now != before[name] and name not in open_options:
            raise InputError(
                f"Cannot resume: {flag(name)} was {before[name]!r} and is now {now!r}. {_REMEDY}"
            )
    if other := sorted((stored.inputs.keys() ^ current.inputs.keys()) - set(left_out)):
        names = listed(site or "--validation" for site in other)
        raise InputError(f"Cannot resume: the sites have changed ({names}). {_REMEDY}")
    checked_apart = migrations.exact_hashes(stored.model_dump())
    for site, found in current.inputs.items():
        if site not in checked_apart and found.sha256 != stored.inputs[site].sha256:
            owner = f"site {quoted(site)}" if site else "--validation"
            raise InputError(
                f"Cannot resume: file {quoted(found.file)} of {owner} has changed. {_REMEDY}"
            )


def own_hashes(study: Study, files: Mapping[str, Any]) -> dict[str, str]:
    """Of the files that this machine holds. Sites in a private study do not give theirs."""
    dialects = {
        n: study.reading.dialect(n, files).model_copy(update={"by_cell": True}) for n in files
    }
    return {
        name: file_hash(source) or read_table(source, dialects[name], name).sha256
        for name, source in files.items()
    }


def require_same_hashes(stored: Manifest, folder: Path, current: Mapping[str, str]) -> None:
    before = migrations.exact_hashes(stored.model_dump())
    if (folder / HASHES).exists():
        before = json.loads((folder / HASHES).read_bytes())
    if changed := [name for name, own in current.items() if before.get(name, own) != own]:
        raise InputError(f"Cannot resume: the file of {listed(changed)} has changed. {_REMEDY}")


def _relative(source: Any, folder: Path | None) -> str | None:
    if folder is None or not isinstance(source, str | os.PathLike):
        return None
    try:
        return Path(os.path.relpath(Path(source).resolve(), folder.resolve())).as_posix()
    except ValueError:  # Another Windows drive.
        return Path(source).resolve().as_posix()
