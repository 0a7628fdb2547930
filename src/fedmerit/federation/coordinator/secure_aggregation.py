"""The coordinator under secure aggregation (Bonawitz et al. 2017): it learns totals, and no addend."""

import uuid
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar, get_args

import numpy as np

from fedmerit.core.errors import RunError, SitesLostError, listed, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.data.agreeing.features import common_spellings
from fedmerit.data.agreeing.summaries import Categories, Levels, Summary
from fedmerit.data.scoring.tasks import Metric
from fedmerit.federation import masks
from fedmerit.federation.averaging import Normalisation, coefficients, path_gradient
from fedmerit.federation.coordinator.connection import Connection, require_finite
from fedmerit.federation.engines import Status
from fedmerit.federation.fixed_point import decode
from fedmerit.federation.masks import SECRET_BYTES, SHARE_BYTES, Identity, join_secret, pair_masks
from fedmerit.federation.messages import ALL_SITES, COORDINATOR, Prepared, Routed, Scores
from fedmerit.federation.queries.learning import Differentiate, Gradients, Score, Train
from fedmerit.federation.queries.masking import BITS, Addend, Sum, read_metrics
from fedmerit.federation.queries.summaries import CategoryCounts, Summarise
from fedmerit.federation.query import Query, Statistic

Reply = TypeVar("Reply", bound=Frozen)


@dataclass
class SecureSum:
    """A site that drops out is left behind within the sum. Summing again without it would reveal its part."""

    connection: Connection
    goes_on: bool
    status: Status
    _keys: dict[str, np.ndarray] = field(default_factory=dict, init=False)

    @property
    def everyone(self) -> int:
        return len({*self.connection.sites, *self.connection.lost})

    @property
    def threshold(self) -> int:
        """Of the whole study: one of the sites that are left could shrink, sum by sum, to three."""
        return masks.threshold(self.everyone)

    def total(self, addends: Mapping[str, Addend]) -> tuple[np.ndarray, list[str]]:
        """The sum modulo 2**64, and the sites that are in it."""
        if not self._keys:
            greeted = self.ask(dict.fromkeys(self.connection.sites, Sum(stage="greet")), Routed)
            self._keys = _clear(greeted, "key", (SECRET_BYTES,), np.uint8)
        name, sites = uuid.uuid4().hex, sorted(addends.keys() - self.connection.lost)
        keys = {site: self._keys[site] for site in sites}
        opening = Sum(stage="share", id=name, keys=keys, absent=self.everyone - len(sites))
        shared = self._stage(dict.fromkeys(sites, opening))
        publics, requests = _clear(shared, "key", (SECRET_BYTES,), np.uint8), {}
        for site, reply in shared.items():
            if reply.mail.get("shares", {}).keys() != set(sites):
                raise _malformed(site)
        for site in shared:
            mail = {"shares": {s: reply.mail["shares"][site] for s, reply in shared.items()}}
            requests[site] = Sum(stage="mask", id=name, mail=mail, addend=addends[site])
        masked = self._stage(requests)
        size = int(np.median([len(reply.clear.get("masked", ())) for reply in masked.values()]))
        total = np.sum(list(_clear(masked, "masked", (size,), np.uint64).values()), axis=0)
        closing = Sum(stage="unmask", id=name, survivors=tuple(masked))
        helpers = dict(list(self._stage(dict.fromkeys(masked, closing)).items())[: self.threshold])
        shares = _clear(helpers, "shares", (len(shared), SHARE_BYTES), np.uint8)
        by_place = {1 + sites.index(site): own for site, own in shares.items()}
        for index, site in enumerate(sorted(shared)):
            secret = join_secret({p: own[index].tobytes() for p, own in by_place.items()})
            if site in masked:
                total -= masks.expand(secret, size)
            else:
                others = {other: publics[other].tobytes() for other in masked}
                total += pair_masks(site, Identity(secret), others, size)
        return total, list(masked)

    def _stage(self, requests: Mapping[str, Sum]) -> dict[str, Routed]:
        needed = self.threshold
        replies = self.ask(requests, Routed) if len(requests) >= needed else {}
        if len(replies) < needed:
            raise RunError(
                f"A secure sum needs {needed} sites, and without {listed(sorted(self.connection.lost))} "
                "too few are left. Nothing was unmasked. Bring them back, then --resume."
            )
        return replies

    def ask(self, requests: Mapping[str, Query], expected: type[Reply]) -> dict[str, Reply]:
        while True:
            try:
                return self.connection.ask(requests, expected)
            except SitesLostError as error:
                if not self.goes_on:
                    raise
                self.status(f"Going on without site {listed(error.sites)}.")
                self.connection.go_on_without(error.sites)


def _clear(
    replies: Mapping[str, Routed], name: str, shape: tuple[int, ...], kind: type
) -> dict[str, np.ndarray]:
    for site, reply in replies.items():
        if (found := reply.clear.get(name)) is None or (found.shape, found.dtype) != (shape, kind):
            raise _malformed(site)
    return {site: reply.clear[name] for site, reply in replies.items()}


def _malformed(site: str) -> RunError:
    return RunError(
        f"Site {quoted(site)} sent a malformed part of a secure sum. Check that it runs the same version "
        "of fedmerit, then --resume."
    )


class Totals:
    """Without a --validation file, the sites' held-out rows together stand in for one.

    `lone` has, by column, the categories or classes that just one site named, and that site.
    """

    def __init__(self, summing: SecureSum) -> None:
        self.connection, self.summing = summing.connection, summing
        self._held_out: dict[str, float] = {}
        self.lone: dict[str, dict[str, str]] = {}
        # What each site last named openly.
        self.named: dict[str, Summary] = {}

    def summaries(self, query: Summarise) -> dict[str, Summary]:
        """Sites name their common categories openly, and the counts are summed."""
        sites, naming = self.connection.sites, query.model_copy(update={"names_only": True})
        self.named = self.connection.ask(dict.fromkeys(sites, naming), Summary)
        names, spellings, levels, categories = {}, {}, {}, {}
        for key in (key for key, kind in query.kinds.items() if kind == "category"):
            held = {s: o.categories[key] for s, o in self.named.items() if key in o.categories}
            names[key] = tuple(sorted({name for own in held.values() for name in own.counts}))
            spellings[key] = common_spellings(held.values())
            levels[key] = Levels.of_all(own.levels for own in held.values())
            self.lone[key] = named_once({site: own.counts for site, own in held.items()})
        if size := sum(1 + len(own) for own in names.values()):
            counting = CategoryCounts(names=names, shape=(size,))
            counts = map(int, self.sums(dict.fromkeys(sites, counting)))
            for key, own in names.items():
                rare, found = next(counts), {name: next(counts) for name in own}
                categories[key] = Categories(
                    rare=rare,
                    counts=found,
                    merges_case=False,
                    spellings=spellings[key],
                    levels=levels[key],
                )
        return {ALL_SITES: Summary(moments={}, categories=categories, classes=None)}

    def with_holder(self, prepared: Mapping[str, Prepared]) -> dict[str, Prepared]:
        if self.connection.has_validator:
            return dict(prepared)
        rows = sum(ready.rows_validation for ready in prepared.values())
        self._held_out = {s: own.rows_validation / max(1, rows) for s, own in prepared.items()}
        request = Score(models=np.zeros((1, 1), np.float32), metrics=get_args(Metric))
        totals = self._over_held_out(Addend(score=request, of_guessing=True))
        # A score that some site lacks would value it at nothing, and might be one other site's own.
        complete = dict(zip(request.metrics, totals[1::2] > 1 - 1e-7, strict=True))
        chance = {m: v for m, v in read_metrics(totals, request.metrics).items() if complete[m]}
        whole = Prepared(rows_train=0, rows_validation=rows, chance=chance)
        return {**prepared, COORDINATOR: whole}

    def mean_update(
        self, request: Train, sizes: Mapping[str, float], normalisation: Normalisation | None
    ) -> tuple[np.ndarray, dict[str, float]]:
        """The round's step, and the factor in it on the update of each site that took part."""
        weights = sizes if normalisation is None else normalisation.weights(sizes)
        whole = sum(weights.values())
        addends = {site: Addend(train=request, weight=own / whole) for site, own in weights.items()}
        total, sites = self.summing.total(addends)
        present = sum(weights[site] for site in sites)
        factors = coefficients({site: sizes[site] for site in sites}, normalisation)
        scale = 1 if normalisation is None else sum(factors.values())
        return decode(total, BITS) * whole / present * scale, factors

    def sums(self, queries: Mapping[str, Statistic]) -> np.ndarray:
        everyone, first = self.summing.everyone, next(iter(queries.values()))
        addends = {site: Addend(statistic=own, sites=everyone) for site, own in queries.items()}
        found = first.read(self.summing.total(addends)[0], everyone)
        self.connection.keep_total(first, found)
        return found

    def scores(
        self, request: Score, path: np.ndarray | None = None
    ) -> tuple[dict[Metric, float], np.ndarray | None]:
        """One model's metrics and, given the nodes of a path, the loss's mean gradient along it."""
        slopes = None if path is None else Differentiate(models=path, rows="validation")
        if self.connection.has_validator:
            found = self.connection.ask({COORDINATOR: request}, Scores)[COORDINATOR].metrics
            require_finite(COORDINATOR, "a round", found.values())
            along = slopes and self.connection.ask({COORDINATOR: slopes}, Gradients)[COORDINATOR]
            gradient = path_gradient(along.gradients) if along else None
            return {m: float(v[0]) for m, v in found.items()}, gradient
        values = self._over_held_out(Addend(score=request, path=slopes))
        metrics, rest = read_metrics(values, request.metrics), values[2 * len(request.metrics) :]
        if len(metrics) < len(request.metrics):
            raise RunError(
                "The sites that are left cannot score the model. Bring the others back, then --resume."
            )
        return metrics, rest / values[2 * request.metrics.index("loss") + 1] if slopes else None

    def _over_held_out(self, addend: Addend) -> np.ndarray:
        own = {s: addend.model_copy(update={"weight": w}) for s, w in self._held_out.items()}
        return decode(self.summing.total(own)[0], BITS)


def named_once(by_site: Mapping[str, Iterable[str]]) -> dict[str, str]:
    holders = Counter(name for names in by_site.values() for name in names)
    return {name: site for site, names in by_site.items() for name in names if holders[name] == 1}
