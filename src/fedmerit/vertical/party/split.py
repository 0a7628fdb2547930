"""A party's operations on the split network, and its training in the clear (Hu et al. 2019).

Under VFB2 (Zhang, Gu et al. 2021), masked scores go straight to the label holder, while the masks are
summed at another party. With those two trees, no one sees both parts of any party's score.

VFB2's SVRG and SAGA forms use that in a linear model a row's gradient is its inputs times one derivative.
The label holder stores each row's last derivative and sends the change, and each party keeps the mean
gradient of the stored ones.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from fedmerit.core.errors import DivergedError, quoted
from fedmerit.federation import fixed_point
from fedmerit.vertical import split_network
from fedmerit.vertical.mail import Arrays
from fedmerit.vertical.party.operations import Operations, Span
from fedmerit.vertical.split_network import products
from fedmerit.vertical.split_trees import dense

_TO_SCORE = "embeddings to score"
_MASKED_BITS = 30
_LARGEST_OUTPUT = 1e6


class NetworkOperations(Operations):
    """All but training. To score, parties embed all the rows, and the label holder tells only scores."""

    common = (*Operations.common, "send embeddings")

    @cached_property
    def state(self) -> Arrays:
        """A request may ask for the first coalitions only."""
        own, count = self.members().sum(), len(self.coalitions)
        stored = self.box.read("state").items()
        return {name: array[: own if name.endswith("first") else count] for name, array in stored}

    def initialize(self) -> None:
        party, spec = self.party, self.spec.model_copy(update={"seed": self.request.seed})
        first = split_network.first_layer(spec, party.schema, party.name, party.setup.all_inputs)
        state = {"first": [first] * self.members().sum(), "previous": [first]}
        if party.is_label_holder:
            top = split_network.top_layers(spec, party.first_output)
            state |= {name: [array] * len(self.coalitions) for name, array in top.items()}
        stacks: Arrays = {name: np.array(copies, party.precision) for name, copies in state.items()}
        self.box.write("state", party.name, **stacks, steps=np.zeros(1, int))

    def export_weights(self) -> Arrays:
        kept = ("first", "bias", "weight")
        return {n: array[0].astype(float) for n, array in self.state.items() if n.startswith(kept)}

    def send_embeddings(self) -> None:
        """For the vertical measures, also the embeddings of the last round and of the median row."""
        inputs, state = self.party.inputs[self.request.rows], self.state
        embeddings = {"values": self.embed(inputs)}
        if "verfedsv" in self.request.arrays:
            embeddings["before"] = inputs @ state["previous"][0]
            state["previous"] = state["first"][:1]
            self.save()
        if "group-shapley" in self.request.arrays:
            embeddings["typical"] = self._typical_row()[None] @ state["first"][0]
        self.box.write(_TO_SCORE, self.holder, **embeddings)

    def outputs(self, part: str) -> np.ndarray:
        rows, precision = len(self.party.rows[part]), self.party.precision
        summed = self.summed(_TO_SCORE, self.roles.parties, rows, precision)
        return self.finite(split_network.combined(self.spec, self.state, summed), _LARGEST_OUTPUT)

    def idle(self) -> np.ndarray:
        return (~np.ptp(self._of_everyone, axis=1).any(axis=1)).astype(float)

    def score(self) -> Arrays:
        clear, arrays = super().score(), self.request.arrays
        if "verfedsv" in arrays:
            rows = len(self.party.rows["validation"])
            clear["verfedsv"] = self.utilities(self._mixed(arrays["verfedsv"], "before", rows))
        if "group-shapley" in arrays:
            mixed = self._mixed(arrays["group-shapley"], "typical")
            clear["group-shapley"] = abs(np.tensordot(arrays["weights"], mixed, 1)).mean(
                axis=(1, 2)
            )
        return clear

    def batches(self, span: Span) -> list[np.ndarray]:
        step = self.request.step
        return self.party.batches(step)[slice(*span)] if span and step else []

    def embed(self, inputs: Any) -> np.ndarray:
        """`[own coalitions, rows, width]`."""
        return self.finite(products(inputs, self.state["first"]))

    def own_part(self, rows: np.ndarray) -> np.ndarray:
        """Its embeddings of those training rows, with zeros for the coalitions that it is not in."""
        own = self.embed(self.party.inputs["training"][rows])
        padded = np.zeros((len(self.coalitions), *own.shape[1:]), own.dtype)
        padded[self.members()] = own
        return padded

    def summed(self, topic: str, senders: Sequence[str], rows: int, precision: type) -> np.ndarray:
        """`[coalitions, rows, width]`, over each coalition's members among the senders."""
        width = (*self.spec.hidden, self.target.outputs)[0]
        total: np.ndarray = np.zeros((len(self.coalitions), rows, width), precision)
        for sender in senders:
            members = self.members(sender)
            total[members] += self.box.array(topic, sender, members.sum(), rows, width)
        return total

    def apply_gradients(self, gradients: Arrays) -> None:
        if step := self.request.step:
            split_network.apply_gradients(self.state, gradients, self.party.setup.optimizer, step)

    def save(self) -> None:
        checked = {name: self.finite(array) for name, array in self.state.items()}
        self.box.write("state", self.party.name, **checked)

    def finite(self, values: np.ndarray, largest: float = 1e9) -> np.ndarray:
        if not np.abs(values).max(initial=0) < largest:
            raise DivergedError(
                f"The model diverged at site {quoted(self.party.name)}. Lower --learning-rate or leave it "
                "out, check that site's file for extreme values, and use a new --out."
            )
        return values

    @cached_property
    def _of_everyone(self) -> np.ndarray:
        """`[parties, rows, width]`: the embeddings in the whole federation's model."""
        sent = (self.box.read(_TO_SCORE, party) for party in self.roles.parties)
        return np.array([own["values"][0] for own in sent])

    def _mixed(self, masks: np.ndarray, name: str, rows: int = 1) -> np.ndarray:
        """The whole federation's outputs, with the embeddings of that `name` for all outside a mask."""
        now, top = self._of_everyone, {key: array[:1] for key, array in self.state.items()}
        shape = rows, now.shape[2]
        others = [self.box.array(_TO_SCORE, own, *shape, name=name) for own in self.roles.parties]
        sums = (np.where(mask[:, None, None], now, others).sum(axis=0) for mask in masks)
        return np.concatenate([split_network.combined(self.spec, top, one) for one in sums])

    def _typical_row(self) -> np.ndarray:
        """Each number's median, and each column's commonest category."""
        party, schema = self.party, self.party.schema
        typical = [np.median(dense(party.inputs["training"][:, : schema.numeric_inputs]), axis=0)]
        for codes, feature in zip(party.rows["training"].codes.T, schema.categories, strict=True):
            typical.append(np.arange(feature.codes) == np.bincount(codes).argmax())
        return np.concatenate(typical)


class SplitOperations(NetworkOperations):
    active = (*NetworkOperations.active, "active step")
    passive = ("passive step", "sum masks")

    def passive_step(self) -> None:
        """Apply the label holder's gradients for one span of steps, and then embed another."""
        if batches := self.batches(self.request.backward):
            coalitions, _, width = self.state["first"].shape
            sent = self.box.array("gradients", self.holder, coalitions, _rows(batches), width)
            for rows, by_embedding in zip(batches, _by_batch(batches, sent), strict=True):
                self._learn(rows, by_embedding, {})
            self.save()
        if batches := self.batches(self.request.forward):
            values = self.embed(self.party.inputs["training"][np.concatenate(batches)])
            if self.roles.masked:
                masks = fixed_point.random_words(*values.shape)
                self.finite(values, 2**31 / len(self.roles.parties))
                values = fixed_point.encode(values, _MASKED_BITS) + masks
                self.box.write("masks", self.roles.passive[0], values=masks)
            self.box.write("embeddings", self.holder, values=values)

    def sum_masks(self) -> None:
        rows = _rows(self.batches(self.request.forward))
        total = self.summed("masks", self.roles.passive, rows, np.uint64)
        self.box.write("mask sum", self.holder, values=total)

    def active_step(self) -> None:
        """Take a span of steps on the others' embeddings, and send back each row's gradient."""
        roles, treatment = self.roles, self.request.treatment
        batches, sent = self.batches(self.request.backward), []
        precision = np.uint64 if roles.masked else self.party.precision
        others = self.summed("embeddings", roles.passive, _rows(batches), precision)
        if roles.masked:
            masks = self.box.array("mask sum", roles.passive[0], *others.shape)
            others = fixed_point.decode(others - masks, _MASKED_BITS)
        for rows, theirs in zip(batches, _by_batch(batches, others), strict=True):
            batch = self.party.rows["training"].take(rows)
            if treatment and treatment.terms is not None:
                terms = treatment.terms[batch.cells, batch.targets.astype(int)]
                batch = replace(batch, terms=terms)
            outputs, gradients, by_embedding = split_network.top_gradients(
                self.spec, self.target.task, self.state, theirs + self.own_part(rows), batch
            )
            self.finite(outputs, _LARGEST_OUTPUT)
            if self.request.variance_reduction:
                by_embedding = self._changes(rows, by_embedding)
                gradients = {"bias.0": by_embedding.sum(axis=1)}
            self._learn(rows, by_embedding[self.members()], gradients)
            sent.append(by_embedding)
        by_embedding = np.concatenate(sent, axis=1)
        for other in roles.passive:
            self.box.write("gradients", other, values=by_embedding[self.members(other)])
        self.save()

    def _changes(self, rows: np.ndarray, derivatives: np.ndarray) -> np.ndarray:
        """Since they were stored. `derivatives` are `[coalitions, rows, outputs]`, of a batch's mean loss."""
        shape = len(derivatives), len(self.party.training_labels), self.target.outputs
        stored = self.state.setdefault("stored derivatives", np.zeros(shape))
        found = derivatives - stored[:, rows] / len(rows)
        if self.request.variance_reduction != "svrg":
            stored[:, rows] = derivatives * len(rows)
        return found

    def _learn(self, rows: np.ndarray, by_embedding: np.ndarray, by_top: Arrays) -> None:
        """One step on a batch's gradients or, with variance reduction, on their changes."""
        inputs, form = self.party.inputs["training"][rows], self.request.variance_reduction
        gradients = by_top | {"first": products(inputs.T, by_embedding)}
        if form is None:
            self.apply_gradients(gradients)
            return
        means = {name: self.state.get(f"mean.{name}", 0) for name in gradients}
        if form != "snapshot":
            self.apply_gradients({name: own + means[name] for name, own in gradients.items()})
        if form != "svrg":
            share = len(rows) / len(self.party.training_labels)
            self.state.update({f"mean.{n}": means[n] + share * own for n, own in gradients.items()})


def _rows(batches: list[np.ndarray]) -> int:
    return sum(map(len, batches))


def _by_batch(batches: list[np.ndarray], values: np.ndarray) -> list[np.ndarray]:
    return np.split(values, np.cumsum(list(map(len, batches)))[:-1], axis=1)
