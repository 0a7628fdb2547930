"""Bringing a study's sites up on its engine."""

import logging
import math
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.core.options import by_site, flag
from fedmerit.core.registry import load
from fedmerit.core.runtime import require_extra
from fedmerit.data.partition import split_by_site, with_labels
from fedmerit.data.reading.table import Table, read_table
from fedmerit.data.reading.typed import is_frame
from fedmerit.data.settings import SITE_BY_SITE, Dialect
from fedmerit.data.spelling import name_key
from fedmerit.federation.coordinator.kept_replies import KeptReplies
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.engines import Engine
from fedmerit.federation.engines.local import Simulation, SourceReader, local_engine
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


Status = Callable[[str], None]


@contextmanager
def connect(
    inputs: Inputs, status: Status = to_stderr, scope: Scope | None = None
) -> Iterator[Federation]:
    """Real sites are first asked to approve the `scope`, unless the inputs hold their approval."""
    study, build = inputs.study, partial(build_model, factory=inputs.factory)
    kept = (
        None if study.engine.keep_replies is None else KeptReplies(Path(study.engine.keep_replies))
    )
    if kept and inputs.with_baselines:
        status(f"Every reply is kept, and listed in {quoted(str(kept.index), 300)}.")
    # Whoever checks their own files may see their exact counts and cells.
    is_own_check = scope is not None and scope.command == "check" and kept is None
    planted = {s: partial(load(PLANTED_SITE), own) for s, own in study.simulation.faults.items()}
    simulation = Simulation(build, planted, guarded=not is_own_check)
    approval, absences = None, []
    with ExitStack() as stack:
        engine: Engine
        if study.engine.name == "flare":
            engine, approval, absences = stack.enter_context(
                load(REAL_SITES)(inputs, status, scope)
            )
            study = with_approval(inputs, approval).study
        elif study.engine.name == "ray":
            require_extra("ray", "--engine ray")
            from fedmerit.federation.engines.ray import ray_engine

            engine = stack.enter_context(
                ray_engine(_simulated_sites(inputs), study.engine, simulation, status)
            )
        else:
            engine = stack.enter_context(
                local_engine(
                    _simulated_sites(inputs),
                    study.engine.workers,
                    replace(simulation, tables_on_disk=_is_large(inputs)),
                )
            )
        require_known_sites(study, engine.sites, inputs.validation is not None)
        validator = None
        if inputs.validation is not None:
            own = {COORDINATOR: SourceReader(inputs.validation, None)}
            validator = stack.enter_context(
                local_engine(own, study.engine.workers, Simulation(build, guarded=False))
            )
        federation = Federation(engine, validator, kept)
        federation.approval, federation.absences = approval, absences
        _protect(federation, study, status)
        yield federation


def approved(inputs: Inputs, status: Status, scope: Scope) -> Inputs:
    """For work that connects several times under one plan."""
    if inputs.study.engine.name != "flare":
        return inputs
    with connect(inputs, status, scope) as federation:
        return with_approval(inputs, federation.approval)


def _protect(federation: Federation, study: Study, status: Status) -> None:
    if study.privacy.epsilon is not None:
        require_extra("privacy", "--epsilon")
        from fedmerit.federation.coordinator.privacy_budget import PrivacyBudget

        federation.budget = PrivacyBudget(study.privacy, study.training.rounds)
    if study.privacy.secure_aggregation:
        from fedmerit.federation.coordinator.secure_aggregation import SecureSum, Totals
        from fedmerit.federation.crypto.masks import FEWEST_SITES, MOST_SITES

        if not FEWEST_SITES <= len(federation.sites) <= MOST_SITES:
            raise InputError(
                f"--secure-aggregation takes {FEWEST_SITES} to {MOST_SITES} sites, not "
                f"{len(federation.sites):,}: of two, each could work out the other's update, and the "
                "cost grows with their square. Change the sites, or leave it out."
            )
        federation.totals = Totals(
            federation, SecureSum(federation, study.engine.absent == "continue", status)
        )


def already_read(inputs: Inputs) -> Inputs:
    """The same inputs, for several simulations, with each file read just once."""
    study, tables = inputs.study, {}
    for name, source in inputs.files.items():
        site, expected = (
            None if study.data.site_column else name,
            filter(None, (study.data.site_column, study.data.label)),
        )
        tables[name] = read_table(source, study.reading.dialect(site), site, list(expected))
    return replace(inputs, files=tables)


def _simulated_sites(inputs: Inputs) -> dict[str, Reader]:
    study = inputs.study
    if not inputs.files:
        raise InputError(
            "No files were given. Name one for each site, or a TOML study with `files`."
        )
    if study.data.site_column is None:
        return {site: SourceReader(source, site) for site, source in inputs.files.items()}
    if len(inputs.files) > 1:
        raise InputError("--site-column splits one file. Give one file, or leave the option out.")
    if name_key(study.data.site_column) == name_key(study.data.label or ""):
        raise InputError("--site-column and --label name the same column. Change one of them.")
    (table,) = already_read(inputs).files.values()
    references = () if study.model.site_effects == "fixed" else study.model.references
    for option, named in (("--keep", study.data.keep), ("--reference", references)):
        if name_key(study.data.site_column) in map(name_key, named):
            raise InputError(
                f"{option} names the site column, {quoted(study.data.site_column)}, which is no input. "
                f"Remove it from {option}. In a glm, --site-effects fixed gives each site an intercept."
            )
    parts = with_labels(split_by_site(table, study.data.site_column), study.data.label)
    return {site: partial(_held, part) for site, part in parts.items()}


def _is_large(inputs: Inputs) -> bool:
    def cells(source: Any) -> int:
        if is_frame(source):
            return math.prod(source.shape)
        return (
            Path(source).stat().st_size // 4
            if isinstance(source, str | os.PathLike) and Path(source).is_file()
            else 0
        )

    return len(inputs.files) > 1 and sum(map(cells, inputs.files.values())) > _MANY_CELLS


def _held(table: Table, dialect: Dialect, label: str | None) -> Table:
    return table


def require_known_sites(study: Study, sites: Collection[str], has_validation: bool) -> None:
    for option in ("plant", "owner", *SITE_BY_SITE):
        known = list(sites)
        if option in SITE_BY_SITE:
            known = known * (study.data.site_column is None) + ["validation"] * has_validation
        for site, _ in by_site(study.option(option)):
            if site is not None and site not in known:
                remedy = suggestion(site, known) if known else "There is one file: leave SITE= out."
                raise InputError(f"{flag(option)} names no site: {quoted(site)}. {remedy}")
