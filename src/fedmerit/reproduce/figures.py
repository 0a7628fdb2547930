"""The paper's figures, under its numbers."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fedmerit.core.charts import pen
from fedmerit.reproduce.adult import EXPERIMENTS, STEPS, SYMBOLS, USERS, Runs, history
from fedmerit.reproduce.centres import matrix
from fedmerit.runs.documents import Results
from fedmerit.valuation.measures import PEER_MEASURES
from fedmerit.valuation.settings import NORMALISATIONS, view

_NUMBERS = {"SZ": (3, 11), "YN": (9, 4), "XN": (10, 12)}
_LEGENDS = {
    "SZ": ("share of the rows", ("40%", "30%", "20%", "10%")),
    "YN": ("label accuracy", ("100%", "98%", "96%", "94%")),
    "XN": ("feature noise", ("0", "0.1", "0.2", "0.3")),
}


def adult(runs: Runs, folder: Path, setting: str) -> None:
    def save(figure: Figure, number: int, title: str) -> None:
        figure.suptitle(f"Figure {number}: {title}, step {STEPS[setting]}")
        figure.savefig(folder / f"figure-{number:02}-{setting}.png")

    figure, grid = _grid(2, 2, 4.5)
    for axes, (measure, symbol) in zip(grid.flat, SYMBOLS.items(), strict=True):
        _lines(axes, history(runs["SZ"]["federated"], measure), symbol, "SZ")
    save(figure, 2, "measures by round (SZ)")
    figure, grid = _grid(2, 3, 4.2)
    for (row, column), axes in np.ndenumerate(grid):
        name, measure = list(EXPERIMENTS)[column], PEER_MEASURES[row]
        values = history(runs[name]["peers"], measure, "u1")
        _lines(axes, values, f"{SYMBOLS[measure]}, {name}", name)
    save(figure, 5, "measures by round, as peer u1 sees them")
    for name, (federated, among_peers) in _NUMBERS.items():
        figure, grid = _grid(4, 4, 3)
        for (row, column), axes in np.ndenumerate(grid):
            kind, measure = NORMALISATIONS[row], list(SYMBOLS)[column]
            shown = view(history(runs[name]["federated"], measure), True, None, kind)
            _violins(axes, shown, f"{SYMBOLS[measure]}, {kind}", name)
        save(figure, federated, f"cumulative measures over all rounds; dots mark the last ({name})")
        figure, grid = _grid(2, 4, 3)
        for (row, column), axes in np.ndenumerate(grid):
            measure, viewer = PEER_MEASURES[row], USERS[column]
            shown = view(history(runs[name]["peers"], measure, viewer), True, None, "standard")
            _violins(axes, shown, f"{SYMBOLS[measure]}, seen by {viewer}", name)
        save(figure, among_peers, f"standardised cumulative measures among peers ({name})")


def two_users(rows: list[dict[str, Any]], path: Path) -> None:
    figure, ((axes,),) = _grid(1, 1, 6.5)
    for index, row in enumerate(rows):
        ratios = np.divide(row["ML"], row["MLa"])[:40]
        colour, label = pen(index).colour, f"step {row['step']}"
        axes.plot(range(1, len(ratios) + 1), ratios, color=colour, label=label)
        axes.axhline(row["limit"], color=colour, linestyle="dotted")
    title = "Section 5.3: dotted lines mark 1 / (4 step²)"
    axes.set(xlabel="Round", ylabel="ML / MLa", yscale="log", title=title)
    axes.legend()
    figure.savefig(path)


def descent(paths: dict[str, np.ndarray], path: Path) -> None:
    figure, ((axes,),) = _grid(1, 1, 7.5)
    slopes, intercepts = np.meshgrid(np.linspace(-1.2, 1.2, 200), np.linspace(-0.45, 1.15, 200))
    for user, colour in enumerate(("tab:blue", "tab:green")):
        best, shared = paths["optima"][user], paths["shared"]
        distances = np.hypot(slopes - best[0], intercepts - best[1])
        axes.contour(slopes, intercepts, distances, np.arange(1, 7) / 5, colors=colour, alpha=0.25)
        axes.plot(*paths["alone"][user].T, ".--", color=colour, label=f"u{user + 1} alone")
        for start, local, end in zip(shared, paths["local"][user], shared[1:], strict=False):
            axes.annotate("", local, start, arrowprops={"arrowstyle": "->", "color": colour})
            axes.plot(*np.transpose([local, end]), ":", color="grey")
        axes.plot(*best, "*", color=colour, markersize=14, label=f"u{user + 1}'s optimum")
    axes.plot(*paths["shared"].T, "o", color="black", label="Aggregate")
    title = "Figure 6: each user's gradient step, and their average"
    axes.set(xlabel="Slope", ylabel="Intercept", aspect="equal", title=title)
    axes.legend(fontsize="small")
    figure.savefig(path)


def centres(results: Results, title: str, folder: Path, name: str) -> None:
    figure, ((axes,),) = _grid(1, 1, 8)
    for index, (site, curve) in enumerate(results["roc"].items()):
        style = {"color": pen(index).colour, "linestyle": pen(index).dash}
        label = f"{_literal(site)}: {curve['auroc']:.2f}"
        axes.plot(curve["false_positive_rate"], curve["true_positive_rate"], label=label, **style)
    axes.set(xlabel="False-positive rate", ylabel="True-positive rate", title=f"Figure 7: {title}")
    axes.legend(title="AUROC", fontsize="small", loc="lower right")
    figure.savefig(folder / f"figure-07-{name}.png")

    figure, ((axes,),) = _grid(1, 1, 9)
    values, sites = matrix(results), [_literal(site) for site in results["sites"]]
    image = axes.imshow(values, cmap="RdBu", vmin=-3.5, vmax=3.5, aspect="auto")
    axes.set_xticks(range(len(sites)), sites, rotation=45, ha="right")
    axes.set_yticks(range(len(sites)), sites)
    axes.set(xlabel="Contributor", ylabel="Viewer", title=f"Figure 8: {title}")
    figure.colorbar(image, label="Cumulative MLa, standardised by row")
    figure.savefig(folder / f"figure-08-{name}.png")


def _literal(text: str) -> str:
    return text.replace("$", r"\$")


def _grid(rows: int, columns: int, width: float) -> tuple[Figure, Any]:
    size = width * columns, 0.72 * width * rows
    figure = Figure(figsize=size, dpi=110, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def _lines(axes: Any, values: np.ndarray, title: str, experiment: str) -> None:
    meaning, labels = _LEGENDS[experiment]
    rounds = range(1, len(values) + 1)
    for index, label in enumerate(labels):
        axes.plot(rounds, values[:, index], color=pen(index).colour, label=label, linewidth=1)
    axes.set(title=title, xlabel="Round")
    if title.startswith("SV"):
        axes.legend(title=meaning, fontsize="small", title_fontsize="small", ncols=2)


def _violins(axes: Any, values: np.ndarray, title: str, experiment: str) -> None:
    meaning, labels = _LEGENDS[experiment]
    for index, column in enumerate(values.T):
        known = column[np.isfinite(column)]
        if len(known) > 1 and np.ptp(known) > 1e-9:
            (body,) = axes.violinplot(known, [index], showextrema=False)["bodies"]
            body.set(facecolor=pen(index).colour, alpha=0.4)
        axes.plot(index, column[-1], "o", color=pen(index).colour)
    axes.set_xticks(range(len(labels)), labels)
    axes.set(title=title, xlabel=meaning)
