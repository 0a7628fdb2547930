"""The order of operations in a round, for each protocol."""

from functools import cached_property
from itertools import pairwise
from typing import Any

from fedmerit.crypto import secret_sharing
from fedmerit.queries import PartyOperation
from fedmerit.training.vertical.router import PartyReply, Router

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
        from fedmerit.crypto.paillier import KeyHolder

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
        from fedmerit.crypto.paillier import shape_as_bytes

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
