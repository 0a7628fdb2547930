"""The bundled example: Adult (Becker and Kohavi 1996, CC BY 4.0), dealt at random to sites."""

import gzip
from collections.abc import Mapping
from importlib.resources import files
from itertools import count
from pathlib import Path

import numpy as np
import polars as pl

from fedmerit.core.randomness import stream

SHARES = {"North": 0.45, "East": 0.25, "South": 0.24, "West": 0.06}
OPTIONS = {"label": "income", "model": "mlp", "plant": "East=label-noise:0.3", "pool": "10000.00"}
INTRODUCTION = (
    "Demo: the Adult census data (Becker and Kohavi 1996, CC BY 4.0), dealt at random to four "
    "made-up sites of different sizes. 30% of the labels at East are made wrong on purpose, and a "
    "made-up pool of 10000.00 is shared."
)


def adult() -> pl.DataFrame:
    packed = files(__name__).joinpath("adult.csv.gz").read_bytes()
    return pl.read_csv(gzip.decompress(packed))


def site_tables(shares: Mapping[str, float] = SHARES, seed: int = 0) -> dict[str, pl.DataFrame]:
    table = adult()
    order = stream(seed, "deal").permutation(len(table))
    bounds = (np.cumsum(list(shares.values())) * len(table)).round().astype(int)
    return {site: table[rows] for site, rows in zip(shares, np.split(order, bounds), strict=False)}


def unused_folder() -> Path:
    names = (f"fedmerit-demo{f'-{number}' * (number > 1)}" for number in count(1))
    return next(Path(name) for name in names if not Path(name).exists())
