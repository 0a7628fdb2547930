"""The coordinator's part in a secure sum (Bonawitz et al. 2017): it learns the total, and no addend."""

import uuid
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from fedmerit.core.errors import RunError, SitesLostError, listed, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.crypto import masks
from fedmerit.federation.connection import Connection
from fedmerit.protocol import Routed
from fedmerit.queries import Addend, Query, Sum

Reply = TypeVar("Reply", bound=Frozen)


class SecureSum:
    """A site that drops out is left behind within the sum. Summing again without it would reveal its part."""

    def __init__(
        self, federation: Connection, goes_on: bool, status: Callable[[str], None]
    ) -> None:
        self._federation, self._goes_on, self._status = federation, goes_on, status
        self._keys: dict[str, np.ndarray] = {}

    @property
    def everyone(self) -> int:
        return len({*self._federation.sites, *self._federation.lost})

    @property
    def threshold(self) -> int:
        """Of the whole study: one of the sites that are left could shrink, sum by sum, to three."""
        return masks.threshold(self.everyone)

    def total(self, addends: Mapping[str, Addend]) -> tuple[np.ndarray, list[str]]:
        """The sum modulo 2**64, and the sites that are in it."""
        if not self._keys:
            greeted = self.ask(dict.fromkeys(self._federation.sites, Sum(stage="greet")), Routed)
            self._keys = {
                site: _clear(site, reply, "key", (32,), np.uint8) for site, reply in greeted.items()
            }
        name, sites = uuid.uuid4().hex, sorted(addends.keys() - self._federation.lost)
        needed = self.threshold

        def stage(requests: Mapping[str, Sum]) -> dict[str, Routed]:
            replies = self.ask(requests, Routed) if len(requests) >= needed else {}
            if len(replies) < needed:
                raise RunError(
                    f"A secure sum needs {needed} sites, and without {listed(sorted(self._federation.lost))} "
                    "too few are left. Nothing was unmasked. Bring them back, then --resume."
                )
            return replies

        keys = {site: self._keys[site] for site in sites}
        opening = Sum(stage="share", id=name, keys=keys, absent=self.everyone - len(sites))
        shared = stage(dict.fromkeys(sites, opening))
        publics = {
            site: _clear(site, reply, "key", (32,), np.uint8).tobytes()
            for site, reply in shared.items()
        }
        for site in (
            s for s, reply in shared.items() if reply.mail.get("shares", {}).keys() != set(sites)
        ):
            raise _malformed(site)
        inboxes = {
            site: {"shares": {s: reply.mail["shares"][site] for s, reply in shared.items()}}
            for site in shared
        }
        masked = stage(
            {
                s: Sum(stage="mask", id=name, mail=mail, addend=addends[s])
                for s, mail in inboxes.items()
            }
        )
        size = int(np.median([len(reply.clear.get("masked", ())) for reply in masked.values()]))
        total = np.sum(
            [_clear(site, reply, "masked", (size,), np.uint64) for site, reply in masked.items()],
            axis=0,
        )
        helpers = stage(
            dict.fromkeys(masked, Sum(stage="unmask", id=name, survivors=tuple(masked)))
        )
        shares = {
            1 + sites.index(site): _clear(
                site, reply, "shares", (len(shared), masks.SHARE_BYTES), np.uint8
            )
            for site, reply in list(helpers.items())[:needed]
        }
        for index, site in enumerate(sorted(shared)):
            secret = masks.join_secret(
                {place: own[index].tobytes() for place, own in shares.items()}
            )
            if site in masked:
                total -= masks.expand(secret, size)
            else:
                total += masks.pair_masks(
                    site, masks.Identity(secret), {s: publics[s] for s in masked}, size
                )
        return total, list(masked)

    def ask(self, requests: Mapping[str, Query], expected: type[Reply]) -> dict[str, Reply]:
        while True:
            try:
                return self._federation.ask(requests, expected)
            except SitesLostError as error:
                if not self._goes_on:
                    raise
                self._status(f"Going on without site {listed(error.sites)}.")
                self._federation.go_on_without(error.sites)


def _clear(site: str, reply: Routed, name: str, shape: tuple[int, ...], kind: type) -> np.ndarray:
    found = reply.clear.get(name)
    if found is None or found.shape != shape or found.dtype != kind:
        raise _malformed(site)
    return found


def _malformed(site: str) -> RunError:
    return RunError(
        f"Site {quoted(site)} sent a malformed part of a secure sum. Check that it runs the same version "
        "of fedmerit, then --resume."
    )
