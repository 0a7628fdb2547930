"""Tasks. Each owns its loss, its metrics, its chance level and how a prediction is written.

Outputs are `[K, rows, outputs]` for a stack of K models, unless said otherwise.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from fedmerit.core.errors import listed, quoted
from fedmerit.data.schema import Target, TaskName
from fedmerit.data.scoring import ranking
from fedmerit.data.scoring.risk_sets import PartialLikelihood, RiskSets

Metric = Literal["auroc", "loss", "accuracy", "r2", "concordance"]
# Stands for a class that the rows lack, whose logit would be infinite.
_NO_ROWS = 1e-9
Rankings = Iterator[tuple[np.ndarray, np.ndarray]]


def log_probabilities(outputs: np.ndarray) -> np.ndarray:
    """Class log-probabilities along the last axis, from one logit or from one for each class."""
    outputs = outputs.astype(np.float64)
    if outputs.shape[-1] == 1:
        outputs = np.concatenate([np.zeros_like(outputs), outputs], axis=-1)
    shifted = outputs - outputs.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


class Task(ABC):
    """What a model's raw outputs mean.

    Attributes:
        metrics: Those that suit it, the default utility first.
        absurd_loss: Losses start near one, so training that reaches this has diverged.
    """

    metrics: tuple[Metric, ...]
    has_classes = True
    absurd_loss = 1e3

    @abstractmethod
    def goal(self, label: str, classes: list[str]) -> str:
        """What is predicted, in words."""

    @abstractmethod
    def chance_outputs(self, target: Target) -> np.ndarray:
        """The outputs of the best model that ignores its inputs."""

    @abstractmethod
    def can_rank(self, targets: np.ndarray) -> bool:
        """Whether these rows differ enough for the first of its metrics."""

    def defined_metrics(self, targets: np.ndarray) -> tuple[Metric, ...]:
        """Those that these rows can give."""
        if not len(targets):
            return ()
        return self.metrics if self.can_rank(targets) else self.metrics[1:]

    @abstractmethod
    def losses(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """`[K, rows]`, in float64."""

    def torch_loss(self, outputs: Any, targets: Any) -> Any:
        """Their mean, for PyTorch."""
        raise TypeError(f"{type(self).__name__} is not trained on batches of rows.")

    @abstractmethod
    def predictions(self, outputs: np.ndarray, target: Target) -> dict[str, np.ndarray]:
        """The columns that `predict` writes for one model's `[rows, outputs]`."""

    def by_row(self, metric: Metric, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """`[K, rows]`, for a metric that is a mean over rows."""
        return self.losses(outputs, targets)

    def score(self, metric: Metric, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """One value for each model."""
        return np.ascontiguousarray(self.by_row(metric, outputs, targets)).mean(axis=1)

    def influences(self, metric: Metric, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """`[K, rows]`: each row's part in the sampling error of each score."""
        by_row = self.by_row(metric, outputs, targets)
        return (by_row - by_row.mean(axis=1, keepdims=True)) / len(targets)


class Classification(Task):
    metrics = ("auroc", "loss", "accuracy")

    @abstractmethod
    def rankings(self, outputs: np.ndarray, targets: np.ndarray) -> Rankings:
        """Scores and the rows that they should put first, for each ranking that is judged."""

    @abstractmethod
    def decisions(self, outputs: np.ndarray) -> np.ndarray: ...

    def can_rank(self, targets: np.ndarray) -> bool:
        return np.ptp(targets) > 0

    def by_row(self, metric: Metric, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if metric == "accuracy":
            return self.decisions(outputs) == targets
        return self.losses(outputs, targets)

    def score(self, metric: Metric, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if metric != "auroc":
            return super().score(metric, outputs, targets)
        areas = [ranking.auroc(*pair) for pair in self.rankings(outputs, targets)]
        return np.stack(areas, axis=1).mean(axis=1)

    def influences(self, metric: Metric, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if metric != "auroc":
            return super().influences(metric, outputs, targets)
        parts = [ranking.auroc_influences(*pair) for pair in self.rankings(outputs, targets)]
        return np.mean(parts, axis=0)

    def roc_curve(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Of one model; for several classes, the mean of one against the rest."""
        return np.mean([ranking.roc_curve(*p) for p in self.rankings(outputs, targets)], axis=0)


class Binary(Classification):
    """One logit, for the second class."""

    def goal(self, label: str, classes: list[str]) -> str:
        return f"whether {quoted(label)} is {quoted(classes[1])} rather than {quoted(classes[0])}"

    def chance_outputs(self, target: Target) -> np.ndarray:
        return np.diff(np.log([group.rows for group in target.classes])).astype(np.float32)

    def losses(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        wrongness = np.where(targets > 0, -outputs[..., 0], outputs[..., 0]).astype(np.float64)
        return np.maximum(wrongness, 0) + np.log1p(np.exp(-np.abs(wrongness)))

    def torch_loss(self, outputs: Any, targets: Any) -> Any:
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(outputs[:, 0], targets)

    def rankings(self, outputs: np.ndarray, targets: np.ndarray) -> Rankings:
        yield outputs[..., 0], targets > 0

    def decisions(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[..., 0] > 0

    def predictions(self, outputs: np.ndarray, target: Target) -> dict[str, np.ndarray]:
        positive = outputs[:, 0].astype(np.float64) > target.cut
        return _predicted(target, positive, np.exp(log_probabilities(outputs))[:, 1])


class Multiclass(Classification):
    """A logit for each class."""

    def goal(self, label: str, classes: list[str]) -> str:
        return f"which of {len(classes)} classes {quoted(label)} takes ({listed(classes, 6)})"

    def chance_outputs(self, target: Target) -> np.ndarray:
        logs = np.log([group.rows for group in target.classes])
        return (logs - logs.mean()).astype(np.float32)

    def losses(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return -log_probabilities(outputs)[:, np.arange(len(targets)), targets.astype(int)]

    def torch_loss(self, outputs: Any, targets: Any) -> Any:
        from torch.nn.functional import cross_entropy

        return cross_entropy(outputs, targets.long())

    def rankings(self, outputs: np.ndarray, targets: np.ndarray) -> Rankings:
        logs = log_probabilities(outputs)
        return ((logs[..., int(index)], targets == index) for index in np.unique(targets))

    def decisions(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(axis=-1)

    def predictions(self, outputs: np.ndarray, target: Target) -> dict[str, np.ndarray]:
        probabilities = np.exp(log_probabilities(outputs))
        return _predicted(target, probabilities.argmax(axis=1), probabilities.max(axis=1))


class Regression(Task):
    """One output, for the standardised label."""

    metrics = ("r2", "loss")
    has_classes = False
    absurd_loss = 1e6
    # R squared divides by the site's own label variance, here as a share of the pooled one. A few
    # similar labels would multiply that site's errors until they decided every contribution.
    _LEAST_VARIANCE = 0.05

    def goal(self, label: str, classes: list[str]) -> str:
        return f"{quoted(label)} as a number (regression)"

    def chance_outputs(self, target: Target) -> np.ndarray:
        return np.zeros(1, np.float32)

    def can_rank(self, targets: np.ndarray) -> bool:
        return targets.var() >= self._LEAST_VARIANCE

    def losses(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.square(outputs[..., 0] - targets, dtype=np.float64)

    def torch_loss(self, outputs: Any, targets: Any) -> Any:
        from torch.nn.functional import mse_loss

        return mse_loss(outputs[:, 0], targets)

    def score(self, metric: Metric, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        loss = super().score("loss", outputs, targets)
        return 1 - loss / targets.var(dtype=np.float64) if metric == "r2" else loss

    def influences(self, metric: Metric, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if metric != "r2":
            return super().influences(metric, outputs, targets)
        losses = self.losses(outputs, targets)
        spread = np.square(targets - targets.mean(dtype=float))
        return (losses.mean(axis=1, keepdims=True) * spread / spread.mean() - losses) / spread.sum()

    def predictions(self, outputs: np.ndarray, target: Target) -> dict[str, np.ndarray]:
        values = outputs[:, 0].astype(float) * target.scale + target.mean
        return {"prediction": values, "score": values}


class Survival(Task):
    """One output, the logarithm of a relative hazard. Targets hold the event, the time and any entry.

    Rows are compared with each other, so the loss is minus the log partial likelihood of all of them.
    """

    metrics = ("concordance", "loss")

    def goal(self, label: str, classes: list[str]) -> str:
        return f"how soon {quoted(label)} becomes {quoted(classes[1])}"

    def chance_outputs(self, target: Target) -> np.ndarray:
        return np.zeros(1)

    def can_rank(self, targets: np.ndarray) -> bool:
        return ranking.has_pairs(*_follow_up(targets))

    def losses(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self._by_row(outputs, targets, lambda found: found.losses.clip(0))

    def score(self, metric: Metric, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if metric != "concordance":
            return super().score(metric, outputs, targets)
        return ranking.concordance(outputs[..., 0], *_follow_up(targets))

    def influences(self, metric: Metric, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if metric == "concordance":
            return ranking.concordance_influences(outputs[..., 0], *_follow_up(targets))
        # A row also adds to the loss of each event for which it is at risk.
        parts = self._by_row(outputs, targets, lambda found: found.losses + found.expected)
        return (parts - parts.mean(axis=1, keepdims=True)) / len(targets)

    def predictions(self, outputs: np.ndarray, target: Target) -> dict[str, np.ndarray]:
        """From the logarithm of each row's cumulative hazard at the horizon."""
        assert target.time is not None
        risks = -np.expm1(-np.exp(np.minimum(outputs[:, 0], 10)))
        return _predicted(target, risks > target.time.threshold, risks)

    def _by_row(
        self,
        outputs: np.ndarray,
        targets: np.ndarray,
        part: Callable[[PartialLikelihood], np.ndarray],
    ) -> np.ndarray:
        sets, found = RiskSets(*_follow_up(targets), *targets.T[2:]), np.empty(outputs.shape[:2])
        for row, predictor in zip(found, outputs[:, sets.order, 0].astype(float), strict=True):
            row[sets.order] = part(PartialLikelihood(sets, predictor))
        return found


TASKS: dict[TaskName, Task] = {
    "binary": Binary(),
    "multiclass": Multiclass(),
    "regression": Regression(),
    "survival": Survival(),
}


def judged_by(metric: Metric, outputs: np.ndarray, target: Target) -> np.ndarray:
    """Outputs as the metric should see them: accuracy decides at the model's threshold."""
    if metric != "accuracy" or target.threshold is None:
        return outputs
    return outputs.astype(np.float64) - target.cut


def best_guess(target: Target, labels: np.ndarray) -> np.ndarray:
    """The outputs of the best model for these very rows that ignores its inputs."""
    if target.task == "regression":
        return np.array([labels.mean()])
    if target.task == "survival":
        return TASKS[target.task].chance_outputs(target)
    logs = np.log(np.bincount(labels.astype(int), minlength=len(target.classes)) + _NO_ROWS)
    return np.diff(logs) if target.outputs == 1 else logs - logs.mean()


def _predicted(target: Target, classes: np.ndarray, scores: np.ndarray) -> dict[str, np.ndarray]:
    names = np.array([group.name for group in target.classes])
    return {"prediction": names[classes.astype(int)], "score": scores}


def _follow_up(targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The times, and which of them ended in the event."""
    return targets[:, 1], targets[:, 0] > 0
