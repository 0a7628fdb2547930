"""The scorecard's tables: Adult, and made-up ones for the other kinds of label."""

from functools import cache

import numpy as np
import polars as pl
from tables import pooled

_WEIGHTS = np.array([1, -1, 0.5, -0.5, 0.25, 0])


def _classes(x, random):
    scores = np.column_stack([np.roll(x, shift, axis=1) @ _WEIGHTS for shift in range(3)])
    return np.array([*"pqr"])[(scores + random.gumbel(size=scores.shape)).argmax(axis=1)]


def _number(x, random):
    return x @ _WEIGHTS + random.normal(size=len(x))


def _products(x, random):
    return 3 * x[:, 0] * x[:, 1] + x[:, 2] * x[:, 3] + random.logistic(size=len(x)) > 0


def _weak(x, random):
    """The true model's AUROC is 0.65."""
    return 0.35 * x @ _WEIGHTS + random.logistic(size=len(x)) > 0


LABELS = {
    "Weak signal": _weak,
    "Number": _number,
    "Heavy tail": lambda x, random: np.exp(_number(x, random)),
    "Three classes": _classes,
    "Not linear": _products,
}
REAL = {"Adult": "adult", "Stroke": "stroke", "Survival": "survival"}
_whole = cache(pooled)


def sample(problem, rows, seed):
    random = np.random.default_rng(seed)
    if problem in REAL:
        whole = _whole(REAL[problem])
        return whole[random.permutation(len(whole))[:rows]]
    x = random.normal(size=(rows, len(_WEIGHTS)))
    return pl.DataFrame(x).with_columns(y=pl.Series(LABELS[problem](x, random)))


def with_rare_class(problem, rows, seed, rate=0.01):
    """With few of the smaller class, and fewer rows if the table has no more of the larger."""
    whole = sample(problem, 50_000, seed)
    is_rare = pl.col("y") != whole["y"].mode()[0]
    usual = whole.filter(~is_rare)[: round((1 - rate) * rows)]
    return pl.concat([usual, whole.filter(is_rare)[: round(rate / (1 - rate) * len(usual))]])


def with_own_rule(problem, table):
    """A subgroup in which the label follows other columns, or for real rows is reversed."""
    if problem == "Survival":
        changed = table.with_columns(pl.col("AGE").max() + pl.col("AGE").min() - pl.col("AGE"))
    elif problem in REAL:
        classes = table["y"].unique().sort()
        changed = table.with_columns(pl.col("y").replace(classes, classes.reverse()))
    else:
        inputs = table.columns[:-1]
        changed = table.rename(dict(zip(inputs, inputs[::-1], strict=True))).select(table.columns)
    return changed.with_columns(group=pl.lit("rare"))
