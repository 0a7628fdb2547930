"""A site's part in a secure sum (Bonawitz et al. 2017)."""

import json
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fedmerit.core.errors import RunError, quoted
from fedmerit.core.files import write_atomically
from fedmerit.crypto import masks
from fedmerit.crypto.channels import Channel
from fedmerit.crypto.envelopes import seal, unseal
from fedmerit.crypto.masks import SECRET_BYTES, SHARE_BYTES, Identity
from fedmerit.protocol import Routed
from fedmerit.protocol.secure_sums import Stage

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


def _array(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8)
