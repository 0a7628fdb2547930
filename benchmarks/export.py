"""How closely onnxruntime and XGBoost reproduce `predict`, on stroke patients of unseen countries.

FEDMERIT_DATA=../shared/data python benchmarks/export.py
"""

import json
import os
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl
import xgboost

import fedmerit

DATA = Path(os.environ.get("FEDMERIT_DATA", "../shared/data")) / "stroke" / "survival.csv"
SITES = ["UK", "ITAL", "SWIT"]


def by_onnx(path, rows):
    session, feed = onnxruntime.InferenceSession(path), {}
    for own in session.get_inputs():
        column = rows[own.name]
        column = column.fill_null("") if own.type == "tensor(string)" else column.cast(float)
        feed[own.name] = column.to_numpy()[:, None]
    return session.run(["score"], feed)[0].ravel()


def by_xgboost(path, rows):
    booster, columns = xgboost.Booster(model_file=path), []
    for own in json.loads(booster.attr("fedmerit"))["features"].values():
        cells = rows[own["column"]]
        if own["kind"] == "category":
            codes = {name: code for code, name in enumerate(own["categories"])} | {None: np.nan}
            columns.append([codes.get(cell, own["other"]) for cell in cells])
        else:
            columns.append([{"Y": 1, "N": 0, None: np.nan}.get(cell, cell) for cell in cells])
    return booster.inplace_predict(np.transpose(columns))


def main():
    warnings.simplefilter("ignore", UserWarning)
    whole, random = (
        pl.read_csv(DATA).drop("HOSPNUM").drop_nulls(["DAYS", "DIED"]),
        np.random.default_rng(0),
    )
    known, new = (whole.filter(pl.col("COUNTRY").is_in(SITES) == side) for side in (True, False))
    tenth = [pl.Series(random.random(len(new)) < 0.1) for _ in range(2)]
    new = new.with_columns(
        AGE=pl.when(~tenth[0]).then("AGE"),
        STYPE=pl.when(tenth[1]).then(pl.lit("unseen")).otherwise("STYPE"),
    )
    print(f"{len(new):,} new rows")
    for model in ("mlp", "linear", "glm", "cox", "trees"):
        own = {"time": "DAYS", "horizon": 180} if model == "cox" else {"drop": "DAYS"}
        results = fedmerit.run(
            known, site_column="COUNTRY", label="DIED", model=model, measure="none", **own
        )
        expected = fedmerit.predict(results, new)["score"].to_numpy()
        for name, apply in [("m.onnx", by_onnx), *[("m.json", by_xgboost)] * (model == "trees")]:
            with tempfile.TemporaryDirectory() as folder:
                path, start = fedmerit.export(results, Path(folder) / name), time.perf_counter()
                error = np.abs(apply(path, new) - expected).max()
                seconds, size = time.perf_counter() - start, path.stat().st_size / 1000
                print(f"{model} {name}: differs by {error:.1e}, {size:,.0f} kB, {seconds:.2f} s")


if __name__ == "__main__":
    main()
