"""The coordinator's part in a secure sum (Bonawitz et al. 2017): it learns the total, and no addend.

What the coordinator can learn under secure aggregation: totals over the sites.
"""

import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar, get_args

import numpy as np

from fedmerit.core.errors import RunError, SitesLostError, listed, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.data.pooling import common_spellings
from fedmerit.data.scoring.tasks import Metric
from fedmerit.data.summaries import Categories, Summary
from fedmerit.federation.averaging import Normalisation, coefficients, path_gradient
from fedmerit.federation.coordinator.connection import Connection, require_finite
from fedmerit.federation.crypto import masks
from fedmerit.federation.crypto.fixed_point import decode
from fedmerit.federation.messages import ALL_SITES, COORDINATOR, Gradients, Prepared, Routed, Scores
from fedmerit.federation.queries.learning import Differentiate, Score, Train
from fedmerit.federation.queries.masking import BITS, Addend, Sum, read_metrics
from fedmerit.federation.queries.summaries import CategoryCounts, Summarise
from fedmerit.federation.query import Query, Statistic

Reply = TypeVar("Reply", bound=Frozen)


class SecureSum:
    """A site that drops out is left behind within the sum. Summing again without it would reveal its part."""

    def __init__(
        self, federation: Connection, goes_on: bool, status: Callable[[str], None]
    ) -> None:
        self._federation, self._goes_on, self._status = federation, goes_on, status
        self._keys: dict[str, np.ndarray] = {}

    @property
    def everyone(self) -> int:
        return len({*self._federation.sites, *self._federation.lost})

    @property
    def threshold(self) -> int:
        """Of the whole study: one of the sites that are left could shrink, sum by sum, to three."""
        return masks.threshold(self.everyone)

    def total(self, addends: Mapping[str, Addend]) -> tuple[np.ndarray, list[str]]:
        """The sum modulo 2**64, and the sites that are in it."""
        if not self._keys:
            greeted = self.ask(dict.fromkeys(self._federation.sites, Sum(stage="greet")), Routed)
            self._keys = {
                site: _clear(site, reply, "key", (32,), np.uint8) for site, reply in greeted.items()
            }
        name, sites = uuid.uuid4().hex, sorted(addends.keys() - self._federation.lost)
        needed = self.threshold

        def stage(requests: Mapping[str, Sum]) -> dict[str, Routed]:
            replies = self.ask(requests, Routed) if len(requests) >= needed else {}
            if len(replies) < needed:
                raise RunError(
                    f"A secure sum needs {needed} sites, and without {listed(sorted(self._federation.lost))} "
                    "too few are left. Nothing was unmasked. Bring them back, then --resume."
                )
            return replies

        keys = {site: self._keys[site] for site in sites}
        opening = Sum(stage="share", id=name, keys=keys, absent=self.everyone - len(sites))
        shared = stage(dict.fromkeys(sites, opening))
        publics = {
            site: _clear(site, reply, "key", (32,), np.uint8).tobytes()
            for site, reply in shared.items()
        }
        for site in (
            s for s, reply in shared.items() if reply.mail.get("shares", {}).keys() != set(sites)
        ):
            raise _malformed(site)
        inboxes = {
            site: {"shares": {s: reply.mail["shares"][site] for s, reply in shared.items()}}
            for site in shared
        }
        masked = stage(
            {
                s: Sum(stage="mask", id=name, mail=mail, addend=addends[s])
                for s, mail in inboxes.items()
            }
        )
        size = int(np.median([len(reply.clear.get("masked", ())) for reply in masked.values()]))
        total = np.sum(
            [_clear(site, reply, "masked", (size,), np.uint64) for site, reply in masked.items()],
            axis=0,
        )
        helpers = stage(
            dict.fromkeys(masked, Sum(stage="unmask", id=name, survivors=tuple(masked)))
        )
        shares = {
            1 + sites.index(site): _clear(
                site, reply, "shares", (len(shared), masks.SHARE_BYTES), np.uint8
            )
            for site, reply in list(helpers.items())[:needed]
        }
        for index, site in enumerate(sorted(shared)):
            secret = masks.join_secret(
                {place: own[index].tobytes() for place, own in shares.items()}
            )
            if site in masked:
                total -= masks.expand(secret, size)
            else:
                total += masks.pair_masks(
                    site, masks.Identity(secret), {s: publics[s] for s in masked}, size
                )
        return total, list(masked)

    def ask(self, requests: Mapping[str, Query], expected: type[Reply]) -> dict[str, Reply]:
        while True:
            try:
                return self._federation.ask(requests, expected)
            except SitesLostError as error:
                if not self._goes_on:
                    raise
                self._status(f"Going on without site {listed(error.sites)}.")
                self._federation.go_on_without(error.sites)


def _clear(site: str, reply: Routed, name: str, shape: tuple[int, ...], kind: type) -> np.ndarray:
    found = reply.clear.get(name)
    if found is None or found.shape != shape or found.dtype != kind:
        raise _malformed(site)
    return found


def _malformed(site: str) -> RunError:
    return RunError(
        f"Site {quoted(site)} sent a malformed part of a secure sum. Check that it runs the same version "
        "of fedmerit, then --resume."
    )


class Totals:
    """Without a --validation file, the sites' held-out rows together stand in for one.

    `lone` has, by column, the categories or classes that just one site named, and that site.
    """

    def __init__(self, federation: Connection, summing: SecureSum) -> None:
        self._federation, self.summing = federation, summing
        self._held_out: dict[str, float] = {}
        self.lone: dict[str, dict[str, str]] = {}
        # What each site last named openly.
        self.named: dict[str, Summary] = {}

    def summaries(self, query: Summarise) -> dict[str, Summary]:
        """Sites name their common categories openly, and the counts are summed."""
        sites = self._federation.sites
        self.named = self._federation.ask(
            dict.fromkeys(sites, query.model_copy(update={"names_only": True})), Summary
        )
        held = {
            key: {
                site: own.categories[key]
                for site, own in self.named.items()
                if key in own.categories
            }
            for key, kind in query.kinds.items()
            if kind == "category"
        }
        names = {
            key: tuple(sorted({n for own in held[key].values() for n in own.counts}))
            for key in held
        }
        self.lone |= {
            key: named_once({s: own.counts for s, own in held[key].items()}) for key in held
        }
        size, categories = sum(1 + len(own) for own in names.values()), {}
        counts = iter(
            self.sums(dict.fromkeys(sites, CategoryCounts(names=names, shape=(size,))))
            if size
            else ()
        )
        for key, own in names.items():
            categories[key] = Categories(
                rare=int(next(counts)),
                counts={name: int(next(counts)) for name in own},
                merges_case=False,
                spellings=common_spellings(held[key].values()),
            )
        return {ALL_SITES: Summary(moments={}, categories=categories, classes=None)}

    def with_holder(self, prepared: Mapping[str, Prepared]) -> dict[str, Prepared]:
        if self._federation.has_validator:
            return dict(prepared)
        rows = sum(ready.rows_validation for ready in prepared.values())
        self._held_out = {
            site: ready.rows_validation / max(1, rows) for site, ready in prepared.items()
        }
        request = Score(models=np.zeros((1, 1), np.float32), metrics=get_args(Metric))
        totals = self._over_held_out(Addend(score=request, of_guessing=True))
        # A score that some site lacks would value it at nothing, and might be one other site's own.
        complete = dict(zip(request.metrics, totals[1::2] > 1 - 1e-7, strict=True))
        chance = {m: v for m, v in read_metrics(totals, request.metrics).items() if complete[m]}
        whole = Prepared(
            rows_train=0, rows_validation=rows, chance=chance, predictive_power={}, groups=0
        )
        return {**prepared, COORDINATOR: whole}

    def mean_update(
        self, request: Train, sizes: Mapping[str, float], normalisation: Normalisation | None
    ) -> tuple[np.ndarray, dict[str, float]]:
        """The round's step, and the factor in it on the update of each site that took part."""
        weights = sizes if normalisation is None else normalisation.weights(sizes)
        whole = sum(weights.values())
        total, sites = self.summing.total(
            {s: Addend(train=request, weight=w / whole) for s, w in weights.items()}
        )
        present = sum(weights[site] for site in sites)
        factors = coefficients({site: sizes[site] for site in sites}, normalisation)
        scale = 1 if normalisation is None else sum(factors.values())
        return decode(total, BITS) * whole / present * scale, factors

    def sums(self, queries: Mapping[str, Statistic]) -> np.ndarray:
        everyone, first = self.summing.everyone, next(iter(queries.values()))
        total, _ = self.summing.total(
            {s: Addend(statistic=own, sites=everyone) for s, own in queries.items()}
        )
        self._federation.keep_total(first, found := first.read(total, everyone))
        return found

    def scores(
        self, request: Score, path: np.ndarray | None = None
    ) -> tuple[dict[Metric, float], np.ndarray | None]:
        """One model's metrics and, given the nodes of a path, the loss's mean gradient along it."""
        slopes = None if path is None else Differentiate(models=path, rows="validation")
        if self._federation.has_validator:
            found = self._federation.ask({COORDINATOR: request}, Scores)[COORDINATOR].metrics
            require_finite(COORDINATOR, "a round", found.values())
            along = slopes and self._federation.ask({COORDINATOR: slopes}, Gradients)[COORDINATOR]
            gradient = path_gradient(along.gradients) if along else None
            return {m: float(v[0]) for m, v in found.items()}, gradient
        values = self._over_held_out(Addend(score=request, path=slopes))
        metrics, rest = (
            read_metrics(values, request.metrics),
            values[2 * len(request.metrics) :],
        )
        if len(metrics) < len(request.metrics):
            raise RunError(
                "The sites that are left cannot score the model. Bring the others back, then --resume."
            )
        return metrics, rest / values[2 * request.metrics.index("loss") + 1] if slopes else None

    def _over_held_out(self, addend: Addend) -> np.ndarray:
        own = {
            site: addend.model_copy(update={"weight": share})
            for site, share in self._held_out.items()
        }
        return decode(self.summing.total(own)[0], BITS)


def named_once(by_site: Mapping[str, Iterable[str]]) -> dict[str, str]:
    holders = Counter(name for names in by_site.values() for name in names)
    return {name: site for site, names in by_site.items() for name in names if holders[name] == 1}
