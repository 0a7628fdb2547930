"""The one way out of a site, on every engine: admit, compute, suppress, check, add noise, mask."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from fedmerit.core.errors import InputError, RunError, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.data.agreeing.summaries import Profile
from fedmerit.federation.messages import Sums
from fedmerit.federation.queries.reading import Describe
from fedmerit.federation.query import QUERIES, Query, Statistic, require_within
from fedmerit.federation.site.crowd import Crowd
from fedmerit.federation.site.site_data import SiteData

# It refuses a query, or gives it as the site will answer it.
Admission = Callable[[Query], Query]


class Policy(Frozen):
    """What a site's owner allows. A simulated site's owner runs the study, and allows all of it."""

    # Whether a total may be of this site alone.
    stands_alone: ClassVar[bool] = True

    def admit(self, data: SiteData, request: Query) -> Query:
        """The request as this site will answer it."""
        return request

    def release(self, data: SiteData, request: Query, reply: Any) -> Frozen:
        """The reply as it may leave."""
        is_profile = isinstance(reply, Profile)
        return reply.model_copy(update={"shares_statistics": True}) if is_profile else reply


class Release:
    """`admissions` follow the policy's own. Whoever carries the reply logs it, as it is sent."""

    def __init__(
        self, data: SiteData, policy: Policy, admissions: Sequence[Admission] = ()
    ) -> None:
        self.data, self._policy, self._admissions = data, policy, admissions
        data.summed = lambda query: self._released(query, is_masked=True)

    def answer(self, query: Query) -> Frozen:
        query = self._admit(query)
        if not (isinstance(query, Statistic) and (ring := query.ring)):
            return self._released(query, is_masked=False)
        sums = self._released(query, bool(ring.neighbours) or self._policy.stands_alone).sums
        words = query.words(sums, self.data, ring.sites)
        return Sums(sums=self.data.ring_masks.masked(words, ring))

    @staticmethod
    def answer_all(sites: Sequence["Release"], query: Query) -> list[Frozen]:
        """The replies of a `Crowd`. Only the computing is shared: each site takes every other step."""
        is_open = getattr(query, "ring", None) is None and _admit_all(sites, query)
        replies = query.compute_all(Crowd([site.data for site in sites])) if is_open else None
        if replies is None:
            return [site.answer(query) for site in sites]
        return [s._guarded(query, own, False) for s, own in zip(sites, replies, strict=True)]

    @staticmethod
    def parts_of_total(sites: Sequence["Release"], query: Statistic) -> Iterator[np.ndarray]:
        """These simulated sites' words, not yet blinded or masked. A `Crowd` may give theirs as one."""
        assert query.ring is not None
        count, total = query.ring.sites, None
        if len(sites) > 1 and query.leaves_as_computed and _admit_all(sites, query):
            total = query.total_of(Crowd([site.data for site in sites]))
        if total is not None and np.abs(total).max() < query.room / count * len(sites):
            yield query.encoded(total, count)
            return
        for site in sites:
            sums = site._released(site._admit(query), is_masked=True).sums
            require_within(site.data.name, sums, query.room / count)
            yield query.encoded(sums, count)

    def _admit(self, query: Query) -> Query:
        data = self.data
        if QUERIES.get(getattr(query, "name", "")) is not type(query):
            raise RunError(f"Site {quoted(data.name)} knows no {type(query).__name__} request.")
        if not query.is_private and data.is_private and not isinstance(query, Describe):
            raise RunError(
                f"Site {quoted(data.name)} is in a private study, and this {type(query).__name__} "
                "request asks for something exact. Remove --epsilon."
            )
        query = self._policy.admit(data, query)
        for admit in self._admissions:
            query = admit(query)
        return query

    def _released(self, query: Query, is_masked: bool) -> Any:
        return self._guarded(query, self._compute(query), is_masked)

    def _guarded(self, query: Query, reply: Any, is_masked: bool) -> Any:
        # What to hide would itself depend on the rows, so under --epsilon the noise stands alone.
        is_guarded = self.data.guarded and not self.data.is_private
        if is_guarded and not (is_masked and query.is_exact_in_totals):
            reply = query.suppress(reply, self.data)
        # The people behind a total are those of all sites, and the coordinator polls for them.
        if is_guarded and not is_masked and not self.data.rule.is_off:
            self._require_people(query, reply)
        reply = query.add_noise(reply, self.data)
        try:
            return self._policy.release(self.data, query, reply)
        except InputError:
            if query.prepares:
                self.data.forget()
            raise

    def _compute(self, query: Query) -> Any:
        return query.compute(self.data)

    def _require_people(self, query: Query, reply: Frozen) -> None:
        rule = self.data.rule
        if rule.has_few(query.people(reply, self.data)):
            raise InputError(
                f"Site {quoted(self.data.name)} does not allow its {query.name} reply, as under {rule.least} "
                "people would stand behind a number in it. Leave that site out, or lower --min-count "
                "and any `min_count` in its policy."
            )


def _admit_all(sites: Sequence[Release], query: Query) -> bool:
    """Whether each takes the query as it is."""
    return all(site._admit(query) is query for site in sites)
