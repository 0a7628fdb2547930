"""Applying a run's schema and model to new rows, with doubts about those."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from fedmerit.core.errors import ContentError, InputError, RunError, listed, quoted, suggestion
from fedmerit.core.registry import load
from fedmerit.data.changes import CHANGES, changes_in
from fedmerit.data.design import SITE
from fedmerit.data.encoding import Rows, encode, is_complete
from fedmerit.data.evaluation import cells_among, with_derived
from fedmerit.data.harmonising import category_key, loose_places, name_key
from fedmerit.data.reading.frames import frame_column, is_frame
from fedmerit.data.reading.layout import WrongWidthError
from fedmerit.data.reading.table import Table, read_table
from fedmerit.data.recoding import harmonised
from fedmerit.data.schema import NumberFeature
from fedmerit.data.selection import eligible
from fedmerit.data.settings import READING_OPTIONS, Dialect, time_columns
from fedmerit.data.treatment import Treatment
from fedmerit.models.family import Factory
from fedmerit.models.registry import build_model, load_factory, require_own_module
from fedmerit.models.stored import (
    SCHEMA,
    SITE_INTERCEPTS,
    StoredSchema,
    model_vector,
    peer_prefix_among,
)
from fedmerit.models.survival import baseline_hazard, predictions, require_survival
from fedmerit.runs.commands.new_tables import require_answers, require_columns, table_warnings
from fedmerit.runs.ledger.sealed import ModelFiles, Usage
from fedmerit.runs.registry import VERTICAL_PREDICTION
from fedmerit.runs.study.build import make_study


def reading_dialect(usage: Usage, options: Mapping[str, Any], site: str | None = None) -> Dialect:
    kept = usage.model_dump(include={"columns", "missing", "not_missing", "century", *CHANGES})
    given = {name: value for name, value in options.items() if value is not None}
    # A run that needed --decimal has files in which 1.234 is not to be taken for granted.
    cautious = {"keep_empty_rows": True, "point_is_usual": not usage.decimal}
    learnt = usage.conventions.get("", {}) | usage.conventions.get(site or "", {})
    dialect = make_study(kept | given).reading.dialect(site, usage.sites)
    return dialect.model_copy(update=cautious | {"learnt": learnt})


def with_ids(found: pl.DataFrame, table: Table, name: str | None, source: Any) -> pl.DataFrame:
    """With that column first: as a file writes it, or in a data frame's own type."""
    if name is None:
        return found
    name = table.require(name, "--id").name
    if name in found.columns or table.written is None:
        raise InputError(f"--id {quoted(name)} is the name of an output column. Rename it.")
    key = name_key(name)
    ids = frame_column(source, key) if is_frame(source) else table.written[key]
    return found.select(ids.alias(name), pl.all())


@dataclass(frozen=True)
class Applied:
    """A model's `[rows, outputs]` after any mitigation, its `own` before it, and warnings."""

    rows: Rows
    outputs: np.ndarray
    own: np.ndarray
    doubts: list[str]


class Predictor:
    """One model of a horizontal run, ready for any number of tables."""

    def __init__(
        self,
        files: ModelFiles,
        own_model: str | Factory | None = None,
        site: str | None = None,
        horizon: float | None = None,
    ) -> None:
        assert isinstance(files.stored, StoredSchema)
        self.files, self.stored, self.site, self.horizon = files, files.stored, site, horizon
        self.spec, self.schema = files.stored.model, files.stored.table
        require_survival(files.target, horizon)
        prefix = _whose_model(files, site)
        if own_model is None:
            require_own_module(self.spec.name)
        self.model = build_model(self.spec, self.schema, load_factory(own_model or self.spec.name))
        try:
            self.vector = model_vector(self.model, files.tensors, prefix)
        except (KeyError, ValueError):
            self.vector = np.zeros(0)
        if len(self.vector) != self.model.size:
            raise RunError(
                f"The model's tensors do not fit {SCHEMA}. Copy both files from one run."
            )
        self.treatment = Treatment.from_tensors(files.tensors)
        if not self.treatment.needs_groups:
            self.schema = self.schema.model_copy(update={"groupings": ()})

    def vector_at(self, site: str | None) -> np.ndarray:
        """With that site's random intercept, if it has one."""
        if site not in self._random_sites:
            return self.vector
        own = self.files.tensors[SITE_INTERCEPTS][self._random_sites.index(site)]
        return self.vector + own * np.eye(1, len(self.vector))[0]

    @property
    def _random_sites(self) -> tuple[str, ...]:
        return self.files.usage.sites if SITE_INTERCEPTS in self.files.tensors else ()

    @property
    def site_column(self) -> str | None:
        """The column that would name each row's site."""
        taken = any(feature.key == SITE for feature in self.schema.features)
        return self.files.usage.site_column or (None if taken else SITE)

    def read(self, source: Any, options: Mapping[str, Any], every_row: bool = False) -> Table:
        schema, dialect = self.schema, reading_dialect(self.files.usage, options, self.site)
        expected = [feature.name for feature in schema.features]
        try:
            table = read_table(source, dialect, None, expected, every_row)
        except WrongWidthError:
            # New rows usually lack the label that the training files had.
            time = schema.target.time.name if schema.target.time else ""
            outcome = {schema.target.key, *map(name_key, (time, *time_columns(time)))}
            names = tuple(name for name in dialect.columns if name_key(name) not in outcome)
            dialect = dialect.model_copy(update={"columns": names})
            table = read_table(source, dialect, None, expected, every_row)
        table, changed = harmonised(table, dialect, is_strict=False)
        if changed:
            table = table.noting(f"Its columns were first changed by {listed(changed)}.")
        for own in schema.inputs:
            if isinstance(own, NumberFeature) and own.is_derived:
                table = with_derived(table, own.name)
            elif isinstance(own, NumberFeature) and own.in_words and own.key in table.columns:
                require_answers(table, table.columns[own.key])
        renamed = {own.site for own in changes_in(dict(self.files.usage)) if own.option == "rename"}
        require_columns(table, schema, sorted(renamed - {"", self.site}))
        return table

    def apply(self, table: Table, labelled: bool = False) -> Applied:
        schema, treatment = self.schema, self.treatment
        for grouping in schema.groupings:
            table.require(grouping.name, "the mitigation, which treats each group in its own way")
        rows = encode(table, schema, labelled, self.model.dtype)
        inputs, own = treatment.inputs(rows, schema), None
        for site, places in self._sites(table):
            part = replace(inputs if places is None else inputs.take(places), site=site)
            found = self.model.predictor(part)(self.vector_at(site)[None])[0]
            own = np.empty((len(rows), found.shape[1]), found.dtype) if own is None else own
            own[slice(None) if places is None else places] = found
        assert own is not None
        outputs = treatment.outputs(own[None], inputs, schema)[0]
        if not (finite := np.isfinite(outputs).all(axis=1)).all():
            line = table.lines[np.argmin(finite)]
            raise RunError(
                f"{table.where}, line {line}: the model overflows. Look for an extreme value."
            )
        return Applied(rows, outputs, own, list(self._doubts(table, rows)))

    def predictions(self, applied: Applied) -> tuple[pl.DataFrame, list[str]]:
        """For times to an event, the risk by the horizon. A mitigation then only decides."""
        target, doubts = self.schema.target, applied.doubts
        if (follow_up := target.time) is None:
            return predictions(applied.outputs, target), doubts
        horizon = follow_up.horizon if self.horizon is None else self.horizon
        hazard, more = baseline_hazard(follow_up, self.files.tensors, self.site, horizon)
        with np.errstate(divide="ignore"):
            risks = predictions(applied.own + np.log(hazard), target)
        if self.treatment.thresholds is None:
            return risks, doubts + more
        if horizon != follow_up.horizon:
            raise InputError(
                f"This run's group thresholds hold for --horizon {follow_up.horizon:g} only. Leave the "
                "option out, or run again with the other horizon."
            )
        if self.site is not None:
            more.append(
                "The score is by the site's baseline; the mitigated decision is by the pooled one."
            )
        names = np.array([group.name for group in target.classes])
        decided = names[(applied.outputs[:, 0] > 0).astype(int)]
        return risks.with_columns(prediction=decided), doubts + more

    def predict(
        self, source: Any, options: Mapping[str, Any], id_column: str | None = None
    ) -> tuple[pl.DataFrame, list[str]]:
        """A row for each row of the source, and warnings."""
        table = self.read(source, options, every_row=True)
        try:
            applied = self.apply(table)
        except ContentError:
            # A last row that looks like a total and cannot be read is one. It keeps its place, empty.
            if len(body := self.read(source, options)) == len(table):
                raise
            applied = self.apply(body)
        found, doubts = self.predictions(applied)
        found = pl.concat([found, found.clear(len(table) - len(found))])
        return with_ids(found, table, id_column, source), doubts

    def _sites(self, table: Table) -> Iterator[tuple[str, np.ndarray | None]]:
        """Each intercept that is needed, with its rows unless it serves all."""
        sites, name = self.spec.sites or self._random_sites, self.site_column
        is_named = name_key(name or "") in table.columns
        if self.site is not None or not (self.spec.sites or (sites and is_named)):
            yield self.site or "", None
            return
        if name is None or not is_named:
            add = f", or add the column {quoted(name)}" if name else ""
            raise InputError(
                f"This model has an intercept for each site. Give --site: {listed(sites)}{add}."
            )
        column, known = table.columns[name_key(name)], loose_places(sites)
        own = [
            sites.index(c) if c in sites else known.get(category_key(c), -1) for c in column.cells
        ]
        if ((places := np.array(own)[column.codes]) < 0).any() and self.spec.sites:
            problem = (
                f"is no site of the run, so it has no intercept. Write one of {listed(sites)}, or give "
                "--site to use one for every row."
            )
            table.refuse(column, places < 0, problem)
        yield from (
            ((*sites, "")[place], np.flatnonzero(places == place)) for place in np.unique(places)
        )

    def model_doubts(self, are_sites_named: bool = False) -> Iterator[str]:
        follow_up = self.schema.target.time
        if self._random_sites and not self.site:
            rows = (
                "A row of any other site than the run's"
                if are_sites_named
                else "Without --site, every row"
            )
            yield f"{rows} gets the intercept of a typical site."
        if follow_up and follow_up.competing:
            rival = quoted(follow_up.competing.name)
            yield f"Risks are as if {rival} did not occur, and so overstate the real ones."

    def _others_codes(self, table: Table) -> Iterator[str]:
        """Values that stood for "unknown" at some site, and are taken as they are here."""
        usage = self.files.usage
        owners = {entry.partition(":")[0] for entry in usage.missing} & {*usage.sites}
        dialects = {site: reading_dialect(usage, {}, site) for site in sorted(owners)}
        for column in (table.columns[f.key] for f in self.schema.inputs if f.key in table.columns):
            for site, dialect in dialects.items():
                coded = (
                    cells_among(column, dialect.of_column("missing", column.name)) & ~column.missing
                )
                if count := int(column.counts[coded].sum()):
                    code = quoted(column.cells[int(coded.argmax())])
                    yield (
                        f"Column {quoted(column.name)}: {count:,} rows have {code}, which means unknown at "
                        f"{quoted(site)}. It is used as it is. If it means that here, give it to --missing."
                    )
                    break

    def _doubts(self, table: Table, rows: Rows) -> Iterator[str]:
        yield from self.files.doubts
        yield from table_warnings(table, self.schema, rows)
        if self.files.usage.complete_cases and (count := (~is_complete(rows, self.schema)).sum()):
            yield (
                f"{count:,} rows have a missing input, and the model was fitted on complete rows only. It "
                "takes the mean for a missing number, and learnt nothing about a missing category."
            )
        yield from self._others_codes(table)
        yield from self.model_doubts(name_key(self.site_column or "") in table.columns)
        changes = changes_in(dict(self.files.usage))
        if not self.site and (sites := sorted({own.site for own in changes} - {""})):
            yield f"The run changed the columns of {listed(sites)}. For a file like theirs, give --site."
        if where := self.files.usage.where:
            with suppress(InputError):
                if outside := int((~eligible(table, where)).sum()):
                    yield f"{outside:,} rows do not meet {quoted(where, 200)}, as all fitted rows did."
        if self.files.has_own_models and not self.site:
            yield "This is the shared model. Each site also has its own: give --site."


def predict_table(
    files: ModelFiles,
    source: Any,
    options: Mapping[str, Any],
    own_model: str | Factory | None = None,
    site: str | None = None,
    horizon: float | None = None,
    id_column: str | None = None,
) -> tuple[pl.DataFrame, list[str]]:
    """The predictions, and warnings about the table."""
    require_reading_options("predict", options)
    if not isinstance(files.stored, StoredSchema):
        require_survival(files.target, horizon)
        return load(VERTICAL_PREDICTION).predict_vertical(files, source, options, id_column)
    return Predictor(files, own_model, site, horizon).predict(one_table(source), options, id_column)


def require_reading_options(command: str, options: Mapping[str, Any]) -> None:
    for name in options.keys() - {*READING_OPTIONS, *CHANGES}:
        raise InputError(
            f"{command} has no option {quoted(name)}. Choose from {listed((*READING_OPTIONS, *CHANGES))}."
        )


def one_table(source: Any) -> Any:
    if isinstance(source, list) and len(source) != 1:
        raise InputError("Only a vertical run predicts from several files. Give one.")
    return source[0] if isinstance(source, list) else source


def _whose_model(files: ModelFiles, site: str | None) -> str:
    sites = files.usage.sites or files.stored.model.sites
    if not sites and files.has_own_models and (site or not files.has_shared_model):
        raise InputError(
            "This model's files do not name the sites that have their own. Copy the run's study.json too."
        )
    if site is not None and sites and site not in sites:
        raise InputError(f"--site: the run has no site {quoted(site)}. {suggestion(site, sites)}")
    if site is None and not files.has_shared_model:
        raise InputError(f"Each peer of this run has its own model. Give --site: {listed(sites)}.")
    if site is None or not files.has_own_models:
        return ""
    prefix = peer_prefix_among(sites, site)
    if not any(name.startswith(prefix) for name in files.tensors):
        raise InputError(
            f"Site {quoted(site)} left before the run ended, so its model is not stored."
        )
    return prefix
