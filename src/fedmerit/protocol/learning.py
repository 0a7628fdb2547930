"""Training and scoring stacks of models."""

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from fedmerit.core import limits
from fedmerit.core.frozen import Frozen
from fedmerit.protocol.base import Metric


class Trained(Frozen):
    models: np.ndarray
    losses: np.ndarray
    start_losses: np.ndarray | None = None


class Step(Frozen):
    """How to train in one round.

    Attributes:
        rows: Use only a fixed random part of the training rows.
        reach: Lower the rate where it would exceed this, times the round's steps.
    """

    round: PositiveInt
    repeat: NonNegativeInt = 0
    learning_rate: PositiveFloat
    epochs: int = Field(ge=1, le=limits.EPOCHS)
    batch_size: PositiveInt
    clip: PositiveFloat | None
    decay: float = Field(default=0, ge=0, le=1)
    rows: PositiveInt | None = None
    reach: PositiveFloat | None = None

    def steps(self, rows: int) -> int:
        return self.epochs * max(1, -(-rows // self.batch_size))

    def rate(self, rows: int) -> float:
        """For a site that trains on this many rows."""
        return min(self.learning_rate, (self.reach or np.inf) / self.steps(rows))


class Scores(Frozen):
    """One number a model, for each requested metric that the validation rows define.

    `errors` is `[K + 1, groups]`: each group's part in the sampling error of each model's score,
    and last of guessing.
    """

    metrics: dict[Metric, np.ndarray]
    errors: np.ndarray | None = None


class Gradients(Frozen):
    gradients: np.ndarray
