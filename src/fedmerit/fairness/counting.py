"""Individual fairness within one site: whether similar people get the same decision.

Sums over a site's rows by sensitive group. They are exact here: see `disclosure.tables`.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import sparse

from fedmerit.core.randomness import stream
from fedmerit.data import encoding
from fedmerit.data.encoding import LOGIT_CUTS, VALUE_BINS, Rows, is_complete, value_bins
from fedmerit.data.schema import Schema, cell_count
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.data.treatment import Treatment
from fedmerit.fairness.records import Counting
from fedmerit.federation.disclosure.rule import owners_of, people_by

NEIGHBOURS, _MOST_JUDGED, _MOST_SEARCHED = 5, 1000, 5000


def consistency(numbers: np.ndarray, codes: np.ndarray, decisions: np.ndarray) -> np.ndarray:
    """The share of nearest neighbours with a row's own decision (Zemel et al. 2013), and rows judged.

    Numbers are standardised, and a different category counts as it would in one-hot form.
    """
    if len(decisions) <= 2 * NEIGHBOURS or not (numbers.shape[1] or codes.shape[1]):
        return np.zeros(2)
    sample = stream(0, "consistency").permutation(len(decisions))[:_MOST_SEARCHED]
    numbers, codes, decisions = numbers[sample].astype(float), codes[sample], decisions[sample]
    judged = np.arange(min(len(sample), _MOST_JUDGED))
    # A row's own length would add the same to all its distances.
    distances = np.square(numbers).sum(axis=1) - 2 * numbers[judged] @ numbers.T
    for column in codes.T:
        distances += np.int8(2) * (column[judged, None] != column)
    distances[judged, judged] = np.inf
    nearest = distances.argpartition(NEIGHBOURS, axis=1)[:, :NEIGHBOURS]
    return np.array([(decisions[nearest] == decisions[judged, None]).mean(), len(judged)])


Predict = Callable[[np.ndarray], np.ndarray]
_MODELS_AT_ONCE, _ROWS_AT_ONCE = 16, 8192


def with_known_outcome(rows: Rows, schema: Schema) -> tuple[Rows, np.ndarray | slice]:
    """The rows to count, and which those are.

    With times, the outcome is the event by the horizon. It is unknown for a row censored before then.
    """
    follow_up = schema.target.time
    if rows.times is None or follow_up is None or follow_up.horizon is None:
        return rows, slice(None)
    happened = (rows.targets > 0) & (rows.times <= follow_up.horizon)
    known = happened | (rows.times >= follow_up.horizon)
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
        return _value_histograms(rows, schema, cells)
    if request.outcome is not None:
        if request.kind == "errors":
            return _error_sums(rows, cells, predict(request.models[:1])[0, :, 0], request.outcome)
        rows, predict = _as_two_classes(rows, predict, schema, request.outcome)
    cut = np.float64(schema.target.cut)
    if request.kind == "outcomes":
        parts = (
            treatment.outputs(predict(request.models[i : i + _MODELS_AT_ONCE]), rows, schema)
            for i in range(0, len(request.models), _MODELS_AT_ONCE)
        )
        return np.array(
            [
                outcomes(
                    rows.cells,
                    cells,
                    rows.targets,
                    z[:, 0] > cut,
                    persons=rows.persons if people else None,
                )
                for part in parts
                for z in part
            ]
        )
    own = predict(request.models[:1])
    final, raw = treatment.outputs(own, rows, schema), own[0, :, 0].astype(float)
    logits, places = final[0, :, 0].astype(float), 2 * rows.cells + rows.targets.astype(int)
    losses = TASKS["binary"].by_row("loss", final[:1], rows.targets)[0]
    match request.kind:
        case "agreement":
            return ((final[..., 0] > 0) == (raw > 0)).sum(axis=1).astype(float)
        case "consistency":
            sensitive = {grouping.key for grouping in schema.groupings}
            numbers = [i for i, f in enumerate(schema.numbers) if f.key not in sensitive]
            codes = [i for i, f in enumerate(schema.categories) if f.key not in sensitive]
            return consistency(rows.numbers[:, numbers], rows.codes[:, codes], logits > cut)
        case "scores":
            columns = np.column_stack([np.ones(len(rows)), losses, logits, _chances(logits)])
            weighted = columns * treatment.weights(rows, schema)[:, None]
            return _by_place(places, 2 * cells, weighted).reshape(cells, 2, -1)
        case "histogram":
            bins = len(LOGIT_CUTS) + 1
            spots = places * bins + LOGIT_CUTS.searchsorted(logits)
            return (
                np.bincount(spots, minlength=2 * cells * bins).reshape(cells, 2, bins).astype(float)
            )
        case "kernels" if treatment.centres is not None:
            near = encoding.kernels(rows, schema, treatment.centres, treatment.width)
            return np.stack(
                [
                    _by_place(rows.cells, cells, near * np.c_[v])
                    for v in (np.ones(len(rows)), losses, logits, _chances(logits))
                ],
                axis=-1,
            )
        case "waves" if treatment.waves is not None:
            return _wave_products(rows, schema, treatment.waves, _chances(raw))
        case "wave-sums" if treatment.waves is not None:
            parts = (
                _by_place(
                    places[p], 2 * cells, encoding.waves(rows.take(p), schema, treatment.waves)
                )
                for p in _blocks(len(rows))
            )
            return np.sum(list(parts), axis=0).reshape(cells, 2, -1)
    raise ValueError(f"{request.kind} lacks its arrays")


def outcomes(
    cells: np.ndarray,
    size: int,
    labels: np.ndarray,
    decisions: np.ndarray,
    kinds: int = 2,
    persons: np.ndarray | None = None,
) -> np.ndarray:
    """Rows or, given their `persons`, people by cell, label and decision."""
    places = 2 * (kinds * cells + labels.astype(int)) + decisions
    return (
        people_by(places, 2 * kinds * size, owners_of(persons))
        .reshape(size, kinds, 2)
        .astype(float)
    )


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


def _error_sums(rows: Rows, cells: int, outputs: np.ndarray, outcome: float) -> np.ndarray:
    values = outputs.astype(float)
    errors, places = values - rows.targets, 2 * rows.cells + (rows.targets > outcome)
    columns = np.column_stack(
        [np.ones(len(rows)), values, values**2, errors, errors**2, abs(errors)]
    )
    return _by_place(places, 2 * cells, columns).reshape(cells, 2, -1)


def _blocks(rows: int) -> list[np.ndarray]:
    return np.array_split(np.arange(rows), max(1, -(-rows // _ROWS_AT_ONCE)))


def _chances(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logits / 2)) / 2


def _by_place(places: np.ndarray, size: int, columns: np.ndarray) -> np.ndarray:
    rows = np.arange(len(places))
    return sparse.csr_array((np.ones(len(rows)), (places, rows)), (size, len(rows))) @ columns


def _value_histograms(rows: Rows, schema: Schema, cells: int) -> np.ndarray:
    found = np.zeros((cells, len(schema.numbers), VALUE_BINS))
    row, column = np.nonzero(~encoding.missing_numbers(rows, schema))
    np.add.at(found, (rows.cells[row], column, value_bins(rows.numbers[row, column])), 1)
    return found


def _wave_products(rows: Rows, schema: Schema, waves: np.ndarray, scores: np.ndarray) -> np.ndarray:
    total = np.zeros((waves.shape[1] + 1, waves.shape[1] + 2))
    for part in _blocks(len(rows)):
        inputs = encoding.waves(rows.take(part), schema, waves)
        total += inputs.T @ np.column_stack([inputs, scores[part]])
    return total
