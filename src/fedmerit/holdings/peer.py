"""A site as a peer (Berdoz et al. 2021, Algorithm 2): it trains, shares and mixes its own model.

A peer's model leaves only in envelopes: one for each neighbour, and one addressed to itself. The
coordinator routes and checkpoints them, and at real sites cannot open them.
"""

from collections.abc import Mapping

import numpy as np

from fedmerit.core.chunks import chunks
from fedmerit.core.errors import RunError, quoted
from fedmerit.crypto.channels import Channel
from fedmerit.holdings.learner import Learner
from fedmerit.models.averaging import LocalModels
from fedmerit.protocol import Metric, Mixed, Shared, Step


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
