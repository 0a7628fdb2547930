"""Every measure against planted faults.

Each data set is dealt at random to four equal sites, and site b gets the fault.
`scorecard.py --all-measures` runs it. Of named measures, "Agrees" needs `shapley` among them.

A fault's column is the percentage of runs in which that site is strictly last; luck gives about 25.
"Clone" and "Split" are the points that an owner gains by entering twice, or as two halves. "Size" and
"Agrees" are rank correlations with size and with exact `shapley`. "Cost" is the models that a site
trains, plus those that it scores, in a round.
"""

import itertools
import json
import multiprocessing
from collections import Counter
from functools import cache, partial
from unittest import mock

import numpy as np
from networks import run_network
from tables import available, deal, pooled

from fedmerit.core.runtime import available_cores
from fedmerit.federation.queries.learning import Train
from fedmerit.federation.queries.masking import SelfReport
from fedmerit.federation.release import Release
from fedmerit.valuation.measures import AUMANN_SHAPLEY, OWN_MEASURES
from fedmerit.valuation.measures import HORIZONTAL_MEASURES as MEASURES

SEEDS, ROWS, EQUAL, UNEQUAL = range(10), 6000, [0.25] * 4, [0.4, 0.3, 0.2, 0.1]
FAULTS = {
    "Labels 10%": "label-noise:0.1",
    "Labels 20%": "label-noise:0.2",
    "Labels 30%": "label-noise:0.3",
    "Features": "feature-noise:1",
    "Zero": "free-rider",
    "Random": "free-rider:random",
    "Replay": "free-rider:replay",
}
CASES = ["clean", *FAULTS, "clone", "split", "size"]
table_of = cache(pooled)


def sites_for(data, case, seed):
    sites = deal(table_of(data), UNEQUAL if case == "size" else EQUAL, ROWS, seed)
    own = sites["b"]
    if case == "split":
        return sites | {"b": own[: len(own) // 2], "b2": own[len(own) // 2 :]}
    return sites | ({"b2": own} if case == "clone" else {})


def run_case(key, measures, secure):
    _, case, seed = key
    plant = {"b": FAULTS[case]} if case in FAULTS else None
    results = run_network(
        sites_for(*key),
        label="y",
        seed=seed,
        plant=plant,
        measure=measures,
        secure_aggregation=secure,
        workers=1,
        skip_pooled=True,
        # That measure is taken before training.
        **({"rounds": 1, "epochs": 1} if measures == [AUMANN_SHAPLEY] else {}),
    )
    return {
        "key": key,
        "found": results["contributions"],
        "flags": [[f["site"], f["kind"]] for f in results["flags"]],
    }


def collect(path, measures, secure):
    done = (
        {tuple(run["key"]): run for run in map(json.loads, path.read_text().splitlines())}
        if path.exists()
        else {}
    )
    keys = [(data, case, seed) for seed, data, case in itertools.product(SEEDS, available(), CASES)]
    with (
        multiprocessing.get_context("spawn").Pool(available_cores()) as pool,
        path.open("a") as file,
    ):
        for run in pool.imap(
            partial(run_case, measures=measures, secure=secure),
            [key for key in keys if key not in done],
        ):
            done[tuple(run["key"])] = run
            print(json.dumps(run), file=file, flush=True)
    return done


def column(run, measure, field="value"):
    return np.array([found[field] or 0 for found in run["found"][measure].values()])


def is_last(run, measure):
    values = column(run, measure)
    return values[1] < np.delete(values, 1).min() - 1e-12


def share_of_b(run, measure):
    return sum(
        found["share"] or 0 for site, found in run["found"][measure].items() if site[0] == "b"
    )


def correlation(one, other):
    from scipy.stats import spearmanr

    return spearmanr(one, other).statistic if np.ptp(one) > 1e-12 < np.ptp(other) else 0.0


def cost(measure):
    """Models that a site trains, and models that it scores or differentiates, in a mean round."""
    counts, answer, rounds = Counter(), Release.answer, 30

    def counting(site, request):
        if site.data.name == "a" and hasattr(request, "models"):
            scored = (
                4 * bool(request.measures)
                if isinstance(request, SelfReport)
                else len(request.models)
            )
            counts[isinstance(request, Train)] += scored
        return answer(site, request)

    with mock.patch.object(Release, "answer", counting):
        run_network(
            deal(table_of("adult"), EQUAL, 1000, 0),
            label="y",
            measure=measure,
            rounds=rounds,
            skip_pooled=True,
            secure_aggregation=measure in OWN_MEASURES,
        )
    return f"{counts[True] / rounds:.0f} + {counts[False] / rounds:.0f}"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |")


def print_measures(runs, measures):
    header = ["Measure", *FAULTS, "Clone", "Split", "Size", "Agrees", "Cost"]
    print_row(*header)
    print("|---" * len(header) + "|")
    pairs = list(itertools.product(available(), SEEDS))
    for measure in measures:
        last = [np.mean([is_last(runs[d, case, s], measure) for d, s in pairs]) for case in FAULTS]
        gains = [
            np.mean(
                [
                    share_of_b(runs[d, case, s], measure) - share_of_b(runs[d, "clean", s], measure)
                    for d, s in pairs
                ]
            )
            for case in ("clone", "split")
        ]
        size = np.mean(
            [correlation(column(runs[d, "size", s], measure), UNEQUAL) for d, s in pairs]
        )
        agrees = [
            correlation(column(run, measure), column(run, "shapley"))
            for run in runs.values()
            if "shapley" in measures
        ]
        print_row(
            f"`{measure}`",
            *(f"{100 * share:.0f}" for share in last),
            *(f"{round(100 * gain):+d}" for gain in gains),
            f"{size:z.2f}",
            f"{np.mean(agrees):z.2f}" if agrees else "",
            cost(measure),
        )


def print_details(runs):
    for data in available():
        for measure in ("shapley", "shapley-additive", "song-one-round"):
            last = sum(is_last(runs[data, "Labels 30%", seed], measure) for seed in SEEDS)
            print(f"{data}, {measure}: 30% wrong labels are last in {last} of {len(SEEDS)}")
    for case in CASES:
        flags = [run["flags"] for key, run in runs.items() if key[1] == case]
        at_b = Counter(
            kind for found in flags for kind in {kind for site, kind in found if site == "b"}
        )
        others = Counter(kind for found in flags for site, kind in found if site[0] != "b")
        print(
            f"{case}, {len(flags)} runs: flags at b {dict(at_b)}; at the other sites {dict(others)}"
        )
    clean = [
        any(flag[0] == site for flag in run["flags"])
        for key, run in runs.items()
        for site in ("abcd" if key[1] in ("clean", "size") else "acd")
    ]
    print(f"clean sites flagged: {sum(clean)} of {len(clean)}")


def main(kept, names):
    measures, finished = names or [*MEASURES, *OWN_MEASURES], {}
    for secure, path in ((False, kept), (True, kept.with_suffix(".secure"))):
        if chosen := [name for name in measures if (name in OWN_MEASURES) == secure]:
            for key, run in collect(path, chosen, secure).items():
                finished.setdefault(key, run)["found"] |= run["found"]
    if not names:
        print_details(finished)
    print_measures(finished, measures)
