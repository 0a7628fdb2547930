"""pandas and XGBoost on the pooled files: read, train, judge and save. `trees.py` times it."""

import json
import sys
import time

import numpy as np
import pandas as pd
import xgboost


def read(files):
    table = pd.concat(map(pd.read_csv, files), ignore_index=True)
    words = table.select_dtypes(exclude="number").columns
    return table.astype(dict.fromkeys(words, "category"))


def fit(table, settings, trees, fitted, stopping):
    """The model, the rows left to judge it, and the seconds of binning and boosting."""
    x, y = table.drop(columns="y"), table["y"].astype("category").cat.codes
    order = np.random.default_rng(0).permutation(len(table))
    parts = [(x.iloc[own], y.iloc[own]) for own in np.split(order, [fitted, fitted + stopping])]
    start, form = time.perf_counter(), {"enable_categorical": True, "max_bin": settings["max_bin"]}
    training = xgboost.QuantileDMatrix(*parts[0], **form)
    evals = [(xgboost.QuantileDMatrix(*parts[1], ref=training, **form), "stop")]
    every = {"objective": "binary:logistic", "tree_method": "hist", **settings}
    booster = xgboost.train(every, training, trees, evals=evals, verbose_eval=False)
    return booster, parts[2], time.perf_counter() - start


if __name__ == "__main__":
    booster, judged, _ = fit(read(sys.argv[2:]), *json.loads(sys.argv[1]))
    booster.save_model("model.json")
    booster.set_param("eval_metric", "auc")
    print(booster.eval(xgboost.DMatrix(*judged, enable_categorical=True)).split(":")[-1])
