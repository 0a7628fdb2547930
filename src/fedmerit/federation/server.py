"""The sites as the server sees them: one by one, or only in total."""

from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from fedmerit.data.summaries import Profile
from fedmerit.disclosure.rule import Rule
from fedmerit.engines import Engine
from fedmerit.federation.connection import Connection
from fedmerit.federation.kept_replies import KeptReplies
from fedmerit.federation.masked_sums import MaskedSums
from fedmerit.protocol import COORDINATOR, Among, Sums
from fedmerit.protocol.secure_sums import ALL_SITES
from fedmerit.queries import Describe, Poll, Query, Statistic

if TYPE_CHECKING:
    from fedmerit.federation.secure_aggregation import Totals

Asked = TypeVar("Asked", bound=Query)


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
        return Verdict(*self.masked.total(self.to_all(asked) if isinstance(asked, Poll) else asked))
