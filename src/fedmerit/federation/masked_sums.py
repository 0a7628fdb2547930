"""The totals of an ordinary study. Each site masks its part, so the coordinator reads only the total.

Sites stand on a ring in the order of their names. A total that a site misses cannot be read, and is
asked again under new masks. `secure_sum` is the stronger protocol, which also outlasts a dropout.
"""

import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedmerit.core.chunks import chunks
from fedmerit.core.errors import RunError
from fedmerit.federation.connection import Connection
from fedmerit.protocol import COORDINATOR, Ring, Routed, Sums
from fedmerit.queries import ExchangeKeys, Poll, Statistic

# On each side. To unmask one site's part, the analyst would need all its neighbours' help.
_NEIGHBOURS = 2
# Takes a site, the ring under which it masked, and its masked words.
Witness = Callable[[str, Ring, np.ndarray], None]


@dataclass(frozen=True)
class _Keys:
    """By site: what its neighbours and the lead sealed for it."""

    session: str
    greetings: dict[str, dict[str, np.ndarray]]
    blinds: dict[str, np.ndarray]


class MaskedSums:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.Lock()
        self._keys: dict[tuple[str, ...], _Keys] = {}

    def total(self, queries: Mapping[str, Statistic], witness: Witness | None = None) -> np.ndarray:
        """Over the sites that are left."""
        sites = tuple(sorted(queries.keys() - self._connection.lost))
        with self._lock:
            keys = self._keys.get(sites) or self._keys.setdefault(sites, self._exchange_keys(sites))
        first, nonce = queries[sites[0]], uuid.uuid4().hex
        total: np.ndarray = np.zeros(1, np.uint64)
        for part in chunks(len(sites), 16 * int(np.prod(first.shape))):
            rings = {
                site: Ring.model_construct(
                    session=keys.session,
                    nonce=nonce,
                    sites=len(sites),
                    neighbours=keys.greetings[site],
                    lead=sites[0],
                    blind=keys.blinds.get(site) if isinstance(first, Poll) else None,
                )
                for site in sites[part]
            }
            masked = {
                site: queries[site].model_copy(update={"ring": ring})
                for site, ring in rings.items()
            }
            for site, reply in self._connection.ask(masked, Sums).items():
                total = total + reply.sums
                if witness:
                    witness(site, rings[site], reply.sums)
        found = first.read(total, len(sites))
        if sites != (COORDINATOR,):
            self._connection.keep_total(first, found)
        if not first.is_plausible(found):
            raise RunError(
                f"The sites' {first.name} add up to something that no rows could give. Check that all run "
                "the same version of fedmerit, then --resume."
            )
        return found

    def _exchange_keys(self, sites: Sequence[str]) -> _Keys:
        session, lead, others = uuid.uuid4().hex, sites[0], sites[1:]
        if not others:
            return _Keys(session, {lead: {}}, {})
        steps = [*range(-_NEIGHBOURS, 0), *range(1, _NEIGHBOURS + 1)]
        near = {
            s: sorted({sites[(i + step) % len(sites)] for step in steps} - {s})
            for i, s in enumerate(sites)
        }
        asked = {
            s: ExchangeKeys(session=session, sites=tuple(sorted({*near[s], lead} - {s})))
            for s in sites
        }
        sent = {
            site: reply.mail["keys"] for site, reply in self._connection.ask(asked, Routed).items()
        }
        blinding = ExchangeKeys(
            session=session, greetings={site: sent[site][lead] for site in others}
        )
        blinds = self._connection.ask({lead: blinding}, Routed)[lead].mail["keys"]
        return _Keys(
            session,
            {site: {other: sent[other][site] for other in near[site]} for site in sites},
            blinds,
        )
