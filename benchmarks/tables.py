"""The data that the benchmarks share. Heart and stroke are found through FEDMERIT_DATA."""

import os
from pathlib import Path

import numpy as np
import polars as pl

from fedmerit.demo import adult

DATA = Path(os.environ.get("FEDMERIT_DATA", "../shared/data"))
STROKE = DATA / "stroke" / "twelve_countries.csv"
STROKE_OPTIONS = {"site_column": "COUNTRY", "label": "DEAD_OR_DEPENDENT"}
HEART_COLUMNS = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"


def available():
    return [
        name for name in ("adult", "heart", "stroke") if name == "adult" or (DATA / name).exists()
    ]


def pooled(name):
    """All rows in one table, with the label in `y`."""
    if name == "adult":
        return adult().rename({"income": "y"})
    if name == "stroke":
        return pl.read_csv(STROKE).drop("COUNTRY").rename({"DEAD_OR_DEPENDENT": "y"})
    if name == "survival":
        table = pl.read_csv(STROKE.with_name("survival.csv")).drop("COUNTRY", "HOSPNUM")
        return table.rename({"DIED": "y", "DAYS": "time"}).filter(pl.col("time") > 0)
    return pl.concat(heart().values())


def heart():
    """Each hospital's table."""
    schema = dict.fromkeys(HEART_COLUMNS.split(","), pl.Float64)
    return {
        file.name.split(".")[1]: pl.read_csv(file, has_header=False, schema=schema, null_values="?")
        .with_columns(y=pl.col("num") > 0)
        .drop("num")
        for file in sorted((DATA / "heart").iterdir())
    }


def deal(table, shares, rows, seed):
    """Sites a, b, ... with these shares of a random sample of the rows."""
    order = np.random.default_rng(seed).permutation(len(table))[:rows]
    bounds = (np.cumsum(shares)[:-1] * len(order)).round().astype(int)
    return {chr(97 + index): table[part] for index, part in enumerate(np.split(order, bounds))}
