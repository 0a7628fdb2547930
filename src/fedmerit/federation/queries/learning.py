"""Training, scoring and differentiating stacks of models."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from fedmerit.core.errors import RunError, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.data.scoring.tasks import Metric
from fedmerit.data.treatment import Treatment
from fedmerit.federation.accounting import Event, schedule
from fedmerit.federation.disclosure import fewest_behind
from fedmerit.federation.messages import Noise, Scores, Step, Trained
from fedmerit.federation.model import StepModifiers, are_parameters
from fedmerit.federation.query import Query, registered
from fedmerit.federation.site import private
from fedmerit.federation.site.crowd import Crowd
from fedmerit.federation.site.crowd_scores import scores_of_all
from fedmerit.federation.site.learner import Learner, Side
from fedmerit.federation.site.site_data import SiteData

ON_MERGED_ROWS = (
    "The site first merges the levels and missing values that too few people have here, caps a number that "
    "a few dominate, and gives anyone in a rare class the inputs of those most like them."
)


def behind_own_rows(learner: Learner, side: Side) -> list[int]:
    """The smallest group that has anyone."""

    def count() -> list[int]:
        found = fewest_behind(learner.own_rows(side), learner.schema, learner.guard)
        return [int(found[found > 0].min())] if found.any() else []

    return learner.remembered(("behind rows", side), count)


@registered
class Train(Query):
    """Train each of `[K, P]` models for one round; if asked, also give its mean loss beforehand."""

    name = permission = "train"
    reply = Trained
    leaves = (
        "Models trained on this site's rows, with their losses. The analyst may pass them on to "
        "other sites for scoring."
    )
    behind = ON_MERGED_ROWS
    models: np.ndarray
    step: Step
    modifiers: StepModifiers | None = None
    with_start_losses: bool = False
    noise: Noise | None = None
    treatment: Treatment | None = None

    def compute(self, site: SiteData) -> Trained:
        site.begin_training()
        learner = site.learner.treated(self.treatment, True)
        learner.require_stack(self.models)
        if self.modifiers and not self.modifiers.fits(self.models):
            raise RunError(
                f"Site {quoted(site.name)} got step modifiers that do not fit the models. "
                "Check that both sides run the same fedmerit."
            )
        trained = learner.train(self.models, self.step, self.modifiers, self.noise)
        if not self.with_start_losses:
            return trained
        return trained.model_copy(update={"start_losses": learner.losses(self.models)})

    def people(self, reply: Trained, site: SiteData) -> ArrayLike:
        return behind_own_rows(site.learner, "training")

    def accepts(self, reply: Trained) -> bool:
        count, before = len(self.models), reply.start_losses
        return (
            reply.models.shape == self.models.shape
            and reply.models.dtype == np.float32
            and _one_number_a_model(reply.losses, count)
            and (before is not None) == self.with_start_losses
            and (before is None or are_metrics({"loss": before}, ["loss"], count))
        )

    @property
    def is_private(self) -> bool:
        return self.noise is not None and not (self.with_start_losses or self.treatment is not None)

    @property
    def event(self) -> Event | None:
        if self.noise is None:
            return None
        rate, steps = schedule(self.noise.rows, self.step.batch_size, self.step.epochs)
        count = steps * len(self.models)
        return Event(rows="training", noise=self.noise.multiplier, count=count, rate=rate)

    def in_parts(self, ways: int) -> list[Query]:
        own = self.modifiers
        return [
            self.model_copy(update={"models": self.models[p], "modifiers": own and own.part(p)})
            for p in _slices(len(self.models), ways)
        ]


@registered
class Score(Query):
    """Score each of `[K, P]` models on your validation rows."""

    name = permission = "score"
    reply = Scores
    leaves = (
        "Scores of the models that it is sent, and their sampling errors by random group of rows."
    )
    behind = "A score is over all the held-out people, and each group has enough of them."
    models: np.ndarray
    metrics: tuple[Metric, ...]
    errors_of: Metric | None = None
    groups: int = Field(default=0, ge=0, le=100)
    noise: Noise | None = None
    treatment: Treatment | None = None

    def compute(self, site: SiteData) -> Scores:
        site.begin_training()
        learner = site.learner.treated(self.treatment)
        if self.noise is None:
            return learner.score(self.models, self.metrics, self.errors_of)
        learner.require_stack(self.models)
        target, rows = learner.schema.target, learner.rows("validation")
        outputs = np.zeros((len(self.models), 0, target.outputs))
        outputs = learner.predict("validation", self.models) if len(rows) else outputs
        return private.scores(
            self.metrics, self.errors_of, self.groups, self.noise, target, outputs, rows.targets
        )

    def compute_all(self, crowd: Crowd) -> list[Scores] | None:
        if self.noise or self.treatment is not None:
            return None
        for site in crowd.sites:
            site.begin_training()
        return scores_of_all(crowd, self.models, self.metrics, self.errors_of)

    def people(self, reply: Scores, site: SiteData) -> ArrayLike:
        people = site.learner.people("validation")
        return [people] if reply.errors is None else [people, people // reply.errors.shape[1]]

    def accepts(self, reply: Scores) -> bool:
        groups = self.groups if self.errors_of else 0
        return are_scores(reply, self.metrics, len(self.models), groups)

    @property
    def is_private(self) -> bool:
        return self.noise is not None and self.treatment is None

    @property
    def event(self) -> Event | None:
        if self.noise is None:
            return None
        numbers = len(self.models) * len(self.metrics) + ("auroc" in self.metrics)
        return Event(rows="validation", noise=self.noise.multiplier, count=numbers)

    def in_parts(self, ways: int) -> list[Query]:
        # Noised scores are accounted by the request.
        parts = _slices(len(self.models), 1 if self.noise else ways)
        return [self.model_copy(update={"models": self.models[part]}) for part in parts]

    def joined(self, replies: Sequence[Any]) -> Scores:
        errors, names = replies[0].errors, replies[0].metrics
        if errors is not None:
            # Each part ends with the errors of guessing.
            errors = np.concatenate([*(reply.errors[:-1] for reply in replies), errors[-1:]])
        metrics = {m: np.concatenate([reply.metrics[m] for reply in replies]) for m in names}
        return Scores(metrics=metrics, errors=errors)


class Gradients(Frozen):
    gradients: np.ndarray


@registered
class Differentiate(Query):
    """The mean loss's gradient at each of `[K, P]` models, or its Hessian times `direction`."""

    name = permission = "differentiate"
    reply = Gradients
    only_in = ("exact", "sgd")
    leaves = "For some measures, a network's gradient, or its Hessian times a vector."
    behind = "They are over the same merged rows as a trained model."
    models: np.ndarray
    rows: Side
    direction: np.ndarray | None = None

    def compute(self, site: SiteData) -> Gradients:
        site.learner.require_stack(self.models)
        if self.direction is not None:
            site.learner.require_stack(self.direction[None])
        return Gradients(gradients=site.learner.gradients(self.models, self.rows, self.direction))

    def people(self, reply: Gradients, site: SiteData) -> ArrayLike:
        return behind_own_rows(site.learner, self.rows)

    def accepts(self, reply: Gradients) -> bool:
        return are_parameters(reply.gradients, self.models.shape)


def are_scores(reply: Scores, asked: Collection[Metric], models: int, groups: int) -> bool:
    errors = None if reply.errors is None else (reply.errors.shape, reply.errors.dtype)
    expected = ((models + 1, groups), np.float64) if groups else None
    return errors == expected and are_metrics(reply.metrics, asked, models)


def are_metrics(found: Mapping[Metric, np.ndarray], asked: Collection[Metric], models: int) -> bool:
    return found.keys() == set(asked) and all(
        _one_number_a_model(values, models) and _in_range(metric, values)
        for metric, values in found.items()
    )


def _slices(count: int, ways: int) -> list[slice]:
    size = -(-count // ways)
    return [slice(start, start + size) for start in range(0, count, size)]


def _one_number_a_model(values: np.ndarray, models: int) -> bool:
    return values.shape == (models,) and values.dtype == np.float64


def _in_range(metric: str, values: np.ndarray) -> bool:
    low, high = -np.inf if metric == "r2" else 0, np.inf if metric == "loss" else 1
    return not any(value < low or value > high for value in values.tolist())
