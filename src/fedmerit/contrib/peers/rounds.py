"""The rounds among peers (Berdoz et al. 2021, Algorithm 2, equations 5 and 6), and their results.

In a round every peer trains and shares; then each averages what it received, and scores the
coalitions of its neighbourhood, itself included, on its own validation rows.
"""

from collections.abc import Mapping, Sequence
from threading import Event
from typing import Any, ClassVar

import numpy as np

from fedmerit.analysis import Analysis
from fedmerit.contrib.peers.queries import Mix, Mixed, Reveal, Revealed, Share, Shared
from fedmerit.data.scoring.ranking import ROC_GRID
from fedmerit.federation.coordinator.connection import require_finite
from fedmerit.federation.model import Model
from fedmerit.models.sgd.rounds import require_stable, train_pooled
from fedmerit.models.stored import own_tensors
from fedmerit.models.training.records import (
    Alone,
    Design,
    GameScores,
    Plan,
    Record,
    Round,
    State,
    own_rounds,
)
from fedmerit.models.training.scoring import ModelStack, Scoring
from fedmerit.models.training.settings import Graph
from fedmerit.models.training.trainer import Trainer, TrainingContext
from fedmerit.valuation.analysis import by_site
from fedmerit.valuation.designs import Designer
from fedmerit.valuation.values import ROUNDING_ERROR, value_sites

States = Mapping[str, np.ndarray]


class PeerRounds(Trainer):
    """The state has a row for each peer: the bytes of its model, sealed for itself."""

    def __init__(self, context: TrainingContext, model: Model) -> None:
        plan, training = context.plan, context.training
        self.context, self._federation, self._training = context, context.federation, training
        self._plan, self._graph = plan, plan.graph or {}
        self._model, self._designer = model, Designer(plan.measures, plan.estimator, training.seed)
        self._collaborators: Graph | None = None

    def start(self) -> tuple[State, Round]:
        initial = ModelStack(self._model.initial()[None])
        metrics, _ = Scoring(self._federation, self._plan).shared_model(initial, 0, False)
        return {}, Round(number=0, model=metrics)

    def train_round(
        self, state: State, past: Sequence[Round], sites: Sequence[str]
    ) -> tuple[State, Round]:
        plan, number, rounds = self._plan, len(past), self._training.rounds
        graph, states = self._graph, self._states(state)
        if number > rounds:
            chosen = self._collaborators or choose_collaborators(plan, past[1 : rounds + 1])
            graph = self._collaborators = chosen
        if number == rounds + 1:
            states = {}  # The second phase starts afresh, so that no rejected neighbour leaves a trace.
        neighbourhoods = self._neighbourhoods(graph)
        designs = {
            peer: self._designer.design("round", members, plan.evaluations["round"], number)
            for peer, members in neighbourhoods.items()
            if number <= rounds and plan.measures and peer in plan.scorers
        }
        shared, mixed = self._exchange(neighbourhoods, states, number, designs)
        record = Round(
            number=number,
            attended=tuple(shared),
            unchanged=tuple(peer for peer, reply in shared.items() if reply.unchanged),
            models_trained=dict.fromkeys(shared, 1),
            model={
                peer: {metric: float(values[0]) for metric, values in reply.metrics.items()}
                for peer, reply in mixed.items()
                if reply.metrics
            },
            peer_games={
                peer: self._game(peer, designs[peer], mixed[peer], past) for peer in designs
            },
            roc={peer: own.roc.tolist() for peer, own in mixed.items() if own.roc is not None},
        )
        gone = np.zeros_like(next(iter(mixed.values())).state)
        sealed = [mixed[peer].state if peer in mixed else gone for peer in self._graph]
        return {"sealed": np.stack(sealed)}, record

    def alone(self, state: State) -> Alone:
        plan, rounds, mixed = self._plan, self._training.rounds, dict[str, Mixed]()
        neighbourhoods = self._neighbourhoods(dict.fromkeys(plan.scorers, ()))
        for number in range(1, rounds + 1):
            states = {peer: reply.state for peer, reply in mixed.items()}
            _, mixed = self._exchange(neighbourhoods, states, number, {}, scored=number == rounds)
        scores = {peer: float(reply.metrics[plan.utility][0]) for peer, reply in mixed.items()}
        return Alone(utilities={peer: plan.sign * score for peer, score in scores.items()})

    def pooled(self, state: State, abandoned: Event) -> np.ndarray | None:
        return train_pooled(self.context, self._model.initial(), abandoned)

    def tensors(self, state: State) -> dict[str, np.ndarray]:
        size = self._model.size
        requests = {peer: Reveal(state=own, size=size) for peer, own in self._states(state).items()}
        models = {peer: own.model for peer, own in self._federation.ask(requests, Revealed).items()}
        return own_tensors(self._plan, self._model, models)

    def _states(self, state: State) -> States:
        return dict(zip(self._graph, state["sealed"], strict=True)) if state else {}

    def _neighbourhoods(self, graph: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
        """Each remaining peer with its remaining neighbours, in the order of their names."""
        lost = self._federation.lost
        return {peer: sorted({peer, *graph[peer]} - lost) for peer in graph if peer not in lost}

    def _exchange(
        self,
        neighbourhoods: Mapping[str, list[str]],
        states: States,
        number: int,
        designs: Mapping[str, Design],
        scored: bool = True,
    ) -> tuple[dict[str, Shared], dict[str, Mixed]]:
        step, plan = self.context.step(number), self._plan
        listeners: dict[str, list[str]] = {peer: [] for peer in neighbourhoods}
        for peer, members in neighbourhoods.items():
            for sender in members:
                listeners[sender].append(peer)
        asked = {p: Share(state=states.get(p), step=step, to=(*to,)) for p, to in listeners.items()}
        shared, when = self._federation.ask(asked, Shared), f"round {number}"
        for peer, reply in shared.items():
            require_stable(plan, peer, when, reply.loss is not None, np.array(reply.loss or 0))
        masks = {peer: design.masks[2:] for peer, design in designs.items()}
        requests = {
            peer: Mix(
                round=number,
                state=states.get(peer),
                envelopes={sender: shared[sender].envelopes[peer] for sender in members},
                weights={sender: self.context.weights[sender] for sender in members},
                coalitions=masks.get(peer, np.zeros((0, len(members)), bool)),
                utility=plan.utility,
                metrics=tuple(plan.chance.get(peer, ())) if scored else (),
                with_roc=number == self.rounds,
            )
            for peer, members in neighbourhoods.items()
        }
        mixed = self._federation.ask(requests, Mixed)
        for peer, answer in mixed.items():
            require_finite(peer, when, [answer.scores, *answer.metrics.values()])
        return shared, mixed

    def _game(self, peer: str, design: Design, reply: Mixed, past: Sequence[Round]) -> GameScores:
        plan, before = self._plan, past[0 if self._plan.baseline == "initial" else -1]
        scores = [before.model[peer][plan.utility], *reply.metrics[plan.utility], *reply.scores]
        return GameScores(**dict(design), scores=[[plan.sign * float(score)] for score in scores])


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
