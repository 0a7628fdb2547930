"""The sites as the coordinator sees them: one by one, or only in total.

For a total, the sites stand on a ring in the order of their names, and each masks its part. A total that
a site misses cannot be read, and is asked again under new masks. `secure_aggregation` is the stronger
protocol, which also outlasts a dropout.
"""

import pickle
import threading
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from fedmerit.core.errors import RunError
from fedmerit.core.limits import chunks
from fedmerit.data.agreeing.summaries import Profile
from fedmerit.federation.coordinator.connection import Connection, KeptReplies
from fedmerit.federation.coordinator.lock_step import exchanged, in_lock_step, is_in_lock_step
from fedmerit.federation.coordinator.secure_aggregation import Totals
from fedmerit.federation.disclosure import Rule
from fedmerit.federation.engines import Engine
from fedmerit.federation.messages import ALL_SITES, COORDINATOR, Among, Ring, Routed, Sums
from fedmerit.federation.queries.masking import ExchangeKeys
from fedmerit.federation.queries.reading import Describe
from fedmerit.federation.query import Poll, Query, Statistic

# On each side. To unmask one site's part, the analyst would need all its neighbours' help.
_NEIGHBOURS = 2
# Takes a site, the ring under which it masked, and its masked words.
Witness = Callable[[str, Ring, np.ndarray], None]
Asked = TypeVar("Asked", bound=Query)


class MaskedSums:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.Lock()
        self._rings: dict[tuple[str, ...], dict[str, Ring]] = {}

    def total(self, queries: Mapping[str, Statistic], witness: Witness | None = None) -> np.ndarray:
        """Over the sites that are left. The `witness` sees nothing where the engine does the adding."""
        sites = tuple(sorted(queries.keys() - self._connection.lost))
        first, total = queries[sites[0]], self._connection.summed({s: queries[s] for s in sites})
        if total is None:
            total = self._added(sites, queries, witness)
        found = first.read(total, len(sites))
        if sites != (COORDINATOR,):
            self._connection.keep_total(first, found)
        if not first.is_plausible(found):
            raise RunError(
                f"The sites' {first.name} add up to something that no rows could give. Check that all run "
                "the same version of fedmerit, then --resume."
            )
        return found

    def _added(
        self, sites: tuple[str, ...], queries: Mapping[str, Statistic], witness: Witness | None
    ) -> np.ndarray:
        self._agree_keys(sites)
        first, total = queries[sites[0]], np.zeros(1, np.uint64)
        fresh = {"nonce": uuid.uuid4().hex} | ({} if isinstance(first, Poll) else {"blind": None})
        for part in chunks(len(sites), 16 * int(np.prod(first.shape))):
            rings = {s: self._rings[sites][s].model_copy(update=fresh) for s in sites[part]}
            masked = {s: queries[s].model_copy(update={"ring": own}) for s, own in rings.items()}
            for site, reply in self._connection.ask(masked, Sums).items():
                total = total + reply.sums
                if witness:
                    witness(site, rings[site], reply.sums)
        return total

    def _agree_keys(self, sites: tuple[str, ...]) -> None:
        """Once for each set of sites, before their first total."""
        distant = self._connection.distant
        # Whoever holds the lock needs an exchange, which waits for this piece of work too.
        while distant and is_in_lock_step() and self._lock.locked():
            exchanged(distant, [])
        with self._lock:
            if sites not in self._rings:
                self._rings[sites] = self._exchange_keys(sites)

    def _exchange_keys(self, sites: Sequence[str]) -> dict[str, Ring]:
        """Each site's ring, which still lacks a nonce."""
        session, lead, others = uuid.uuid4().hex, sites[0], sites[1:]
        ring = partial(Ring, session=session, nonce="", sites=len(sites), lead=lead)
        if not others:
            return {lead: ring(neighbours={})}

        def sealed(asked: Mapping[str, ExchangeKeys]) -> dict[str, dict[str, np.ndarray]]:
            return {s: own.mail["keys"] for s, own in self._connection.ask(asked, Routed).items()}

        near, asked, steps = {}, {}, range(-_NEIGHBOURS, _NEIGHBOURS + 1)
        for place, site in enumerate(sites):
            near[site] = sorted({sites[(place + step) % len(sites)] for step in steps} - {site})
            greeted = tuple(sorted({*near[site], lead} - {site}))
            asked[site] = ExchangeKeys(session=session, sites=greeted)
        sent = sealed(asked)
        greetings = {site: sent[site][lead] for site in others}
        blinds = sealed({lead: ExchangeKeys(session=session, greetings=greetings)})[lead]
        return {
            site: ring(neighbours={s: sent[s][site] for s in near[site]}, blind=blinds.get(site))
            for site in sites
        }


@dataclass(frozen=True)
class Verdict:
    """For each count of a poll: whether all sites together have `anyone`, and `enough` people."""

    anyone: np.ndarray
    enough: np.ndarray

    @property
    def few(self) -> np.ndarray:
        return self.anyone & ~self.enough


class Federation(Connection):
    """
    Attributes:
        matched: In a vertical study, the people to whom each party keeps its summaries.
        totals: Set under --secure-aggregation.
        rule: The strictest of the study's and the sites' own.
    """

    def __init__(
        self, engine: Engine, validator: Engine | None = None, kept: KeptReplies | None = None
    ) -> None:
        super().__init__(engine, validator, kept)
        self.matched: dict[str, Among] = {}
        self.totals: Totals | None = None
        self.masked, self.rule = MaskedSums(self), Rule()

    def among(self, sites: Collection[str]) -> "Federation":
        """The same federation, with only these as its sites."""
        part = copy(self)
        part.sites = tuple(sorted(sites))
        return part

    def public_view(self) -> "Federation":
        """With the coordinator's own file as its only site."""
        part = self.among([COORDINATOR])
        part.has_validator, part.totals, part.budget, part.rule = False, None, None, Rule()
        return part

    def described(self, queries: Mapping[str, Describe]) -> dict[str, Profile]:
        profiles = self.ask(queries, Profile)
        self.rule = Rule(max([self.rule.least, *(own.min_count for own in profiles.values())]))
        return profiles

    def to_all(self, query: Asked) -> dict[str, Asked]:
        if self.matched and "among" in type(query).model_fields:
            return {s: query.model_copy(update={"among": self.matched.get(s)}) for s in self.sites}
        return dict.fromkeys(self.sites, query)

    def sums(self, queries: Mapping[str, Statistic]) -> dict[str, np.ndarray]:
        """Each site's own or, under secure aggregation, only their total, as `ALL_SITES`."""
        if self.totals is not None and COORDINATOR not in queries:
            return {ALL_SITES: self.totals.sums(queries)}
        return {site: reply.sums for site, reply in self.ask(queries, Sums).items()}

    def total(self, asked: Statistic | Mapping[str, Statistic]) -> np.ndarray:
        """Over all sites, or over those that get a query. No site's own part is seen."""
        queries = self.to_all(asked) if isinstance(asked, Statistic) else asked
        if self.totals is not None and COORDINATOR not in queries:
            return self.totals.sums(queries)
        return self.masked.total(queries)

    def poll(self, asked: Poll | Mapping[str, Poll]) -> Verdict:
        """The same poll of the same rows is asked only once."""
        if not isinstance(asked, Poll) or self.matched:
            queries = self.to_all(asked) if isinstance(asked, Poll) else asked
            return Verdict(*self.masked.total(queries))
        key = asked.name, pickle.dumps(asked.model_dump()), self.sites, len(self.lost)
        if key not in self._polled:
            self._polled[key] = self.masked.total(self.to_all(asked))
        return Verdict(*self._polled[key].copy())

    @property
    def shares_exchanges(self) -> bool:
        """Secure sums and the privacy account follow the order of the requests, one at a time."""
        return self.distant is not None and self.budget is None and self.totals is None

    def together(self, *works: Callable[[], Any]) -> list[Any]:
        """The results of independent pieces of work. At real sites their queries travel together.

        None may read or prepare the sites' rows anew.
        """
        if self.distant and self.shares_exchanges and len(works) > 1:
            return in_lock_step(self.distant, works)
        return [work() for work in works]
