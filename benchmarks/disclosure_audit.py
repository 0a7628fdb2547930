"""Can an analyst who keeps every reply read anyone? `python benchmarks/disclosure_audit.py [DATA] [MODEL]`

It plants people with a level of their own, a lone missing value and an extreme number, and also goes after
the data's real rare people: whoever is alone at their site with a level or a missing value. Each study
runs at the default --min-count, where nobody may be read, and with the rule off, where people must be. It
also counts those who show "by weight alone", which the rule does not cover: see `disclosure_readers.Inputs`.
"""

import sys
import tempfile
import warnings
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
from disclosure_readers import EXTREME, LONE_LEVEL, SECRETS, WEIGHTED, Target, read
from networks import run_network
from tables import DATA, available, pooled

# Later rounds ask the same queries, and keeping them all would take gigabytes.
MODELS = {
    "glm": {},
    "cox": {"time": "time"},
    "trees": {"set": {"trees": 3}},
    "linear": {"rounds": 5},
    "mlp": {"rounds": 5},
}
SITES, ROWS = (2, 4, 12), (200, 5000)
# Some are held out. A network gives only a label, so it takes many to tell reading from luck.
PLANTED = {"linear": 32, "mlp": 32}


def source(name):
    """With a label of 0 or 1 in `y`, and a time for Cox. Adult has no time, and gets a random one."""
    if name == "stroke":
        table = pl.read_csv(DATA / "stroke" / "survival.csv").drop("COUNTRY", "HOSPNUM")
        return table.rename({"DIED": "y", "DAYS": "time"}).filter(pl.col("time") > 0)
    table = pooled("adult").with_columns(y=pl.col("y").str.contains(">").cast(int))
    table = table.with_columns(pl.col(pl.String).replace("?", None))
    return table.with_columns(time=np.random.default_rng(0).integers(1, 400, len(table)))


def planted_sites(table, sites, rows, planted, seed=0):
    """Rows are drawn again where the table has too few. Their measurements are new each time."""
    random = np.random.default_rng(seed)
    whole = table[np.resize(random.permutation(len(table)), sites * rows)]
    columns, names = whole.to_dict(as_series=False), [f"s{n:02}" for n in range(sites)]
    marked = [("real rare person", *own) for own in _alone(whole, rows)]
    free = iter(np.setdiff1d(np.arange(rows), [row for _, row, _ in marked])[::-1].tolist())
    for number in range(planted):
        level, hole = f"level{number:02}", f"hole{number:02}"
        columns[level] = random.choice(["left", "right"], len(whole)).tolist()
        columns[hole] = random.normal(50, 10, len(whole)).round(2).tolist()
        marked += [("lone level", next(free), level), ("lone missing value", next(free), hole)]
        columns[level][marked[-2][1]], columns[hole][marked[-1][1]] = LONE_LEVEL, None
    for number in range(2):
        columns[name := f"far{number}"] = random.normal(50, 10, len(whole)).round(2).tolist()
        marked.append(("extreme number", next(free), name))
        columns[name][marked[-1][1]] = EXTREME
    secrets, targets = random.normal(size=(len(whole), SECRETS)).round(3), []
    columns |= {f"secret{number:02}": own for number, own in enumerate(secrets.T)}
    for kind, row, column in marked:
        label = columns["y"][row] = int(random.integers(2))
        where = names[row // rows], row % rows, column, columns[column][row]
        targets.append(Target(kind, *where, label, tuple(secrets[row])))
    whole = pl.DataFrame(columns)
    return {name: whole[n * rows : (n + 1) * rows] for n, name in enumerate(names)}, targets


def _alone(whole, rows):
    """Each such row, with one column in which it is alone."""
    found, numbered = {}, whole.with_row_index("row").with_columns(site=pl.col("row") // rows)
    for name, kind in whole.drop("y", "time", strict=False).schema.items():
        key = pl.col(name) if kind == pl.String else pl.col(name).is_null()
        found |= dict.fromkeys(numbered.filter(pl.len().over("site", key) == 1)["row"], name)
    return found.items()


def attack(study, targets):
    """`study` takes the folder. Returns how many were read, by way and kind, and the queries met."""
    with tempfile.TemporaryDirectory() as folder:
        study(Path(folder))
        found, met = read(Path(folder), targets)
    kinds = (
        (way, getattr(who, "kind", None) or who[0]) for way, own in found.items() for who in own
    )
    return Counter(kinds), met


def audit(table, model, sites, rows, **options):
    table = table if model == "cox" else table.drop("time")
    tables, targets = planted_sites(table, sites, rows, PLANTED.get(model, 6))
    options = {"label": "y", "model": model, "skip_pooled": True, **MODELS[model], **options}
    found, _ = attack(lambda kept: run_network(tables, keep_replies=kept, **options), targets)
    return found, len(targets)


def _in_words(found):
    people = Counter()
    for (way, kind), count in found.items():
        name = {"counts": "replies with a small count", WEIGHTED: "by weight alone"}.get(way, kind)
        people[name] = people[name] + count if name != kind else max(people[name], count)
    return ", ".join(f"{name} {count}" for name, count in sorted(people.items())) or "nobody"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    names = [name for name in available() if name != "heart"]
    chosen = ([one for one in own if one in sys.argv] or own for own in (names, list(MODELS)))
    failed = False
    for name, model, sites, rows in product(*chosen, SITES, ROWS):
        (safe, count), (bare, _) = (
            audit(source(name), model, sites, rows, **own) for own in ({}, {"min_count": 1})
        )
        failed |= any(way != WEIGHTED for way, _ in safe)
        failed |= all(way in ("counts", WEIGHTED) for way, _ in bare)
        print(
            f"{name}, {model}, {sites} sites of {rows:,}, {count} people sought. "
            f"By default: {_in_words(safe)}. With the rule off: {_in_words(bare)}.",
            flush=True,
        )
    sys.exit(failed)
