"""A site's encoded rows, and the training and scoring done on them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np

from fedmerit.core.errors import RunError, quoted
from fedmerit.core.randomness import stream
from fedmerit.data.encoding import Rows, join_rows
from fedmerit.data.scoring.tasks import TASKS, Classification, Metric, best_guess, judged_by
from fedmerit.data.treatment import Treatment
from fedmerit.federation.disclosure.rows import merged
from fedmerit.federation.disclosure.rule import Rule, people_in
from fedmerit.federation.messages import (
    COORDINATOR,
    Gradients,
    Noise,
    Preparation,
    Prepared,
    Scores,
    Step,
    Trained,
)
from fedmerit.federation.model import LocalRound, Model, SgdModel, StepModifiers
from fedmerit.federation.site import private, private_rows, sampling
from fedmerit.federation.site.leaks import predictive_power, telling_missing
from fedmerit.federation.site.sampling import deal_groups, group_errors, secret_of

Result = TypeVar("Result")
Side = Literal["training", "validation"]
_ROWS_A_TASK, _TINY = 32_768, 256
_OUTPUTS_A_TASK = 2**20


class Learner:
    """Keeps nothing between rounds, so any request can be repeated after a restart.

    `rule` is the study's. Rows that are not `guarded` are the coordinator's own, or under noise.
    """

    # False only for a planted free rider.
    uses_rows = True

    def __init__(
        self,
        name: str,
        rows: Rows,
        request: Preparation,
        model: Model,
        workers: Executor,
        rule: Rule,
        guarded: bool,
        is_private: bool,
    ) -> None:
        self.name, self.seed, self.workers = name, request.seed, workers
        self.schema, self._target = request.agreed, request.agreed.target
        self.model, self._treatment = model, Treatment()
        self.rule, self.guard = rule, rule if guarded and not is_private else Rule()
        self._own: dict[Side, Rows] = {}
        self._remembered: dict[object, Any] = {}
        self.folds, self.is_peer = request.model.folds, request.as_peer
        self._predictive_power = (
            {}
            if is_private
            or (request.trial and request.trial.nested)
            or len(rows) < request.leak_rows
            else predictive_power(rows, request.agreed, self.guard, self._stream("leaks"))
        )
        self._telling_missing = () if is_private else telling_missing(rows, request.agreed, rule)
        split_seed = request.trial.split_seed if request.trial else request.seed
        rows = self._as_used(rows, split_seed)
        by_class = TASKS[self._target.task].has_classes

        def hold_out(rows: Rows, seed: int, purpose: str) -> np.ndarray:
            def part(share: float) -> np.ndarray:
                if rows.persons is not None:
                    return sampling.hold_out_people(rows, by_class, share, stream(seed, purpose))
                return sampling.hold_out(rows.targets, by_class, share, stream(seed, name, purpose))

            held, least, people = part(request.holdout), self.guard.least, rows.people or len(rows)
            # It could give no score of too few. So it holds out enough, or else they all train.
            for count in range(least, people // 2 + 1) if request.holdout and least > 1 else ():
                if people_in(held, rows.persons) >= least:
                    break
                held = part(count / people)
            return held & ~self.guard.is_few(people_in(held, rows.persons))

        self._holds_out = request.holdout > 0
        self._protection = request.protection
        if request.protection == "noise":
            held = private_rows.held_out(rows, request.holdout, by_example=is_private)
        else:
            held = hold_out(rows, split_seed, "hold out")
        if request.trial and request.trial.nested:
            rows = rows.take(~held)
            held = hold_out(rows, self.seed, "nested")
        self._training, self._validation = rows.take(~held), rows.take(held)
        if is_private and (scored := self._validation.persons) is not None:
            self._validation = self._validation.take(private_rows.one_each(scored))
        if request.model.folds:
            count, own = request.model.folds, stream(split_seed, name, "folds")
            folds = (
                sampling.deal_folds(rows.targets, count, own)
                if rows.persons is None
                else sampling.deal_people(rows, by_class, count, stream(split_seed, "folds"), own)
            )
            self._training = self._validation = replace(rows, folds=folds)
        elif request.every_row:
            self._training, self._validation = rows, self._validation if held.any() else rows
        if self.guard.is_few(self.people("validation")):
            self._validation = self._validation.take(slice(0))
        self.metrics = TASKS[self._target.task].defined_metrics(self._validation.outcomes)
        guess = (
            best_guess(self._target, self._validation.targets)
            if name == COORDINATOR
            else TASKS[self._target.task].chance_outputs(self._target)
        )
        self._guesses = np.tile(guess, (1, len(self._validation), 1))
        self._groups, self._grouping = deal_groups(
            self._target.task, self._validation, rule.least, self._stream("groups")
        )

    @staticmethod
    def pooling(learners: Sequence["Learner"]) -> "Learner":
        pooled = copy(learners[0])
        pooled.__class__, pooled.name, pooled.guard, pooled._own = Learner, "", Rule(), {}
        pooled._training = join_rows([learner._training for learner in learners])
        return pooled

    def treated(self, treatment: Treatment | None, to_train: bool = False) -> "Learner":
        """This site as a mitigation sees it, for one request."""
        if treatment is None:
            return self
        if not treatment.fits(self.schema):
            raise RunError(
                f"Site {quoted(self.name)} got a mitigation that does not fit its columns. "
                "Check that both sides run the same fedmerit."
            )
        changed, own = (
            copy(self),
            treatment.inputs(self.own_rows("training"), self.schema) if to_train else None,
        )
        changed._treatment, changed._own = treatment, {}
        changed._training = treatment.inputs(self._training, self.schema)
        changed._validation = treatment.inputs(self._validation, self.schema)
        if own is not None and len(own):
            changed._own["training"] = treatment.training_rows(
                own, self.schema, self._stream("synthetic")
            )
        for cached in ("_predictor", "_training_predictor"):
            vars(changed).pop(cached, None)
        return changed

    def ready(self) -> Prepared:
        rows: dict[str, Any] = {
            "rows_train": len(self._training),
            "rows_validation": len(self._validation),
        }
        if self._training.persons is not None:
            rows["people"] = self._training.people, self._validation.people
        if self._protection is None:
            return Prepared(
                **rows,
                chance=self.chance,
                predictive_power=self._predictive_power,
                telling_missing=self._telling_missing,
                groups=self._groups,
            )
        if self._protection == "masks":
            return Prepared(**rows, chance={}, predictive_power={}, groups=0)
        return Prepared(
            rows_train=0,
            rows_validation=0,
            chance=private.chance_levels(self._target) if self._holds_out else {},
            predictive_power={},
            groups=private.ERROR_DRAWS * self._holds_out,
        )

    def people(self, side: Side) -> int:
        return self._people[side] if self._training.persons is not None else len(self.rows(side))

    @cached_property
    def _people(self) -> dict[Side, int]:
        return {side: self.rows(side).people or 0 for side in ("training", "validation")}

    def own_rows(self, side: Side) -> Rows:
        """The rows behind a model or gradient that is seen to be this site's own."""
        if side not in self._own:
            self._own[side] = merged(self.rows(side), self.schema, self.guard)
        return self._own[side]

    def remembered(self, key: object, make: Callable[[], Result]) -> Result:
        """For a small fact about the rows that every request of some kind needs."""
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    @cached_property
    def secret(self) -> bytes:
        return secret_of(self._training)

    def _as_used(self, rows: Rows, split_seed: int) -> Rows:
        return rows

    @property
    def _sgd_model(self) -> SgdModel:
        if not isinstance(self.model, SgdModel):
            raise RunError(
                f"Site {quoted(self.name)} got a gradient step for a model that takes none."
            )
        return self.model

    @property
    def is_tiny(self) -> bool:
        return len(self._training) + len(self._validation) <= _TINY

    @property
    def chance(self) -> dict[Metric, float]:
        task, targets = self._target.task, self._validation.outcomes
        return {
            metric: float(TASKS[task].score(metric, self._guesses, targets)[0])
            for metric in self.metrics
        }

    def train(
        self,
        models: np.ndarray,
        step: Step,
        modifiers: StepModifiers | None = None,
        noise: Noise | None = None,
    ) -> Trained:
        if noise is not None:
            return self._train_privately(models, step, modifiers, noise)
        rows = self.own_rows("training")
        if step.rows is not None and step.rows < len(rows):
            rows = rows.take(self._stream("part").permutation(len(rows))[: step.rows])
            rows = merged(rows, self.schema, self.guard)
        if not len(rows):
            return Trained(models=models, losses=np.zeros(len(models)))
        return self._train(rows, models, step, modifiers)

    def losses(self, models: np.ndarray) -> np.ndarray:
        """Each model's mean over the training rows."""
        if self.guard.is_few(self.people("training")):
            return np.zeros(len(models))
        return np.concatenate(
            self._in_parts(lambda part: self._losses(models[part]), len(models), 8)
        )

    def score(
        self, models: np.ndarray, metrics: Sequence[Metric], errors_of: Metric | None = None
    ) -> Scores:
        self.require_stack(models)
        wanted = [metric for metric in metrics if metric in self.metrics]
        if not wanted:
            return Scores(metrics={})
        task, targets, predict = self._target.task, self._validation.outcomes, self._predictor
        errors_of = errors_of if errors_of in wanted and self._groups else None

        def errors(outputs: np.ndarray) -> list[np.ndarray]:
            return (
                [group_errors(errors_of, task, outputs, targets, self._grouping)]
                if errors_of
                else []
            )

        def score_part(part: slice) -> list[np.ndarray]:
            outputs = self._treatment.outputs(predict(models[part]), self._validation, self.schema)
            # A model that overflowed has no score; a rank statistic would hide that.
            broken = ~np.isfinite(outputs).all(axis=(1, 2))
            with np.errstate(all="ignore"):
                judged = {metric: judged_by(metric, outputs, self._target) for metric in wanted}
                scores = [TASKS[task].score(metric, judged[metric], targets) for metric in wanted]
                spread = errors(judged[errors_of]) if errors_of else []
                return [np.where(broken, np.nan, values) for values in scores] + spread

        most = _OUTPUTS_A_TASK // (len(targets) * self._target.outputs * 8)
        columns = [
            np.concatenate(c)
            for c in zip(*self._in_parts(score_part, len(models), most), strict=True)
        ]
        found = np.concatenate([columns.pop(), *errors(self._guesses)]) if errors_of else None
        return Scores(metrics=dict(zip(wanted, columns, strict=True)), errors=found)

    def differentiate(
        self, models: np.ndarray, side: Side, direction: np.ndarray | None
    ) -> Gradients:
        if not len(rows := self.own_rows(side)):
            return Gradients(gradients=np.zeros_like(models))
        parts = self._in_parts(
            lambda part: self._sgd_model.gradients(rows, models[part], direction),
            len(models),
            len(models) if len(rows) <= _TINY else 1,
        )
        return Gradients(gradients=np.concatenate(parts, dtype=np.float32))

    def rows(self, side: Side) -> Rows:
        return self._training if side == "training" else self._validation

    def predict(self, side: Side, models: np.ndarray) -> np.ndarray:
        return (self._training_predictor if side == "training" else self._predictor)(models)

    def roc(self, model: np.ndarray) -> np.ndarray | None:
        task = TASKS[self._target.task]
        if "auroc" not in self.metrics or not isinstance(task, Classification):
            return None
        return task.roc_curve(self._predictor(model[None])[0], self._validation.targets)

    @cached_property
    def initial(self) -> np.ndarray:
        return self.model.initial()

    @cached_property
    def _predictor(self) -> Callable[[np.ndarray], np.ndarray]:
        return self.model.predictor(self._validation)

    @cached_property
    def _training_predictor(self) -> Callable[[np.ndarray], np.ndarray]:
        return self.model.predictor(self._training)

    def _losses(self, models: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            outputs = self._training_predictor(models)
            return TASKS[self._target.task].score("loss", outputs, self._training.targets)

    def _train(
        self, rows: Rows, models: np.ndarray, step: Step, modifiers: StepModifiers | None
    ) -> Trained:
        random = self._stream("round", step.round, *[step.repeat] * bool(step.repeat))
        order = sampling.batches(len(rows), step.batch_size, step.epochs, random)
        work = LocalRound(
            order, step.rate(len(rows)), step.clip, int(random.integers(2**32)), step.decay
        )
        train = self._sgd_model.trainer(rows, work)
        parts = self._in_parts(
            lambda part: train(models[part], modifiers and modifiers.part(part)),
            len(models),
            _ROWS_A_TASK // order.size,
        )
        trained, losses = (np.concatenate(part) for part in zip(*parts, strict=True))
        return Trained(models=trained, losses=losses)

    def _train_privately(
        self, models: np.ndarray, step: Step, modifiers: StepModifiers | None, noise: Noise
    ) -> Trained:
        def train_one(part: slice) -> np.ndarray:
            own = modifiers and modifiers.part(part)
            return private.train(self._sgd_model, self._training, models[part][0], step, noise, own)

        count = len(models)
        return Trained(models=np.stack(self._in_parts(train_one, count, 1)), losses=np.zeros(count))

    def require_stack(self, models: np.ndarray) -> None:
        fits = models.shape[1:] == (self.model.size,) and models.dtype == self.model.dtype
        if not (fits and len(models) and np.isfinite(models).all()):
            raise RunError(
                f"Site {quoted(self.name)} expects stacks of {self.model.size:,} finite "
                f"parameters, and got {models.dtype} of shape {models.shape}. Check that both "
                "sides have the same model code."
            )

    def mismatch(self, what: str = "sums that do not fit its model or columns") -> RunError:
        return RunError(
            f"Site {quoted(self.name)} was asked for {what}. Check that both sides run the same fedmerit."
        )

    def _stream(self, *labels: str | int) -> np.random.Generator:
        return stream(self.seed, self.name, *labels)

    def _in_parts(self, work: Callable[[slice], Result], models: int, most: int) -> list[Result]:
        step = max(1, most)
        if self.is_tiny and models <= step:
            return [work(slice(None))]  # Handing over to another thread would take longer.
        return list(self.workers.map(work, (slice(i, i + step) for i in range(0, models, step))))
