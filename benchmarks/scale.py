"""Time and memory of the command as sites and rows grow, beside the first release or scikit-learn."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from processes import FEDMERIT, first_release, measured
from tables import DATA

RUN = [*FEDMERIT, "run", "--out", "run", "--model", "mlp"]


def table(rows, seed, numbers, categories):
    random, weights = np.random.default_rng(seed), np.random.default_rng(0).normal(size=numbers)
    values = random.normal(size=(rows, numbers)).round(3)
    words = {
        f"c{i}": pl.Series(list("abcdefgh")).gather(random.integers(8, size=rows))
        for i in range(categories)
    }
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


def in_a_child(function, *arguments):
    """A child's peak memory starts from its parent's, so the parent never holds a table."""
    subprocess.run(
        [sys.executable, "-c", f"import scale; scale.{function.__name__}(*{arguments!r})"],
        cwd=Path(__file__).parent,
        check=True,
    )


def demo():
    """The first time fills the cache of compiled code. Then the median of three, in turns."""
    with first_release() as old:
        measured([*FEDMERIT, "demo"])
        pairs = [
            [measured([*FEDMERIT, "demo"], source) for source in (old, None)] for _ in range(3)
        ]
    theirs, ours = (sorted(side)[1] for side in zip(*pairs, strict=True))
    compared("demo", "first release", theirs, ours)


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
        with tempfile.TemporaryDirectory() as folder, first_release() as old:
            in_a_child(write_sites, f"{folder}/all.csv", count)
            line = [*RUN, f"{folder}/all.csv", "--site-column", "site", "--label", "y"]
            line += ["--rounds", 5, "--participation", 0.1]
            compared(f"{count:,} sites", "first release", measured(line, old), measured(line))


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


if __name__ == "__main__":
    parts = {part.__name__: part for part in (demo, networks, hospitals, sites, rows)}
    for name in sys.argv[1:] or parts:
        parts[name]()
