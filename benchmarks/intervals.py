"""How often the 95% intervals cover the truth, and how stable `shapley` is.

Fresh: for `aumann-shapley`, the truth is the mean over 150 fresh samples of every site's rows.
Rows: the truth is the value on 46,400 held-back Adult rows, for the same trained models.
Seed: the truth is the mean over 120 training seeds, of which each interval sees five.
Coalition sampling is in sampling.py.
"""

import sys
from collections import Counter

import numpy as np
from networks import run_network
from problems import sample as sample_of
from tables import STROKE, STROKE_OPTIONS, deal, pooled

import fedmerit
from fedmerit.models.training.records import Round
from fedmerit.runs.commands.train import run_study
from fedmerit.runs.inputs import gather
from fedmerit.runs.loop import ProgressListener
from fedmerit.valuation.values import value_sites

OPTIONS = {"model": "mlp", "label": "y", "rounds": 5, "workers": 1}


def field(results, name, measure="shapley"):
    return np.array([found[name] for found in results["contributions"][measure].values()])


def split_adult():
    parts = deal(pooled("adult"), [0.02, 0.015, 0.01, 0.005, 0.95], 48_842, 0)
    return parts, parts.pop("e")


def fresh():
    sizes, measure = {"a": 600, "b": 300, "c": 60}, "aumann-shapley"
    runs = [
        fedmerit.run(
            {site: sample_of("Number", rows, [seed, rows]) for site, rows in sizes.items()},
            **OPTIONS | {"rounds": 1},
            model="linear",
            measure=measure,
            seed=seed,
            skip_pooled=True,
        )
        for seed in range(650)
    ]
    for names in (("value", "low", "high"), ("share", "share_low", "share_high")):
        found, low, high = (np.array([field(r, name, measure) for r in runs]) for name in names)
        covered = ((low <= found.mean(axis=0)) & (found.mean(axis=0) <= high)).mean(axis=0)
        print(f"{measure} {names[0]}, by site:", *(f"{part:.1%}" for part in covered))


def rows():
    sites, rest = split_adult()
    options = {**OPTIONS, "measure": ["shapley", "loo", "shapley-additive"]}
    truth = run_network(sites, validation=rest, **options)
    for size in (150, 1000):
        covered = {}
        for seed in range(100):
            sample = rest.sample(size, with_replacement=True, seed=seed)
            found = run_network(sites, validation=sample, **options)
            for measure, name in [
                *((m, "value") for m in options["measure"]),
                ("shapley", "share"),
            ]:
                low, high = (
                    field(found, "share_" * (name == "share") + end, measure)
                    for end in ("low", "high")
                )
                true = field(truth, name, measure)
                covered.setdefault(f"{measure} {name}", []).append((low <= true) & (true <= high))
        print(
            f"{size} validation rows:",
            {name: f"{np.mean(hits):.1%}" for name, hits in covered.items()},
        )


def seed():
    class Keep(ProgressListener):
        def planned(self, plan):
            self.plan, self.rounds = plan, list[Round]()

        def round_done(self, record):
            self.rounds += [record] * (record.number > 0)

    (sites, rest), kept = split_adult(), Keep()
    run_study(gather(sites, {**OPTIONS, "validation": rest[:2000], "repeats": 120}), kept)
    truth, covered = value_sites("shapley", kept.plan, kept.rounds).values, []
    for part in range(24):
        found = value_sites("shapley", kept.plan, [r for r in kept.rounds if r.repeat // 5 == part])
        alone = type(found.uncertainty)({"seed": found.uncertainty.sources["training seed"]})
        covered.append(np.abs(found.values - truth) <= alone.margins(np.eye(4)))
    print(f"training seed, five repeats: {np.mean(covered):.1%}")


def stroke():
    runs = [run_network(STROKE, **STROKE_OPTIONS, seed=seed) for seed in range(10)]
    shares = 100 * np.array([field(results, "share") for results in runs])
    print(f"smallest value: {min(field(results, 'value').min() for results in runs):.4f}")
    print(f"shares from {shares.min():.1f}% to {shares.max():.1f}%")
    print(
        f"largest standard deviation over ten seeds: {shares.std(axis=0, ddof=1).max():.2f} points"
    )
    print(
        "flags:",
        Counter((flag["site"], flag["kind"]) for results in runs for flag in results["flags"]),
    )
    longer = [run_network(STROKE, **STROKE_OPTIONS, seed=seed, rounds=100) for seed in range(3)]
    changes = 100 * np.array([field(results, "share") for results in longer]) - shares[:3]
    print(
        f"smallest value at 100 rounds: {min(field(results, 'value').min() for results in longer):.4f}"
    )
    print(
        f"largest change from 30 to 100 rounds, over three seeds: {np.abs(changes).max():.2f} points"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ["fresh", "rows", "seed", "stroke"]:
        {"fresh": fresh, "rows": rows, "seed": seed, "stroke": stroke}[name]()
