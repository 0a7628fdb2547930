"""A site's rows as it uses them for a model of its own, whose update the analyst sees."""

from dataclasses import replace

import numpy as np

from fedmerit.data.encoding import Rows
from fedmerit.data.schema import Schema
from fedmerit.federation.disclosure.rule import Rule, Tails, owners_of, people_by, people_in


def merged(rows: Rows, schema: Schema, rule: Rule) -> Rows:
    """With nothing that a few people alone have. A site of too few people has no such rows at all."""
    if rule.is_off:
        return rows
    if rule.is_few(rows.people or len(rows)):
        return rows.take(slice(0))
    rows = blended(rows, schema, rule)
    owners, numbers, codes = owners_of(rows.persons), rows.numbers.copy(), rows.codes.copy()
    for place, feature in enumerate(schema.categories):
        _merge_levels(codes[:, place], feature.codes, owners, rule)
    indicators = iter(numbers[:, len(schema.numbers) :].T)
    for column, number in zip(numbers.T, schema.numbers, strict=False):
        if number.has_missing:
            is_missing = next(indicators)
            if rule.is_few(people_in(is_missing == 0, owners)):
                column[:], is_missing[:] = 0, 1
            elif rule.is_few(people_in(is_missing > 0, owners)):
                is_missing[:] = 0
        column[:] = _capped(column, owners, rule)
    return replace(rows, numbers=numbers, codes=codes)


def blended(rows: Rows, schema: Schema, rule: Rule) -> Rows:
    """With no label that sets a few people apart: their gradients would dwarf the others'.

    Someone in a rare class keeps it, and gets the typical inputs of the people most like them.
    """
    owners, classes = owners_of(rows.persons), len(schema.target.classes)
    if rule.is_off or (rows.people or len(rows)) < rule.least:
        return rows
    if not classes:
        return replace(rows, targets=_capped(rows.targets, owners, rule))
    labels = rows.targets.astype(int)
    is_rare = rule.is_few(people_by(labels, classes, owners))[labels]
    if not is_rare.any():
        return rows
    if rows.examples is not None:
        return rows.take(~is_rare)
    numbers, codes, measured = rows.numbers.copy(), rows.codes.copy(), len(schema.numbers)
    for row in np.flatnonzero(is_rare).tolist():
        near = _nearest(rows, row, owners, rule.least)
        numbers[row] = rows.numbers[near].mean(axis=0)
        codes[row] = [np.bincount(column).argmax() for column in rows.codes[near].T]
    numbers[:, measured:] = numbers[:, measured:].round()
    return replace(rows, numbers=numbers, codes=codes)


def fewest_behind(rows: Rows, schema: Schema, rule: Rule) -> np.ndarray:
    """The people in all, with each level, and with and without each missing value."""
    if rule.is_off:
        return np.zeros(0)
    owners, empty = owners_of(rows.persons), (rows.numbers[:, len(schema.numbers) :] > 0).T
    columns = zip(rows.codes.T, schema.categories, strict=True)
    levels = [people_by(codes, feature.codes, owners) for codes, feature in columns]
    sides = [people_in(side, owners) for own in empty for side in (own, ~own)]
    return np.concatenate([[rows.people or len(rows)], *levels, sides])


def _nearest(rows: Rows, row: int, owners: np.ndarray | None, count: int) -> np.ndarray:
    """A row of each of that many people, the first being this one."""
    distances = np.square(rows.numbers - rows.numbers[row]).sum(axis=1)
    order = np.argsort(distances + 2 * (rows.codes != rows.codes[row]).sum(axis=1), stable=True)
    if owners is not None:
        order = order[np.sort(np.unique(owners[order], return_index=True)[1])]
    return order[:count]


def _merge_levels(codes: np.ndarray, size: int, owners: np.ndarray | None, rule: Rule) -> None:
    """Rare levels take the last code, that of all else. If it is still rare, others fill it up."""
    other = size - 1
    codes[rule.is_few(people_by(codes, size, owners))[codes]] = other
    counts = people_by(codes, size, owners)
    if not rule.is_few(counts[other]):
        return
    whose = np.arange(len(codes)) if owners is None else owners
    common, lacking = codes == counts.argmax(), rule.least - counts[other]
    candidates = np.setdiff1d(whose[common], whose[codes == other])
    if min(counts.max() - rule.least, len(candidates)) >= lacking:
        spread = np.linspace(0, len(candidates) - 1, lacking).astype(int)
        common &= np.isin(whose, candidates[spread])
    codes[common] = other


def _capped(values: np.ndarray, owners: np.ndarray | None, rule: Rule) -> np.ndarray:
    tails = Tails.of(values, owners, rule)
    if not tails.dominating():
        return values
    return values.clip(*tails.ordinary_span()).astype(values.dtype)
