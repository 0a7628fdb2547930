"""A vertical round: train every tracked coalition of parties, then have the label holder score them."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from itertools import combinations, compress
from typing import Any

import numpy as np

from fedmerit.data.scoring.tasks import Metric
from fedmerit.fairness.mitigator import MITIGATED
from fedmerit.federation.messages import COORDINATOR
from fedmerit.models.stored import VerticalSchema
from fedmerit.models.training.records import Alone, GameScores, Round, State
from fedmerit.models.training.trainer import Trainer, TrainingContext
from fedmerit.valuation.designs import Designer, coalition_weights
from fedmerit.valuation.measures import MEASURES
from fedmerit.valuation.values import LINEAR
from fedmerit.vertical.mail import PartyReply, Router
from fedmerit.vertical.queries import PartyOperation

# The correlation above which two parties' models alone are near-duplicates.
_ALIKE = 0.98


class VerticalRounds(Trainer):
    """The state holds each party's sealed weights, and the summed errors of per-round measures.

    Attributes:
        masks: The measures' coalitions, and then any party alone that is not among them.
    """

    def __init__(self, router: Router, context: TrainingContext, stored: VerticalSchema) -> None:
        self.router, self.context, self.stored = router, context, stored
        self.plan, self.roles, self.masks = context.plan, router.roles, context.plan.trained_masks
        for alone in np.eye(len(self.plan.sites), dtype=bool):
            if not (self.masks == alone).all(axis=1).any():
                self.masks = np.vstack([self.masks, alone])

    @abstractmethod
    def train(self, base: PartyOperation, number: int, rounds: int) -> None:
        """One round, from the router's state. `base` names the coalitions and any treatment."""

    @abstractmethod
    def judge(self, request: PartyOperation) -> PartyReply:
        """Have the label holder score or count the models' outputs."""

    def start(self) -> tuple[State, Round]:
        seed = self.context.training.seed_of(self.context.repeat)
        self.router.ask_all(PartyOperation(coalitions=self.masks).to("initialize", seed=seed))
        return self.router.state, Round(number=0, model=self.metrics(self.score(self.masks[:1])))

    def train_round(
        self, state: State, past: Sequence[Round], sites: Sequence[str]
    ) -> tuple[State, Round]:
        plan, number, training = self.plan, len(past), self.context.training
        self.router.state, is_last, asked = state, number == training.rounds, {}
        self.train(PartyOperation(coalitions=self.masks), number, training.rounds)
        if "verfedsv" in plan.measures:
            asked["verfedsv"] = plan.designs["additive"].masks
        if "group-shapley" in plan.measures and is_last:
            designer = Designer(["shapley"], "auto", training.seed)
            design = designer.design("retraining", sites, max(255, 8 * len(sites) + 1), 1)
            asked["group-shapley"] = design.masks
            asked["weights"] = coalition_weights(design, "shapley")
        clear, games, errors = self.score(self.masks, **asked), {}, {}
        for game, design in plan.designs.items():
            is_additive, size = game == "additive", len(design.coalitions)
            rows = self._rows(clear, "verfedsv", size) if is_additive else self._rows(clear)[:size]
            games[game] = GameScores(**dict(design), scores=rows[:, :1].tolist())
            for name in design.estimators:
                if MEASURES[name].reduction in LINEAR and plan.freedom:
                    earlier = state.get(f"sums.{name}", 0) if is_additive else 0
                    errors[name] = earlier + coalition_weights(design, name) @ rows[:, 1:]
        fields: dict[str, Any] = {}
        if "group-shapley" in asked:
            values = clear.numbers("group-shapley", len(sites)).tolist()
            fields["observed"] = {"group-shapley": dict(zip(sites, values, strict=True))}
        if is_last:
            fields["row_errors"] = {name: own.tolist() for name, own in errors.items()}
            alike = clear.numbers("correlations", len(sites), len(sites))
            pairs = (pair for pair in combinations(range(len(sites)), 2) if alike[pair] > _ALIKE)
            fields["alike"] = [(sites[i], sites[j], alike[i, j]) for i, j in pairs]
        idle = compress(sites, clear.numbers("idle", len(sites)))
        return self.router.state | {f"sums.{name}": own for name, own in errors.items()}, Round(
            number=number,
            attended=tuple(sites),
            unchanged=tuple(site for site in idle if self.stored.inputs[site]),
            model=self.metrics(clear),
            games=games,
            **fields,
        )

    def beside(self, state: State, delivered: State) -> Alone:
        """A party alone has its own columns and the labels. A mitigation changes what is `delivered`."""
        self.router.state, masks, sites = state, self.masks, self.plan.sites
        whole, *_ = rows = self._rows(self.score(masks))[1:]
        if MITIGATED in state:
            self.router.state = delivered
            whole = self._rows(self.score(masks[:1]), count=2)[1]
        places = [(masks == alone).all(axis=1).argmax() for alone in np.eye(len(sites))]
        own = dict(zip(sites, rows[places], strict=True))
        errors = {site: math.dist(row[1:], whole[1:]) for site, row in own.items()}
        return Alone(
            utilities={site: row[0] for site, row in own.items()},
            together=dict.fromkeys(own, whole[0]),
            gain_errors=errors if self.plan.freedom else {},
        )

    def exported(self, state: State) -> dict[str, PartyReply]:
        """Each party's weights in the whole federation's model."""
        self.router.state = state
        request = PartyOperation(operation="export weights", coalitions=self.masks[:1])
        return self.router.ask_all(request, "state")

    def score(self, masks: np.ndarray, **asked: np.ndarray) -> PartyReply:
        request = PartyOperation(coalitions=masks, utility=self.plan.utility, arrays=asked)
        return self.judge(request.to("score"))

    def metrics(self, clear: PartyReply) -> dict[str, dict[Metric, float]]:
        names = self.plan.chance[COORDINATOR]
        return {COORDINATOR: {name: clear.numbers(f"metric {name}", 1)[0] for name in names}}

    def _rows(self, clear: PartyReply, name: str = "retraining", count: int = 0) -> np.ndarray:
        """For each coalition, no one first: its utility, and then its errors by group of rows."""
        shape = count or 1 + len(self.masks), 1 + self.plan.groups[COORDINATOR]
        return self.plan.sign * clear.numbers(name, *shape)
