"""The total of the sites' tables by sensitive group: exact, but for groups with a small cell."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmerit.disclosure.pooled_tables import SCALES, Cover
from fedmerit.federation.server import Federation, Verdict
from fedmerit.queries import Statistic
from fedmerit.queries.fairness import TablePoll


@dataclass(frozen=True)
class TableCensus:
    """If some site has a small cell, all must round their own tables, or the total would give it away."""

    federation: Federation
    cover: Cover
    must_round: bool
    # How many of the `SCALES` each group reaches.
    sizes: np.ndarray

    @staticmethod
    def of(
        federation: Federation,
        tables: Mapping[str, Statistic],
        poll: type[TablePoll],
        sizes: np.ndarray | None = None,
    ) -> "TableCensus":
        """`poll` has the fields of the `tables`. `sizes` are those of an earlier census of the same rows."""
        shape = next(iter(tables.values())).shape

        def polled(**own: Any) -> Verdict:
            own["needed"], fields = federation.rule.least, poll.model_fields
            return federation.poll(
                {
                    s: poll(**{n: v for n, v in table if n in fields} | own)
                    for s, table in tables.items()
                }
            )

        if sizes is None:
            sizes = polled(shape=(shape[1], len(SCALES))).enough.sum(axis=1)
        cells = polled(shape=(math.prod(shape) + 2,), small=(sizes == 0).tolist())
        cover = Cover.of(sizes, cells.anyone, cells.enough, shape)
        return TableCensus(federation, cover, bool(cells.anyone[-1]), sizes)

    @property
    def merged_groups(self) -> tuple[int, ...]:
        """Each group itself, or the largest if it has too few people."""
        return tuple(np.where(self.sizes, np.arange(len(self.sizes)), self.sizes.argmax()).tolist())

    def total(self, tables: Mapping[str, Statistic]) -> np.ndarray:
        first, plain = min(tables.keys() - self.federation.lost), self.cover.without_noise()
        covered = {
            site: table.model_copy(update={"cover": self.cover if site == first else plain})
            for site, table in tables.items()
        }
        return self.cover.estimate(self.federation.total(covered), self.federation.rule)
