"""Vertical boosting: the order of the parties' operations in growing a tree."""

from dataclasses import dataclass

import numpy as np

from fedmerit.core.registry import setting_name
from fedmerit.ledger.records import State
from fedmerit.models.treatment import Treatment
from fedmerit.protocol.vertical import Growth
from fedmerit.queries import PartyOperation
from fedmerit.training.vertical.rounds import VerticalRounds
from fedmerit.training.vertical.router import PartyReply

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
