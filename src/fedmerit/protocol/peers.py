"""Peer-to-peer rounds."""

import numpy as np

from fedmerit.core.frozen import Frozen
from fedmerit.protocol.base import Metric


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
