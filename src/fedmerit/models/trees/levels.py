"""The exchanges for one tree of each of several coalitions: a level's sums over each one's sites."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmerit.core.limits import chunks
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import ALL_SITES
from fedmerit.models.trees.layout import (
    BEHIND,
    FITTED_ROWS,
    HEAD,
    STOPPING_ROWS,
    InnerSplit,
    plain,
)
from fedmerit.models.trees.queries import Histograms


@dataclass(frozen=True)
class _Part:
    """The coalitions that a site is in. Sites with the same ones get the same request."""

    is_member: np.ndarray
    # For each of all coalitions, its place among these.
    places: np.ndarray
    models: np.ndarray
    last_trees: np.ndarray


@dataclass(frozen=True)
class Levels:
    """
    Attributes:
        members: By site, which of the coalitions it is in.
        chosen: The coalitions' places in `trees`, which holds the finished trees of all.
        models: As in a `Level`.
        idle: Gains the sites whose sums covered no row.
    """

    federation: Federation
    members: Mapping[str, np.ndarray]
    split: InnerSplit
    cuts: np.ndarray
    bins: int
    models: np.ndarray
    trees: np.ndarray
    chosen: np.ndarray
    idle: set[str]

    def total(
        self, growing: np.ndarray, level: int, wanted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each coalition's head, and the wanted histograms, summed over its sites."""
        from fedmerit.models.trees.replies import add_reply

        head, cells = np.zeros((len(self.models), HEAD)), np.zeros((len(wanted), self.bins, 3))
        parts, federation = self._parts, self.federation

        def ask(sites: Sequence[str], is_whole: bool) -> list[str]:
            distinct, behind = {id(parts[site]): parts[site] for site in sites}, []
            made = {
                key: self._request(part, is_whole, growing, level, wanted)
                for key, part in distinct.items()
            }
            for site, sums in federation.sums({s: made[id(parts[s])] for s in sites}).items():
                part = parts[sites[0] if site == ALL_SITES else site]
                own = sums[: HEAD * len(part.models)].tolist()
                if not is_whole and any(own[BEHIND::HEAD]):
                    behind.append(site)
                    continue
                add_reply(head, cells, plain(sums), part.is_member, wanted)
                if site != ALL_SITES and not own[FITTED_ROWS] + own[STOPPING_ROWS]:
                    self.idle.add(site)
            return behind

        # Asking again under masks would show the part of the site that was behind.
        is_secure = federation.totals is not None
        sites = [site for site in parts if site not in federation.lost]
        for some in [slice(None)] if is_secure else chunks(len(sites), 1 + cells.nbytes):
            if behind := ask(sites[some], is_secure or self.trees.shape[1] <= 1):
                ask(behind, True)
        return head, cells

    @cached_property
    def _parts(self) -> dict[str, _Part]:
        distinct = {mask.tobytes(): mask for mask in self.members.values()}
        made = {
            key: _Part(
                mask, mask.cumsum() - 1, self.models[mask], self.trees[self.chosen[mask], -1:]
            )
            for key, mask in distinct.items()
            if any(key)
        }
        return {
            site: made[key]
            for site, mask in self.members.items()
            if (key := mask.tobytes()) in made
        }

    def _request(
        self, part: _Part, is_whole: bool, growing: np.ndarray, level: int, wanted: np.ndarray
    ) -> Histograms:
        if len(part.models) < len(growing):
            growing, wanted = growing[part.is_member], wanted[part.is_member[wanted[:, 0]]]
            wanted[:, 0] = part.places[wanted[:, 0]]
        return Histograms(
            split=self.split,
            cuts=self.cuts,
            models=part.models,
            trees=self.trees[self.chosen[part.is_member]] if is_whole else part.last_trees,
            is_whole=is_whole,
            growing=growing.copy(),
            level=level,
            wanted=wanted,
            shape=(HEAD * len(growing) + 3 * len(wanted) * self.bins,),
        )
