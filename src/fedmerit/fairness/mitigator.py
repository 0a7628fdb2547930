"""What a mitigation is given and what it implements: a constrained problem, and steps that solve it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from fedmerit.core.errors import InputError
from fedmerit.data.treatment import Treatment
from fedmerit.fairness import gaps
from fedmerit.fairness.records import View
from fedmerit.fairness.server import FairnessServer
from fedmerit.models.training.records import State
from fedmerit.models.training.trainer import TrainingContext

# The mitigated model's name in the run's state. Its treatment's tensors lie beside it.
MITIGATED = "mitigated"
# A gap fitted to the tolerance itself would exceed it on half of all new samples.
_MARGIN, _LEAST_AIM = 1.645, 0.25
# A point of gap beyond the aim outweighs this many points of accuracy.
_EXCESS_PENALTY = 2


@dataclass(frozen=True)
class Evaluation:
    """Of one model, on the training rows.

    Attributes:
        outcomes: Rows by cell, label and decision.
        rates: By event and cell.
        objective: The accuracy, less a penalty on any gap beyond the aim.
    """

    outcomes: np.ndarray
    rates: np.ndarray
    gap: float
    accuracy: float
    objective: float


class Problem:
    """It follows from counts alone, and no round changes it.

    An event is the rows that a rate is taken over: all of them, those of one label, or those of a
    declared rate's denominator.

    Args:
        shared: The model before mitigation.
        rounds: The most that the method takes.
        total, held_out: The shared model's outcomes on all training rows, and on validation rows.

    Attributes:
        numerators, denominators: Each event's weights, by label and decision.
        sizes: Training rows by cell and label.
        rows: Training rows by event and cell; zero where there are too few to constrain.
        aim: The gap to reach on the training rows.
        baseline: The shared model's evaluation.
    """

    def __init__(
        self,
        server: FairnessServer,
        sites: Sequence[str],
        shared: np.ndarray,
        rounds: int,
        total: np.ndarray,
        held_out: np.ndarray,
    ) -> None:
        view, criterion = server.finest_view, str(server.fairness.fair)
        self.server, self.sites, self.shared, self.view = server, sites, shared, view
        self.settings, self.rounds = server.context.settings, rounds
        self.numerators, self.denominators = rate_weights(criterion, view.favourable)
        self.sizes = total.sum(axis=2)
        self.rows = constrained_rows(criterion, view, total)
        self.constrained = self.rows > 0
        self.treated_cells = self.rows.sum(axis=0) > 0
        present = view.compared & (self.sizes.any(axis=1) | held_out.any(axis=(1, 2)))
        self.unsteered = [
            view.groups[c] for c in np.flatnonzero(present & ~self.constrained.all(0))
        ]
        self.aim = self._aim(total, _weighted(self.denominators, held_out))
        self.baseline = self.evaluate_counts(total)

    @property
    def events(self) -> np.ndarray:
        """`[events, labels]`, for a criterion whose events are sets of labels."""
        return self.denominators[..., 0]

    def site_sizes(self) -> np.ndarray:
        """Asks each site for its own `sizes`."""
        return np.array(list(self.server.training_outcomes(self.shared).values())).sum(axis=3)

    def fine_tune(self, model: np.ndarray, number: int, treatment: Treatment) -> np.ndarray:
        return self.server.train_round(self.sites, model, number, self.rounds, treatment)

    def evaluate(self, model: np.ndarray, treatment: Treatment | None = None) -> Evaluation:
        return self.evaluate_counts(self.server.training_total(model, treatment))

    def evaluate_counts(self, outcomes: np.ndarray) -> Evaluation:
        # Its own rows: a site that rounds its counts gives other totals for each model.
        rows = _weighted(self.denominators, outcomes).round()
        rates = _weighted(self.numerators, outcomes) / rows.clip(1) * self.constrained
        gap, accuracy = self.spread(rates), float(outcomes.sum(axis=0).trace() / outcomes.sum())
        objective = accuracy - _EXCESS_PENALTY * max(0, gap - self.aim)
        return Evaluation(outcomes, rates, gap, accuracy, objective)

    def spread(self, values: np.ndarray) -> float:
        return max(
            float(np.ptp(own[kept])) for own, kept in zip(values, self.constrained, strict=True)
        )

    def means(self, model: np.ndarray, treatment: Treatment | None = None) -> dict[str, np.ndarray]:
        """The mean loss and probability, by event and cell; and the weight behind them."""
        sums = self.server.total("scores", model, (self.server.cells, 2, 3), treatment)
        weight, *parts = np.einsum("el,cls->sec", self.events, sums) * self.constrained
        loss, probability = parts / weight.clip(1e-12)
        return {"weight": weight, "loss": loss, "probability": probability}

    def by_label(self, prices: np.ndarray, rates: np.ndarray | None = None) -> np.ndarray:
        """From the price of each event's rate by cell, to that of a positive decision by cell and label.

        Where a decision also moves the denominator, that depends on the present `rates`.
        """
        rates = self.baseline.rates if rates is None else rates
        above, below = (np.diff(own)[..., 0] for own in (self.numerators, self.denominators))
        return prices.T @ above - (prices * rates).T @ below

    def _aim(self, outcomes: np.ndarray, held_out: np.ndarray) -> float:
        hits = _weighted(self.numerators, outcomes) * self.constrained
        rates = hits.sum(axis=1) / self.rows.sum(axis=1)
        inverses = self.constrained * (1 / self.rows.clip(1) + 1 / held_out.clip(1))
        error = np.sqrt(rates * (1 - rates) * np.sort(inverses)[:, -2:].sum(axis=1)).max()
        tolerance = self.server.fairness.tolerance
        return float(max(tolerance - _MARGIN * error, _LEAST_AIM * tolerance))


def rate_weights(criterion: str, favourable: int) -> tuple[np.ndarray, np.ndarray]:
    """`[events, label, decision]`, of the numerators and of the denominators."""
    by_labels = {
        "statistical-parity": np.ones((1, 2)),
        "equal-opportunity": np.eye(2)[[favourable]],
        "equalized-odds": np.eye(2),
    }
    if (events := by_labels.get(criterion)) is not None:
        return events[..., None] * [0, 1], events[..., None] * [1, 1]
    above, below = gaps.weights("TP/(TP+FP)" if criterion == "predictive-parity" else criterion)
    order = slice(None, None, 1 if favourable else -1)
    return above[None, order, order], below[None, order, order]


def constrained_rows(criterion: str, view: View, outcomes: np.ndarray) -> np.ndarray:
    rows = _weighted(rate_weights(criterion, view.favourable)[1], outcomes) * view.compared
    if ((rows >= gaps.SMALL).sum(axis=1) < 2).any():
        raise InputError(
            f"{criterion} needs two groups with {gaps.SMALL} training rows behind each rate. "
            "Merge groups, name fewer sensitive columns, or leave out --fair."
        )
    return rows * (rows >= gaps.SMALL)


def _weighted(weights: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    return np.einsum("eld,cld->ec", weights, outcomes)


def loss_terms(weights: np.ndarray, probability: np.ndarray | float = 0) -> np.ndarray:
    """The log loss times `weights`, plus a multiple of the probability, by cell and label."""
    return np.stack([weights, weights * [0, 1], probability + 0 * weights], axis=-1)


def cost_terms(prices: np.ndarray) -> np.ndarray:
    """Learn the cheaper decision, by how much cheaper it is, if a positive one costs `prices` more."""
    costs = prices + np.array([1, -1])
    return np.stack([np.abs(costs), (-costs).clip(0), 0 * costs], axis=-1)


@dataclass(frozen=True)
class MitigatedModel:
    """`treatment` is what prediction must apply, and `figures` the method's own diagnostics."""

    model: np.ndarray
    treatment: Treatment = field(default_factory=Treatment)
    figures: dict[str, float] = field(default_factory=dict)


# The next state, or the result after the last round; and the models that the round evaluated.
RoundResult = tuple[State | MitigatedModel, list[Evaluation]]


class Mitigator(ABC):
    """It keeps nothing between rounds, so any round can be repeated or resumed."""

    # How often at most it goes through the shared model's schedule. If never, it fine-tunes that model.
    passes: ClassVar[int] = 0

    def rounds(self, context: TrainingContext) -> int:
        usual = context.training.rounds
        return self.passes * usual or int(context.settings.get("fair-rounds", 2 * usual))

    @abstractmethod
    def start(self, problem: Problem) -> State | MitigatedModel:
        """The first state, or the result if there is nothing to do."""

    @abstractmethod
    def step(self, problem: Problem, state: State, number: int) -> RoundResult:
        """Round `number`, from 1, with at most one round of training."""


class PostProcessor(Mitigator):
    """Fits a treatment of the shared model's outputs, in one round and without training."""

    @abstractmethod
    def fit(self, problem: Problem) -> RoundResult: ...

    def rounds(self, context: TrainingContext) -> int:
        return 1

    def start(self, problem: Problem) -> State:
        return {}

    def step(self, problem: Problem, state: State, number: int) -> RoundResult:
        if problem.baseline.gap <= problem.aim:
            return MitigatedModel(problem.shared), []
        return self.fit(problem)
