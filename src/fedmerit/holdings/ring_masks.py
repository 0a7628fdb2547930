"""A site's masks for the totals of an ordinary study. Each total takes one exchange.

A site shares a pad with each of its neighbours on a ring, which one adds and the other subtracts. All
keys follow from its lasting secret, so it keeps nothing that a restart could lose.
"""

from collections.abc import Iterable, Mapping
from typing import NoReturn

import numpy as np

from fedmerit.core.errors import RunError, quoted
from fedmerit.crypto.channels import Channel
from fedmerit.crypto.envelopes import seal, unseal
from fedmerit.crypto.masks import SECRET_BYTES, Identity, derived, expand
from fedmerit.protocol import Ring

# The least factor of a poll, in bits. Below it, the sites' parts would show in the last digits.
_LEAST_FACTOR = 8


class RingMasks:
    def __init__(self, name: str, post: Channel, secret: bytes) -> None:
        self._name, self._post, self._secret = name, post, secret
        self._identities: dict[str, Identity] = {}
        self._keys: dict[tuple[str, str, bytes], bytes] = {}

    def greetings(self, session: str, sites: Iterable[str]) -> dict[str, np.ndarray]:
        """Its public key. The seal says who sent it, so that the analyst cannot pose as a neighbour."""
        public = self._identity(session).public
        return {to: _array(self._post.seal(to, f"key {session}", public)) for to in sites}

    def blinds(self, session: str, greetings: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """As the lead: a key for all sites, and not for the analyst."""
        public, blind, found = self._identity(session).public, self._own_blind(session), {}
        for site, sealed in greetings.items():
            inner = seal(self._agreed(session, site, sealed).hex(), "blind", blind)
            found[site] = _array(self._post.seal(site, f"blind {session}", public + inner))
        return found

    def pads(self, ring: Ring, count: int) -> dict[str, np.ndarray]:
        return {
            site: expand(derived(self._agreed(ring.session, site, sealed), ring.nonce), count)
            for site, sealed in ring.neighbours.items()
        }

    def masked(self, words: np.ndarray, ring: Ring) -> np.ndarray:
        for site, pad in self.pads(ring, len(words)).items():
            (np.add if self._name < site else np.subtract)(words, pad, out=words)
        return words

    def blinded(self, parts: np.ndarray, needed: int, ring: Ring) -> np.ndarray:
        """Words whose total is positive where the sites' whole `parts` reach what is `needed`.

        All multiply by the same secret factor, whose size is itself secret. So only the sign tells.
        """
        draws = (
            expand(derived(self._blind(ring), ring.nonce), 2 * len(parts)).reshape(2, -1) / 2.0**64
        )
        most = 61 - (ring.sites * needed).bit_length()
        factors = (2 ** (_LEAST_FACTOR + draws[0] * (most - _LEAST_FACTOR))).astype(np.int64)
        words = 2 * factors * parts.astype(np.int64)
        if ring.lead == self._name:
            words += ((2 * draws[1] - 1) * (factors - 1)).astype(np.int64) - factors * (
                2 * needed - 1
            )
        return words.view(np.uint64)

    def _blind(self, ring: Ring) -> bytes:
        if ring.lead == self._name:
            return self._own_blind(ring.session)
        if (key := (ring.session, "", b"")) not in self._keys:
            content = self._opened(ring.lead, f"blind {ring.session}", ring.blind)
            shared = self._identity(ring.session).agree(content[:SECRET_BYTES])
            self._keys[key] = unseal(shared.hex(), "blind", content[SECRET_BYTES:]) or self._refuse(
                ring.lead
            )
        return self._keys[key]

    def _own_blind(self, session: str) -> bytes:
        return derived(self._secret, f"blind {session} {self._name}")

    def _identity(self, session: str) -> Identity:
        if session not in self._identities:
            self._identities[session] = Identity(
                derived(self._secret, f"key {session} {self._name}")
            )
        return self._identities[session]

    def _agreed(self, session: str, site: str, sealed: np.ndarray) -> bytes:
        if (key := (session, site, sealed.tobytes())) not in self._keys:
            self._keys[key] = self._identity(session).agree(
                self._opened(site, f"key {session}", sealed)
            )
        return self._keys[key]

    def _opened(self, site: str, purpose: str, sealed: np.ndarray | None) -> bytes:
        if sealed is None or site == self._name:
            self._refuse(site)
        return self._post.open(site, purpose, sealed.tobytes()) or self._refuse(site)

    def _refuse(self, site: str) -> NoReturn:
        raise RunError(
            f"Site {quoted(self._name)} got a key that is not from site {quoted(site)}. Check that both "
            "have kits from one provisioning."
        )


def _array(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8)
