"""What a study among peers adds to the results: its graph, and each peer's own scores and values."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from fedmerit.analysis import Analysis
from fedmerit.data.scoring.ranking import ROC_GRID
from fedmerit.models.training.records import Plan, Record, Round, own_rounds
from fedmerit.valuation.analysis import by_site
from fedmerit.valuation.values import ROUNDING_ERROR, value_sites


class Peers(Analysis):
    queries = ("fedmerit.contrib.peers.queries",)
    sections: ClassVar = {80: "fedmerit/contrib/peers/collaborators.html"}

    def add_results(self, results: dict[str, Any], plan: Plan, records: Sequence[Record]) -> None:
        if plan.graph is None:
            return
        rounds = own_rounds(records)[1:]
        first_phase, last = rounds[: plan.settings["rounds"]], rounds[-1]
        stayed = plan.without(last.lost)
        results["graph"] = {peer: list(neighbours) for peer, neighbours in plan.graph.items()}
        for peer, curve in last.roc.items():
            results.setdefault("roc", {})[peer] = {
                "auroc": last.model[peer]["auroc"],
                "false_positive_rate": ROC_GRID.round(9).tolist(),
                "true_positive_rate": curve,
            }
        if plan.settings["second_phase"]:
            for peer, row in results["sites"].items():
                row["utility_first_phase"] = stayed.site_utility(first_phase[-1].model, peer)
        if plan.measures:
            chosen = choose_collaborators(plan, first_phase)
            results["collaborators"] = {peer: list(others) for peer, others in chosen.items()}
        for name in plan.measures:
            seen = np.array([value_sites(name, stayed, [one]).by_scorer for one in first_phase]).T
            lines = {peer: by_site(plan, seen[i], peer) for i, peer in enumerate(stayed.scorers)}
            results["history"].setdefault("peers", {})[name] = lines


PEERS = Peers()


def choose_collaborators(plan: Plan, rounds: Sequence[Round]) -> dict[str, tuple[str, ...]]:
    """Each peer's neighbours of positive value to it, best first. A peer with no score keeps all."""
    chosen = dict(plan.graph or {})
    found = np.asarray(value_sites(plan.measures[0], plan, rounds).by_scorer)
    for peer, column in zip(plan.without(rounds[-1].lost).scorers, found.T, strict=True):
        values = dict(zip(plan.sites, column, strict=True))
        helpful = (other for other in chosen[peer] if values[other] > ROUNDING_ERROR)
        chosen[peer] = tuple(sorted(helpful, key=values.__getitem__, reverse=True))
    return chosen
