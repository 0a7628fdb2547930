"""Growing trees level by level, for several coalitions at once, spread evenly over the study's rounds.

A level takes one exchange, whatever the number of coalitions and classes. Both children of a split are
asked for, since sites merge and noise their cells and one cannot be had from the other.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from threading import Event
from typing import Literal

import numpy as np
from pydantic import ConfigDict

from fedmerit.core.errors import InputError
from fedmerit.core.frozen import Frozen
from fedmerit.core.limits import chunks
from fedmerit.core.registry import Settings
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import POOLED
from fedmerit.models.summed import SummedRounds
from fedmerit.models.training.records import Alone, Round, State
from fedmerit.models.trees.layout import (
    COLUMN,
    FITTED_ROWS,
    SQUARED_GRADIENTS,
    STOPPING_LOSS,
    STOPPING_ROWS,
    Bins,
    InnerSplit,
)
from fedmerit.models.trees.levels import Levels
from fedmerit.models.trees.model import Trees
from fedmerit.models.trees.queries import agree_cuts

# A smaller fall in the mean loss does not count.
_LEAST_FALL = 1e-5
# With fewer rows to tell when to stop, a model gets as many trees as its patience.
_FEWEST_STOPPING_ROWS = 10
_MOST_LEVEL_BYTES = 2**30
_Stop = Literal["early", "limit", "few-rows", "fixed"]


class Growth(Frozen):
    """The family's settings. With no share in `split`, all `trees` are grown."""

    model_config = ConfigDict(extra="ignore", alias_generator=lambda name: name.replace("_", "-"))

    trees: int
    min_leaf: int
    shrinkage: float
    penalty: float
    category_cost: float
    patience: int
    bins: int
    split: InnerSplit


class Grown(Frozen):
    """What boosting grew, as the ledger holds it.

    Attributes:
        trees: Those kept of the `grown`, for each output.
        stopped: By the stopping rows' loss, by the limit, because these rows are too few to tell,
            or at a number that the user fixed.
        gains, splits: Of the kept trees, for each of the plan's columns.
    """

    trees: int
    grown: int
    stopped: _Stop
    depth: int
    min_leaf: int
    rows_fitted: int
    rows_stopping: int
    gains: tuple[float, ...]
    splits: tuple[int, ...]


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
            "trees.grown": self.model.blank(count, 0),
            "trees.hashes": np.array([(name, 0, name) for name in names]),
            "trees.kept": np.zeros(count, int),
            "trees.loss": np.zeros(count),
            "trees.rows": np.full((count, 2), -1),
            "trees.done": np.full(count, -1),
            "trees.gains": np.zeros((count, 2, len(self.model.schema.features))),
        }

    def grow(self, state: State, until: int) -> tuple[State, set[str]]:
        """The state with up to that many trees, and the sites whose sums covered no row."""
        own = {name: state[name].copy() for name in state if name.startswith("trees.")}
        before, idle = own["trees.grown"], set[str]()
        count, until = before.shape[1], min(max(until, before.shape[1]), self.growth.trees)
        own["trees.grown"] = np.zeros((len(before), until, *before.shape[2:]))
        own["trees.grown"][:, :count] = before
        # The last tree is judged by a further exchange, which grows nothing.
        while count < until + (until == self.growth.trees) and not _is_done(own):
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
        size = self.model.outputs * self.model.leaves // 2 * len(self.bins) * 24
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
        # Imported on use, since it loads the compiler.
        from fedmerit.models.trees.splits import split_level

        model, growth, bins = self.model, self.growth, self.bins
        trees, gains = model.blank(len(chosen)), state["trees.gains"][chosen]
        roots = range(len(chosen) * model.outputs if count < growth.trees else 0)
        nodes = np.array([(*divmod(root, model.outputs), 0) for root in roots], int).reshape(-1, 3)
        levels = self._levels(state, chosen, count, idle)
        head, histograms = levels.total(trees, 0, nodes)
        self._judge(state, chosen, count, head)
        going = state["trees.done"][chosen] < 0
        # A useless split gains about the gradients' variance for each unit of the Hessians.
        by_column = np.add.reduceat(histograms[..., 1], bins.starts[:-1], axis=1)
        hessians = np.bincount(nodes[:, 0], by_column.max(axis=1), len(head))
        costs = growth.category_cost * head[:, SQUARED_GRADIENTS] / hessians.clip(1)
        if not going.all():
            nodes, histograms = nodes[going[nodes[:, 0]]], histograms[going[nodes[:, 0]]]
        gains = np.ascontiguousarray(gains[:, 1])
        rules = costs, model.depth, growth.min_leaf, growth.penalty, growth.shrinkage
        for level in range(1, model.depth + 1):
            nodes = split_level(
                trees, gains, histograms, nodes, bins.starts, bins.lowest, self._fills, *rules
            )
            if level == model.depth or not len(nodes):
                break
            _, histograms = levels.total(trees, level, nodes)
        for place in np.flatnonzero(going):
            coalition, hashes = chosen[place], state["trees.hashes"][chosen[place]]
            state["trees.grown"][coalition, count] = trees[place]
            state["trees.gains"][coalition, 1] = gains[place]
            hashes[1:] = hashes[2], _hash(hashes.tobytes() + trees[place].tobytes())

    def _levels(self, state: State, chosen: np.ndarray, count: int, idle: set[str]) -> Levels:
        members = {site: own[chosen] for site, own in self._members.items()}
        grown = state["trees.hashes"][chosen], state["trees.grown"][:, :count], chosen
        binning = self.growth.split, self.cuts, len(self.bins)
        return Levels(self.federation, members, *binning, *grown, idle)

    def _judge(self, state: State, chosen: np.ndarray, count: int, head: np.ndarray) -> None:
        """Keep the `count` trees if they are the best so far, and stop if that was long ago."""
        growth = self.growth
        for coalition, own in zip(chosen.tolist(), head.tolist(), strict=True):
            rows = [round(own[FITTED_ROWS]), round(own[STOPPING_ROWS])]
            loss = own[STOPPING_LOSS] / max(1, rows[1])
            is_blind = rows[1] < _FEWEST_STOPPING_ROWS
            # Once a site has left, the earlier losses are of other rows.
            is_new = rows != state["trees.rows"][coalition].tolist()
            if is_new or is_blind or loss < state["trees.loss"][coalition] - _LEAST_FALL:
                state["trees.kept"][coalition], state["trees.loss"][coalition] = count, loss
                state["trees.gains"][coalition, 0] = state["trees.gains"][coalition, 1]
                state["trees.rows"][coalition] = rows
            since = 0 if is_blind else state["trees.kept"][coalition]
            if count == growth.trees or (growth.split.share and count - since >= growth.patience):
                state["trees.done"][coalition] = count


class BoostingRounds(SummedRounds[Trees]):
    """Round 0 also agrees the bins, and fixes the largest of the study's and the sites' --min-count."""

    # Some sites, and the state of their models alone so far. Without it, `alone` grows the same.
    _head_start: tuple[list[str], State] | None = None

    def first_state(self) -> State:
        least, columns = self.federation.rule.least, len(self.model.schema.numbers)
        growth = self._growth(least)
        cuts = agree_cuts(self.federation, columns, growth.bins, least, growth.split)
        state = {"bins.cuts": cuts, "bins.least": np.array([least])}
        return state | self._booster(state).start()

    def models(self, state: State) -> np.ndarray:
        return _models(self.model, state)

    def train_round(
        self, state: State, past: Sequence[Round], sites: Sequence[str]
    ) -> tuple[State, Round]:
        booster = self._booster(state)
        until = len(past) * -(-booster.growth.trees // self.rounds)
        works: list[Callable[[], object]] = [partial(booster.grow, state, until)]
        # At real sites, the models that `alone` needs then take few exchanges of their own.
        if self.context.with_alone and self.federation.shares_exchanges:
            works += [partial(self._grow_alone, state, until)]
        state, idle = self.federation.together(*works)[0]
        grown = self._described(booster.growth, state) if _is_done(state) else None
        return self.recorded(self.model.packed(_kept(state)), state, past, sites, grown, idle)

    def alone(self, state: State) -> Alone:
        models, wanted = self.models(state), self.scored_sites()
        pairs = zip(self.coalitions, models, strict=True)
        own = {members[0]: model for members, model in pairs if len(members) == 1}
        if wanted - own.keys():
            sites, grown = self._grow_alone(state, self._booster(state).growth.trees)
            own |= dict(zip(sites, _models(self.model, grown), strict=True))
            self._head_start = None
        return self.observer.scoring.alone({site: own[site] for site in wanted}, models[0], {})

    def refit_settings(self, state: State) -> Settings:
        return {"trees": len(_kept(state)), "stop-share": 0}

    def pooled(self, state: State, abandoned: Event) -> np.ndarray:
        booster = self._booster(state, [[POOLED]])
        return _models(self.model, booster.grow(booster.start(), booster.growth.trees)[0])

    def _grow_alone(self, state: State, until: int) -> tuple[list[str], State]:
        """The scored sites that are no coalition by themselves, and the state of their own models."""
        single = {members[0] for members in self.coalitions if len(members) == 1}
        sites, own = self._head_start or ([s for s in self.scored_sites() if s not in single], {})
        if sites:
            booster = self._booster(state, [[site] for site in sites])
            own = booster.grow(own or booster.start(), until)[0]
        self._head_start = sites, own
        return sites, own

    def _growth(self, min_count: int) -> Growth:
        given = self.context.settings
        split = InnerSplit(share=given["stop-share"], seed=self.context.training.seed)
        own = {"min-leaf": max(min_count, given["min-leaf"]), "split": split}
        return Growth.model_validate({**given, **own})

    def _booster(self, state: State, coalitions: Sequence[Sequence[str]] = ()) -> Booster:
        growth, cuts = self._growth(int(state["bins.least"][0])), state["bins.cuts"]
        return Booster(self.federation, self.model, coalitions or self.coalitions, growth, cuts)

    def _described(self, growth: Growth, state: State) -> Grown:
        columns = self.model.splits(_kept(state))[..., COLUMN].astype(int)
        gains, (fitted, stopping) = state["trees.gains"][0, 0], state["trees.rows"][0].tolist()
        grown = int(state["trees.done"][0])
        stopped: _Stop = "limit" if grown - len(columns) < growth.patience else "early"
        if not growth.split.share:
            stopped = "fixed"
        elif stopping < _FEWEST_STOPPING_ROWS:
            stopped = "few-rows"
        return Grown(
            trees=len(columns),
            grown=grown,
            stopped=stopped,
            depth=self.model.depth,
            min_leaf=growth.min_leaf,
            rows_fitted=fitted,
            rows_stopping=stopping,
            gains=gains.tolist(),
            splits=np.bincount(columns[columns >= 0], minlength=len(gains)).tolist(),
        )


def _is_done(state: State) -> bool:
    return bool((state["trees.done"] >= 0).all())


def _models(model: Trees, state: State) -> np.ndarray:
    return np.stack([model.packed(_kept(state, own)) for own in range(len(state["trees.kept"]))])


def _kept(state: State, coalition: int = 0) -> np.ndarray:
    return state["trees.grown"][coalition, : state["trees.kept"][coalition]]


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)
