"""Time and memory of whole commands, beside the last release or scikit-learn, and as the data grows.

Usage: scale.py [readme] [sites] [rows] [growth] [networks] [hospitals]
The first two install the last release and the latest commit, each in a new environment.
"""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
from processes import FEDMERIT, LAST_RELEASE, installed, measured
from tables import DATA

RUN = [*FEDMERIT, "run", "--out", "run", "--model", "mlp"]
KEPT = ExitStack()


def table(rows, seed, numbers, categories, levels=8):
    random, weights = np.random.default_rng(seed), np.random.default_rng(0).normal(size=numbers)
    values = random.normal(size=(rows, numbers)).round(3)
    names = pl.Series([chr(97 + i % 26) * (1 + i // 26) for i in range(levels)])
    words = {f"c{i}": names.gather(random.integers(levels, size=rows)) for i in range(categories)}
    label = values @ weights + random.normal(0, numbers**0.5, rows) > 0
    return pl.DataFrame(values).with_columns(**words, y=label.astype(int))


def write_sites(path, sites):
    rows = table(40 * sites, 0, 8, 2)
    rows.with_columns(site=pl.format("s{}", pl.int_range(len(rows)) % sites)).write_csv(path)


def write_rows(folder, rows):
    for site in range(10):
        table(rows // 10, site, 40, 10).write_csv(Path(folder, f"{site}.csv"))


def write_adult(folder, copies):
    from fedmerit.demo import site_tables

    for site, rows in site_tables(dict.fromkeys("abcd", 0.25)).items():
        pl.concat([rows] * copies).write_csv(Path(folder, f"{site}.csv"))


def in_a_child(function, *arguments, **named):
    """A child's peak memory starts from its parent's, so the parent never holds a table."""
    subprocess.run(
        [
            sys.executable,
            "-c",
            f"import scale; scale.{function.__name__}(*{arguments!r}, **{named!r})",
        ],
        cwd=Path(__file__).parent,
        check=True,
    )


@cache
def both():
    """The two commands, each with a home folder that holds no cache yet."""
    found = []
    for commit in (LAST_RELEASE, "HEAD"):
        command, seconds = KEPT.enter_context(installed(commit))
        print(f"installing {commit}: {seconds:.0f} s", flush=True)
        found.append(
            lambda *words, own=command: measured(
                [own, *words], PYTHONPATH="", HOME=str(Path(own).parents[2])
            )
        )
    return found


def readme():
    """The first time after installing, and then the median of three, in turns."""
    with tempfile.TemporaryDirectory() as folder:
        measured([*FEDMERIT, "demo", "--files", f"{folder}/census"])
        line = [
            "run",
            *sorted(Path(folder).glob("*/*.csv")),
            "--label",
            "income",
            "--model",
            "auto",
        ]
        line += ["--pool", "10000.00", "--out", "run"]
        first, *later = ([command(*line) for command in both()] for _ in range(4))
    compared("README, first time", LAST_RELEASE, *first)
    compared("README, later", LAST_RELEASE, *(sorted(own)[1] for own in zip(*later, strict=True)))


def compared(title, rival, theirs, ours):
    ratio = theirs.seconds / ours.seconds
    print(f"{title}: {rival} {theirs}; fedmerit {ours}; ratio {ratio:.2f}", flush=True)


def networks():
    """Adult in four sites, once and with every row ten times."""
    jobs = {
        "the paper's experiment": "--hidden 64,16,4 --init kaiming --weighting equal --learning-rate 0.01 "
        "--utility loss --measure shapley,shapley-round,loo,loo-round",
        "retraining Shapley": "--measure shapley",
    }
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            in_a_child(write_adult, folder, copies)
            line = [*RUN, *sorted(Path(folder).iterdir()), "--label", "income", "--skip-pooled"]
            for title, flags in jobs.items():
                print(f"{title}, {copies} x: {measured(line + flags.split())}", flush=True)


def hospitals():
    file = DATA / "stroke" / "all_hospitals.csv"
    found = measured([*RUN, file, "--site-column", "HOSPNUM", "--label", "DEAD_OR_DEPENDENT"])
    print(f"466 hospitals: {found}", flush=True)


def sites():
    """Forty rows of ten columns a site; five rounds, with a tenth of the sites in each."""
    for count in (1000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            in_a_child(write_sites, f"{folder}/all.csv", count)
            line = [
                *RUN[len(FEDMERIT) :],
                f"{folder}/all.csv",
                "--site-column",
                "site",
                "--label",
                "y",
            ]
            line += ["--rounds", 5, "--participation", 0.1]
            compared(f"{count:,} sites", LAST_RELEASE, *(command(*line) for command in both()))


def rows():
    """A logistic regression on ten CSV files of 40 numbers and 10 categories."""
    for count in (500_000, 5_000_000):
        with tempfile.TemporaryDirectory() as folder:
            in_a_child(write_rows, folder, count)
            files, rival = (
                sorted(Path(folder).iterdir()),
                Path(__file__).with_name("rival_sklearn.py"),
            )
            solvers = ("newton-cholesky", "lbfgs")
            theirs, solver = min((measured([sys.executable, rival, s, *files]), s) for s in solvers)
            flags = ["--label", "y", "--model", "glm", "--measure", "none", "--skip-pooled"]
            compared(f"{count:,} rows", solver, theirs, measured([*RUN, *files, *flags]))


def write_shape(folder, rows=20_000, columns=10, levels=8, sites=4, missing=0):
    whole = table(rows, 0, columns * 4 // 5, columns // 5, levels)
    is_missing = pl.Series(np.random.default_rng(1).random(rows) < missing)
    whole = whole.with_columns(column_0=pl.when(~is_missing).then("column_0"))
    for site in range(sites):
        whole[site::sites].write_csv(Path(folder, f"{site}.csv"))


def growth():
    """A default study of each model, then with ten times as much of one thing."""
    shapes = {
        "usual": {},
        "rows": {"rows": 200_000},
        "columns": {"columns": 100},
        "levels": {"levels": 80},
        "sites": {"sites": 40},
    }
    jobs = [(m, name, own, []) for m in ("glm", "trees", "mlp") for name, own in shapes.items()]
    jobs += [("glm", f"{n} imputations", {"missing": 0.2}, ["--impute", n]) for n in (10, 100)]
    for model, name, shape, flags in jobs:
        with tempfile.TemporaryDirectory() as folder:
            in_a_child(write_shape, folder, **shape)
            line = [*RUN, *sorted(Path(folder).iterdir()), "--label", "y", "--model", model, *flags]
            print(f"{model}, {name}: {measured(line)}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (readme, sites, rows, growth, networks, hospitals)}
    with KEPT:
        for name in sys.argv[1:] or parts:
            parts[name]()
