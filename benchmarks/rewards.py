"""Model rewards on Adult with power-law site sizes, and whether cheats are removed.

Ten sites share 12,000 rows, the k-th in proportion to k^-1.2. Two more, of middling size, cheat.
"""

import sys

import numpy as np
from networks import run_network
from tables import deal, pooled

SEEDS, SITES, ROWS = range(5), 10, 12_000
CHEATS = ("free-rider", "free-rider:random", "sign-flip")


def run(reward, seed, cheat=None):
    sizes = np.arange(1, SITES + 1) ** -1.2
    sizes = ROWS * np.append(sizes, [np.median(sizes)] * 2) / sizes.sum()
    rest = 48_842 - sizes.sum()
    tables = deal(pooled("adult"), np.append(sizes, rest) / 48_842, 48_842, seed)
    *_, first, second, last = tables
    validation, plant = (
        tables.pop(last)[:10_000],
        dict.fromkeys((first, second), cheat) if cheat else {},
    )
    tables = {site: table for site, table in tables.items() if cheat or site not in (first, second)}
    options = {"model": "linear"} if reward == "sim" else {}
    found = run_network(
        tables, label="y", validation=validation, reward=reward, plant=plant, seed=seed,
        measure="none", skip_pooled=True, set=[a for a in sys.argv if "=" in a], **options,
    )  # fmt: skip
    return found["model_rewards"], set(plant)


def main(rewards):
    print("| Scheme | Pearson fairness | Worst, best model | Worse than alone | Honest removed |")
    for reward in rewards:
        runs = [run(reward, seed)[0] for seed in SEEDS]
        fairness = np.array([found["fairness"] for found in runs], float)
        sites = [list(found["sites"].values()) for found in runs]
        scores, alone = (
            np.array([[s[key] for s in row] for row in sites])
            for key in ("utility", "utility_alone")
        )
        print(
            f"| `{reward}` | {fairness.mean():.2f} ({fairness.min():.2f} to {fairness.max():.2f}) "
            f"| {scores.min(axis=1).mean():.3f}, {scores.max(axis=1).mean():.3f} "
            f"| {(scores < alone - 0.002).sum()} of {scores.size} "
            f"| {sum(bool(s['removed']) for row in sites for s in row)} |",
            flush=True,
        )
        if reward == "hffl":
            levels = [sorted({(s["level"], s["utility"]) for s in row}) for row in sites]
            print("levels:", [[round(score, 3) for _, score in row] for row in levels])
        for cheat in CHEATS:
            caught = wronged = best = 0
            for found, cheats in (run(reward, seed, cheat) for seed in SEEDS):
                removed = {site for site, own in found["sites"].items() if own["removed"]}
                caught, wronged = caught + len(removed & cheats), wronged + len(removed - cheats)
                best = max(best, *(found["sites"][site]["utility"] for site in cheats))
            print(
                f"{cheat}: removed {caught} of {2 * len(SEEDS)} cheats and {wronged} honest sites; "
                f"a cheat's best model scores {best:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main(
        [a for a in sys.argv[1:] if "=" not in a]
        or ["rffl", "cffl", "hffl", "sim", "credibility", "subjective-logic"]
    )
