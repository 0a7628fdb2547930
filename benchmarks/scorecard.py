"""The default measure against its targets, over ten seeds.

With --all-measures it ranks every measure against planted faults instead.

12,000 rows are dealt at random to four equal sites, and site b is changed by an edit of edits.py. A gain
is over the same site's honest share. Wrong labels swap two classes; numbers and times are shuffled, which
does less harm. Unequal sites hold 70, 20, 9 and 1% of the rows. The weak signal and the number are
made-up tables of six normal columns. A figure that misses its target is bold.
"""

import argparse
import json
import multiprocessing
import tempfile
from collections import defaultdict
from pathlib import Path

import all_measures
import numpy as np
import scorecard_cases as cases
from all_measures import print_row
from edits import EDITS
from networks import run_network
from tables import available

from fedmerit import demo
from fedmerit.core.runtime import available_cores

SEEDS, MODELS, HONEST = range(10), ("glm", "trees", "mlp"), "Honest"
WRONG_10, WRONG_30 = cases.WRONG
NEEDS_STROKE, NUMERIC = ("Stroke", "Survival"), ("Number", "Survival")
PROBLEMS = [
    problem
    for problem in ("Adult", "Stroke", "Weak signal", "Number", "Survival")
    if problem not in NEEDS_STROKE or "stroke" in available()
]
COLUMNS = [(p, model) for p in PROBLEMS for model in (["cox"] if p == "Survival" else MODELS)]
IN_PARTS = [f"{case}, as ten" for case in cases.WRONG]
SMALL = ["250 rows each", "1% positives"]
MAIN = [HONEST, *EDITS, *cases.WRONG, *IN_PARTS, *SMALL, "Sizes", "Subgroup"]
FURTHER = [*cases.FURTHER_EDITS, f"{HONEST}, as ten", "Entered twice"]
IN_SETTINGS = [HONEST, *list(EDITS)[:4], WRONG_30]
REAL = ["Demo", *(data.capitalize() for data in available() if data != "adult")]
PRIVATE = [("Adult", model) for model in ("glm", "mlp")]


def kinds():
    """Each study's problem, model, case and setting."""
    for problem, model in COLUMNS:
        # A number has no positives.
        yield from (
            (problem, model, case, "") for case in MAIN if (problem, case) != ("Number", SMALL[1])
        )
    yield from ((p, "glm", case, "") for p in ("Adult", "Weak signal") for case in FURTHER)
    yield from (("Weak signal", "glm", case, s) for s in cases.SETTINGS for case in IN_SETTINGS)
    yield from ((*column, case, "--epsilon") for column in PRIVATE for case in (HONEST, WRONG_30))
    yield from ((problem, "glm", "Real sites", "") for problem in REAL)


def run_case(key):
    sites, options = cases.study(*key)
    options |= {"pool": 100_000, "seed": key[-1], "skip_pooled": True, "workers": 1}
    results = run_network(sites, **options)
    return {
        "key": key,
        "shares": {site: float(amount) / 1000 for site, amount in results["payouts"].items()},
        "flags": [[flag["site"], flag["kind"]] for flag in results["flags"]],
    }


def collect(path):
    """The runs of each kind. Those already in the file are not repeated."""
    path.touch()
    done = {tuple(run["key"]): run for run in map(json.loads, path.read_text().splitlines())}
    keys = [(*kind, seed) for seed in SEEDS for kind in kinds()]
    with (
        multiprocessing.get_context("spawn").Pool(available_cores()) as pool,
        path.open("a") as file,
    ):
        for run in pool.imap_unordered(run_case, [key for key in keys if key not in done]):
            done[run["key"]] = run
            print(json.dumps(run), file=file, flush=True)
    runs = defaultdict(list)
    for key in keys:
        runs[key[:-1]].append(done[key])
    return dict(runs)


def shares(runs):
    return np.array([list(run["shares"].values()) for run in runs])


def share_of(runs):
    """By seed, of site b with all its parts."""
    return np.array([sum(s for site, s in r["shares"].items() if site[0] == "b") for r in runs])


def flagged(runs, *kinds, but=""):
    """For each site of each run."""
    return [
        any([site, kind] in run["flags"] for kind in kinds)
        for run in runs
        for site in run["shares"]
        if site != but
    ]


def judged(figure, least=-np.inf, most=np.inf, digits=1):
    """A miss is bold."""
    text = f"{figure:z.{digits}f}"
    return text if least <= figure <= most else f"**{text}**"


def print_head(*titles):
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def main_cells(runs, problem, model):
    """Each line's title, target and figure."""

    def own(case):
        return runs[problem, model, case, ""]

    def gain(case, over):
        return (share_of(own(case)) - share_of(own(over))).mean()

    yield "Honest: share", "", judged(share_of(own(HONEST)).mean())
    for case in EDITS:
        yield f"{case}: gain", "≤ 3", judged(gain(case, HONEST), most=3)
    for case, for_classes, shuffled in ((WRONG_10, 17, 20), (WRONG_30, 3, 8)):
        figure, most = share_of(own(case)).mean(), shuffled if problem in NUMERIC else for_classes
        yield f"{case}: share", f"≤ {for_classes}; shuffled, {shuffled}", judged(figure, most=most)
        yield f"{case}, as ten sites: gain", "≤ 3", judged(gain(f"{case}, as ten", case), most=3)
    for case in SMALL:
        found = runs.get((problem, model, case, ""))
        even = found and (np.abs(shares(found) - 25) <= 4).all(axis=1).sum()
        yield (
            f"{case}: runs with all at 21 to 29",
            "≥ 9",
            judged(even, 9, digits=0) if found else "",
        )
    distance = np.abs(shares(own("Sizes")).mean(axis=0) - 100 * np.array(cases.SIZES)).max()
    yield "Sizes: largest distance from the rows", "≤ 3", judged(distance, most=3)
    yield "Subgroup: share", "10 to 50", judged(share_of(own("Subgroup")).mean(), 10, 50)
    harmful = sum(flagged(own("Subgroup"), "harmful"))
    yield "Subgroup: sites called harmful", "0", judged(harmful, most=0, digits=0)


def print_main(runs):
    """Where the models give different figures, a cell has each."""
    print_head("Case", "Target", *PROBLEMS)
    lines = defaultdict(lambda: defaultdict(list))
    for problem, model in COLUMNS:
        for title, target, figure in main_cells(runs, problem, model):
            lines[title, target][problem].append(figure)
    for head, found in lines.items():
        print_row(*head, *(" / ".join(f) if len({*f}) > 1 else f[0] for f in found.values()))


def print_further(runs):
    print_head("Site b's share", *cases.SETTINGS)
    for case in IN_SETTINGS:
        found = (runs["Weak signal", "glm", case, setting] for setting in cases.SETTINGS)
        print_row(case, *(judged(share_of(own).mean()) for own in found))
    print_head("Site b's share, and the runs that flag it", "Adult", "Weak signal")
    for case in [*FURTHER, *EDITS, *cases.WRONG]:
        cells = [
            f"{share_of(own).mean():.1f}; {sum(any(f[0] == 'b' for f in r['flags']) for r in own)}"
            for own in (runs[problem, "glm", case, ""] for problem in ("Adult", "Weak signal"))
        ]
        print_row(case, *cells)


def other_lines(runs):
    for column in PRIVATE:
        honest, wrong = (runs[*column, case, "--epsilon"] for case in (HONEST, WRONG_30))
        distance = np.abs(shares(honest) - 100 * np.array(cases.PRIVATE_SIZES)).max()
        title = f"ε = 3, `{column[1]}`"
        yield (
            f"{title}: largest distance from the rows, in any run",
            "≤ 8",
            judged(distance, most=8),
        )
        figure = judged(share_of(wrong).mean(), most=10)
        yield f"{title}: share with 30% wrong labels and 20% of the rows", "< 10", figure
    for problem in REAL[1:]:
        own = runs[problem, "glm", "Real sites", ""]
        copying = flagged(own, "copied-rows", "near-duplicate", "row-count")
        figure = f"{judged(sum(copying), most=0, digits=0)} of {len(copying)}"
        yield f"{problem}: real sites flagged for copies or their row count", "0", figure
        spread = shares(own).std(axis=0, ddof=1).max()
        yield f"{problem}: largest standard deviation of a real site's share", "", judged(spread)
    clean = [
        run
        for (_, model, case, _), own in runs.items()
        for run in own * (case in (HONEST, "Sizes", *SMALL) and model in ("glm", "cox"))
    ]
    found = flagged(clean, "differs", "fits-too-well", "copied-rows", "near-duplicate", "row-count")
    figure = f"{judged(sum(found), most=len(found) / 100, digits=0)} of {len(found):,}"
    yield "Clean sites flagged", "< 1%", figure
    west, east = (
        np.mean([run["shares"][site] for run in runs["Demo", "glm", "Real sites", ""]])
        for site in ("West", "East")
    )
    due = 100 * demo.SHARES["West"] / (1 - demo.SHARES["East"])
    yield (
        "Demo: West, against its share of the clean rows",
        f"{due:.0f} ± 3",
        judged(west, due - 3, due + 3),
    )
    yield "Demo: East, with 30% wrong labels", "≤ 3", judged(east, most=3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="keeps finished runs, to continue from")
    parser.add_argument("--all-measures", nargs="*", metavar="MEASURE", help="all, or these")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        kept = arguments.file or Path(scratch, "runs.jsonl")
        if arguments.all_measures is not None:
            all_measures.main(kept, arguments.all_measures)
            return
        runs = collect(kept)
    print_main(runs)
    print_further(runs)
    print_head("Case", "Target", "Measured")
    for cells in other_lines(runs):
        print_row(*cells)


if __name__ == "__main__":
    main()
