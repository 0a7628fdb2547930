"""A site under differential privacy: which rows it uses, and its noised answers about them.

Whether a row is used, and on which side, depends on that row alone. With `--person` it depends on that
person's rows alone, and whatever is counted counts people. Noise and sampling never come from the seed.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedmerit.core import limits
from fedmerit.core.randomness import mixed
from fedmerit.core.special import ndtri
from fedmerit.data import encoding
from fedmerit.data.agreeing.summaries import Categories, Classes, Moments, Summary
from fedmerit.data.agreeing.summarising import class_keys
from fedmerit.data.encoding import Rows, encode, is_complete
from fedmerit.data.harmonising import name_key
from fedmerit.data.reading.table import Table
from fedmerit.data.reading.values import read_each_number
from fedmerit.data.schema import NumberFeature, Target
from fedmerit.data.scoring import ranking
from fedmerit.data.scoring.tasks import TASKS, Metric
from fedmerit.federation.accounting import schedule
from fedmerit.federation.fixed_point import random_words
from fedmerit.federation.messages import Noise, Preparation, Scores, Step
from fedmerit.federation.model import SgdModel, StepModifiers

# Fixed edges, a factor of four apart, by which a number's range is found.
_EDGES = np.concatenate([-(4.0 ** np.arange(30, -11, -1)), 4.0 ** np.arange(-10, 31)])
_CLEAR = 4.5
LOSS_CAPS = {"binary": 3, "multiclass": 6}
ERROR_DRAWS = 24
_LARGEST_OUTPUT = 1e30


def uniform(count: int) -> np.ndarray:
    return ((random_words(count) >> np.uint64(12)) + 0.5) / 2.0**52


def gaussian(count: int) -> np.ndarray:
    """A sum of several draws, so that its last bits cannot be traced (Holohan and Braghin 2021)."""
    return ndtri(uniform(4 * count)).reshape(4, count).sum(axis=0) / 2


def train(
    model: SgdModel,
    rows: Rows,
    start: np.ndarray,
    step: Step,
    noise: Noise,
    modifiers: StepModifiers | None,
) -> np.ndarray:
    """DP-SGD (Abadi et al. 2016) with Poisson sampling, on one model.

    With people, it is they who are sampled, and each gives one of their rows at random.
    """
    chance, steps = schedule(noise.rows, step.batch_size, step.epochs)
    rate = step.learning_rate * (float(modifiers.rate_scales[0]) if modifiers else 1)
    vector, free = start.astype(float), model.trainable()
    units = np.arange(len(rows)) if rows.persons is None else rows.persons
    order, sizes = np.argsort(units, stable=True), np.unique(units, return_counts=True)[1]
    starts = np.cumsum(sizes) - sizes
    for _ in range(steps):
        drawn = np.flatnonzero(uniform(len(sizes)) < chance)
        turns = (random_words(len(drawn)) % sizes[drawn].astype(np.uint64)).astype(int)
        batch = rows.take(order[starts[drawn] + turns])
        total = model.clipped_gradient(batch, vector.astype(np.float32), noise.clip)
        noised = total + noise.multiplier * noise.clip * gaussian(model.size)
        slope = noised / (chance * noise.rows)
        if modifiers and modifiers.anchors is not None:
            slope += modifiers.proximal_weights[0] * (vector - modifiers.anchors[0])
        if modifiers and modifiers.corrections is not None:
            slope += modifiers.corrections[0]
        vector = model.tied(vector - rate * free * slope)
    return vector.astype(np.float32)


def chance_levels(target: Target) -> dict[Metric, float]:
    """From the schema alone."""
    rows = np.array([found.rows for found in target.classes])
    shares = rows / rows.sum()
    loss, accuracy = float(-shares @ np.log(shares)), float(shares.max())
    levels: dict[Metric, float] = {"loss": loss, "accuracy": accuracy}
    return {"auroc": 0.5, **levels} if target.task == "binary" else levels


def scores(
    metrics: tuple[Metric, ...],
    errors_of: Metric | None,
    groups: int,
    noise: Noise,
    target: Target,
    outputs: np.ndarray,
    labels: np.ndarray,
) -> Scores:
    """Each score comes from a noised sum that one row can change by at most one."""
    rows, cap = noise.rows, LOSS_CAPS[target.task]
    outputs = np.nan_to_num(outputs).clip(-_LARGEST_OUTPUT, _LARGEST_OUTPUT)
    sums = {metric: _bounded_sums(metric, target, outputs, labels) for metric in metrics}
    cases = np.array([(labels > 0).sum()], float)

    def noised(values: np.ndarray) -> np.ndarray:
        return values + noise.multiplier * gaussian(len(values))

    def read(metric: Metric, totals: np.ndarray, cases: np.ndarray) -> np.ndarray:
        if metric == "auroc":
            share = (cases / rows).clip(0.01, 0.99)
            return (0.5 + totals / (2 * rows * share * (1 - share))).clip(0, 1)
        means = (0.5 + totals / (2 * rows)).clip(0, 1)
        return means if metric == "accuracy" else cap * means

    sums, cases, errors = {metric: noised(own) for metric, own in sums.items()}, noised(cases), None
    found = {metric: read(metric, own, cases) for metric, own in sums.items()}
    if name := errors_of:
        # The spread of the noise alone, by noising the released sums again.
        draws = np.array([read(name, noised(sums[name]), noised(cases)) for _ in range(groups)])
        errors = np.vstack([(draws - found[name]).T / math.sqrt(groups), np.zeros(groups)])
    return Scores(metrics=found, errors=errors)


def _bounded_sums(
    metric: Metric, target: Target, outputs: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    if not len(labels):
        return np.zeros(len(outputs))
    if metric != "auroc":
        cap = 1 if metric == "accuracy" else LOSS_CAPS[target.task]
        score = TASKS[target.task].by_row
        by_row = score("accuracy" if metric == "accuracy" else "loss", outputs, labels)
        return (2 * (by_row / cap).clip(0, 1) - 1).sum(axis=1)
    pairs = int((labels > 0).sum()) * int((labels == 0).sum())
    areas = ranking.auroc(outputs[..., 0], labels > 0) if pairs else np.zeros(len(outputs))
    return (2 * areas - 1) * pairs / len(labels)


def summary(
    columns: int,
    min_count: int,
    noise: Noise,
    numbers: Mapping[str, np.ndarray],
    categories: Mapping[str, Counter[str]],
    classes: Counter[str] | None,
) -> Summary:
    """A row adds one to a count in each column, and at most one to five more counts or sums for a number.

    Classes are counted as they are spelt, since a spelling too needs many rows before it is named.
    """
    rows = noise.rows
    counted = max(1, columns + (classes is not None))
    deviation = noise.multiplier * math.sqrt(counted + 5 * len(numbers))
    # A name that only one row has passes with a chance of delta, over all columns.
    least = max(min_count, 1 + deviation * -float(ndtri(noise.delta / counted)))

    def common(counts: Mapping[str, int]) -> dict[str, int]:
        noised = np.array(list(counts.values())) + deviation * gaussian(len(counts))
        pairs = sorted(zip(counts, noised.tolist(), strict=True))
        return {name: round(count) for name, count in pairs if count > least}

    named = {key: common(counts) for key, counts in categories.items()}
    kept = dict(sorted(Counter(common(classes or {})).most_common(limits.CLASSES)))
    return Summary(
        moments={key: _moments(values, rows, deviation) for key, values in numbers.items()},
        categories={
            key: Categories(counts=own, rare=max(1, rows - sum(own.values())), merges_case=False)
            for key, own in named.items()
        },
        classes=None if classes is None else Classes(counts=kept, spellings={}),
    )


def _moments(values: np.ndarray, rows: int, deviation: float) -> Moments:
    values = values[np.isfinite(values)]
    counts = np.histogram(values, _EDGES)[0] + deviation * gaussian(len(_EDGES) - 1)
    filled = np.flatnonzero(counts > _CLEAR * deviation)
    low, high = _EDGES[[filled[0], filled[-1] + 1]] if len(filled) else (0, 0)
    if high - low <= 2 * _EDGES[len(_EDGES) // 2]:
        return Moments(count=rows, mean=None, variance=None)
    for _ in range(2):
        # A column such as a year fills a sliver of that range.
        counts, edges = np.histogram(values, 32, (low, high))
        noised = counts + deviation * gaussian(len(counts))
        filled = np.flatnonzero(noised > _CLEAR * deviation)
        if len(filled) and noised[filled].sum() > 0.9 * noised.sum():
            low, high = edges[[filled[0], filled[-1] + 1]]
    centre, radius = (low + high) / 2, (high - low) / 2
    scaled = ((values - centre) / radius).clip(-1, 1)
    exact = np.array([len(scaled), scaled.sum(), scaled @ scaled])
    count, total, squares = exact + deviation * gaussian(3)
    count = rows if count > rows - _CLEAR * deviation else max(count, 1)
    mean = float(np.clip(total / count, -1, 1))
    variance = np.clip(squares / count - mean**2, deviation / count, 1)
    return Moments(count=round(count), mean=centre + radius * mean, variance=radius**2 * variance)


def labelled(table: Table, label: str | None) -> Table:
    """The rows that are summarised: one for each person, if there are people."""
    column = table.columns[name_key(label or "")]
    table = table.take(np.flatnonzero(~column.missing[column.codes]))
    return table if table.persons is None else table.take(one_each(table.persons))


def one_each(persons: np.ndarray) -> np.ndarray:
    """The place of one row of each person. It goes by their hash, as a first visit is not typical."""
    people, counts = np.unique(persons, return_counts=True)
    turns = (mixed(people, 1) % counts.astype(np.uint64)).astype(int)
    return np.argsort(persons, stable=True)[np.cumsum(counts) - counts + turns]


def usable_rows(
    site: str, table: Table, request: Preparation, dtype: type
) -> tuple[Rows, np.ndarray]:
    """The encoded rows, and the last three of `CountRows`. What cannot be read is missing."""
    schema, columns = request.agreed.model_copy(update={"groupings": ()}), dict(table.columns)
    unreadable = np.zeros(len(table), bool)
    for feature in (feature for feature in schema.numbers if feature.key in columns):
        column, values = columns[feature.key], _values(table, feature)
        unreadable |= (np.isnan(values) & ~column.blank)[column.codes]
        columns[feature.key] = replace(column, numbers=values, days=values, blank=np.isnan(values))
    known, unknown = _labels(table, schema.target)
    units = np.arange(len(table)) if table.persons is None else table.persons
    table = replace(table, columns=columns).take(np.flatnonzero(known))
    # Rows that `held_out` hashes alike must be alike, and it hashes single precision.
    rows = replace(encode(table, schema), site=site)
    rows = replace(rows, numbers=rows.numbers.astype(dtype), targets=rows.targets.astype(dtype))
    used = units[known]
    if request.complete_cases:
        complete = is_complete(rows, schema)
        rows, used = rows.take(complete), used[complete]
    unused = np.setdiff1d(units, used)
    strange = np.isin(unused, units[unknown]).sum()
    others = [len(unused) - strange, strange, len(np.unique(units[unreadable & known]))]
    return rows, np.array(others, float)


def held_out(rows: Rows, share: float, by_example: bool) -> np.ndarray:
    """By each row's hash. An even split would let one row move many others between the two sides."""
    if rows.persons is not None:
        return (mixed(rows.persons, 0) >> np.uint64(11)) / 2.0**53 < share
    whole = replace(rows, numbers=np.column_stack([rows.numbers, rows.targets]))
    if by_example and rows.examples is not None and share:
        whole = replace(whole, codes=np.column_stack([rows.codes, rows.examples.hashes()]))
    return encoding.lot(whole) < share


def _values(table: Table, feature: NumberFeature) -> np.ndarray:
    column = table.columns[feature.key]
    if feature.is_date:
        return column.days
    are_points = column.cells.str.ends_with("%").to_numpy() & feature.in_points
    values = column.stored_numbers * np.where(are_points, 100, 1)
    if not feature.unit:
        return values
    units = read_each_number(column.cells.str.to_lowercase())[1]
    return np.where(np.isin(units, ["", feature.unit]), values, np.nan)


def _labels(table: Table, target: Target) -> tuple[np.ndarray, np.ndarray]:
    """The rows with a label that the schema knows, and those with another."""
    column = table.require(target.name, "--label")
    missing = column.blank if target.numeric else column.missing
    if target.task == "regression":
        known = np.isfinite(column.numbers)
    else:
        classes = {key for group in target.classes for key in group.keys}
        known = np.array([key in classes for key in class_keys(column, target.numeric)], bool)
    return (known & ~missing)[column.codes], (~known & ~missing)[column.codes]
