"""Bias and coverage of a regression's intervals, with 30% of one input missing at random.

Each made-up study has 900 rows at three sites. A value is missing more often for the old and for a high
outcome. The default imputes 20 times here, and so is the same as `--impute 20`.

    python benchmarks/missing_values.py [STUDIES] [CASE ...]
"""

import sys
import warnings
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from cohorts import OUTCOMES, TRUTH, cohorts, fitted, with_gaps

WAYS = {"default": {}, "complete cases": {"complete_cases": True}, "indicator": {"impute": 0}}
# The kind of outcome, the input, and whether the second site lacks that column in place of the usual gaps.
CASES = {
    "logistic": ("logistic", "dose", False),
    "linear": ("linear", "dose", False),
    "poisson": ("poisson", "dose", False),
    "cox": ("cox", "dose", False),
    "category": ("logistic", "sex", False),
    "lacking": ("logistic", "dose", True),
}


def study(seed, kind, name, is_lacking):
    tables = cohorts(seed=seed)
    if is_lacking:
        return tables | {"s1": tables["s1"].drop(name)}
    label = OUTCOMES[kind]["label"]
    return {
        s: with_gaps(own, name, label, [seed, i, 7]) for i, (s, own) in enumerate(tables.items())
    }


def measure(case, studies):
    kind, _, is_lacking = CASES[case]
    formula = "age + dose + sex" + " + offset(log(years))" * (kind == "poisson")
    # Complete cases would leave that site without a row.
    found = {way: [] for way in WAYS if not (is_lacking and way == "complete cases")}
    for seed in range(studies):
        tables = study(seed, *CASES[case])
        for way, fits in found.items():
            own = fitted(tables, kind, formula, **WAYS[way])["coefficients"]
            fits.append([[own[term][end] for term in TRUTH] for end in ("estimate", "low", "high")])
    truth = np.array(list(TRUTH.values()))
    for way, fits in found.items():
        estimates, lows, highs = np.swapaxes(fits, 0, 1)
        bias, covered = (
            estimates.mean(axis=0) / truth - 1,
            ((lows < truth) & (truth < highs)).mean(axis=0),
        )
        cells = (
            f"{term} {b:+.1%} {c:.1%}" for term, b, c in zip(TRUTH, bias, covered, strict=True)
        )
        print(f"| {case} | {way} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[2:] or CASES:
        measure(name, int(sys.argv[1]) if sys.argv[1:] else 200)
