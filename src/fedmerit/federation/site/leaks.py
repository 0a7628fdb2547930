"""How well each column predicts the label alone. A near-perfect one probably leaks it."""

import numpy as np

from fedmerit.data.encoding import Rows
from fedmerit.data.schema import Schema
from fedmerit.data.scoring.ranking import auroc, concordance, has_pairs
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.federation.disclosure import Rule, Tails, owners_of, people_in

_FEWEST_ROWS = 30
_MOST_ROWS = 4_000
_MOST_CLASSES = 10
_BINS = 32
_BY_CHANCE = 1e-5


def predictive_power(
    rows: Rows, schema: Schema, rule: Rule, random: np.random.Generator
) -> dict[str, float]:
    """Not for a class of a few people, since it would be their rank in each column."""
    rows = rows.take(random.permutation(len(rows))[:_MOST_ROWS])
    if len(rows) < _FEWEST_ROWS:
        return {}
    power = _of_the_label(rows, schema, rule) if np.ptp(rows.targets) > 0 else {}
    has_events = not rule.is_few(people_in(rows.targets > 0, rows.persons))
    if rows.times is not None and has_events and has_pairs(rows.times, rows.targets > 0):
        # Such as the date of the last contact.
        for number, values in zip(schema.numbers, rows.numbers.T, strict=False):
            (found,) = concordance(values[None], rows.times, rows.targets > 0).tolist()
            power[number.key] = max(power.get(number.key, 0), round(max(found, 1 - found), 3))
    return power


def telling_missing(rows: Rows, schema: Schema, rule: Rule) -> tuple[str, ...]:
    """The columns whose filled or missing cells all lie in one class, as chance would not have it."""
    if not TASKS[schema.target.task].has_classes or len(rows) < _FEWEST_ROWS:
        return ()
    keys = [feature.key for feature in schema.numbers if feature.has_missing]
    missing = dict(zip(keys, (rows.numbers[:, len(schema.numbers) :] > 0).T, strict=True))
    for feature, codes in zip(schema.categories, rows.codes.T, strict=True):
        if feature.has_missing:
            missing[feature.key] = codes == len(feature.categories)

    def tells(part: np.ndarray) -> bool:
        labels = rows.targets[part]
        if len(labels) < max(5, rule.least) or np.ptp(labels):
            return False
        return bool(np.mean(rows.targets == labels[0]) ** len(labels) < _BY_CHANCE)

    return tuple(key for key, empty in missing.items() if tells(empty) or tells(~empty))


def _of_the_label(rows: Rows, schema: Schema, rule: Rule) -> dict[str, float]:
    by_class = TASKS[schema.target.task].has_classes
    values, counts = np.unique(rows.targets, return_counts=True)
    commonest = values[np.argsort(-counts, stable=True)[: _MOST_CLASSES if len(values) > 2 else 1]]
    goals = [rows.targets == value for value in commonest] if by_class else [rows.targets]
    if by_class:
        sides = [[people_in(side, rows.persons) for side in (goal, ~goal)] for goal in goals]
        goals = [goal for goal, own in zip(goals, sides, strict=True) if not rule.is_few(own).any()]
    elif Tails.of(rows.targets, owners_of(rows.persons), rule).dominating():
        goals = []
    if not goals:
        return {}
    power, indicator = {}, len(schema.numbers)
    columns = np.ascontiguousarray(rows.numbers.T)
    # Sorting is vectorised, and leaves the search for so many quantiles nothing to do.
    cuts = np.quantile(np.sort(columns), np.arange(1, _BINS) / _BINS, axis=1)
    for index, (feature, numbers) in enumerate(zip(schema.numbers, columns, strict=False)):
        groups = np.searchsorted(cuts[:, index], numbers)
        if feature.has_missing:
            groups = np.where(rows.numbers[:, indicator] > 0, _BINS, groups)
            indicator += 1
        power[feature.key] = _strength(groups, numbers, goals)
    for index, category in enumerate(schema.categories):
        power[category.key] = _strength(rows.codes[:, index], None, goals)
    return power


def _strength(groups: np.ndarray, numbers: np.ndarray | None, goals: list[np.ndarray]) -> float:
    strengths = []
    for goal in goals:
        guesses = [_group_means(groups, goal)]
        if numbers is not None and np.ptp(numbers) > 0:
            guesses += [numbers, -numbers]
        if goal.dtype == bool:
            strengths.append(auroc(np.array(guesses), goal).max())
        else:
            fits = [np.corrcoef(guess, goal)[0, 1] for guess in guesses if np.ptp(guess) > 0]
            strengths.append(max([0.0, *fits]) ** 2)
    return round(float(np.mean(strengths)), 3)


def _group_means(groups: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """Each row's guess is its group's mean in the other half of the rows."""
    guess, half = np.empty(len(goal)), np.arange(len(goal)) % 2 == 0
    for seen in (half, ~half):
        counts = np.bincount(groups[seen], minlength=groups.max() + 1)
        sums = np.bincount(groups[seen], goal[seen], minlength=len(counts))
        guess[~seen] = np.where(counts, sums / counts.clip(1), goal.mean())[groups[~seen]]
    return guess
