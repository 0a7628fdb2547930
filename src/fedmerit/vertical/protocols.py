"""The coordinator's part between parties: it carries envelopes that it cannot open.

The order of operations in a round, for each protocol.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from fedmerit.core.errors import RunError, quoted
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import Mail, Routed
from fedmerit.models.stored import Roles
from fedmerit.models.training.records import State
from fedmerit.vertical.crypto import secret_sharing
from fedmerit.vertical.queries import Align, PartyOperation, Predict


class Router:
    """It keeps the latest envelope on each topic from each sender."""

    def __init__(self, federation: Federation, roles: Roles) -> None:
        self.federation, self.roles = federation, roles
        self._boxes: dict[str, Mail] = {party: defaultdict(dict) for party in roles.parties}

    def mail(self, party: str, *topics: str) -> Mail:
        return {topic: dict(self._boxes[party][topic]) for topic in topics}

    def call(
        self, requests: Mapping[str, tuple[Align | PartyOperation | Predict, Iterable[str]]]
    ) -> dict[str, "PartyReply"]:
        """Send each party its request with its mail on those topics, in one exchange."""
        addressed = {
            party: request.model_copy(update={"mail": self.mail(party, *topics)})
            for party, (request, topics) in requests.items()
        }
        for party in addressed.keys() - {self.roles.label_holder}:
            # A mitigation's prices are by group and label, which only the label holder may know of.
            if isinstance(addressed[party], PartyOperation):
                addressed[party] = addressed[party].model_copy(update={"treatment": None})
        replies = self.federation.ask(addressed, Routed)
        for sender, reply in replies.items():
            for topic, envelopes in reply.mail.items():
                if not envelopes.keys() <= self._boxes.keys():
                    raise PartyReply(sender, {}).malformed()
                for recipient, envelope in envelopes.items():
                    self._boxes[recipient][topic][sender] = envelope
        return {party: PartyReply(party, reply.clear) for party, reply in replies.items()}

    def broadcast(
        self, parties: Iterable[str], request: Align | PartyOperation, *topics: str
    ) -> dict[str, "PartyReply"]:
        return self.call(dict.fromkeys(parties, (request, topics)))

    @property
    def state(self) -> State:
        """Each party's weights, as it sealed them for itself."""
        return {f"party.{i}": self._boxes[p]["state"][p] for i, p in enumerate(self.roles.parties)}

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        for index, party in enumerate(self.roles.parties):
            self._boxes[party]["state"] = {party: state[f"party.{index}"]}


class PartyReply:
    """What a party said to the coordinator itself."""

    def __init__(self, party: str, arrays: dict[str, np.ndarray]) -> None:
        self._party, self.arrays = party, arrays

    def numbers(self, name: str, *shape: int) -> np.ndarray:
        found = self.arrays.get(name)
        if found is None or found.shape != shape or not np.isfinite(found).all():
            raise self.malformed()
        return found

    def malformed(self) -> RunError:
        return RunError(
            f"Site {quoted(self._party)} sent a malformed reply. Check that it runs the same "
            "version of fedmerit, then --resume."
        )


Span = tuple[int, int] | None


class ProtocolDriver:
    """
    Args:
        inputs: How many each party has.
        rows: Of training.
    """

    def __init__(
        self, router: Router, inputs: dict[str, int], rows: int, is_binary: bool, staleness: int
    ) -> None:
        self._router, self._roles, self._inputs = router, router.roles, inputs
        self._rows, self._is_binary, self._staleness = rows, is_binary, staleness

    def round(self, base: PartyOperation) -> None:
        """`base` holds the round's step, coalitions and treatment."""
        assert base.step is not None
        batches = -(-self._rows // base.step.batch_size)
        steps, length = batches * base.step.epochs, (self._staleness + 1) // 2 or 1
        spans = [
            None,
            *((start, min(start + length, steps)) for start in range(0, steps, length)),
            None,
        ]
        if self._roles.protocol == "paillier":
            self._paillier(base, spans)
        elif self._roles.protocol == "secureml":
            self._secureml(base, spans, batches)
        elif self._staleness:
            self._pipelined(base, spans)
        else:
            self._synchronous(base, spans)

    def _synchronous(self, base: PartyOperation, spans: list[Span]) -> None:
        for done, coming in pairwise(spans):
            self._router.call(self._passive_steps(base, done, coming))
            if coming:
                self._sum_masks(base, coming)
                self._router.call(self._active_step(base, coming))

    def _pipelined(self, base: PartyOperation, spans: list[Span]) -> None:
        """While the label holder works on one span, the others learn from the last and embed the next.

        An embedding thus misses at most two spans of updates, less one. The schedule is fixed, not a
        race, so that the result can be repeated.
        """
        padded = [None, *spans, None]
        for done, current, coming in zip(padded, padded[1:], padded[2:], strict=False):
            passive = self._passive_steps(base, done, coming) if done or coming else {}
            self._router.call(passive | (self._active_step(base, current) if current else {}))
            if coming:
                self._sum_masks(base, coming)

    def _passive_steps(self, base: PartyOperation, done: Span, coming: Span) -> dict[str, Any]:
        request = _request(base, "passive step", backward=done, forward=coming)
        return dict.fromkeys(self._roles.passive, (request, ["state", *["gradients"] * bool(done)]))

    def _active_step(self, base: PartyOperation, span: Span) -> dict[str, Any]:
        return {
            self._roles.label_holder: (
                _request(base, "active step", backward=span),
                ("state", "embeddings", "mask sum"),
            )
        }

    def _sum_masks(self, base: PartyOperation, span: Span) -> None:
        if self._roles.masked:
            self._router.broadcast(
                self._roles.passive[:1],
                _request(base, "sum masks", forward=span),
                "masks",
            )

    @cached_property
    def _key_holder(self) -> Any:
        from fedmerit.vertical.crypto.paillier import KeyHolder

        return KeyHolder()

    def _paillier(self, base: PartyOperation, spans: list[Span]) -> None:
        router, parties, key = (
            self._router,
            self._roles.parties,
            {"key": self._key_holder.public_key},
        )
        decrypted: dict[str, Any] = {party: {} for party in parties}
        for done, coming in pairwise(spans):
            router.call(
                {
                    party: (
                        _request(
                            base,
                            "update and encrypt",
                            backward=done,
                            forward=coming,
                            arrays=key | own,
                        ),
                        ("state", "masks"),
                    )
                    for party, own in decrypted.items()
                }
            )
            if coming:
                router.broadcast(
                    [self._roles.label_holder],
                    _request(base, "sum residuals", arrays=key),
                    "scores",
                )
                clear = router.broadcast(
                    parties,
                    _request(base, "encrypted gradient", backward=coming, arrays=key),
                    "residuals",
                )
                decrypted = {
                    party: self._decrypted(party, found, len(base.coalitions))
                    for party, found in clear.items()
                }

    def _decrypted(self, party: str, clear: PartyReply, coalitions: int) -> dict[str, Any]:
        from fedmerit.vertical.crypto.paillier import shape_as_bytes

        columns = self._inputs[party] + (party == self._roles.label_holder)
        masked = clear.arrays.get("masked")
        if (
            masked is None
            or masked.dtype != "u1"
            or masked.shape != shape_as_bytes(columns, coalitions)
        ):
            raise clear.malformed()
        return {"masked": self._key_holder.decrypt(masked)}

    def _secureml(self, base: PartyOperation, spans: list[Span], batches: int) -> None:
        for done, coming in pairwise(spans):
            request = _request(base, "update and share", backward=done, forward=coming)
            self._router.broadcast(self._roles.parties, request, "state", "gradients")
            if coming:
                rows = self._rows // batches + (coming[0] % batches < self._rows % batches)
                while not self._secureml_step(base, rows):
                    pass

    def _secureml_step(self, base: PartyOperation, rows: int) -> bool:
        """False if a server was restarted on the way. Its triples are then never used again."""
        servers, columns = self._roles.servers, sum(self._inputs.values()) + 1
        dealt = secret_sharing.deal(rows, columns, len(base.coalitions), self._is_binary)
        self._router.call(
            {
                s: (_request(base, "server step", arrays=own), ["shares"])
                for s, own in zip(servers, dealt, strict=True)
            }
        )
        for _ in range(secret_sharing.openings(self._is_binary)):
            clear = self._router.broadcast(servers, _request(base, "server step"), "opening")
            if any("restarted" in found.arrays for found in clear.values()):
                return False
        return True


def _request(base: PartyOperation, operation: str, **fields: Any) -> PartyOperation:
    return base.model_copy(update={"operation": operation, **fields})
