"""Keys for masks, the stages of a secure sum, and what a site then says of its own update."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PositiveInt,
)

from fedmerit.core.frozen import Frozen
from fedmerit.data.scoring.tasks import Metric
from fedmerit.federation import fixed_point
from fedmerit.federation.accounting import Event
from fedmerit.federation.averaging import path_gradient
from fedmerit.federation.messages import Mail, Routed
from fedmerit.federation.queries.learning import Differentiate, Score, Train
from fedmerit.federation.query import (
    NOBODY,
    QUERIES,
    Query,
    Statistic,
    are_envelopes,
    registered,
    require_within,
)
from fedmerit.federation.site.site_data import SiteData

BITS = 32


class _Sealed(Query):
    """Its reply holds only keys and masked words."""

    reply = Routed
    hides_own_part: ClassVar[bool] = True

    def people(self, reply: Routed, site: SiteData) -> ArrayLike:
        return NOBODY


@registered
class ExchangeKeys(_Sealed):
    """Seal your public key for these `sites`. As the lead, answer their `greetings` with the blind."""

    name = "keys"
    permission = "summarise"
    only_in = ("exact",)
    leaves = "Keys for masks, sealed for other sites."
    behind = "They do not depend on any row."
    session: str = Field(max_length=64)
    sites: tuple[str, ...] = ()
    greetings: dict[str, np.ndarray] = Field(default_factory=dict)

    def compute(self, site: SiteData) -> Routed:
        sealed = site.ring_masks.greetings(self.session, self.sites)
        return Routed(mail={"keys": sealed | site.ring_masks.blinds(self.session, self.greetings)})

    def accepts(self, reply: Routed) -> bool:
        wanted = {*self.sites, *self.greetings}
        return reply.mail.get("keys", {}).keys() == wanted and are_envelopes(reply.mail)


def _by_name(given: Any) -> Any:
    if isinstance(given, dict) and given.get("name") in QUERIES:
        fields = dict(given)
        return QUERIES[fields.pop("name")].model_validate(fields)
    return given


_WITH_NAME = PlainSerializer(lambda query: {"name": query.name, **query.model_dump()})


class Addend(Frozen):
    """What to add to a secure sum, times `weight`: the answers to these queries.

    Attributes:
        of_guessing: Score the chance level, not the model.
        sites: For how many a statistic's words leave room. Fewer may be in the sum.
    """

    weight: float = Field(default=1, ge=0, le=1)
    train: Train | None = None
    statistic: Annotated[Statistic, BeforeValidator(_by_name), _WITH_NAME] | None = None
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
            for metric in self.score.metrics:
                parts.append(np.append(found[metric], 1) if metric in found else np.zeros(2))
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
class Sum(_Sealed):
    """One stage of the secure sum with this `id`. Greeting is needed only once.

    `absent` counts the study's sites that are not among the `keys`. They still set the threshold.
    """

    name = permission = "sum"
    leaves = "Keys and masked parts of secure sums."
    behind = "Each part is the answer to another of these queries."
    stage: Literal["greet", "share", "mask", "unmask"]
    id: str = ""
    keys: dict[str, np.ndarray] = Field(default_factory=dict)
    absent: NonNegativeInt = 0
    mail: Mail = Field(default_factory=dict)
    survivors: tuple[str, ...] = ()
    addend: Addend | None = None

    def compute(self, site: SiteData) -> Routed:
        if self.stage == "greet":
            return site.masking.greet()
        if self.stage == "share":
            return site.masking.share(self.id, self.keys, self.absent)
        if self.stage == "unmask":
            return site.masking.unmask(self.id, self.survivors)
        words = partial(self.addend.words, site) if self.addend else None
        return site.masking.mask(self.id, self.mail.get("shares", {}), words)

    def is_brief(self, site: SiteData) -> bool:
        # The other stages are all work for the interpreter.
        return self.addend is None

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
    def parameters(self) -> int:
        return max((part.parameters for part in self.parts), default=0)


class SelfReported(Frozen):
    along: float
    values: dict[str, float]
    unchanged: bool


@registered
class SelfReport(Query):
    """Value your last update, which has this `share` in the step between the two `models`.

    Give its product with minus `gradient`, and each measure's difference of your own rows' scores.
    """

    name = "self-report"
    permission = "appraise"
    reply = SelfReported
    hides_own_part: ClassVar[bool] = True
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
