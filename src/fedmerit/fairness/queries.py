"""Sums by sensitive group: the query, its computation at a site, and how its small cells are hidden."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import repeat
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import NonNegativeInt, PositiveInt
from scipy import sparse

from fedmerit.core.errors import DivergedError, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.core.randomness import stream
from fedmerit.data import encoding
from fedmerit.data.encoding import LOGIT_CUTS, VALUE_BINS, Rows, is_complete, value_bins
from fedmerit.data.schema import Schema, cell_count
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.data.treatment import Treatment
from fedmerit.fairness.small_cells import Cover, SmallCells, TablePoll
from fedmerit.federation.disclosure import owners_of, people_by
from fedmerit.federation.messages import Sums
from fedmerit.federation.query import NOBODY, Statistic, are_counts, registered
from fedmerit.federation.site.site_data import SiteData

CountKind = Literal[
    "outcomes",
    "consistency",
    "scores",
    "histogram",
    "values",
    "complete",
    "agreement",
    "kernels",
    "waves",
    "wave-sums",
    "errors",
]
_NEIGHBOURS, _MOST_JUDGED, _MOST_SEARCHED = 5, 1000, 5000
_MODELS_AT_ONCE, _ROWS_AT_ONCE = 16, 8192
Predict = Callable[[np.ndarray], np.ndarray]
BY_GROUP = (
    "If any site has a cell of too few people, this site omits its own such cells, and rounds the rest "
    "of its table at random until the margins no longer give them."
)
IN_TOTAL = (
    "The total leaves out each group and cell that too few people of all sites are in, and has "
    "noise in the cells that would give it away."
)
# The kinds whose every number is a count of rows.
_OF_ROWS = ("outcomes", "histogram", "values", "complete", "agreement")


class Counting(Frozen):
    """Which sums by sensitive group.

    Attributes:
        outcome: What counts as positive: one of several classes, or a standardised number's exceeding this.
        half: In an encrypted vertical study, which half of the held-out rows to count.
    """

    shape: tuple[PositiveInt, ...]
    kind: CountKind
    models: np.ndarray
    rows: Literal["training", "validation"]
    treatment: Treatment | None = None
    outcome: float | None = None
    half: Literal[0, 1] | None = None


def consistency(numbers: np.ndarray, codes: np.ndarray, decisions: np.ndarray) -> np.ndarray:
    """The share of nearest neighbours with a row's own decision (Zemel et al. 2013), and rows judged.

    Numbers are standardised, and a different category counts as it would in one-hot form.
    """
    if len(decisions) <= 2 * _NEIGHBOURS or not (numbers.shape[1] or codes.shape[1]):
        return np.zeros(2)
    sample = stream(0, "consistency").permutation(len(decisions))[:_MOST_SEARCHED]
    numbers, codes, decisions = numbers[sample].astype(float), codes[sample], decisions[sample]
    judged = np.arange(min(len(sample), _MOST_JUDGED))
    # A row's own length would add the same to all its distances.
    distances = np.square(numbers).sum(axis=1) - 2 * numbers[judged] @ numbers.T
    for column in codes.T:
        distances += np.int8(2) * (column[judged, None] != column)
    distances[judged, judged] = np.inf
    nearest = distances.argpartition(_NEIGHBOURS, axis=1)[:, :_NEIGHBOURS]
    return np.array([(decisions[nearest] == decisions[judged, None]).mean(), len(judged)])


def with_known_outcome(rows: Rows, schema: Schema) -> tuple[Rows, np.ndarray | slice]:
    """The rows to count, and which those are.

    With times, the outcome is the event by the horizon. It is unknown for a row censored before then.
    """
    follow_up = schema.target.time
    if rows.times is None or follow_up is None or follow_up.horizon is None:
        return rows, slice(None)
    happened = (rows.targets > 0) & (rows.times <= follow_up.horizon)
    known = happened | (rows.times >= follow_up.horizon)
    # After a competing event, it is certain not to happen.
    known = known if rows.competing is None else known | rows.competing
    return replace(rows, targets=happened.astype(float), times=None).take(known), known


def count(
    request: Counting, rows: Rows, schema: Schema, predict: Predict, people: bool = False
) -> np.ndarray:
    """`predict` gives the model's own logits; the request's treatment is applied here.

    With `people`, outcomes count those in place of rows.
    """
    treatment, cells = request.treatment or Treatment(), cell_count(schema.groupings)
    if request.kind == "complete":
        return np.array([is_complete(rows, schema).sum()], float)
    if request.kind == "values":
        found = np.zeros((cells, len(schema.numbers), VALUE_BINS))
        row, column = np.nonzero(~encoding.missing_numbers(rows, schema))
        np.add.at(found, (rows.cells[row], column, value_bins(rows.numbers[row, column])), 1)
        return found
    if request.outcome is not None:
        if request.kind == "errors":
            values = predict(request.models[:1])[0, :, 0].astype(float)
            errors, places = (
                values - rows.targets,
                2 * rows.cells + (rows.targets > request.outcome),
            )
            columns = [np.ones(len(rows)), values, values**2, errors, errors**2, abs(errors)]
            return _by_place(places, (cells, 2), np.column_stack(columns))
        rows, predict = _as_two_classes(rows, predict, schema, request.outcome)
    cut = np.float64(schema.target.cut)
    if request.kind == "outcomes":
        persons, tables = rows.persons if people else None, []
        for start in range(0, len(request.models), _MODELS_AT_ONCE):
            outputs = predict(request.models[start : start + _MODELS_AT_ONCE])
            for z in treatment.outputs(outputs, rows, schema):
                tables.append(
                    outcomes(rows.cells, (cells, 2), rows.targets, z[:, 0] > cut, persons)
                )
        return np.array(tables)
    own = predict(request.models[:1])
    final, raw = treatment.outputs(own, rows, schema), own[0, :, 0].astype(float)
    logits, places = final[0, :, 0].astype(float), 2 * rows.cells + rows.targets.astype(int)
    losses = TASKS["binary"].by_row("loss", final[:1], rows.targets)[0]
    scores = np.column_stack([np.ones(len(rows)), losses, _chances(logits)])
    blocks = np.array_split(np.arange(len(rows)), max(1, -(-len(rows) // _ROWS_AT_ONCE)))
    match request.kind:
        case "agreement":
            return ((final[..., 0] > 0) == (raw > 0)).sum(axis=1).astype(float)
        case "consistency":
            sensitive = {grouping.key for grouping in schema.groupings}
            numbers = [i for i, f in enumerate(schema.numbers) if f.key not in sensitive]
            codes = [i for i, f in enumerate(schema.categories) if f.key not in sensitive]
            return consistency(rows.numbers[:, numbers], rows.codes[:, codes], logits > cut)
        case "scores":
            return _by_place(places, (cells, 2), scores * treatment.weights(rows, schema)[:, None])
        case "histogram":
            bins = len(LOGIT_CUTS) + 1
            spots = places * bins + LOGIT_CUTS.searchsorted(logits)
            return _by_place(spots, (cells, 2, bins), scores[:, 0])
        case "kernels" if treatment.centres is not None:
            near = encoding.kernels(rows, schema, treatment.centres, treatment.width)
            return np.dstack([_by_place(rows.cells, (cells,), near * v[:, None]) for v in scores.T])
        case "waves" | "wave-sums" if treatment.waves is not None:
            total: Any = 0
            for block in blocks:
                inputs = encoding.waves(rows.take(block), schema, treatment.waves)
                if request.kind == "waves":
                    total += inputs.T @ np.column_stack([inputs, _chances(raw[block])])
                else:
                    total += _by_place(places[block], (cells, 2), inputs)
            return total
    raise ValueError(f"{request.kind} lacks its arrays")


def outcomes(
    cells: np.ndarray,
    shape: tuple[int, int],
    labels: np.ndarray,
    decisions: np.ndarray,
    persons: np.ndarray | None = None,
) -> np.ndarray:
    """Rows or, given their `persons`, people by cell, label and decision. `shape` is of the first two."""
    places = 2 * (shape[1] * cells + labels.astype(int)) + decisions
    return people_by(places, 2 * prod(shape), owners_of(persons)).reshape(*shape, 2).astype(float)


def _as_two_classes(
    rows: Rows, predict: Predict, schema: Schema, outcome: float
) -> tuple[Rows, Predict]:
    is_number = schema.target.task == "regression"

    def signs(models: np.ndarray) -> np.ndarray:
        outputs = predict(models)
        chosen = outputs > outcome if is_number else outputs.argmax(axis=2)[..., None] == outcome
        return chosen - 0.5

    happened = rows.targets > outcome if is_number else rows.targets == outcome
    return replace(rows, targets=happened.astype(float)), signs


def _chances(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logits / 2)) / 2


def _by_place(places: np.ndarray, shape: tuple[int, ...], values: np.ndarray) -> np.ndarray:
    """Each row's values, summed at its flat place in `shape`."""
    rows = np.arange(len(places))
    members = sparse.csr_array((np.ones(len(rows)), (places, rows)), (prod(shape), len(rows)))
    return (members @ values).reshape(*shape, *values.shape[1:])


@registered
class Count(Counting, Statistic):
    name = permission = "count"
    is_exact_in_totals = True
    leaves = "Counts and sums of a model's decisions by sensitive group: its own, and masked for a total."
    behind = f"{BY_GROUP} {IN_TOTAL}"
    must_round: bool = False
    cover: Cover | None = None
    # For a total of errors: the group that each is counted in.
    merged_into: tuple[NonNegativeInt, ...] = ()

    def sums(self, site: SiteData) -> np.ndarray:
        sums = _counted(self, site)
        if self.merged_into:
            merged = np.zeros_like(sums)
            np.add.at(merged[:, 0], list(self.merged_into), sums.sum(axis=1))
            return merged
        if self.cover is None:
            return sums
        return self.cover.applied(sums, site.rule, site.learner.secret, self.rows)

    def suppress(self, reply: Sums, site: SiteData) -> Sums:
        has_persons = site.learner.rows(self.rows).persons is not None
        cells = SmallCells(site.rule, site.learner.secret, self.must_round)
        hiding = Hiding(cells, lambda other, people: _counted(other, site, people), has_persons)
        sums, step = hiding.sums(self, reply.sums)
        return Sums(sums=sums, rounded_to=step)

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return behind_counts(self, reply.sums)

    def is_plausible(self, sums: np.ndarray) -> bool:
        if self.cover is not None:
            return are_counts(np.abs(sums))
        if self.kind == "consistency":
            return bool(0 <= sums[0] <= 1)
        return self.kind not in _OF_ROWS or are_counts(sums)


@registered
class CountCensus(Counting, TablePoll):
    name = "count-census"
    permission = "count"
    only_in = ("exact", "horizontal")
    leaves = "The people in each group and cell of its decisions, and whether this site has a small cell."

    def sums(self, site: SiteData) -> np.ndarray:
        people = _counted(self.model_copy(update={"kind": "outcomes"}), site, people=True)
        return self.of_table(people, site.learner.rows(self.rows).persons is not None)


def _counted(request: Counting, site: SiteData, people: bool = False) -> np.ndarray:
    learner = site.learner.treated(request.treatment)
    learner.require_stack(request.models)
    rows, known = with_known_outcome(learner.rows(request.rows), learner.schema)

    def predict(models: np.ndarray) -> np.ndarray:
        outputs = learner.predict(request.rows, models)[:, known]
        if not np.isfinite(outputs).all():
            raise DivergedError(
                f"The model's outputs at site {quoted(learner.name)} are not finite. Lower "
                "--learning-rate or leave it out, and use a new --out."
            )
        return outputs

    return count(request, rows, learner.schema, predict, people)


def behind_counts(request: Counting, sums: np.ndarray) -> np.ndarray:
    if request.kind in _OF_ROWS:
        return sums
    if request.kind == "consistency":
        return sums[1:]
    return sums[..., 0].round() if request.kind == "errors" else NOBODY


@dataclass(frozen=True)
class Hiding:
    """`count` gives the site's exact sums for a request or, with its flag, the people in each cell."""

    cells: SmallCells
    count: Callable[[Counting, bool], np.ndarray]
    has_persons: bool = False

    def sums(self, request: Counting, sums: np.ndarray) -> tuple[np.ndarray, int]:
        """As they may leave, and the step to which counts were rounded, or 0."""
        least = self.cells.rule.least
        match request.kind:
            case _ if least == 1:
                return sums, 0
            case "outcomes":
                people = self.count(request, True) if self.has_persons else sums
                hidden = list(map(self.cells.table, sums, repeat(request.rows), people))
                return np.array([table for table, _ in hidden]), max(step for _, step in hidden)
            case "histogram" | "values":
                # Rounding the running total keeps every quantile to within half a step.
                running = np.floor(sums.cumsum(axis=-1) / least + 0.5) * least
                enough = sums.sum(axis=-1, keepdims=True) >= least
                return np.diff(running * enough, prepend=0), least
            case "consistency":
                return sums * (sums[1] >= least), 0
            case "waves":
                return sums, 0  # Each is over all the rows.
        untreated = {"kind": "outcomes", "models": request.models[:1], "treatment": None}
        plain = request.model_copy(update=untreated)
        sizes = self.count(plain, False)[0].sum(axis=-1)
        if request.kind in ("complete", "agreement"):
            # Either these rows or all the others may be the few.
            shown = np.where(sizes.sum() - sums < least, sizes.sum(), sums) * (sums >= least)
            return shown, least if (shown != sums).any() else 0
        people = self.count(plain, True)[0].max(axis=-1) if self.has_persons else sizes
        rounded, step = self.cells.table(sizes, f"{request.rows} sizes", people)
        if request.kind == "kernels":
            rounded, sizes = rounded.sum(axis=1, keepdims=True), sizes.sum(axis=1, keepdims=True)
        # Means stay exact, over a rounded number of rows.
        return sums * (rounded / sizes.clip(1))[..., None], step
