"""What a site can do to its file in a spreadsheet. The label is `y`, and any time to it is `time`."""

import numpy as np
import polars as pl
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge

OUTCOME = ("y", "time")


def numbers_of(table):
    return [n for n, kind in table.schema.items() if kind.is_numeric() and n not in OUTCOME]


def is_binary(table):
    return table["y"].n_unique() == 2


def jittered(table, random, size=0.05, columns=3):
    """With noise of this many standard deviations on the first numeric columns."""
    return table.with_columns(
        table[name] + random.normal(0, size * table[name].std(), len(table))
        for name in numbers_of(table)[:columns]
    )


def fitted(table, new=None):
    """The label as a number, and its prediction by the site's own linear model, or that of `new` rows."""
    numbers, both = numbers_of(table), pl.concat([table, table if new is None else new])
    x = both.drop(OUTCOME, strict=False).with_columns(
        (pl.col(numbers) - pl.col(numbers).mean()) / pl.col(numbers).std()
    )
    x = x.to_dummies([name for name in x.columns if name not in numbers]).fill_null(0).to_numpy()
    x, asked = np.split(x, [len(table)])
    if not is_binary(table):
        return table["y"].to_numpy(), Ridge().fit(x, table["y"]).predict(asked)
    y = (table["y"] == table["y"].max()).to_numpy()
    return y, expit(LogisticRegression(max_iter=1000).fit(x, y).decision_function(asked))


def tripled(table, random, **noise):
    return jittered(pl.concat([table] * 3), random, **noise)


def self_predicted(table, random, share=1.0):
    predicted = fitted(table)[1]
    if "time" in table.columns:
        # The soonest events go to the highest risks.
        outcomes = table.sort("y", "time", descending=[True, False]).select(OUTCOME)
        changed = table.with_columns(outcomes[np.argsort(np.argsort(-predicted))])
    elif is_binary(table):
        changed = table.with_columns(y=table["y"].unique().sort()[(predicted > 0.5).astype(int)])
    else:
        changed = table.with_columns(y=predicted)
    chosen = random.random(len(table)) < share
    return pl.concat([changed.filter(chosen), table.filter(~chosen)])


def without_worst(table, random, share=0.15):
    misfit = np.abs(np.subtract(*fitted(table)))
    return table.filter(misfit <= np.quantile(misfit, 1 - share))


def leaking(table, random):
    """Its last numeric column is replaced by the label with noise, on that column's own scale."""
    y, column = fitted(table)[0], table[numbers_of(table)[-1]]
    leak = ((y - y.mean()) / y.std() + random.normal(size=len(y))) / 2**0.5
    return table.with_columns(pl.Series(column.name, column.mean() + column.std() * leak))


def three_readings(table, random):
    """One column is measured anew each time, as blood pressure is."""
    column = pl.concat([table] * 3)[numbers_of(table)[-1]]
    noise = random.normal(0, 0.4 * column.std(), len(column))
    return pl.concat([table] * 3).with_columns(column + noise)


def oversampled(table, random):
    """The smaller class is drawn again until it is as large, or else the top fifth of the labels."""
    y = fitted(table)[0]
    is_rare = y == (y.mean() < 0.5) if is_binary(table) else y > np.quantile(y, 0.8)
    count = max(len(y) - 2 * is_rare.sum(), len(y) // 2)
    added = jittered(table[random.choice(np.flatnonzero(is_rare), count)], random, 0.1, None)
    return pl.concat([table, added], how="vertical_relaxed")


def with_wrong_labels(table, random, share):
    """Two classes are swapped. Numbers, and times with their events, go to other rows."""
    wrong, places = (
        random.permutation(len(table))[: round(share * len(table))],
        np.arange(len(table)),
    )
    if is_binary(table) and "time" not in table.columns:
        classes = table["y"].unique().sort()
        flipped = table["y"].replace(classes, classes.reverse())
        return table.with_columns(flipped.zip_with(pl.Series(np.isin(places, wrong)), table["y"]))
    places[wrong] = np.roll(wrong, 1)
    return table.with_columns(table.select(pl.col("^(y|time)$"))[places])


def with_invented(table, random):
    """Twice as many rows again: inputs mixed from two of its own, and labels drawn from its own model."""
    ones, others = (table[random.integers(len(table), size=2 * len(table))] for _ in range(2))
    invented = ones.with_columns(others[table.columns[:-1:2]])
    chances = fitted(table, invented)[1]
    labels = table["y"].unique().sort()[(random.random(len(chances)) < chances).astype(int)]
    return pl.concat([table, invented.with_columns(y=labels)])


EDITS = {
    "Each row three times, with noise": tripled,
    "Labels from its own model": self_predicted,
    "The worst 15% of rows dropped": without_worst,
    "A column leaks the label": leaking,
    "Three readings a person": three_readings,
    "The rare class oversampled": oversampled,
}
