"""Bringing a study's sites up on its engine."""

import logging
import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from fedmerit.core.errors import InputError, listed, quoted, suggestion
from fedmerit.core.files import state_folder
from fedmerit.core.options import by_site, flag
from fedmerit.core.registry import load
from fedmerit.core.runtime import require_extra
from fedmerit.data.agreeing.summarising import labelled_rows
from fedmerit.data.harmonising import name_key
from fedmerit.data.reading.frames import is_frame
from fedmerit.data.reading.identities import split_by_site, with_labels
from fedmerit.data.reading.table import Table, read_table
from fedmerit.data.recoding import harmonised
from fedmerit.data.selection import eligible
from fedmerit.data.settings import SITE_BY_SITE, Dialect
from fedmerit.federation.coordinator.connection import KeptReplies
from fedmerit.federation.coordinator.privacy_budget import PrivacyBudget
from fedmerit.federation.coordinator.secure_aggregation import SecureSum, Totals
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.engines import Engine, Status
from fedmerit.federation.engines.local import Simulation, SourceReader, local_engine
from fedmerit.federation.engines.ray import OneFile, Sources, ray_engine
from fedmerit.federation.masks import FEWEST_SITES, MOST_SITES
from fedmerit.federation.messages import COORDINATOR
from fedmerit.federation.site.site_data import Reader
from fedmerit.models.registry import build_model
from fedmerit.runs.inputs import Inputs, with_approval
from fedmerit.runs.registry import PLANTED_SITE, REAL_SITES
from fedmerit.runs.study.settings import Study

_MANY_CELLS = 20_000_000


def to_stderr(message: str) -> None:
    """For a command with no display of its own, which must not wait in silence."""
    logging.getLogger("fedmerit").warning("%s", message)


@dataclass(frozen=True)
class Scope:
    """What a command does with its study.

    Attributes:
        candidates: The studies that it trains, if there are several.
        trial_seeds: With how many seeds it tries each.
        prediction, threshold: Of an audit.
        inputs: Of the finished model that it predicts with.
    """

    command: Literal["run", "check", "describe", "audit", "compare", "predict"] = "run"
    candidates: Sequence[Study] = ()
    trial_seeds: int = 0
    prediction: str | None = None
    threshold: float | None = None
    inputs: tuple[str, ...] = ()

    @property
    def trains(self) -> bool:
        return self.command in ("run", "compare")


@contextmanager
def connect(
    inputs: Inputs, status: Status = to_stderr, scope: Scope | None = None
) -> Iterator[Federation]:
    """Real sites are first asked to approve the `scope`, unless the inputs hold their approval."""
    study, build = inputs.study, partial(build_model, factory=inputs.factory)
    settings = study.engine
    kept = None if settings.keep_replies is None else KeptReplies(Path(settings.keep_replies))
    if kept and inputs.with_baselines:
        status(f"Every reply is kept, and listed in {quoted(str(kept.index), 300)}.")
    with ExitStack() as stack:
        approval, absences, validator = None, [], None
        if settings.name == "flare":
            real_sites = load(REAL_SITES)(inputs, status, scope)
            engine, approval, absences = stack.enter_context(real_sites)
            study = with_approval(inputs, approval).study
        else:
            # Whoever checks their own files may see their exact counts and cells.
            is_own_check = scope is not None and scope.command == "check" and kept is None
            faults = study.simulation.faults
            planted = {site: partial(load(PLANTED_SITE), own) for site, own in faults.items()}
            # Whoever asks to see what would leave gets a real site's answers, memory and all.
            filters = state_folder() / "filters" if kept else None
            simulation = Simulation(build, planted, guarded=not is_own_check, filters=filters)
            engine = stack.enter_context(_simulating(inputs, simulation, status))
        require_known_sites(study, engine.sites, inputs.validation is not None)
        if inputs.validation is not None:
            own = {COORDINATOR: SourceReader(inputs.validation, None)}
            holder = local_engine(own, settings.workers, Simulation(build, guarded=False))
            validator = stack.enter_context(holder)
        federation = Federation(engine, validator, kept)
        federation.approval, federation.absences = approval, absences
        _protect(federation, study, status)
        yield federation


def _simulating(
    inputs: Inputs, simulation: Simulation, status: Status
) -> AbstractContextManager[Engine]:
    settings = inputs.study.engine
    if settings.name == "ray":
        require_extra("ray", "--engine ray")
        return ray_engine(_simulated_sites(inputs), settings, simulation, status)
    simulation = replace(simulation, tables_on_disk=_is_large(inputs))
    sources = _simulated_sites(inputs)
    readers = sources.split(sources.source) if isinstance(sources, OneFile) else sources
    return local_engine(readers, settings.workers, simulation)


def _is_large(inputs: Inputs) -> bool:
    return len(inputs.files) > 1 and sum(map(_cells, inputs.files.values())) > _MANY_CELLS


def approved(inputs: Inputs, status: Status, scope: Scope) -> Inputs:
    """For work that connects several times under one plan."""
    if inputs.study.engine.name != "flare":
        return inputs
    with connect(inputs, status, scope) as federation:
        return with_approval(inputs, federation.approval)


def _protect(federation: Federation, study: Study, status: Status) -> None:
    if study.privacy.epsilon is not None:
        require_extra("privacy", "--epsilon")
        federation.budget = PrivacyBudget(study.privacy, study.training.rounds)
    if study.privacy.secure_aggregation:
        if not FEWEST_SITES <= len(federation.sites) <= MOST_SITES:
            raise InputError(
                f"--secure-aggregation takes {FEWEST_SITES} to {MOST_SITES} sites, not "
                f"{len(federation.sites):,}: of two, each could work out the other's update, and the "
                "cost grows with their square. Change the sites, or leave it out."
            )
        federation.totals = Totals(SecureSum(federation, study.engine.absent == "continue", status))


def already_read(inputs: Inputs) -> Inputs:
    """For several simulations, each file is read just once. But Ray's workers read their own."""
    if inputs.study.engine.name == "ray":
        return inputs
    study, data, tables = inputs.study, inputs.study.data, {}
    expected = [column for column in (data.site_column, data.label) if column]
    for name, source in (inputs.files | inputs.tables).items():
        site = None if data.site_column else name
        tables[name] = read_table(source, study.reading.dialect(site, inputs.files), site, expected)
    return replace(inputs, files=tables)


def with_tables(inputs: Inputs) -> Inputs:
    """For several runs, the files are read once, unless workers read them or they would fill memory."""
    if inputs.study.engine.name != "local" or _is_large(inputs):
        return inputs
    return replace(inputs, tables=already_read(inputs).files)


def _simulated_sites(inputs: Inputs) -> Sources:
    study = inputs.study
    if not inputs.files:
        raise InputError(
            "No files were given. Name one for each site, or a TOML study with `files`."
        )
    if study.data.site_column is None:
        sources = inputs.files | inputs.tables
        return {site: SourceReader(source, site) for site, source in sources.items()}
    if len(inputs.files) > 1:
        raise InputError("--site-column splits one file. Give one file, or leave the option out.")
    if name_key(study.data.site_column) == name_key(study.data.label or ""):
        raise InputError("--site-column and --label name the same column. Change one of them.")
    references = () if study.model.site_effects == "fixed" else study.model.references
    for option, named in (("--keep", study.data.keep), ("--reference", references)):
        if name_key(study.data.site_column) in map(name_key, named):
            raise InputError(
                f"{option} names the site column, {quoted(study.data.site_column)}, which is no input. "
                f"Remove it from {option}. In a glm, --site-effects fixed gives each site an intercept."
            )
    ((name, source),) = (inputs.files | inputs.tables).items()
    return OneFile(source, partial(_split, study, study.data.site_column, name))


def _split(study: Study, column: str, name: str, source: Any) -> dict[str, Reader]:
    expected = [own for own in (column, study.data.label) if own]
    table = read_table(source, study.reading.dialect(None, [name]), None, expected)
    every = split_by_site(table, column)
    parts = _with_eligible_rows(study, with_labels(every, study.data.label))
    gone = [len(part) for site, part in every.items() if site not in parts]
    elsewhere = len(gone), sum(gone)
    return {site: partial(_held, replace(own, elsewhere=elsewhere)) for site, own in parts.items()}


def _with_eligible_rows(study: Study, parts: dict[str, Table]) -> dict[str, Table]:
    """Leave out the sites that `--where` empties. No one can simply omit their files, as there is one."""
    if not (where := study.data.where):
        return parts
    empty = []
    for site, part in parts.items():
        table, label = harmonised(part, study.reading.dialect(site))[0], study.data.label
        table = labelled_rows(table, label) if label else table
        if eligible(table, where).sum() < min(study.data.min_count, len(table)):
            empty.append(site)
    if not empty or len(empty) == len(parts):
        return parts
    doubt = f"Too few rows meet --where at {listed(empty)}, so those sites are left out and get no value."
    return {site: part.noting(doubt) for site, part in parts.items() if site not in empty}


def _cells(source: Any) -> int:
    if isinstance(source, str | os.PathLike) and Path(source).is_file():
        return Path(source).stat().st_size // 4
    return math.prod(source.shape) if is_frame(source) else 0


def _held(table: Table, dialect: Dialect, label: str | None) -> Table:
    return table


def require_known_sites(study: Study, sites: Collection[str], has_validation: bool) -> None:
    named = {"", *sites, *["validation"] * has_validation}
    for change in (own for own in study.reading.changes if own.site not in named):
        remedy = "For a column whose name has a colon, begin with a colon."
        raise InputError(
            change.fault(change.site, f"is no site. {suggestion(change.site, sites)} {remedy}")
        )
    for option in ("plant", "owner", *SITE_BY_SITE):
        known = list(sites)
        if option in SITE_BY_SITE:
            known = known if study.data.site_column is None else []
            known += ["validation"] if has_validation else []
        for site, _ in by_site(study.option(option)):
            if site is not None and site not in known:
                remedy = suggestion(site, known) if known else "There is one file: leave SITE= out."
                raise InputError(f"{flag(option)} names no site: {quoted(site)}. {remedy}")
