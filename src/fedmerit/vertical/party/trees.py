"""A party's operations in growing one tree for each coalition and output (Cheng et al. 2021).

In each level the parties offer the sums of the gradients for their own splits, the label holder chooses,
and the owners tell everyone which rows go right. Arrays have a leading axis of the trees being grown.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from fedmerit.core.randomness import stream
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.vertical import split_trees
from fedmerit.vertical.mail import Arrays
from fedmerit.vertical.party.operations import Growth, Operations
from fedmerit.vertical.split_trees import UNIT, Candidates, dense

_LEAST_GAIN = 1e-6


class TreeOperations(Operations):
    common = (*Operations.common, "offer splits", "apply splits", "finish tree")
    active = (*Operations.active, "start tree", "choose splits")

    def initialize(self) -> None:
        party, coalitions, outputs = self.party, len(self.coalitions), self.target.outputs
        state = {"splits": np.zeros((0, outputs, 2**self.spec.depth - 1, 2))}
        if party.is_label_holder:
            margins = np.tile(party.first_output.astype(float), (coalitions, self._people, 1))
            state |= {
                "leaves": np.zeros((0, outputs, 2**self.spec.depth)),
                "margins": margins,
                "best margins": margins,
                "best losses": np.full(coalitions, np.inf),
                "best trees": np.zeros(coalitions, int),
                "growing": np.ones(coalitions, bool),
                "idle": np.zeros(len(self.roles.parties)),
            }
        self.box.write("state", party.name, **state)

    def start_tree(self) -> Arrays:
        """Each party gets the gradients of its own coalitions' trees that still grow."""
        growing, fitted = self.state["growing"], self.fitted
        if growing.any():
            margins, labels = self.state["margins"][:, fitted], self.party.training_labels[fitted]
            plain = split_trees.gradients(self.target.task, margins, labels)
            plain = plain.reshape(-1, 2, len(fitted))
            self.box.write("own gradients", self.holder, values=plain)
            others = np.any([self.members(party) for party in self.roles.passive], axis=0)
            shared = self._trees_of(growing & others)
            sent = dict(zip(shared, self.for_others(plain[shared]), strict=True))
            for party in self.roles.parties:
                trees = self._trees_of(growing & self.members(party))
                values = [(plain if party == self.holder else sent)[tree] for tree in trees]
                self.box.write("gradients", party, places=trees, values=np.array(values))
        return {"growing": growing.astype(float)}

    def offer_splits(self) -> None:
        """A split that would leave a side too small is not offered."""
        message, count = self.box.read("gradients", self.holder), 2**self.request.level
        nodes, offers = self._nodes(self.request.level), {"places": message["places"]}
        for tree, gradients in zip(message["places"], message["values"], strict=True):
            own = nodes[tree, self.fitted]
            (right,) = self.candidates.right_sums(self.fitted, own, count, np.ones(len(own)))
            smaller = np.minimum(right, np.bincount(own, minlength=count)[:, None] - right)
            allowed = smaller >= max(self.growth.min_leaf, self.party.smallest_side)
            offers[f"allowed {tree}"] = allowed
            offers[f"sums {tree}"] = self.sums(gradients, own, allowed)
        self.box.write("offers", self.holder, **offers)

    def choose_splits(self) -> None:
        level, parties = self.request.level, self.roles.parties
        totals = self._totals(level)
        best, idle = np.full((len(totals), 2**level), _LEAST_GAIN), np.ones(len(parties))
        owners, choices = np.full(best.shape, -1), np.zeros(best.shape, int)
        for place, party in enumerate(parties):
            for tree, sums, allowed in self._offers(party):
                gains = split_trees.gains(sums, totals[tree], self.growth.penalty) * allowed
                wins = gains.max(axis=1) > best[tree]
                best[tree, wins], owners[tree, wins] = gains.max(axis=1)[wins], place
                choices[tree, wins], idle[place] = gains.argmax(axis=1)[wins], 0
        for place, party in enumerate(parties):
            self.box.write(f"choices {level}", party, values=np.where(owners == place, choices, -1))
        if not level:
            self.box.write("idle", self.holder, values=idle)

    def apply_splits(self) -> None:
        level = self.request.level
        splits, nodes = self._own_splits(level), self._nodes(level)
        right = np.zeros(nodes.shape, bool)
        for tree, node in np.argwhere(splits[..., 0] >= 0):
            column, threshold = splits[tree, node]
            values = np.vstack([dense(own[:, [int(column)]]) for own in self.party.inputs.values()])
            right[tree] |= (nodes[tree] == node) & (values[:, 0] > threshold)
        for other in self.roles.parties:
            shown = right * np.repeat(self.shown_to(other), self.target.outputs)[:, None]
            self.box.write(f"sides {level}", other, values=np.packbits(shown, axis=1))

    def finish_tree(self) -> None:
        """Only the whole federation's trees are stored. The others' outputs are enough to score them."""
        splits = np.hstack([self._own_splits(level) for level in range(self.spec.depth)])
        changes = self._boosted() if self.party.is_label_holder else {}
        changes["splits"] = np.vstack([self.state["splits"], splits[None, : self.target.outputs]])
        self.box.write("state", self.party.name, **self.state | changes)

    def export_weights(self) -> Arrays:
        own = {"splits": self.state["splits"]}
        if self.party.is_label_holder:
            own["leaves"] = self.state["leaves"][: self.state["best trees"][0]]
            own["bias.0"] = self.party.first_output.astype(float)
        return own

    def outputs(self, part: str) -> np.ndarray:
        margins = self.state["best margins"][: len(self.coalitions)]
        training, validation = np.split(margins, [len(self.party.training_labels)], axis=1)
        return training if part == "training" else validation

    def idle(self) -> np.ndarray:
        return self.state["idle"]

    def for_others(self, gradients: np.ndarray) -> Sequence[np.ndarray]:
        """Each tree's `[2, rows]` gradients, as they leave the label holder."""
        return list(gradients)

    def sums(self, gradients: np.ndarray, nodes: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        """Of one tree's gradients as they arrived, for each allowed split of each node."""
        return self.candidates.right_sums(self.fitted, nodes, len(allowed), *gradients)[:, allowed]

    def opened(self, sums: np.ndarray, count: int) -> np.ndarray:
        """Another party's `sums`, as `[2, count]` plain numbers."""
        return sums

    @property
    def growth(self) -> Growth:
        if self.request.growth is None or self.request.level >= self.spec.depth:
            raise self.box.malformed()
        return self.request.growth

    @property
    def candidates(self) -> Candidates:
        return self.party.candidates(self.growth.bins)

    @cached_property
    def fitted(self) -> np.ndarray:
        """The training rows that trees are fitted to. The others tell when to stop."""
        draws = stream(self.spec.seed, "stopping").random(len(self.party.training_labels))
        return np.flatnonzero(draws >= self.growth.stop_share)

    @property
    def _people(self) -> int:
        return sum(map(len, self.party.rows.values()))

    @property
    def _trees(self) -> int:
        return len(self.coalitions) * self.target.outputs

    def _trees_of(self, coalitions: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.repeat(coalitions, self.target.outputs))

    def _offers(self, party: str) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each tree for which it has any, `[2, nodes, splits]` sums, and which of those are offered."""
        message = self.box.read("offers", party)
        for tree in message["places"].tolist():
            allowed, values = message[f"allowed {tree}"], message[f"sums {tree}"]
            if party != self.holder:
                values = self.opened(values, int(allowed.sum()))
            if len(allowed) != 2**self.request.level or values.shape != (2, allowed.sum()):
                raise self.box.malformed(party)
            if allowed.any():
                sums = np.zeros((2, *allowed.shape))
                sums[:, allowed] = values
                yield tree, sums, allowed

    def _boosted(self) -> Arrays:
        state, growth, depth = self.state, self.growth, self.spec.depth
        labels, outputs = self.party.training_labels, self.target.outputs
        first, second = np.moveaxis(self._totals(depth), 1, 0) * UNIT
        leaves = -growth.shrinkage * first / (second + growth.penalty + UNIT)
        steps = np.take_along_axis(leaves, self._nodes(depth), axis=1)
        steps = steps.reshape(len(self.coalitions), outputs, -1).swapaxes(1, 2)
        margins = state["margins"] + steps * state["growing"][:, None, None]
        grown, unseen = len(state["leaves"]) + 1, np.setdiff1d(np.arange(len(labels)), self.fitted)
        losses = np.full(len(margins), -float(grown))
        if len(unseen):
            losses = TASKS[self.target.task].score("loss", margins[:, unseen], labels[unseen])
        better = state["growing"] & (losses < state["best losses"])
        best = np.where(better, grown, state["best trees"])
        return {
            "leaves": np.concatenate([state["leaves"], leaves[None, :outputs]]),
            "margins": margins,
            "best margins": np.where(better[:, None, None], margins, state["best margins"]),
            "best losses": np.where(better, losses, state["best losses"]),
            "best trees": best,
            "growing": state["growing"] & (grown - best < growth.patience),
            "idle": self.box.read("idle")["values"] if grown == 1 else state["idle"],
        }

    def _nodes(self, level: int) -> np.ndarray:
        """`[trees, people]`: each one's node in that level. The training rows come first."""
        nodes, width = np.zeros((self._trees, self._people), int), -(-self._people // 8)
        for topic in (f"sides {earlier}" for earlier in range(level)):
            bits = [self.box.array(topic, own, len(nodes), width) for own in self.roles.parties]
            nodes = 2 * nodes + np.unpackbits(np.bitwise_or.reduce(bits), 1, self._people)
        return nodes

    def _totals(self, level: int) -> np.ndarray:
        """`[trees, 2, nodes]`: the sums of both derivatives."""
        nodes = self._nodes(level)[:, self.fitted]
        trees = zip(nodes, self.box.read("own gradients")["values"], strict=True)
        return np.array([[np.bincount(own, w, 2**level) for w in pair] for own, pair in trees])

    def _own_splits(self, level: int) -> np.ndarray:
        chosen = self.box.array(f"choices {level}", self.holder, self._trees, 2**level)
        return np.vstack([self.candidates.splits, [-1, 0]])[chosen]
