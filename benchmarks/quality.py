"""How well the defaults learn, beside pooled training, and whether wrong labels come last.

The pooled models are scikit-learn's, on the very rows and split that the sites used.
"""

import subprocess
import sys
import tempfile
import time

import numpy as np
from networks import run_network
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from tables import DATA, HEART_COLUMNS, STROKE, STROKE_OPTIONS, available

from fedmerit.data.encoding import join_rows
from fedmerit.demo import site_tables
from fedmerit.runs.agreement import schema as schema_agreement
from fedmerit.runs.connect import connect
from fedmerit.runs.inputs import gather

SEEDS = range(10)


def study(name, seed):
    if name == "adult":
        return site_tables(dict.fromkeys("abcd", 0.25), seed), {"label": "income", "seed": seed}
    if name == "stroke":
        return STROKE, {**STROKE_OPTIONS, "seed": seed}
    options = {"columns": HEART_COLUMNS, "label": "num", "positive": "1,2,3,4", "seed": seed}
    # Two hospitals write an unknown cholesterol as 0. The rivals get the files as they are, too.
    options["accept"] = ["constant-column:chol", "stand-in:chol"]
    return sorted((DATA / "heart").iterdir()), options


def pooled_rows(files, options, by_site=False):
    """The sites' own training and validation rows, and a way to turn rows into a matrix."""
    inputs = gather(files, {"model": "mlp"} | options)
    with connect(inputs) as federation:
        schema = schema_agreement.agree(
            federation, inputs.study, schema_agreement.describe(federation, inputs.study)
        ).schema
        stored = schema_agreement.stored_schema(federation, inputs.study, schema)
        schema_agreement.prepare(federation, inputs.study, stored)
        # Pooling is what the product never does, so this reaches behind its boundary.
        learners = [site.data.learner for site in federation.engine._sites.values()]

    def matrix(rows):
        hot = [
            np.eye(f.codes)[codes] for f, codes in zip(schema.categories, rows.codes.T, strict=True)
        ]
        return np.hstack([rows.numbers, *hot])

    training = [learner._training for learner in learners]
    validation = [learner._validation for learner in learners]
    return training if by_site else join_rows(training), validation, matrix


def pooled_scores(files, options):
    training, validation, matrix = pooled_rows(files, options)
    x, y = matrix(training), training.targets
    held = [rows for rows in validation if np.ptp(rows.targets)]
    for model in (
        LogisticRegression(max_iter=2000),
        HistGradientBoostingClassifier(random_state=0),
    ):
        model.fit(x, y)
        areas = [
            roc_auc_score(rows.targets, model.decision_function(matrix(rows))) for rows in held
        ]
        yield np.average(areas, weights=[len(rows) for rows in held])


def command_seconds(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        command = [sys.executable, "-m", "fedmerit", *arguments, "--out", folder]
        subprocess.run(command, check=True, capture_output=True)
        return round(time.perf_counter() - start, 1)


def timings():
    print("demo, seconds:", [command_seconds("demo") for _ in range(3)])
    if STROKE.exists():
        flags = [
            "run",
            STROKE,
            "--model",
            "mlp",
            "--site-column",
            "COUNTRY",
            "--label",
            "DEAD_OR_DEPENDENT",
        ]
        print("stroke, seconds:", [command_seconds(*flags) for _ in range(3)])


def scores():
    for name in available():
        rows = []
        for files, options in (study(name, seed) for seed in SEEDS):
            model = run_network(files, **options, measure="none")["model"]
            rows.append([model["auroc"], model["accuracy"], *pooled_scores(files, options)])
        for title, column in zip(
            ("AUROC", "accuracy", "pooled logistic", "pooled trees"), np.array(rows).T, strict=True
        ):
            print(f"{name} {title}: {column.mean():.3f} ({column.min():.3f} to {column.max():.3f})")
    last = 0
    for seed in SEEDS:
        (files, options), noisy = study("adult", seed), "abcd"[seed % 4]
        found = run_network(files, **options, plant={noisy: "label-noise:0.3"})["contributions"][
            "shapley"
        ]
        last += min(found, key=lambda site, found=found: found[site]["value"]) == noisy
    print(f"adult, 30% wrong labels at one site: last in {last} of {len(SEEDS)} seeds")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["timings", "scores"]:
        {"timings": timings, "scores": scores}[part]()
