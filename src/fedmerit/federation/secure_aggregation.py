"""What the coordinator can learn under secure aggregation: totals over the sites."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import get_args

import numpy as np

from fedmerit.core.errors import RunError
from fedmerit.core.quadrature import path_gradient
from fedmerit.crypto.fixed_point import decode
from fedmerit.data.pooling import common_spellings
from fedmerit.data.summaries import Categories, Summary
from fedmerit.federation.connection import Connection, require_finite
from fedmerit.federation.secure_sum import SecureSum
from fedmerit.models.averaging import Normalisation, coefficients
from fedmerit.protocol import COORDINATOR, Gradients, Metric, Prepared, Scores
from fedmerit.protocol.secure_sums import ALL_SITES
from fedmerit.queries import Addend, Differentiate, Score, Statistic, Summarise, Train
from fedmerit.queries.secure_sums import BITS, read_metrics
from fedmerit.queries.summaries import CategoryCounts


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
