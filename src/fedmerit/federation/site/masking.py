"""A site's masks for the totals of an ordinary study. Each total takes one exchange.

A site shares a pad with each of its neighbours on a ring, which one adds and the other subtracts. All
keys follow from its lasting secret, so it keeps nothing that a restart could lose.

A site's part in a secure sum (Bonawitz et al. 2017).
"""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from fedmerit.core.errors import RunError, quoted
from fedmerit.core.files import write_atomically
from fedmerit.federation.crypto import masks
from fedmerit.federation.crypto.envelopes import Channel, seal, unseal
from fedmerit.federation.crypto.masks import SECRET_BYTES, SHARE_BYTES, Identity, derived, expand
from fedmerit.federation.messages import Ring, Routed, Stage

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


# From the number of sites: the site's words and, if it trained, its update.
Compute = Callable[[int], tuple[np.ndarray, np.ndarray | None]]


class Masking:
    """The secrets of the sum under way. A real site keeps them in a file of its own.

    That lets it finish a sum after the link was reopened, and refuse to help unmask one sum in two ways.
    """

    def __init__(self, name: str, post: Channel, file: Path | None) -> None:
        self._name, self._post, self._file = name, post, file
        self._kept: dict[str, Any] = json.loads(file.read_bytes()) if file and file.exists() else {}

    @property
    def last_update(self) -> np.ndarray:
        return np.frombuffer(bytes.fromhex(self._kept.get("update", "")))

    def answer(self, request: Stage, compute: Compute | None) -> Routed:
        """Asked the same again, it says the same."""
        stage, kept = request.stage, self._kept
        if stage == "greet":
            self._kept = {"channel": masks.new_secret().hex()}
            reply = Routed(
                mail={},
                clear={"key": _array(Identity(bytes.fromhex(self._kept["channel"])).public)},
            )
        elif stage == "share" and "channel" in kept:
            reply = self._share(request)
        elif stage == "mask" and kept.get("sum") == request.id and compute:
            reply = self._mask(request, compute)
        elif stage == "unmask" and kept.get("sum") == request.id and "masked" in kept:
            reply = self._unmask(request.survivors)
        else:
            raise self._refusal("a step of a sum that it did not start")
        if self._file:
            write_atomically(self._file, json.dumps(self._kept).encode())
        return reply

    def _share(self, request: Stage) -> Routed:
        kept, sites = self._kept, sorted(request.keys)
        needed = masks.threshold(len(sites) + request.absent)
        if self._name not in sites or len(sites) < needed:
            raise self._refusal(f"a sum of under {needed} sites")
        if kept.get("sum") != request.id:
            own, pair = masks.new_secret(), masks.new_secret()
            shares = (masks.split_secret(s, len(sites), needed) for s in (own, pair))
            self._kept = kept = {
                **{name: kept[name] for name in ("channel", "update") if name in kept},
                "sum": request.id,
                "needed": needed,
                "keys": {site: key.tobytes().hex() for site, key in request.keys.items()},
                "own": own.hex(),
                "pair": pair.hex(),
                "shares": {
                    site: (one + other).hex()
                    for site, one, other in zip(sites, *shares, strict=True)
                },
            }
        public, envelopes = Identity(bytes.fromhex(kept["pair"])).public, {}
        for site, shares in kept["shares"].items():
            # The inner seal keeps shares from whoever provisioned; the outer says who sent them.
            inner = seal(
                self._channel(site), f"{request.id} {self._name}", public + bytes.fromhex(shares)
            )
            envelopes[site] = _array(self._post.seal(site, "shares", inner))
        return Routed(mail={"shares": envelopes}, clear={"key": _array(public)})

    def _mask(self, request: Stage, compute: Compute) -> Routed:
        kept = self._kept
        if "masked" not in kept:
            held = {
                site: self._open(site, sealed, request.id)
                for site, sealed in request.mail.get("shares", {}).items()
            }
            if self._name not in held or len(held) < kept["needed"]:
                raise self._refusal("a sum of too few sites")
            words, update = compute(len(held))
            others = {
                site: content[:SECRET_BYTES] for site, content in held.items() if site != self._name
            }
            pairs = masks.pair_masks(
                self._name, Identity(bytes.fromhex(kept["pair"])), others, len(words)
            )
            kept["masked"] = (
                (words + pairs + masks.expand(bytes.fromhex(kept["own"]), len(words)))
                .tobytes()
                .hex()
            )
            kept["held"] = {site: content[SECRET_BYTES:].hex() for site, content in held.items()}
            if update is not None:
                kept["update"] = update.tobytes().hex()
        return Routed(
            mail={}, clear={"masked": np.frombuffer(bytes.fromhex(kept["masked"]), np.uint64)}
        )

    def _unmask(self, survivors: tuple[str, ...]) -> Routed:
        """For each site, a share of its own mask if it sent its addend, and otherwise of its pair masks."""
        kept, named = self._kept, sorted(set(survivors))
        enough = len(named) >= kept["needed"] and set(named) <= kept["held"].keys()
        if not enough or kept.setdefault("survivors", named) != named:
            raise self._refusal("to unmask too few sites, or one sum in two ways")
        shares = [
            bytes.fromhex(both)[:SHARE_BYTES]
            if site in named
            else bytes.fromhex(both)[SHARE_BYTES:]
            for site, both in sorted(kept["held"].items())
        ]
        return Routed(mail={}, clear={"shares": _array(b"".join(shares)).reshape(-1, SHARE_BYTES)})

    def _open(self, site: str, envelope: np.ndarray, name: str) -> bytes:
        inner = (
            self._post.open(site, "shares", envelope.tobytes())
            if site in self._kept["keys"]
            else None
        )
        content = inner and unseal(self._channel(site), f"{name} {site}", inner)
        if not content or len(content) != SECRET_BYTES + 2 * SHARE_BYTES:
            raise self._refusal(f"shares that are not from site {quoted(site)}")
        return content

    def _channel(self, site: str) -> str:
        return _channel_key(self._kept["channel"], self._kept["keys"][site])

    def _refusal(self, what: str) -> RunError:
        return RunError(
            f"Site {quoted(self._name)} refuses {what}. Nothing was unmasked; try --resume."
        )


@lru_cache(masks.MOST_SITES**2)
def _channel_key(own: str, other: str) -> str:
    return Identity(bytes.fromhex(own)).agree(bytes.fromhex(other)).hex()
