"""A site as a peer: it trains, shares and mixes its own model.

A peer's model leaves only in envelopes: one for each neighbour, and one addressed to itself. The
coordinator routes and checkpoints them, and at real sites cannot open them.
"""

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, PositiveFloat, PositiveInt

from fedmerit.core.errors import RunError, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.core.limits import chunks
from fedmerit.data.scoring.ranking import ROC_GRID
from fedmerit.data.scoring.tasks import Metric
from fedmerit.federation.averaging import LocalModels
from fedmerit.federation.messages import Step
from fedmerit.federation.model import are_parameters
from fedmerit.federation.queries.learning import ON_MERGED_ROWS, are_metrics, behind_own_rows
from fedmerit.federation.query import Query, is_envelope, registered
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


def _own_model(site: SiteData, state: np.ndarray | None) -> np.ndarray:
    if not site.learner.is_peer:
        raise site.out_of_turn()
    return site.learner.initial if state is None else _open(site, site.name, "state", state)


def _seal(site: SiteData, to: str, purpose: str, model: np.ndarray) -> np.ndarray:
    return np.frombuffer(site.post.seal(to, purpose, model.tobytes()), np.uint8)


def _open(site: SiteData, sender: str, purpose: str, envelope: np.ndarray) -> np.ndarray:
    content = site.post.open(sender, purpose, envelope.tobytes())
    if content is not None and len(content) == site.learner.initial.nbytes:
        model = np.frombuffer(content, np.float32)
        if np.isfinite(model).all():
            return model
    raise RunError(
        f"Site {quoted(site.name)} got a malformed model from site {quoted(sender)}. "
        "Check that both have the same model code, and the kits that the run started with."
    )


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
        start = _own_model(site, self.state)
        trained = site.learner.train(start[None], self.step)
        (model,), purpose = trained.models, f"update {self.step.round}"
        is_finite = np.isfinite([*trained.losses, model.sum()]).all()
        return Shared(
            envelopes={peer: _seal(site, peer, purpose, model) for peer in self.to},
            loss=float(trained.losses[0]) if is_finite else None,
            unchanged=np.array_equal(model, start),
        )

    def people(self, reply: Shared, site: SiteData) -> ArrayLike:
        return behind_own_rows(site.learner, "training")

    def accepts(self, reply: Shared) -> bool:
        sealed = reply.envelopes
        return sealed.keys() == set(self.to) and all(map(is_envelope, sealed.values()))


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
        learner, start, purpose = site.learner, _own_model(site, self.state), f"update {self.round}"
        local = {peer: _open(site, peer, purpose, own) for peer, own in self.envelopes.items()}
        updates = LocalModels(self.round, start, local, self.weights)
        model, scores = updates.average(), [np.zeros(0)]
        for part in chunks(len(self.coalitions), 2 * model.nbytes):
            stack = updates.models("round", self.coalitions[part].astype(bool), list(local))
            scores.append(learner.score(stack, (self.utility,)).metrics[self.utility])
        return Mixed(
            state=_seal(site, site.name, "state", model),
            metrics=learner.score(model[None], self.metrics).metrics,
            scores=np.concatenate(scores),
            roc=learner.roc(model) if self.with_roc else None,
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
        return Revealed(model=_own_model(site, self.state))

    def people(self, reply: Revealed, site: SiteData) -> ArrayLike:
        return behind_own_rows(site.learner, "training")

    def accepts(self, reply: Revealed) -> bool:
        return are_parameters(reply.model, (self.size,))
