"""A party's operations under the protocols that keep each person's gradient from the other parties."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from fedmerit.core.errors import InputError, quoted
from fedmerit.federation import fixed_point
from fedmerit.vertical.crypto import paillier, secret_sharing
from fedmerit.vertical.crypto.paillier import as_bytes, integers
from fedmerit.vertical.crypto.secret_sharing import BITS
from fedmerit.vertical.mail import Arrays
from fedmerit.vertical.party.split import NetworkOperations
from fedmerit.vertical.party.trees import TreeOperations
from fedmerit.vertical.split_trees import dense


class LinearOperations(NetworkOperations):
    """A linear model of one output, whose numbers must be small enough for fixed-point arithmetic."""

    @property
    def is_binary(self) -> bool:
        return self.target.task == "binary"

    def scores(self, rows: np.ndarray) -> np.ndarray:
        """`[rows, coalitions]`, the label holder's with the bias."""
        scores = self.own_part(rows)[..., 0].T
        scores = scores + self.state["bias.0"].T if self.party.is_label_holder else scores
        longest = fixed_point.LONGEST_SCORES / len(self.roles.parties)
        self.finite(np.linalg.norm(scores, axis=0), longest)
        return scores

    def inputs(self, rows: np.ndarray) -> np.ndarray:
        """Dense, and the label holder's with a column of ones for the bias."""
        ones = np.ones((len(rows), int(self.party.is_label_holder)))
        inputs = np.hstack([dense(self.party.inputs["training"][rows]), ones])
        if np.linalg.norm(inputs, axis=0).max(initial=0) >= fixed_point.LONGEST_INPUTS:
            raise InputError(
                f"Site {quoted(self.party.name)} has numbers too extreme for encrypted training. "
                "Correct them, or lower --batch-size."
            )
        return inputs

    def labels(self, rows: np.ndarray) -> np.ndarray:
        """`[rows, 1]`. Encryption leaves no way to weight a row, so a mitigation moves its label.

        The moved label gives the mitigation's own gradient where the decision changes.
        """
        labels, treatment = self.party.training_labels[rows, None], self.request.treatment
        if treatment is None or treatment.terms is None:
            return labels
        moved = (0.5 + treatment.terms @ [-0.5, 1, -0.25])[self.party.rows["training"].cells[rows]]
        return moved[:, :1] + np.diff(moved) * labels

    def learn(self, gradient: np.ndarray) -> None:
        """From `[inputs, coalitions]`."""
        own = self.party.inputs["training"].shape[1]
        bias = {"bias.0": gradient[own:].T} if self.party.is_label_holder else {}
        self.apply_gradients({"first": gradient[:own].T[self.members(), :, None], **bias})
        self.save()


class PaillierOperations(LinearOperations):
    """Yang et al. 2019. The logistic loss becomes its Taylor polynomial, of slope (z + 2 - 4 y) / 4."""

    common = (*LinearOperations.common, "update and encrypt", "encrypted gradient")
    active = (*LinearOperations.active, "sum residuals")

    def update_and_encrypt(self) -> None:
        """Unmask and apply one step's gradient, and then encrypt the scores of the next."""
        for rows in self.batches(self.request.backward):
            products = integers(self.request.arrays["masked"]) - self._read("masks")
            gradient = paillier.unpack(products, len(self.coalitions)) / len(rows)
            self.learn(gradient * (1 / 4 if self.is_binary else 2))
        for rows in self.batches(self.request.forward):
            scores = self.scores(rows)
            if self.party.is_label_holder:
                labels = self.labels(rows)
                scores = scores - (4 * labels - 2 if self.is_binary else labels)
            encrypted = self._arithmetic.encrypt(paillier.pack(scores))
            self.box.write("scores", self.holder, values=as_bytes(encrypted))

    def sum_residuals(self) -> None:
        """The label holder's own part is a fresh encryption, so no party can take its own back out."""
        total = reduce(self._arithmetic.add, (self._read("scores", p) for p in self.roles.parties))
        self.box.write("residuals", *self.roles.parties, values=as_bytes(total))

    def encrypted_gradient(self) -> Arrays:
        (rows,) = self.batches(self.request.backward)
        inputs, residuals = self.inputs(rows), self._read("residuals", self.holder)
        masks = paillier.secret_masks(inputs.shape[1], len(self.coalitions))
        self.box.write("masks", self.party.name, values=as_bytes(masks))
        return {"masked": as_bytes(self._arithmetic.transposed_times(inputs, residuals, masks))}

    def _read(self, topic: str, sender: str | None = None) -> np.ndarray:
        return integers(self.box.read(topic, sender)["values"])

    @property
    def _arithmetic(self) -> paillier.Arithmetic:
        return paillier.arithmetic(self.request.arrays["key"].tobytes())


class SecureMlOperations(LinearOperations):
    """Secret sharing. The label holder and the first other party are the two servers.

    Scores are quartered before the activation, which makes it the tangent of the sigmoid at zero.
    """

    common = (*LinearOperations.common, "update and share", "server step")

    def update_and_share(self) -> None:
        """Reconstruct and apply one step's gradient, and then share the rows of the next."""
        party, servers = self.party, self.roles.servers
        for rows in self.batches(self.request.backward):
            shape = party.inputs["training"].shape[1] + party.is_label_holder, len(self.coalitions)
            one, other = (self.box.array("gradients", server, *shape) for server in servers)
            self.learn(fixed_point.decode(one + other, 2 * BITS) / len(rows) * (2 - self.is_binary))
        for rows in self.batches(self.request.forward):
            scale = 4 if self.is_binary else 1
            parts = {"inputs": self.inputs(rows), "scores": self.scores(rows) / scale}
            if party.is_label_holder:
                parts["labels"] = self.labels(rows)
                self.finite(np.linalg.norm(parts["labels"], axis=0), fixed_point.LONGEST_SCORES)
            words = {name: fixed_point.encode(values, BITS) for name, values in parts.items()}
            for server, own in zip(servers, secret_sharing.shared(words, {}), strict=True):
                self.box.write("shares", server, **own)

    def server_step(self) -> Arrays | None:
        """Send the other server the next opening. A request with triples starts a new step."""
        party, owners = self.party, self.roles.parties
        (other,) = set(self.roles.servers) - {party.name}
        if self.request.arrays:
            shares = {owner: self.box.read("shares", owner) for owner in owners}
            computation = secret_sharing.gradients(
                party.is_label_holder,
                np.hstack([own["inputs"] for own in shares.values()]),
                np.sum([own["scores"] for own in shares.values()], axis=0),
                shares[self.holder]["labels"],
                self.request.arrays,
            )
            ends = np.cumsum([own["inputs"].shape[1] for own in shares.values()])
            opening = next(computation)
        elif party.pending_step is None:
            return {"restarted": np.ones(1)}
        else:
            (computation, ends, opening), party.pending_step = party.pending_step, None
            try:
                opening = computation.send(self.box.array("opening", other, *opening.shape))
            except StopIteration as end:
                for owner, part in zip(owners, np.split(end.value, ends[:-1]), strict=True):
                    self.box.write("gradients", owner, values=part * self.shown_to(owner))
                return None
        party.pending_step = computation, ends, opening
        self.box.write("opening", other, values=opening)
        return None


class SecureBoostOperations(TreeOperations):
    """The other parties add up gradients that only the label holder can read (Cheng et al. 2021)."""

    def for_others(self, gradients: np.ndarray) -> Sequence[np.ndarray]:
        key = self.party.paillier_key = self.party.paillier_key or paillier.KeyHolder()
        self.box.write("public key", *self.roles.passive, values=key.public_key)
        self.box.write("private key", self.holder, values=as_bytes(np.array(key.primes, object)))
        return list(map(paillier.arithmetic(key.public_key.tobytes()).encrypt_pairs, gradients))

    def sums(self, gradients: np.ndarray, nodes: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        if self.party.is_label_holder:
            return super().sums(gradients, nodes, allowed)
        key = self.box.read("public key", self.holder)["values"]
        arithmetic = paillier.arithmetic(key.tobytes())
        places = nodes[:, None] * allowed.shape[1] + self.candidates.bins[self.fitted]
        sums = arithmetic.sums_by_place(gradients, places, allowed.size).reshape(allowed.shape)
        for run in self.candidates.runs:
            for place in reversed(range(run.start, run.stop - 1)):
                sums[:, place] = arithmetic.add(sums[:, place], sums[:, place + 1])
        return arithmetic.packed_pairs(sums[allowed])

    def opened(self, sums: np.ndarray, count: int) -> np.ndarray:
        # From the envelope, since this process may have been restarted within the tree.
        return paillier.KeyHolder(self.box.read("private key")["values"]).decrypt_pairs(sums, count)
