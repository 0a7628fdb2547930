"""The keys from which sites make the masks of an ordinary study.

Secure aggregation: the stages of a sum, what goes into one, and what a site says of its own update.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, PositiveInt

from fedmerit.core.frozen import Frozen
from fedmerit.data.scoring.tasks import Metric
from fedmerit.federation.accounting import Event
from fedmerit.federation.averaging import path_gradient
from fedmerit.federation.crypto import fixed_point
from fedmerit.federation.messages import Routed, SelfReported, Stage
from fedmerit.federation.queries.learning import Differentiate, Score, Train
from fedmerit.federation.query import (
    NOBODY,
    AnyStatistic,
    Query,
    are_envelopes,
    registered,
    require_within,
)
from fedmerit.federation.site.site_data import SiteData


@registered
class ExchangeKeys(Query):
    """Seal your public key for these `sites`. As the lead, answer their `greetings` with the blind."""

    name = "keys"
    permission = "summarise"
    reply = Routed
    only_in = ("exact",)
    leaves = "Keys for masks, sealed for other sites."
    behind = "They do not depend on any row."
    session: str = Field(max_length=64)
    sites: tuple[str, ...] = ()
    greetings: dict[str, np.ndarray] = Field(default_factory=dict)

    def compute(self, site: SiteData) -> Routed:
        masks = site.ring_masks
        sealed = masks.greetings(self.session, self.sites) | masks.blinds(
            self.session, self.greetings
        )
        return Routed(mail={"keys": sealed}, clear={})

    def people(self, reply: Routed, site: SiteData) -> ArrayLike:
        return NOBODY

    def accepts(self, reply: Routed) -> bool:
        wanted = {*self.sites, *self.greetings}
        return reply.mail.get("keys", {}).keys() == wanted and are_envelopes(reply.mail)

    @property
    def hides_own_part(self) -> bool:
        return True


BITS = 32


class Addend(Frozen):
    """What to add to a secure sum, times `weight`: the answers to these queries.

    Attributes:
        of_guessing: Score the chance level, not the model.
        sites: For how many a statistic's words leave room. Fewer may be in the sum.
    """

    weight: float = Field(default=1, ge=0, le=1)
    train: Train | None = None
    statistic: AnyStatistic | None = None
    score: Score | None = None
    of_guessing: bool = False
    sites: PositiveInt = 1
    path: Differentiate | None = None

    @property
    def parts(self) -> dict[str, Query]:
        return {name: part for name, part in self if isinstance(part, Query)}

    def words(self, site: SiteData, sites: int) -> tuple[np.ndarray, np.ndarray | None]:
        """As integers modulo 2**64 and, if it trained, the site's update."""
        answer: Any = site.summed
        if self.statistic:
            return self.statistic.words(answer(self.statistic).sums, site, self.sites), None
        parts, update = [], None
        if self.train:
            update = np.subtract(answer(self.train).models[0], self.train.models[0], dtype=float)
            parts.append(update)
        if self.score:
            found = site.learner.chance if self.of_guessing else answer(self.score).metrics
            parts += [
                np.append(found[m], 1) if m in found else np.zeros(2) for m in self.score.metrics
            ]
        if self.path:
            parts.append(path_gradient(answer(self.path).gradients))
        values = self.weight * np.concatenate(parts)
        require_within(site.name, values, 2.0 ** (63 - BITS) / sites)
        return fixed_point.encode(values, BITS), update


def read_metrics(values: np.ndarray, metrics: Sequence[Metric]) -> dict[Metric, float]:
    """Means over the sites that define each one."""
    pairs = zip(metrics, values[: 2 * len(metrics)].reshape(-1, 2), strict=True)
    return {metric: float(total / weight) for metric, (total, weight) in pairs if weight > 0}


@registered
class Sum(Stage, Query):
    name = permission = "sum"
    reply = Routed
    leaves = "Keys and masked parts of secure sums."
    behind = "Each part is the answer to another of these queries."
    addend: Addend | None = None

    def compute(self, site: SiteData) -> Routed:
        return site.masking.answer(self, partial(self.addend.words, site) if self.addend else None)

    def people(self, reply: Routed, site: SiteData) -> ArrayLike:
        return NOBODY

    def accepts(self, reply: Routed) -> bool:
        return are_envelopes(reply.mail)

    @property
    def parts(self) -> list[Query]:
        return list(self.addend.parts.values()) if self.addend else []

    @property
    def is_private(self) -> bool:
        # A query is one event in the account, so a second part would go uncounted.
        return len(self.parts) < 2 and all(
            p.event and p.event.rows == "training" and p.is_private for p in self.parts
        )

    @property
    def event(self) -> Event | None:
        return next((part.event for part in self.parts if part.event), None)

    @property
    def hides_own_part(self) -> bool:
        return True

    @property
    def parameters(self) -> int:
        return max((part.parameters for part in self.parts), default=0)


@registered
class SelfReport(Query):
    """Value your last update, which has this `share` in the step between the two `models`.

    Give its product with minus `gradient`, and each measure's difference of your own rows' scores.
    """

    name = "self-report"
    permission = "appraise"
    reply = SelfReported
    only_in = ("sgd",)
    leaves = (
        "Under secure aggregation, this site's own figures for what its update adds to the model."
    )
    behind = "Each is over all its held-out people, or its whole update."
    models: np.ndarray
    share: float = Field(gt=0)
    gradient: np.ndarray | None
    utility: Metric
    measures: tuple[Literal["loo-own", "fair-private", "everybody-else"], ...]

    def compute(self, site: SiteData) -> SelfReported:
        learner, update = site.learner, site.masking.last_update
        learner.require_stack(self.models)
        learner.require_stack(update[None].astype(np.float32))
        own, (start, end) = self.share * update, self.models
        values: dict[str, float] = dict.fromkeys(self.measures, 0.0)
        if values and self.utility in learner.metrics:
            stack = np.array([start, start + own, end - own, end], np.float32)
            scores = learner.score(stack, (self.utility,)).metrics[self.utility]
            old, first, without, new = scores * (-1 if self.utility == "loss" else 1)
            differences = {
                "loo-own": new - without,
                "fair-private": (new - without + first - old) / 2,
                "everybody-else": (new - first + without - old) / 2,
            }
            values = {name: differences[name] for name in values}
        along = 0.0 if self.gradient is None else -float(own @ self.gradient)
        return SelfReported(along=along, values=values, unchanged=not update.any())

    def people(self, reply: SelfReported, site: SiteData) -> ArrayLike:
        return [site.learner.people("validation")]

    def accepts(self, reply: SelfReported) -> bool:
        return reply.values.keys() == set(self.measures)

    @property
    def is_private(self) -> bool:
        return not self.measures

    @property
    def hides_own_part(self) -> bool:
        return True
