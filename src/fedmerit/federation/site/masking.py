"""A site's part in totals of which the analyst reads no addend.

In an ordinary study it shares a pad with each of its neighbours on a ring, and a total takes one
exchange. Under secure aggregation it follows Bonawitz et al. 2017, which also outlasts a dropout.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from pydantic import BaseModel, ConfigDict

from fedmerit.core.errors import RunError, quoted
from fedmerit.core.files import write_atomically
from fedmerit.federation import masks
from fedmerit.federation.crypto import Channel, seal, unseal
from fedmerit.federation.masks import (
    MOST_SITES,
    SECRET_BYTES,
    SHARE_BYTES,
    Identity,
    add_pad,
    derived,
    expand,
    new_secret,
    pair_masks,
    split_secret,
)
from fedmerit.federation.messages import Ring, Routed

# The least factor of a poll, in bits. Below it, the sites' parts would show in the last digits.
_LEAST_FACTOR = 8
# From the number of sites: the site's words and, if it trained, its update.
Compute = Callable[[int], tuple[np.ndarray, np.ndarray | None]]


@dataclass(frozen=True)
class RingMasks:
    """All keys follow from the site's lasting secret, so it keeps nothing that a restart could lose."""

    name: str
    post: Channel
    secret: bytes = field(repr=False)

    def greetings(self, session: str, sites: Iterable[str]) -> dict[str, np.ndarray]:
        """Its public key. The seal says who sent it, so that the analyst cannot pose as a neighbour."""
        public = Identity(self._own("key", session)).public
        return {to: _array(self.post.seal(to, f"key {session}", public)) for to in sites}

    def blinds(self, session: str, greetings: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """As the lead: a key for all sites, and not for the analyst."""
        public, found = Identity(self._own("key", session)).public, {}
        for site, sealed in greetings.items():
            key = self._shared(session, site, sealed)
            inner = seal(key.hex(), "blind", self._own("blind", session))
            found[site] = _array(self.post.seal(site, f"blind {session}", public + inner))
        return found

    def pads(self, ring: Ring, count: int) -> dict[str, np.ndarray]:
        return {
            site: expand(derived(self._shared(ring.session, site, sealed), ring.nonce), count)
            for site, sealed in ring.neighbours.items()
        }

    def masked(self, words: np.ndarray, ring: Ring) -> np.ndarray:
        for site, pad in self.pads(ring, len(words)).items():
            add_pad(words, pad, self.name, site)
        return words

    def blinded(self, parts: np.ndarray, needed: int, ring: Ring) -> np.ndarray:
        """Words whose total is positive where the sites' whole `parts` reach what is `needed`.

        All multiply by the same secret factor, whose size is itself secret. So only the sign tells.
        """
        draws = expand(derived(self._blind(ring), ring.nonce), 2 * len(parts)) / 2.0**64
        sizes, shifts = draws.reshape(2, -1)
        most = 61 - (ring.sites * needed).bit_length()
        factors = (2 ** (_LEAST_FACTOR + sizes * (most - _LEAST_FACTOR))).astype(np.int64)
        words = 2 * factors * parts.astype(np.int64)
        if ring.lead == self.name:
            words += ((2 * shifts - 1) * (factors - 1)).astype(np.int64)
            words -= factors * (2 * needed - 1)
        return words.view(np.uint64)

    def _blind(self, ring: Ring) -> bytes:
        if ring.lead == self.name:
            return self._own("blind", ring.session)
        content = self._opened(ring.lead, f"blind {ring.session}", ring.blind)
        key = _agreed(self._own("key", ring.session), content[:SECRET_BYTES])
        return unseal(key.hex(), "blind", content[SECRET_BYTES:]) or self._refuse(ring.lead)

    def _own(self, purpose: str, session: str) -> bytes:
        return derived(self.secret, f"{purpose} {session} {self.name}")

    def _shared(self, session: str, site: str, sealed: np.ndarray) -> bytes:
        return _agreed(self._own("key", session), self._opened(site, f"key {session}", sealed))

    def _opened(self, site: str, purpose: str, sealed: np.ndarray | None) -> bytes:
        if sealed is None or site == self.name:
            self._refuse(site)
        return self.post.open(site, purpose, sealed.tobytes()) or self._refuse(site)

    def _refuse(self, site: str) -> NoReturn:
        raise RunError(
            f"Site {quoted(self.name)} got a key that is not from site {quoted(site)}. Check that both "
            "have kits from one provisioning."
        )


class _Secrets(BaseModel):
    """Of one sum. `shares` are those that the site dealt, and `held` those that it was dealt."""

    model_config = ConfigDict(
        ser_json_bytes="hex", val_json_bytes="hex", hide_input_in_errors=True, defer_build=True
    )
    channel: bytes = b""
    update: bytes = b""
    sum: str | None = None
    needed: int = 0
    keys: dict[str, bytes] = {}
    own: bytes = b""
    pair: bytes = b""
    shares: dict[str, bytes] = {}
    masked: bytes | None = None
    held: dict[str, bytes] = {}
    survivors: list[str] | None = None


class Masking:
    """The stages of a secure sum. Asked the same again, a site says the same.

    A real site saves its secrets in a file of its own before it replies. That lets it finish a sum
    after the link was reopened, and refuse to help unmask one sum in two ways.
    """

    def __init__(self, name: str, post: Channel, file: Path | None) -> None:
        self._name, self._post, self._file = name, post, file
        saved = file.read_bytes() if file and file.exists() else "{}"
        self._kept = _Secrets.model_validate_json(saved)

    @property
    def last_update(self) -> np.ndarray:
        return np.frombuffer(self._kept.update)

    def greet(self) -> Routed:
        self._kept = _Secrets(channel=new_secret())
        return self._reply(clear={"key": _array(Identity(self._kept.channel).public)})

    def share(self, name: str, keys: Mapping[str, np.ndarray], absent: int) -> Routed:
        kept, sites = self._kept, sorted(keys)
        needed = masks.threshold(len(sites) + absent)
        if not kept.channel:
            self._refuse()
        if self._name not in sites or len(sites) < needed:
            self._refuse(f"a sum of under {needed} sites")
        if kept.sum != name:
            kept = _Secrets(channel=kept.channel, update=kept.update, sum=name, needed=needed)
            kept.keys = {site: key.tobytes() for site, key in keys.items()}
            kept.own, kept.pair = new_secret(), new_secret()
            both = (split_secret(one, len(sites), needed) for one in (kept.own, kept.pair))
            kept.shares = {site: own + pair for site, own, pair in zip(sites, *both, strict=True)}
            self._kept = kept
        public, envelopes = Identity(kept.pair).public, {}
        for site, shares in kept.shares.items():
            # The inner seal keeps shares from whoever provisioned; the outer says who sent them.
            inner = seal(self._channel(site), f"{name} {self._name}", public + shares)
            envelopes[site] = _array(self._post.seal(site, "shares", inner))
        return self._reply(mail={"shares": envelopes}, clear={"key": _array(public)})

    def mask(self, name: str, mail: Mapping[str, np.ndarray], compute: Compute | None) -> Routed:
        kept = self._kept
        if kept.sum != name or compute is None:
            self._refuse()
        if kept.masked is None:
            held = {site: self._open(site, sealed) for site, sealed in mail.items()}
            if self._name not in held or len(held) < kept.needed:
                self._refuse("a sum of too few sites")
            words, update = compute(len(held))
            others = {site: own[:SECRET_BYTES] for site, own in held.items() if site != self._name}
            pairs = pair_masks(self._name, Identity(kept.pair), others, len(words))
            kept.masked = (words + pairs + expand(kept.own, len(words))).tobytes()
            kept.held = {site: own[SECRET_BYTES:] for site, own in held.items()}
            if update is not None:
                kept.update = update.tobytes()
        return self._reply(clear={"masked": np.frombuffer(kept.masked, np.uint64)})

    def unmask(self, name: str, survivors: Iterable[str]) -> Routed:
        """For each site, a share of its own mask if it sent its addend, and otherwise of its pair masks."""
        kept, named = self._kept, sorted(set(survivors))
        if kept.sum != name or kept.masked is None:
            self._refuse()
        enough = len(named) >= kept.needed and set(named) <= kept.held.keys()
        if not enough or kept.survivors not in (None, named):
            self._refuse("to unmask too few sites, or one sum in two ways")
        kept.survivors = named
        shares = b"".join(
            both[:SHARE_BYTES] if site in named else both[SHARE_BYTES:]
            for site, both in sorted(kept.held.items())
        )
        return self._reply(clear={"shares": _array(shares).reshape(-1, SHARE_BYTES)})

    def _reply(self, **fields: Any) -> Routed:
        if self._file:
            write_atomically(self._file, self._kept.model_dump_json().encode())
        return Routed(**fields)

    def _open(self, site: str, envelope: np.ndarray) -> bytes:
        inner = site in self._kept.keys and self._post.open(site, "shares", envelope.tobytes())
        content = inner and unseal(self._channel(site), f"{self._kept.sum} {site}", inner)
        if not content or len(content) != SECRET_BYTES + 2 * SHARE_BYTES:
            self._refuse(f"shares that are not from site {quoted(site)}")
        return content

    def _channel(self, site: str) -> str:
        return _agreed(self._kept.channel, self._kept.keys[site]).hex()

    def _refuse(self, what: str = "a step of a sum that it did not start") -> NoReturn:
        raise RunError(
            f"Site {quoted(self._name)} refuses {what}. Nothing was unmasked; try --resume."
        )


@lru_cache(MOST_SITES * (MOST_SITES + 5))
def _agreed(secret: bytes, public: bytes) -> bytes:
    """There is room for each pair of simulated sites in a secure sum, and for their ring."""
    return Identity(secret).agree(public)


def _array(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8)
