"""The total of the sites' tables by sensitive group: exact, but for groups with a small cell."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedmerit.disclosure.pooled_tables import Cover, census_length, merged_groups
from fedmerit.federation.server import Federation
from fedmerit.queries import Poll, Statistic


@dataclass(frozen=True)
class TableCensus:
    """If some site has a small cell, all must round their own tables, or the total would give it away."""

    federation: Federation
    cover: Cover
    must_round: bool
    # For each group, the one that it counts as where only sums by group are wanted.
    merged_groups: tuple[int, ...]

    @staticmethod
    def of(
        federation: Federation, tables: Mapping[str, Statistic], poll: type[Poll]
    ) -> "TableCensus":
        """`poll` has the fields of the `tables`, and counts the people in them."""
        shape = next(iter(tables.values())).shape
        own = {"shape": (census_length(shape),), "needed": federation.rule.least}
        verdict = federation.poll(
            {
                site: poll(**{n: v for n, v in table if n in poll.model_fields} | own)
                for site, table in tables.items()
            }
        )
        cover = Cover.of(verdict.anyone, verdict.enough, shape)
        return TableCensus(
            federation, cover, bool(verdict.anyone[-1]), merged_groups(verdict.enough, shape)
        )

    def total(self, tables: Mapping[str, Statistic]) -> np.ndarray:
        first, plain = min(tables.keys() - self.federation.lost), self.cover.without_noise()
        covered = {
            site: table.model_copy(update={"cover": self.cover if site == first else plain})
            for site, table in tables.items()
        }
        return self.cover.estimate(self.federation.total(covered), self.federation.rule)
