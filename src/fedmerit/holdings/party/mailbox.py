"""Named arrays in sealed envelopes, which the coordinator carries from party to party."""

from collections.abc import Iterable, Mapping

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from fedmerit.core.errors import RunError, quoted
from fedmerit.crypto.channels import Channel
from fedmerit.protocol import Mail, Routed

Arrays = dict[str, np.ndarray]


class Mailbox:
    def __init__(self, name: str, channel: Channel, mail: Mail) -> None:
        self._name, self._channel, self._mail = name, channel, mail
        self._sent: Mail = {}

    def senders(self, topic: str) -> list[str]:
        return sorted(self._mail.get(topic, ()))

    def read(self, topic: str, sender: str | None = None) -> Arrays:
        """By default, what this party wrote to itself."""
        sender = sender or self._name
        envelope = self._mail.get(topic, {}).get(sender)
        content = (
            None if envelope is None else self._channel.open(sender, topic, envelope.tobytes())
        )
        try:
            return safetensors.numpy.load(content or b"")
        except SafetensorError:
            raise self.malformed(sender) from None

    def array(self, topic: str, sender: str, name: str, shape: tuple[int, ...]) -> np.ndarray:
        found = self.read(topic, sender).get(name)
        if found is None or found.shape != shape or not np.isfinite(found).all():
            raise self.malformed(sender)
        return found

    def write(
        self, topic: str, recipients: Iterable[str], arrays: Mapping[str, np.ndarray]
    ) -> None:
        content = safetensors.numpy.save({n: np.ascontiguousarray(a) for n, a in arrays.items()})
        for party in recipients:
            sealed = self._channel.seal(party, topic, content)
            self._sent.setdefault(topic, {})[party] = np.frombuffer(sealed, np.uint8)

    def reply(self, clear: Arrays | None) -> Routed:
        return Routed(mail=self._sent, clear=clear or {})

    def malformed(self, sender: str) -> RunError:
        return RunError(
            f"Site {quoted(self._name)} got a malformed message from site {quoted(sender)}. Check that "
            "both run the same fedmerit, with the kits that the run started with."
        )
