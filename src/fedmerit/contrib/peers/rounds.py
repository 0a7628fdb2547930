"""Personalised decentralised learning (Berdoz et al. 2021, Algorithm 2, equations 5 and 6).

In a round every peer trains and shares; then each averages what it received, and scores the
coalitions of its neighbourhood, itself included, on its own validation rows.
"""

from collections.abc import Mapping, Sequence
from threading import Event

import numpy as np

from fedmerit.contrib.peers.queries import Mix, Mixed, Reveal, Revealed, Share, Shared
from fedmerit.federation.coordinator.connection import require_finite
from fedmerit.federation.model import Model
from fedmerit.models.sgd.local_jobs import require_stable
from fedmerit.models.sgd.rounds import train_pooled
from fedmerit.models.stored import own_tensors
from fedmerit.models.training.records import Alone, Design, GameScores, Round, State
from fedmerit.models.training.scoring import ModelStack, Scoring
from fedmerit.models.training.topology import Graph
from fedmerit.models.training.trainer import Trainer, TrainingContext
from fedmerit.valuation.coalitions.designs import Designer
from fedmerit.valuation.values import choose_collaborators

States = Mapping[str, np.ndarray]


class PeerRounds(Trainer):
    """The state has a row for each peer: the bytes of its model, sealed for itself."""

    def __init__(self, context: TrainingContext, model: Model) -> None:
        plan, training = context.plan, context.training
        self.context, self._federation, self._training = context, context.federation, training
        self._plan, self._graph = plan, plan.graph or {}
        self._model, self._designer = model, Designer(plan.measures, plan.estimator, training.seed)
        self._weights = context.weights
        self._collaborators: Graph | None = None

    def start(self) -> tuple[State, Round]:
        metrics, _ = Scoring(self._federation, self._plan).shared_model(
            ModelStack(self._model.initial()[None]), 0, False
        )
        return {}, Round(number=0, model=metrics)

    def train_round(
        self, state: State, past: Sequence[Round], sites: Sequence[str]
    ) -> tuple[State, Round]:
        number, rounds = len(past), self._training.rounds
        graph, states = self._graph, self._states(state)
        if number > rounds:
            self._collaborators = self._collaborators or choose_collaborators(
                self._plan, past[1 : rounds + 1]
            )
            # The second phase starts afresh, so that no rejected neighbour leaves a trace.
            graph, states = self._collaborators, states if number > rounds + 1 else {}
        neighbourhoods = self._neighbourhoods(graph)
        designs = {
            peer: self._designer.design("round", members, self._plan.evaluations["round"], number)
            for peer, members in neighbourhoods.items()
            if number <= rounds and self._plan.measures and peer in self._plan.scorers
        }
        shared, mixed = self._exchange(neighbourhoods, states, number, designs)
        metrics = {
            peer: {metric: float(values[0]) for metric, values in reply.metrics.items()}
            for peer, reply in mixed.items()
            if reply.metrics
        }
        record = Round(
            number=number,
            attended=tuple(shared),
            unchanged=tuple(peer for peer, reply in shared.items() if reply.unchanged),
            models_trained=dict.fromkeys(shared, 1),
            model=metrics,
            peer_games={
                peer: self._game(peer, designs[peer], mixed[peer], past) for peer in designs
            },
            roc={
                peer: reply.roc.tolist() for peer, reply in mixed.items() if reply.roc is not None
            },
        )
        gone = np.zeros_like(next(iter(mixed.values())).state)
        return {
            "sealed": np.stack(
                [mixed[peer].state if peer in mixed else gone for peer in self._graph]
            )
        }, record

    def alone(self, state: State) -> Alone:
        neighbourhoods, mixed = (
            self._neighbourhoods(dict.fromkeys(self._plan.scorers, ())),
            dict[str, Mixed](),
        )
        for number in range(1, self._training.rounds + 1):
            _, mixed = self._exchange(
                neighbourhoods,
                {peer: reply.state for peer, reply in mixed.items()},
                number,
                {},
                scored=number == self._training.rounds,
            )
        utility, sign = self._plan.utility, self._plan.sign
        return Alone(
            utilities={peer: sign * float(r.metrics[utility][0]) for peer, r in mixed.items()}
        )

    def pooled(self, state: State, abandoned: Event) -> np.ndarray | None:
        return train_pooled(self.context, self._model.initial(), abandoned)

    def tensors(self, state: State) -> dict[str, np.ndarray]:
        requests = {
            peer: Reveal(state=own, size=self._model.size)
            for peer, own in self._states(state).items()
        }
        replies = self._federation.ask(requests, Revealed)
        return own_tensors(
            self._plan, self._model, {peer: reply.model for peer, reply in replies.items()}
        )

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
        shared = self._federation.ask(
            {
                peer: Share(state=states.get(peer), step=step, to=tuple(to))
                for peer, to in listeners.items()
            },
            Shared,
        )
        for peer, reply in shared.items():
            require_stable(
                plan, peer, f"round {number}", reply.loss is not None, np.array(reply.loss or 0)
            )
        requests = {
            peer: Mix(
                round=number,
                state=states.get(peer),
                envelopes={sender: shared[sender].envelopes[peer] for sender in members},
                weights={sender: self._weights[sender] for sender in members},
                coalitions=designs[peer].masks[2:]
                if peer in designs
                else np.zeros((0, len(members)), bool),
                utility=plan.utility,
                metrics=tuple(plan.chance.get(peer, ())) if scored else (),
                with_roc=number == self._training.rounds + self._training.second_phase,
            )
            for peer, members in neighbourhoods.items()
        }
        mixed = self._federation.ask(requests, Mixed)
        for peer, answer in mixed.items():
            require_finite(peer, f"round {number}", [answer.scores, *answer.metrics.values()])
        return shared, mixed

    def _game(self, peer: str, design: Design, reply: Mixed, past: Sequence[Round]) -> GameScores:
        plan, before = self._plan, past[0 if self._plan.baseline == "initial" else -1]
        scores = [before.model[peer][plan.utility], *reply.metrics[plan.utility], *reply.scores]
        return GameScores(**dict(design), scores=[[plan.sign * float(score)] for score in scores])
