"""Table 3's experiments on Adult: sizes (SZ), label noise (YN) and feature noise (XN).

The paper's claims about Adult, each as a test that one seed's runs pass or fail.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedmerit.api import run
from fedmerit.demo import site_tables
from fedmerit.runs.documents import Results
from fedmerit.valuation.measures import PEER_MEASURES

# From the best dataset to the worst, in every experiment.
USERS = ("u1", "u2", "u3", "u4")
SYMBOLS = {"shapley": "SV", "shapley-round": "SVa", "loo": "ML", "loo-round": "MLa"}
EXPERIMENTS: dict[str, tuple[tuple[float, ...], dict[str, str]]] = {
    "SZ": ((0.4, 0.3, 0.2, 0.1), {}),
    "YN": ((0.25,) * 4, {user: f"label-noise:{0.02 * i:g}" for i, user in enumerate(USERS) if i}),
    "XN": ((0.25,) * 4, {user: f"feature-noise:{0.1 * i:g}" for i, user in enumerate(USERS) if i}),
}
STEPS = {"authors": 0.001, "learning": 0.01}
# Dropout, the initialisation and the baseline are in the authors' code, not in the paper.
_AUTHORS: dict[str, Any] = {
    "label": "income",
    "hidden": (64, 16, 4),
    "dropout": 0.2,
    "init": "kaiming",
    "algorithm": "fedavg",
    "weighting": "equal",
    "epochs": 1,
    "batch_size": 32,
    "utility": "loss",
    "baseline": "initial",
}
_KINDS: dict[str, dict[str, Any]] = {
    "federated": {"measure": list(SYMBOLS)},
    "peers": {"topology": "complete"},
}
# By experiment, then by "federated" or "peers".
Runs = dict[str, dict[str, Results]]


def run_all(setting: str, seed: int, rounds: int, folder: Path, say: Callable[[str], None]) -> Runs:
    runs: Runs = {}
    step = STEPS[setting]
    for name, (shares, faults) in EXPERIMENTS.items():
        tables = site_tables(dict(zip(USERS, shares, strict=True)), seed)
        options = {
            **_AUTHORS,
            "learning_rate": step,
            "rounds": rounds,
            "seed": seed,
            "plant": faults,
        }
        for kind, own in _KINDS.items():
            start, out = (
                time.perf_counter(),
                folder / f"{setting}-{name}-{kind}-{rounds}-seed-{seed}",
            )
            runs.setdefault(name, {})[kind] = run(
                tables, out=out, resume=True, skip_pooled=True, **options, **own
            )
            say(
                f"Adult {name}, {kind}, step {step}, seed {seed}: {time.perf_counter() - start:.0f} s"
            )
    return runs


_ORDERS = {"SZ": "more data", "YN": "cleaner labels", "XN": "cleaner features"}
_WINDOW, _TOLERANCE = 10, 0.1


def history(results: Results, measure: str, viewer: str | None = None) -> np.ndarray:
    """`[rounds, users]`, overall or as one peer sees it."""
    found = results["history"]
    lines = found["peers"][measure][viewer] if viewer else found["contributions"][measure]
    return np.array([lines[user] for user in USERS]).T


def judge(runs: Runs) -> list[dict[str, Any]]:
    return [
        {"claim": claim, "figure_is": meaning, "figure": float(figure), "holds": bool(holds)}
        for claim, meaning, figure, holds in (*_federated(runs), *_among_peers(runs))
    ]


def page(by_setting: Mapping[str, Sequence[list[dict[str, Any]]]], rounds: int) -> str:
    lines = [
        "## Adult\n",
        f"After {rounds} rounds. A cell gives the seeds in which the claim holds, and the mean figure.\n",
        "| Claim | Figure |" + "".join(f" Step {STEPS[setting]} |" for setting in by_setting),
        "|---|---|" + "---|" * len(by_setting),
    ]
    for index, first in enumerate(next(iter(by_setting.values()))[0]):
        cells = [first["claim"], first["figure_is"]]
        for seeds in by_setting.values():
            holds, figures = ([seed[index][key] for seed in seeds] for key in ("holds", "figure"))
            cells.append(f"{sum(holds)} of {len(holds)} ({round(np.mean(figures), 6) + 0.0:.3g})")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _order(values: np.ndarray) -> float:
    """Spearman's correlation with the expected order: 1 if u1 is first and u4 last."""
    return float(np.corrcoef(np.argsort(np.argsort(-values)), np.arange(len(values)))[0, 1])


def _settling_round(values: np.ndarray) -> int:
    """The last round at which a moving average is over a tenth of the measure's size from its end."""
    window = min(_WINDOW, len(values))
    smooth = np.lib.stride_tricks.sliding_window_view(values, window, axis=0).mean(axis=2)
    away = np.abs(smooth - smooth[-1]).max(axis=1) > _TOLERANCE * np.abs(smooth).max()
    return window + int(np.flatnonzero(away).max(initial=-1))


def _federated(runs: Runs) -> Iterator[tuple[str, str, float, bool]]:
    sizes = runs["SZ"]["federated"]
    accuracy, lines = sizes["model"]["accuracy"], {m: history(sizes, m) for m in SYMBOLS}
    yield (
        "4.1: the model learns (5 points above guessing)",
        "accuracy",
        accuracy,
        accuracy > sizes["chance"]["accuracy"] + 0.05,
    )
    settled = {measure: _settling_round(values) for measure, values in lines.items()}
    latest = max(settled.values())
    yield (
        "5.1: every measure settles, by four fifths of the run",
        "last settling round",
        latest,
        latest <= 0.8 * len(lines["loo"]),
    )
    lag = (
        settled["shapley"] + settled["shapley-round"] - settled["loo"] - settled["loo-round"]
    ) / 2
    yield "5.1: Shapley measures settle later than marginal ones", "rounds later", lag, lag > 0
    for whole in ("shapley", "loo"):
        ratio = np.ptp(lines[whole].sum(axis=0)) / np.ptp(lines[f"{whole}-round"].sum(axis=0))
        claim = f"5.1: {SYMBOLS[whole]} sets sizes further apart than {SYMBOLS[whole]}a"
        yield claim, "ratio of cumulative ranges", ratio, ratio > 1
    negative = float(np.mean([lines["loo"] < 0, lines["loo-round"] < 0]))
    yield "5.1: ML and MLa tend to be negative", "share of values", negative, negative > 0.5
    for name, quality in _ORDERS.items():
        for measure, symbol in SYMBOLS.items():
            order = _order(history(runs[name]["federated"], measure).sum(axis=0))
            yield _ordering(f"5.1, {name}", f"cumulative {symbol}", quality, order)


def _among_peers(runs: Runs) -> Iterator[tuple[str, str, float, bool]]:
    for name, quality in _ORDERS.items():
        for measure in PEER_MEASURES:
            order = np.mean(
                [_order(history(runs[name]["peers"], measure, v).sum(axis=0)) for v in USERS]
            )
            yield _ordering(f"5.2, {name}", f"peers' {SYMBOLS[measure]}", quality, float(order))
    for measure in PEER_MEASURES:
        seen = {
            viewer: history(runs["YN"]["peers"], measure, viewer).sum(axis=0) for viewer in USERS
        }
        orders, symbol = [_order(values) for values in seen.values()], SYMBOLS[measure]
        claim = f"5.2, YN: the noisiest peer orders the others worst, by {symbol}"
        yield claim, "its rank correlation", orders[-1], orders[-1] < min(orders[:-1]) - 1e-9
        lead = (seen["u4"][0] - seen["u4"][-1]) / seen["u4"].std()
        yield (
            f"5.2, YN: yet its {symbol} puts the clean peer above itself",
            "lead in deviations",
            lead,
            lead > 0,
        )


def _ordering(place: str, measure: str, quality: str, order: float) -> tuple[str, str, float, bool]:
    """An order holds with at most one swap of neighbours. The paper found none under XN."""
    ordered = order > 0.79
    if place.endswith("XN"):
        return (
            f"{place}: {measure} does not follow {quality}",
            "rank correlation",
            order,
            not ordered,
        )
    return f"{place}: {measure} rises with {quality}", "rank correlation", order, ordered
