"""Growing trees level by level, for several coalitions at once.

A level takes one exchange, whatever the number of coalitions and classes. Both children of a split are
asked for, since sites merge and noise their cells and one cannot be had from the other.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmerit.core.errors import InputError
from fedmerit.core.limits import chunks
from fedmerit.core.registry import Settings
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import ALL_SITES
from fedmerit.models.training.records import State
from fedmerit.models.trees.layout import (
    BEHIND,
    FITTED_ROWS,
    HEAD,
    SQUARED_GRADIENTS,
    STOPPING_LOSS,
    STOPPING_ROWS,
    Bins,
    InnerSplit,
)
from fedmerit.models.trees.model import Trees
from fedmerit.models.trees.queries import Histograms
from fedmerit.models.trees.splits import split_level

# A smaller fall in the mean loss does not count.
_LEAST_FALL = 1e-5
# With fewer rows to tell when to stop, a model gets as many trees as its patience.
FEWEST_STOPPING_ROWS = 10
_MOST_LEVEL_BYTES = 2**30


@dataclass(frozen=True)
class Growth:
    """`least` is the fewest rows in a leaf. With no share in `split`, all `trees` are grown."""

    trees: int
    least: int
    rate: float
    penalty: float
    category_cost: float
    patience: int
    split: InnerSplit

    @staticmethod
    def of(settings: Settings, min_count: int, seed: int) -> "Growth":
        return Growth(
            int(settings["trees"]),
            max(min_count, int(settings["min-leaf"])),
            float(settings["shrinkage"]),
            float(settings["penalty"]),
            float(settings["category-cost"]),
            int(settings["patience"]),
            InnerSplit(share=settings["stop-share"], seed=seed),
        )


@dataclass(frozen=True)
class Booster:
    """Its state has a row for each coalition:

    trees.grown: `[coalitions, count, outputs, width]`. trees.hashes: what a request's `models` holds.
    trees.kept: How many of the trees make the best model so far. trees.loss: That model's loss.
    trees.rows: The fitted and the stopping rows. trees.done: The trees grown, once it has stopped.
    trees.gains: By column, the gains of the kept trees' splits and of all trees' splits.
    """

    federation: Federation
    model: Trees
    coalitions: Sequence[Sequence[str]]
    growth: Growth
    cuts: np.ndarray

    def start(self) -> State:
        count = len(self.coalitions)
        names = [_hash(repr((list(sites), self.growth)).encode()) for sites in self.coalitions]
        return {
            "trees.grown": self.model.layout.blank(count, 0, self.model.outputs),
            "trees.hashes": np.array([(name, 0, name) for name in names]),
            "trees.kept": np.zeros(count, int),
            "trees.loss": np.zeros(count),
            "trees.rows": np.full((count, 2), -1),
            "trees.done": np.full(count, -1),
            "trees.gains": np.zeros((count, 2, len(self.model.schema.features))),
        }

    def is_done(self, state: State) -> bool:
        return bool((state["trees.done"] >= 0).all())

    def fit(self) -> np.ndarray:
        """Each coalition's model, from start to end."""
        return self.models(self.grow(self.start(), self.growth.trees)[0])

    def models(self, state: State) -> np.ndarray:
        pairs = zip(state["trees.grown"], state["trees.kept"], strict=True)
        return np.stack([self.model.packed(trees[:kept]) for trees, kept in pairs])

    def grow(self, state: State, until: int) -> tuple[State, set[str]]:
        """The state with up to that many trees, and the sites whose sums covered no row."""
        own = {name: state[name].copy() for name in state if name.startswith("trees.")}
        before, idle = own["trees.grown"], set[str]()
        count, until = before.shape[1], min(until, self.growth.trees)
        own["trees.grown"] = np.zeros((len(before), until, *before.shape[2:]))
        own["trees.grown"][:, :count] = before
        # The last tree is judged by a further exchange, which grows nothing.
        while count < until + (until == self.growth.trees) and not self.is_done(own):
            (running,) = np.nonzero(own["trees.done"] < 0)
            for part in chunks(len(running), self._level_bytes):
                self._grow_tree(own, running[part], count, idle)
            count += 1
        own["trees.grown"] = own["trees.grown"][:, :count]
        return state | own, idle

    @cached_property
    def bins(self) -> Bins:
        return Bins.of(self.cuts, self.model.schema)

    @cached_property
    def _level_bytes(self) -> int:
        size = self.model.outputs * self.model.layout.leaves // 2 * len(self.bins) * 24
        if size > _MOST_LEVEL_BYTES:
            raise InputError(
                f"The histograms of a tree's last level would take {size / 2**30:.1f} GiB, and the "
                f"limit is {_MOST_LEVEL_BYTES >> 30}. Lower --set depth or bins, or use fewer columns."
            )
        return size

    @cached_property
    def _members(self) -> dict[str, np.ndarray]:
        """By site, which coalitions it is in."""
        groups = [set(sites) for sites in self.coalitions]
        return {s: np.array([s in group for group in groups]) for s in sorted(set().union(*groups))}

    @cached_property
    def _fills(self) -> np.ndarray:
        return np.array([np.nan if n.has_missing else n.mean for n in self.model.schema.numbers])

    def _grow_tree(self, state: State, chosen: np.ndarray, count: int, idle: set[str]) -> None:
        model, growth, bins = self.model, self.growth, self.bins
        trees, gains = model.layout.blank(len(chosen), model.outputs), state["trees.gains"][chosen]
        units = np.arange(len(chosen) * model.outputs * (count < growth.trees))
        nodes = np.column_stack([*np.divmod(units, model.outputs), 0 * units])
        head, histograms = self._total(state, chosen, count, trees, 0, nodes, idle)
        self._judge(state, chosen, count, head)
        going = state["trees.done"][chosen] < 0
        # A useless split gains about the gradients' variance for each unit of the Hessians.
        hessians = np.bincount(
            nodes[:, 0],
            np.add.reduceat(histograms[..., 1], bins.starts[:-1], axis=1).max(axis=1),
            len(head),
        )
        costs = growth.category_cost * head[:, SQUARED_GRADIENTS] / hessians.clip(1)
        if not going.all():
            nodes, histograms = nodes[going[nodes[:, 0]]], histograms[going[nodes[:, 0]]]
        gains = np.ascontiguousarray(gains[:, 1])
        rules = costs, model.layout.depth, growth.least, growth.penalty, growth.rate
        for level in range(1, model.layout.depth + 1):
            growing = split_level(
                trees, gains, histograms, nodes, bins.starts, bins.lowest, self._fills, *rules
            )
            if level == model.layout.depth or not growing.any():
                break
            parents, sides = np.nonzero(growing)
            nodes = nodes[parents]
            nodes[:, 2] = 2 * nodes[:, 2] + 1 + sides
            _, histograms = self._total(state, chosen, count, trees, level, nodes, idle)
        for place in np.flatnonzero(going):
            coalition, hashes = chosen[place], state["trees.hashes"][chosen[place]]
            state["trees.grown"][coalition, count] = trees[place]
            state["trees.gains"][coalition, 1] = gains[place]
            hashes[1:] = hashes[2], _hash(hashes.tobytes() + trees[place].tobytes())

    def _judge(self, state: State, chosen: np.ndarray, count: int, head: np.ndarray) -> None:
        """Keep the `count` trees if they are the best so far, and stop if that was long ago."""
        growth = self.growth
        for coalition, own in zip(chosen.tolist(), head.tolist(), strict=True):
            rows = [round(own[FITTED_ROWS]), round(own[STOPPING_ROWS])]
            loss, is_blind = own[STOPPING_LOSS] / max(1, rows[1]), rows[1] < FEWEST_STOPPING_ROWS
            # Once a site has left, the earlier losses are of other rows.
            is_new = rows != state["trees.rows"][coalition].tolist()
            if is_new or is_blind or loss < state["trees.loss"][coalition] - _LEAST_FALL:
                state["trees.kept"][coalition], state["trees.loss"][coalition] = count, loss
                state["trees.gains"][coalition, 0] = state["trees.gains"][coalition, 1]
                state["trees.rows"][coalition] = rows
            since = 0 if is_blind else state["trees.kept"][coalition]
            if count == growth.trees or (growth.split.share and count - since >= growth.patience):
                state["trees.done"][coalition] = count

    def _total(
        self,
        state: State,
        chosen: np.ndarray,
        count: int,
        growing: np.ndarray,
        level: int,
        wanted: np.ndarray,
        idle: set[str],
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each chosen coalition's head, and the wanted histograms, summed over its sites."""
        head, cells = np.zeros((len(chosen), HEAD)), np.zeros((len(wanted), len(self.bins), 3))
        # Each site's coalitions. Sites that have the same ones get the same request.
        masks = {
            site: mask
            for site, members in self._members.items()
            if site not in self.federation.lost and (mask := members[chosen]).any()
        }
        # Asking again under masks would show the part of the site that was behind.
        is_secure = self.federation.totals is not None

        def request(mask: np.ndarray, is_whole: bool) -> Histograms:
            own, nodes = chosen[mask], wanted[mask[wanted[:, 0]]]
            nodes[:, 0] = mask.cumsum()[nodes[:, 0]] - 1
            return Histograms(
                split=self.growth.split,
                cuts=self.cuts,
                models=state["trees.hashes"][own],
                trees=state["trees.grown"][own, 0 if is_whole else count - 1 : count],
                is_whole=is_whole,
                growing=growing[mask],
                level=level,
                wanted=nodes,
                shape=(HEAD * len(own) + 3 * len(nodes) * len(self.bins),),
            )

        def ask(sites: Sequence[str], is_whole: bool) -> list[str]:
            distinct = {masks[site].tobytes(): masks[site] for site in sites}
            made, behind = {key: request(mask, is_whole) for key, mask in distinct.items()}, []
            replies = self.federation.sums({site: made[masks[site].tobytes()] for site in sites})
            for site, sums in replies.items():
                mask = masks[sites[0] if site == ALL_SITES else site]
                own = sums[: HEAD * np.count_nonzero(mask)].reshape(-1, HEAD)
                if not is_whole and own[:, BEHIND].any():
                    behind.append(site)
                    continue
                found, is_all = (
                    sums[own.size :].reshape(-1, *cells.shape[1:]),
                    len(own) == len(mask),
                )
                head[slice(None) if is_all else mask] += own
                cells[slice(None) if is_all else mask[wanted[:, 0]]] += found
                if site != ALL_SITES and not own[0, FITTED_ROWS] + own[0, STOPPING_ROWS]:
                    idle.add(site)
            return behind

        sites = list(masks)
        for part in [slice(None)] if is_secure else chunks(len(sites), 1 + cells.nbytes):
            if behind := ask(sites[part], is_secure or count <= 1):
                ask(behind, True)
        return head, cells


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)
