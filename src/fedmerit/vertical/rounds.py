"""Vertical training: the server orders the parties' operations and routes sealed envelopes.

A vertical round: train every tracked coalition of parties, then have the label holder score them.

Vertical boosting: the order of the parties' operations in growing a tree.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from fedmerit.core.registry import setting_name
from fedmerit.data.scoring.tasks import Metric
from fedmerit.data.treatment import Treatment
from fedmerit.federation.messages import COORDINATOR
from fedmerit.models.stored import VerticalSchema
from fedmerit.models.training.records import Alone, Design, GameScores, Plan, Round, State
from fedmerit.models.training.settings import TrainingSettings
from fedmerit.models.training.trainer import Trainer, TrainingContext
from fedmerit.valuation.coalitions.designs import Designer, coalition_weights
from fedmerit.valuation.measures import MEASURES
from fedmerit.valuation.values import LINEAR
from fedmerit.vertical import split_network
from fedmerit.vertical.messages import Growth
from fedmerit.vertical.protocols import PartyReply, ProtocolDriver, Router
from fedmerit.vertical.queries import PartyOperation

# Adam's step, over that of the horizontal schedule.
_RATE_SCALE, _ALIKE = 0.3, 0.98


@dataclass(frozen=True)
class VerticalRounds(Trainer):
    """The state holds each party's sealed weights, and the summed errors of per-round measures."""

    router: Router
    protocol: ProtocolDriver
    context: TrainingContext
    stored_schema: VerticalSchema

    @property
    def plan(self) -> Plan:
        return self.context.plan

    @property
    def training(self) -> TrainingSettings:
        return self.context.training

    @property
    def masks(self) -> np.ndarray:
        return trained_coalitions(self.plan)

    def start(self) -> tuple[State, Round]:
        request = PartyOperation(
            operation="initialize",
            coalitions=self.masks,
            seed=self.training.seed_of(self.context.repeat),
        )
        self.router.broadcast(self.plan.sites, request)
        return self.router.state, Round(number=0, model=self.metrics(self.score(self.masks[:1])))

    def train_round(
        self, state: State, past: Sequence[Round], sites: Sequence[str]
    ) -> tuple[State, Round]:
        plan, number = self.plan, len(past)
        self.router.state, is_last, asked = state, number == self.training.rounds, {}
        self.train(self.masks, number, self.training.rounds)
        if "verfedsv" in plan.measures:
            asked["verfedsv"] = plan.designs["additive"].masks
        if "group-shapley" in plan.measures and is_last:
            design = Designer(["shapley"], "auto", self.training.seed).design(
                "retraining", sites, max(255, 8 * len(sites) + 1), 1
            )
            asked |= {
                "group-shapley": design.masks,
                "weights": coalition_weights(design, "shapley"),
            }
        clear, games, sums = self.score(self.masks, asked), {}, {}
        for game, design in plan.designs.items():
            rows = self._rows(clear, "verfedsv" if game == "additive" else game, design)
            games[game] = GameScores(**dict(design), scores=rows[:, :1].tolist())
            for name in (
                n for n in design.estimators if MEASURES[n].reduction in LINEAR and plan.freedom
            ):
                earlier = state.get(f"sums.{name}", 0) if game == "additive" else 0
                sums[f"sums.{name}"] = earlier + coalition_weights(design, name) @ rows[:, 1:]
        fields: dict[str, Any] = {}
        if "group-shapley" in asked:
            values = clear.numbers("group-shapley", len(sites)).tolist()
            fields["observed"] = {"group-shapley": dict(zip(sites, values, strict=True))}
        if is_last:
            fields["row_errors"] = {
                name.removeprefix("sums."): own.tolist() for name, own in sums.items()
            }
            correlations = clear.numbers("correlations", len(sites), len(sites))
            pairs = combinations(range(len(sites)), 2)
            fields["alike"] = [
                (sites[i], sites[j], correlations[i, j])
                for i, j in pairs
                if correlations[i, j] > _ALIKE
            ]
        constant = zip(sites, clear.numbers("constant", len(sites)), strict=True)
        return self.router.state | sums, Round(
            number=number,
            attended=tuple(sites),
            unchanged=tuple(
                site for site, idle in constant if idle and self.stored_schema.inputs[site]
            ),
            model=self.metrics(clear),
            games=games,
            **fields,
        )

    def alone(self, state: State) -> Alone:
        """A party alone has its own columns and the labels."""
        self.router.state, masks = state, self.masks
        _, whole, *_ = rows = self._rows(self.score(masks), "retraining")
        own = {
            site: rows[1 + (masks == mask).all(axis=1).argmax()]
            for site, mask in zip(self.plan.sites, np.eye(len(self.plan.sites)), strict=True)
        }
        return Alone(
            utilities={site: row[0] for site, row in own.items()},
            together=dict.fromkeys(own, whole[0]),
            gain_errors={
                s: math.dist(row[1:], whole[1:]) for s, row in own.items() if self.plan.freedom
            },
        )

    def tensors(self, state: State) -> dict[str, np.ndarray]:
        self.router.state, stored_schema = state, self.stored_schema
        clear = self.router.broadcast(
            self.plan.sites,
            PartyOperation(operation="export weights", coalitions=self.masks[:1]),
            "state",
        )
        top = split_network.top_layers(stored_schema.model, np.zeros(stored_schema.target.outputs))
        tensors = {
            name: clear[stored_schema.roles.label_holder].numbers(name, *like.shape)
            for name, like in top.items()
        }
        for index, (party, inputs) in enumerate(stored_schema.inputs.items()):
            tensors[f"party.{index}"] = clear[party].numbers("first", inputs, len(top["bias.0"]))
        return {
            name: array.astype(split_network.precision_of(stored_schema.model))
            for name, array in tensors.items()
        }

    def train(
        self, masks: np.ndarray, number: int, rounds: int, treatment: Treatment | None = None
    ) -> None:
        step = self.context.step(number, rounds)
        if self.training.learning_rate is None:
            step = step.model_copy(update={"learning_rate": _RATE_SCALE * step.learning_rate})
        base = PartyOperation(operation="", coalitions=masks, step=step, treatment=treatment)
        form = self.context.settings.get("gradient", "sgd")
        if form == "svrg":
            once = step.model_copy(update={"epochs": 1})
            self.protocol.round(
                base.model_copy(update={"step": once, "variance_reduction": "snapshot"})
            )
        self.protocol.round(
            base.model_copy(update={"variance_reduction": None if form == "sgd" else form})
        )

    def score(self, masks: np.ndarray, asked: dict[str, np.ndarray] | None = None) -> PartyReply:
        return self.ask_label_holder(
            PartyOperation(
                operation="score", coalitions=masks, utility=self.plan.utility, arrays=asked or {}
            )
        )

    def ask_label_holder(self, request: PartyOperation) -> PartyReply:
        holder = self.stored_schema.roles.label_holder
        self.router.broadcast(
            self.plan.sites,
            request.model_copy(
                update={
                    "operation": "send embeddings",
                    "count": None,
                    "rows": request.count.rows if request.count else "validation",
                }
            ),
            "state",
        )
        return self.router.broadcast([holder], request, "state", "embeddings to score")[holder]

    def metrics(self, clear: PartyReply) -> dict[str, dict[Metric, float]]:
        return {
            COORDINATOR: {
                m: clear.numbers(f"metric {m}", 1)[0] for m in self.plan.chance[COORDINATOR]
            }
        }

    def _rows(self, clear: PartyReply, name: str, design: Design | None = None) -> np.ndarray:
        """For each coalition, no one first: its utility, and then its errors by group of rows."""
        count = len(design.coalitions) if design and name == "verfedsv" else 1 + len(self.masks)
        rows = self.plan.sign * clear.numbers(name, count, 1 + self.plan.groups[COORDINATOR])
        return rows[: len(design.coalitions)] if design else rows


def trained_coalitions(plan: Plan) -> np.ndarray:
    """Those of the measures, and then any party alone that is not among them."""
    masks = plan.trained_masks
    missing = [
        own for own in np.eye(len(plan.sites), dtype=bool) if not (masks == own).all(axis=1).any()
    ]
    return np.vstack([masks, *missing])


# Under encryption every bin of every node costs a decryption.
_USUAL_BINS = 32


@dataclass(frozen=True)
class VerticalBoosting(VerticalRounds):
    def train(
        self, masks: np.ndarray, number: int, rounds: int, treatment: Treatment | None = None
    ) -> None:
        trees = self.stored_schema.model.trees
        for _ in range(-(-trees * (number - 1) // rounds), -(-trees * number // rounds)):
            if not self._grow(masks):
                break

    def ask_label_holder(self, request: PartyOperation) -> PartyReply:
        holder = self.stored_schema.roles.label_holder
        return self.router.broadcast([holder], request, "state")[holder]

    def tensors(self, state: State) -> dict[str, np.ndarray]:
        self.router.state, stored = state, self.stored_schema
        request = PartyOperation(operation="export weights", coalitions=self.masks[:1])
        replies = self.router.broadcast(self.plan.sites, request, "state")
        holder, outputs = replies[stored.roles.label_holder], stored.target.outputs
        kept, leaves = len(holder.arrays.get("leaves", ())), 2**stored.model.depth
        shape = len(holder.arrays.get("splits", ())), outputs, leaves - 1, 2
        return {
            "bias.0": holder.numbers("bias.0", outputs),
            "leaves": holder.numbers("leaves", kept, outputs, leaves),
            **{
                f"party.{index}": replies[party].numbers("splits", *shape)[:kept]
                for index, party in enumerate(stored.parties)
            },
        }

    def _grow(self, masks: np.ndarray) -> bool:
        """False once every coalition has stopped improving."""
        parties, holder = self.plan.sites, [self.stored_schema.roles.label_holder]

        def request(operation: str, level: int = 0) -> PartyOperation:
            return PartyOperation(operation=operation, coalitions=masks, growth=self._growth(level))

        (started,) = self.router.broadcast(holder, request("start tree"), "state").values()
        if not started.numbers("growing", len(masks)).any():
            return False
        sides, choices = list[str](), []
        for level in range(self.stored_schema.model.depth):
            choices.append(f"choices {level}")
            self.router.broadcast(parties, request("offer splits", level), "gradients", *sides)
            topics = ["own gradients", "offers", *sides]
            self.router.broadcast(holder, request("choose splits", level), *topics)
            self.router.broadcast(parties, request("apply splits", level), choices[-1], *sides)
            sides.append(f"sides {level}")
        topics = ["state", "own gradients", "idle", *sides, *choices]
        self.router.broadcast(parties, request("finish tree"), *topics)
        return True

    def _growth(self, level: int) -> Growth:
        settings = self.context.settings
        has_bins = "bins" in map(setting_name, self.training.set)
        return Growth(
            level=level,
            shrinkage=settings["shrinkage"],
            penalty=settings["penalty"],
            min_leaf=settings["min-leaf"],
            bins=settings["bins"] if has_bins else _USUAL_BINS,
            stop_share=settings["stop-share"],
            patience=settings["patience"],
        )
