"""Table 3's experiments on Adult, and the paper's claims as tests that one seed's runs pass or fail.

The experiments vary sizes (SZ), label noise (YN) and feature noise (XN).
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
    "model": "mlp",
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
# A claim, what its figure is, that figure, and whether the claim holds.
Verdict = tuple[str, str, float, bool]
_ORDERS = {"SZ": "more data", "YN": "cleaner labels", "XN": "cleaner features"}
_WINDOW, _TOLERANCE = 10, 0.1


def run_all(setting: str, seed: int, rounds: int, folder: Path, say: Callable[[str], None]) -> Runs:
    runs: Runs = {name: {} for name in EXPERIMENTS}
    common = _AUTHORS | {"learning_rate": STEPS[setting], "rounds": rounds, "seed": seed}
    for name, (shares, faults) in EXPERIMENTS.items():
        tables = site_tables(dict(zip(USERS, shares, strict=True)), seed)
        for kind, own in _KINDS.items():
            start = time.perf_counter()
            out = folder / f"{setting}-{name}-{kind}-{rounds}-seed-{seed}"
            options: dict[str, Any] = common | own | {"plant": faults, "skip_pooled": True}
            runs[name][kind] = run(tables, out=out, resume=True, **options)
            seconds = time.perf_counter() - start
            say(f"Adult {name}, {kind}, step {STEPS[setting]}, seed {seed}: {seconds:.0f} s")
    return runs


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
    rows = [[one["claim"], one["figure_is"]] for one in next(iter(by_setting.values()))[0]]
    for seeds in by_setting.values():
        for row, *verdicts in zip(rows, *seeds, strict=True):
            holds, figures = ([one[key] for one in verdicts] for key in ("holds", "figure"))
            row.append(f"{sum(holds)} of {len(holds)} ({round(np.mean(figures), 6) + 0.0:.3g})")
    note = "A cell gives the seeds in which the claim holds, and the mean figure."
    header = "Claim", "Figure", *(f"Step {STEPS[setting]}" for setting in by_setting)
    return markdown(f"Adult\n\nAfter {rounds} rounds. {note}", header, rows)


def markdown(title: str, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    first, *lines = (f"| {' | '.join(map(str, cells))} |" for cells in (header, *rows))
    return "\n".join([f"## {title}\n", first, "|" + "---|" * len(header), *lines, ""])


def _order(values: np.ndarray) -> float:
    """Spearman's correlation with the expected order: 1 if u1 is first and u4 last."""
    return float(np.corrcoef(np.argsort(np.argsort(-values)), np.arange(len(values)))[0, 1])


def _settling_round(values: np.ndarray) -> int:
    """The last round at which a moving average is over a tenth of the measure's size from its end."""
    window = min(_WINDOW, len(values))
    smooth = np.lib.stride_tricks.sliding_window_view(values, window, axis=0).mean(axis=2)
    away = np.abs(smooth - smooth[-1]).max(axis=1) > _TOLERANCE * np.abs(smooth).max()
    return window + int(np.flatnonzero(away).max(initial=-1))


def _federated(runs: Runs) -> Iterator[Verdict]:
    sizes = runs["SZ"]["federated"]
    accuracy, lines = sizes["model"]["accuracy"], {m: history(sizes, m) for m in SYMBOLS}
    learns = accuracy > sizes["chance"]["accuracy"] + 0.05
    yield "4.1: the model learns (5 points above guessing)", "accuracy", accuracy, learns
    settled = {SYMBOLS[measure]: _settling_round(values) for measure, values in lines.items()}
    latest, claim = max(settled.values()), "5.1: every measure settles, by four fifths of the run"
    yield claim, "last settling round", latest, latest <= 0.8 * len(lines["loo"])
    lag = (settled["SV"] + settled["SVa"] - settled["ML"] - settled["MLa"]) / 2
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


def _among_peers(runs: Runs) -> Iterator[Verdict]:
    def seen(name: str, measure: str) -> list[np.ndarray]:
        return [history(runs[name]["peers"], measure, viewer).sum(axis=0) for viewer in USERS]

    for name, quality in _ORDERS.items():
        for measure in PEER_MEASURES:
            order = float(np.mean([_order(values) for values in seen(name, measure)]))
            yield _ordering(f"5.2, {name}", f"peers' {SYMBOLS[measure]}", quality, order)
    for measure in PEER_MEASURES:
        views, symbol = seen("YN", measure), SYMBOLS[measure]
        *others, noisiest = map(_order, views)
        claim = f"5.2, YN: the noisiest peer orders the others worst, by {symbol}"
        yield claim, "its rank correlation", noisiest, noisiest < min(others) - 1e-9
        lead = (views[-1][0] - views[-1][-1]) / views[-1].std()
        claim = f"5.2, YN: yet its {symbol} puts the clean peer above itself"
        yield claim, "lead in deviations", lead, lead > 0


def _ordering(place: str, measure: str, quality: str, order: float) -> Verdict:
    """An order holds with at most one swap of neighbours. The paper found none under XN."""
    is_claimed = not place.endswith("XN")
    claim = f"{place}: {measure} {'rises with' if is_claimed else 'does not follow'} {quality}"
    return claim, "rank correlation", order, (order > 0.79) == is_claimed
