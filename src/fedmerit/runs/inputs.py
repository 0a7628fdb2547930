"""Gathering a study and its files from arguments, a TOML file, or an unfinished run."""

import os
import tomllib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedmerit.core.errors import InputError, quoted
from fedmerit.data.changes import CHANGES, parse_change
from fedmerit.data.reading.delimited import read_delimited
from fedmerit.data.reading.examples import LABEL, is_dataset
from fedmerit.data.reading.frames import is_frame
from fedmerit.data.reading.identities import name_files
from fedmerit.data.reading.table import Table
from fedmerit.data.settings import SITE_BY_SITE, Dialect
from fedmerit.federation.messages import Trial
from fedmerit.models.family import Factory
from fedmerit.models.registry import AUTO, NETWORK, factory_name, load_factory, require_own_module
from fedmerit.models.training.records import ModelChoice
from fedmerit.models.training.settings import NAMED
from fedmerit.payouts.terms import BY_SITE, entries_without
from fedmerit.runs.ledger.manifest import MANIFEST, read_manifest, stored_options
from fedmerit.runs.study.build import Candidates, make_candidates, make_study
from fedmerit.runs.study.settings import Study

_PATHS = ("files", "validation", "out", "kit", "keep_replies", "since", "revises")


@dataclass(frozen=True)
class Inputs:
    """`files` and `validation` hold paths or data frames. A comparison sets `trial`.

    Under `--model auto`, `study` is the first of the `candidates` until the `choice` is made.
    Real sites are not asked again once there is an `approval`. `tables` are `files` already read.
    """

    study: Study
    files: dict[str, Any]
    validation: Any
    out: Path | None
    factory: Factory | None = None
    trial: Trial | None = None
    with_baselines: bool = True
    candidates: Candidates | None = None
    choice: ModelChoice | None = None
    approval: dict[str, Any] | None = None
    tables: dict[str, Table] = field(default_factory=dict)

    @property
    def studies(self) -> list[Study]:
        """Each that may be run."""
        return [*self.candidates.studies.values()] if self.candidates else [self.study]


def gather(files: Any, options: Mapping[str, Any], trains: bool = True) -> Inputs:
    """`trains` is False for a command that only reads the files."""
    files, given = with_study_file(files, options)
    began: dict[str, Any] = {}
    if given.get("resume") and "out" in given:
        files, given, began = _resuming(files, given, Path(given["out"]))
    out, validation = given.pop("out", None), given.pop("validation", None)
    sites, model = name_sites(files), given.get("model")
    if any(map(is_dataset, sites.values())):
        given["label"], model = LABEL, model or NETWORK
    given |= _own_graph(given)
    given["model"] = factory_name(model) if callable(model) else model
    candidates = None
    # A protocol of a vertical study has a model of its own.
    if model == AUTO or (model is None and not given.get("vertical")):
        candidates, model = make_candidates(given, validation is not None, trains), None
        studies = list(candidates.studies.values())
        # The last takes the most kinds of file, so a command that only reads them goes by that.
        study = studies[0 if trains else -1]
    else:
        study = _make_study(given, began, validation is not None, trains)
    if study.vertical.enabled and any(map(is_dataset, sites.values())):
        raise InputError("--vertical takes tables, not datasets. Give files or data frames.")
    folder, kept = None if out is None else Path(out), study.engine.keep_replies
    if folder and kept and Path(kept).resolve().is_relative_to(folder.resolve()):
        raise InputError(
            "--keep-replies cannot lie in --out, which holds only the sealed run. Name a folder beside it."
        )
    factory = load_factory(model or study.model.name)
    return Inputs(study, sites, validation, folder, factory, candidates=candidates)


def _resuming(
    files: Any, given: dict[str, Any], folder: Path
) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """The files, the options, and the settings that the run began with."""
    if files is not None and not (folder / MANIFEST).exists():
        return files, given, {}
    manifest = read_manifest(folder)
    if files is None:
        stored = stored_options(manifest, folder)
        if "model" not in given:
            require_own_module(stored["model"])
        del stored["algorithm"]
        files, given = stored.pop("files"), stored | given
    if given.get("model", AUTO) == AUTO:
        given["model"] = manifest.settings["model"]
    return files, given, manifest.settings


def _make_study(
    given: dict[str, Any], began: dict[str, Any], has_validation: bool, trains: bool
) -> Study:
    """A resumed run keeps its algorithm. An option that rules that out is refused later, as a change."""
    if began:
        with suppress(InputError):
            return make_study({"algorithm": began["algorithm"]} | given, has_validation, trains)
    return make_study(given, has_validation, trains)


def with_study_file(files: Any, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The files and options. Those given directly override those of a TOML study."""
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(files, list | tuple) and len(files) == 1 and _is_study_file(files[0]):
        files = files[0]
    if not _is_study_file(files):
        return files, given
    stored = _read_toml(Path(files))
    return stored.pop("files", None), stored | given


def _own_graph(given: Mapping[str, Any]) -> dict[str, Any]:
    """A file, mapping or NetworkX graph as plain links, so that the study holds the graph itself."""
    graph = given.get("topology", "custom" if given.get("neighbours") else "star")
    if hasattr(graph, "edges"):
        links = [(receiver, sender) for sender, receiver in graph.to_directed().edges]
    elif isinstance(graph, Mapping):
        return {"topology": "custom", "neighbours": graph}
    elif _is_path(graph) and graph not in NAMED and Path(graph).is_file():
        links = _read_links(Path(graph))
    else:
        return {"topology": str(graph)}
    return {"topology": "custom", "neighbours": sorted(f"{one}={other}" for one, other in links)}


def _read_links(path: Path) -> list[tuple[str, str]]:
    """Two sites on each line. Links run both ways, unless the header is `from,to`."""
    where = f"--topology {quoted(path.name)}"
    grid = read_delimited(path.read_bytes(), Dialect(), where)
    written = grid.written().rows()
    rows = [[cell.strip() for cell in row if cell and cell.strip()] for row in written]
    for line, row in zip(grid.lines, rows, strict=True):
        if row and len(row) != 2:
            raise InputError(f"{where}, line {line}: write two sites' names on each line.")
    links = [(row[1], row[0]) for row in rows if row]
    if links and tuple(map(str.lower, links[0])) == ("to", "from"):
        return links[1:]
    return links + [(other, one) for one, other in links]


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_study_file(source: Any) -> bool:
    return _is_path(source) and Path(source).suffix.lower() == ".toml"


def _read_toml(path: Path) -> dict[str, Any]:
    where = f"Study {quoted(str(path), 300)}"
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{where} cannot be read: {error.strerror}. Check the path.") from None
    except RecursionError:
        raise InputError(f"{where} nests its values too deeply. Correct it.") from None
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise InputError(f"{where} is not valid TOML in UTF-8: {error}. Correct it.") from None

    def beside_study(value: Any) -> Any:
        if isinstance(value, dict):
            return {site: beside_study(file) for site, file in value.items()}
        if isinstance(value, list):
            return [beside_study(file) for file in value]
        if not isinstance(value, str):
            raise InputError(f"{where}: {value!r} is not a path. Write paths in quotes.")
        return path.parent / Path(value).expanduser()

    if isinstance(graph := document.get("topology"), str) and (path.parent / graph).is_file():
        document["topology"] = graph if graph in NAMED else path.parent / graph
    options = {name.replace("-", "_"): value for name, value in document.items()}
    return options | {name: beside_study(options[name]) for name in _PATHS if name in options}


def name_sites(files: Any) -> dict[str, Any]:
    if files is None:
        return {}
    if isinstance(files, Mapping):
        named = {str(name): source for name, source in files.items()}
        if len(named) < len(files) or "" in named:
            raise InputError(
                "Every site needs a name of its own. Rename the empty or repeated one."
            )
        return named
    is_one = _is_path(files) or is_frame(files) or is_dataset(files)
    sources = list(files) if isinstance(files, Iterable) and not is_one else [files]
    if any(map(_is_study_file, sources)):
        raise InputError("Give either one TOML study or data files. List the files in the study.")
    if all(map(_is_path, sources)):
        return name_files([Path(source) for source in sources])
    return {f"site-{number}": source for number, source in enumerate(sources, start=1)}


def with_approval(inputs: Inputs, approval: dict[str, Any] | None) -> Inputs:
    """The inputs under a plan that is settled, with no option that names a site which is out."""
    if approval is None:
        return inputs
    out = approval.get("out", ())
    study, candidates = _without(inputs.study, out), inputs.candidates
    if candidates is not None:
        studies = {name: _without(own, out) for name, own in candidates.studies.items()}
        candidates = replace(candidates, studies=studies)
    return replace(inputs, study=study, candidates=candidates, approval=approval)


def _without(study: Study, out: Collection[str]) -> Study:
    entries = {n: entries_without(study.option(n), out) for n in (*BY_SITE, "owner", *SITE_BY_SITE)}
    names = {n: tuple(s for s in study.option(n) if s not in out) for n in ("pay_anyway", "advice")}
    changes = {
        n: tuple(e for e in study.option(n) if parse_change(n, e).site not in out) for n in CHANGES
    }
    return study.with_options(**entries, **names, **changes)
