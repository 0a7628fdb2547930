"""What a study among peers adds to the results: its graph, and each peer's own scores."""

from collections.abc import Sequence
from typing import Any, ClassVar

from fedmerit.analysis import Analysis
from fedmerit.data.scoring.ranking import ROC_GRID
from fedmerit.models.training.records import Plan, Record, Round, own_rounds


class Peers(Analysis):
    queries = ("fedmerit.contrib.peers.queries",)
    sections: ClassVar = {80: "fedmerit/contrib/peers/collaborators.html"}

    def add_results(self, results: dict[str, Any], plan: Plan, records: Sequence[Record]) -> None:
        if plan.graph is not None:
            rounds = own_rounds(records)[1:]
            _add_peer_results(results, plan.without(rounds[-1].lost), rounds)


PEERS = Peers()


def _add_peer_results(results: dict[str, Any], plan: Plan, rounds: Sequence[Round]) -> None:
    last, graph = rounds[-1], plan.graph or {}
    results["graph"] = {peer: list(neighbours) for peer, neighbours in graph.items()}
    if last.roc:
        grid = ROC_GRID.round(9).tolist()
        results["roc"] = {
            peer: {
                "auroc": last.model[peer]["auroc"],
                "false_positive_rate": grid,
                "true_positive_rate": curve,
            }
            for peer, curve in last.roc.items()
        }
    if plan.settings["second_phase"]:
        for peer, row in results["sites"].items():
            row["utility_first_phase"] = plan.site_utility(
                rounds[plan.settings["rounds"] - 1].model, peer
            )
