"""Peer-to-peer rounds.

A site as a peer (Berdoz et al. 2021, Algorithm 2): it trains, shares and mixes its own model.

A peer's model leaves only in envelopes: one for each neighbour, and one addressed to itself. The
coordinator routes and checkpoints them, and at real sites cannot open them.

Peer-to-peer rounds.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, PositiveFloat, PositiveInt

from fedmerit.core.errors import RunError, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.core.limits import chunks
from fedmerit.data.scoring.ranking import ROC_GRID
from fedmerit.data.scoring.tasks import Metric
from fedmerit.federation.averaging import LocalModels
from fedmerit.federation.crypto.envelopes import Channel
from fedmerit.federation.messages import Step
from fedmerit.federation.queries.learning import (
    ON_MERGED_ROWS,
    are_metrics,
    are_parameters,
    behind_own_rows,
)
from fedmerit.federation.query import Query, is_envelope, registered
from fedmerit.federation.site.learner import Learner
from fedmerit.federation.site.site_data import SiteData


class Shared(Frozen):
    """The trained model, sealed for each listener. `loss` is None if training overflowed."""

    envelopes: dict[str, np.ndarray]
    loss: float | None
    unchanged: bool


class Mixed(Frozen):
    """The peer's new model, sealed for itself, with its metrics and each coalition's utility."""

    state: np.ndarray
    metrics: dict[Metric, np.ndarray]
    scores: np.ndarray
    roc: np.ndarray | None


class Revealed(Frozen):
    model: np.ndarray


class Peer:
    def __init__(self, name: str, learner: Learner, post: Channel) -> None:
        self._name, self._learner, self._post = name, learner, post

    def share(self, state: np.ndarray | None, step: Step, to: tuple[str, ...]) -> Shared:
        start = self.own(state)
        trained = self._learner.train(start[None], step)
        (model,), purpose = trained.models, f"update {step.round}"
        return Shared(
            envelopes={peer: self._seal(peer, purpose, model) for peer in to},
            loss=float(trained.losses[0])
            if np.isfinite([*trained.losses, model.sum()]).all()
            else None,
            unchanged=np.array_equal(model, start),
        )

    def received(
        self,
        round: int,
        state: np.ndarray | None,
        envelopes: Mapping[str, np.ndarray],
        weights: Mapping[str, float],
    ) -> LocalModels:
        local = {peer: self._open(peer, f"update {round}", own) for peer, own in envelopes.items()}
        return LocalModels(round, self.own(state), local, weights)

    def mix(
        self,
        updates: LocalModels,
        masks: np.ndarray,
        utility: Metric,
        metrics: tuple[Metric, ...],
        with_roc: bool,
    ) -> Mixed:
        model, scores = updates.average(), [np.zeros(0)]
        for part in chunks(len(masks), 2 * model.nbytes):
            stack = updates.models("round", masks[part], list(updates.local))
            scores.append(self._learner.score(stack, (utility,)).metrics[utility])
        return Mixed(
            state=self._seal(self._name, "state", model),
            metrics=self._learner.score(model[None], metrics).metrics,
            scores=np.concatenate(scores),
            roc=self._learner.roc(model) if with_roc else None,
        )

    def own(self, state: np.ndarray | None) -> np.ndarray:
        return self._learner.initial if state is None else self._open(self._name, "state", state)

    def _seal(self, to: str, purpose: str, model: np.ndarray) -> np.ndarray:
        return np.frombuffer(self._post.seal(to, purpose, model.tobytes()), np.uint8)

    def _open(self, sender: str, purpose: str, envelope: np.ndarray) -> np.ndarray:
        content = self._post.open(sender, purpose, envelope.tobytes())
        if content is not None and len(content) == self._learner.initial.nbytes:
            model = np.frombuffer(content, np.float32)
            if np.isfinite(model).all():
                return model
        raise RunError(
            f"Site {quoted(self._name)} got a malformed model from site {quoted(sender)}. "
            "Check that both have the same model code, and the kits that the run started with."
        )


def _peer(site: SiteData) -> Peer:
    if not site.learner.is_peer:
        raise site.out_of_turn()
    return site.learner.remembered(Peer, lambda: Peer(site.name, site.learner, site.post))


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
        return _peer(site).share(self.state, self.step, self.to)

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
        updates = _peer(site).received(self.round, self.state, self.envelopes, self.weights)
        return _peer(site).mix(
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
        return Revealed(model=_peer(site).own(self.state))

    def people(self, reply: Revealed, site: SiteData) -> ArrayLike:
        return behind_own_rows(site.learner, "training")

    def accepts(self, reply: Revealed) -> bool:
        return are_parameters(reply.model, (self.size,))
