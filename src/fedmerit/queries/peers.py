"""Peer-to-peer rounds."""

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, PositiveFloat, PositiveInt

from fedmerit.holdings.site_data import SiteData
from fedmerit.models.ranking import ROC_GRID
from fedmerit.protocol import Metric, Mixed, Revealed, Shared, Step
from fedmerit.queries.base import Query, is_envelope, registered
from fedmerit.queries.learning import ON_MERGED_ROWS, are_metrics, are_parameters, behind_own_rows


@registered
class Share(Query):
    """Train your own model, which is in `state` or else the initial one, and seal it for `to`."""

    name = permission = "share"
    reply = Shared
    leaves = "Its model in each round, sealed for neighbouring sites."
    behind = ON_MERGED_ROWS
    state: np.ndarray | None
    step: Step
    to: tuple[str, ...]

    def compute(self, site: SiteData) -> Shared:
        site.begin_training()
        return site.peer.share(self.state, self.step, self.to)

    def people(self, reply: Shared, site: SiteData) -> ArrayLike:
        return behind_own_rows(site.learner, "training")

    def accepts(self, reply: Shared) -> bool:
        return reply.envelopes.keys() == set(self.to) and all(
            map(is_envelope, reply.envelopes.values())
        )


@registered
class Mix(Query):
    """Average these senders' models, and score that and each `[K, senders]` coalition of them."""

    name = permission = "mix"
    reply = Mixed
    leaves = "Scores of its own and its neighbours' models."
    behind = "Each is over all the held-out people."
    round: PositiveInt
    state: np.ndarray | None
    envelopes: dict[str, np.ndarray] = Field(min_length=1)
    weights: dict[str, PositiveFloat]
    coalitions: np.ndarray
    utility: Metric
    metrics: tuple[Metric, ...]
    with_roc: bool

    def compute(self, site: SiteData) -> Mixed:
        updates = site.peer.received(self.round, self.state, self.envelopes, self.weights)
        return site.peer.mix(
            updates, self.coalitions.astype(bool), self.utility, self.metrics, self.with_roc
        )

    def people(self, reply: Mixed, site: SiteData) -> ArrayLike:
        return [site.learner.people("validation")]

    def accepts(self, reply: Mixed) -> bool:
        roc = np.zeros(len(ROC_GRID)) if reply.roc is None else reply.roc
        return (
            is_envelope(reply.state)
            and reply.state.shape == next(iter(self.envelopes.values())).shape
            and are_metrics(reply.metrics, self.metrics, 1)
            and are_metrics({self.utility: reply.scores}, [self.utility], len(self.coalitions))
            and are_metrics({"auroc": roc}, ["auroc"], len(ROC_GRID))
            and bool(np.isfinite(roc).all())
        )


@registered
class Reveal(Query):
    """Hand over your final model, for the run folder."""

    name = permission = "reveal"
    reply = Revealed
    leaves = "Its final model."
    behind = "It was trained on the merged rows."
    state: np.ndarray
    size: PositiveInt

    def compute(self, site: SiteData) -> Revealed:
        return Revealed(model=site.peer.own(self.state))

    def people(self, reply: Revealed, site: SiteData) -> ArrayLike:
        return behind_own_rows(site.learner, "training")

    def accepts(self, reply: Revealed) -> bool:
        return are_parameters(reply.model, (self.size,))
