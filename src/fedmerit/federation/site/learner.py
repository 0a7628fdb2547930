"""A site's encoded rows, and the training and scoring done on them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal, TypeVar

import numpy as np

from fedmerit.core.errors import InputError, RunError, quoted
from fedmerit.core.randomness import stream
from fedmerit.data.encoding import Rows, join_rows
from fedmerit.data.scoring.tasks import TASKS, Classification, Metric, best_guess, judged_by
from fedmerit.data.treatment import Treatment
from fedmerit.federation.disclosure import Rule, merged, people_in
from fedmerit.federation.messages import (
    COORDINATOR,
    Noise,
    Preparation,
    Prepared,
    Scores,
    Step,
    Trained,
)
from fedmerit.federation.model import LocalRound, Model, SgdModel, StepModifiers
from fedmerit.federation.site import private, sampling
from fedmerit.federation.site.leaks import predictive_power, telling_missing
from fedmerit.federation.site.sampling import group_errors, secret_of

Result = TypeVar("Result")
Predictor = Callable[[np.ndarray], np.ndarray]
Side = Literal["training", "validation"]
_ROWS_A_TASK, TINY = 32_768, 256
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
        self.folds, self.is_peer = request.model.folds, request.as_peer
        self._request, self._task = request, TASKS[self._target.task]
        self._own: dict[Side, Rows] = {}
        self._predictors: dict[Side, Predictor] = {}
        self._remembered: dict[object, Any] = {}
        # Where the two sides are halves of these rows, they need no joining.
        self._both: Rows | None = None
        is_nested, self._power = request.trial and request.trial.nested, {}
        if not (is_private or is_nested or len(rows) < request.leak_rows):
            self._power = predictive_power(rows, self.schema, self.guard, self._stream("leaks"))
        self._telling = () if is_private else telling_missing(rows, self.schema, rule)
        self._training, self._validation = self._split(rows, is_private)
        if self.guard.is_few(self.people("validation")):
            self._validation = self._validation.take(slice(0))
        self.metrics = self._task.defined_metrics(self._validation.outcomes)
        guess = self._task.chance_outputs(self._target)
        if name == COORDINATOR:
            guess = best_guess(self._target, self._validation.targets)
        self._guesses = np.tile(guess, (1, len(self._validation), 1))
        self.groups, self.grouping = sampling.deal_groups(
            self._target.task, self._validation, rule.least, partial(self._stream, "groups")
        )

    @cached_property
    def kind(self) -> object | None:
        """Simulated sites of one kind can answer as a crowd: tiny, with a person a row and no times."""
        rows = self._training
        is_plain = rows.persons is None and rows.times is None and rows.examples is None
        if not (is_plain and self.is_tiny) or self._request.protection == "noise":
            return None
        return id(self.schema), self.rule.least, self.guard.least

    def _split(self, rows: Rows, is_private: bool) -> tuple[Rows, Rows]:
        """Into those for training and those for validation."""
        request = self._request
        seed = request.trial.split_seed if request.trial else request.seed
        rows = self._as_used(rows, seed)
        if request.protection == "noise":
            held = private.held_out(rows, request.holdout, by_example=is_private)
        elif rows.later is not None and self.name != COORDINATOR:
            held = self._later(rows.later, rows)
        else:
            held = self._held_out(rows, seed, "hold out")
        if request.trial and request.trial.nested:
            rows = rows.take(~held)
            held = self._held_out(rows, self.seed, "nested")
        if self.folds:
            own, common = stream(seed, self.name, "folds"), stream(seed, "folds")
            if rows.persons is None:
                folds = sampling.deal_folds(rows.targets, self.folds, own)
            else:
                folds = sampling.deal_people(rows, self._task.has_classes, self.folds, common, own)
            rows = replace(rows, folds=rows.alike_in_kin(folds))
            return rows, rows
        if not (is_private or request.every_row):
            self._both, cut = rows.take(np.argsort(held, stable=True)), int((~held).sum())
            return self._both.take(slice(cut)), self._both.take(slice(cut, None))
        validation = rows.take(held)
        if is_private and validation.persons is not None:
            validation = validation.take(private.one_each(validation.persons))
        if request.every_row:
            return rows, validation if held.any() else rows
        return rows.take(~held), validation

    def _later(self, later: np.ndarray, rows: Rows) -> np.ndarray:
        if (held := rows.alike_in_kin(later)).all():
            raise InputError(
                f"Site {quoted(self.name)} has no row up to --holdout-after, and so none to train on. "
                "Choose a later value, or leave that site out."
            )
        return held & ~self.guard.is_few(people_in(held, rows.persons))

    def _held_out(self, rows: Rows, seed: int, purpose: str) -> np.ndarray:
        def part(share: float) -> np.ndarray:
            by_class, own = self._task.has_classes, stream(seed, self.name, purpose)
            if rows.persons is None:
                held = sampling.hold_out(rows.targets, by_class, share, own)
            else:
                held = sampling.hold_out_people(rows, by_class, share, stream(seed, purpose))
            # Some row must be left to train on.
            return held if (together := rows.alike_in_kin(held)).all() else together

        share, least, people = self._request.holdout, self.guard.least, rows.people or len(rows)
        held = part(share)
        # It could give no score of too few. So it holds out enough, or else they all train.
        for count in range(least, people // 2 + 1) if share and least > 1 else ():
            if people_in(held, rows.persons) >= least:
                break
            held = part(count / people)
        return held & ~self.guard.is_few(people_in(held, rows.persons))

    @staticmethod
    def pooling(learners: Sequence["Learner"]) -> "Learner":
        pooled = copy(learners[0])
        pooled.__class__, pooled.name, pooled.guard, pooled._own = Learner, "", Rule(), {}
        pooled._training = join_rows([learner._training for learner in learners])
        pooled._predictors, pooled.uses_rows, pooled._both = {}, True, None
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
        changed = copy(self)
        changed._treatment, changed._own, changed._predictors = treatment, {}, {}
        changed._both = None
        changed._training = treatment.inputs(self._training, self.schema)
        changed._validation = treatment.inputs(self._validation, self.schema)
        if to_train and len(own := treatment.inputs(self.own_rows("training"), self.schema)):
            random = self._stream("synthetic")
            changed._own["training"] = treatment.training_rows(own, self.schema, random)
        return changed

    def ready(self) -> Prepared:
        request, training, validation = self._request, self._training, self._validation
        if request.protection == "noise":
            chance = private.chance_levels(self._target) if request.holdout else {}
            groups = private.ERROR_DRAWS if request.holdout else 0
            return Prepared(rows_train=0, rows_validation=0, chance=chance, groups=groups)
        said: dict[str, Any] = {"rows_train": len(training), "rows_validation": len(validation)}
        if training.persons is not None:
            said["people"] = training.people, validation.people
        if request.protection is None:
            said |= {"chance": self.chance, "groups": self.groups}
            said |= {"predictive_power": self._power, "telling_missing": self._telling}
        return Prepared(**said)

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
        return len(self._training) + len(self._validation) <= TINY

    @property
    def chance(self) -> dict[Metric, float]:
        targets = self._validation.outcomes
        return {m: float(self._task.score(m, self._guesses, targets)[0]) for m in self.metrics}

    def train(
        self,
        models: np.ndarray,
        step: Step,
        modifiers: StepModifiers | None = None,
        noise: Noise | None = None,
    ) -> Trained:
        no_losses = np.zeros(len(models))
        if noise is not None:

            def train_privately(part: slice) -> np.ndarray:
                start, own = models[part][0], modifiers and modifiers.part(part)
                return private.train(self._sgd_model, self._training, start, step, noise, own)

            trained = np.stack(self._in_parts(train_privately, len(models), 1))
            return Trained(models=trained, losses=no_losses)
        rows = self.own_rows("training")
        if step.rows is not None and step.rows < len(rows):
            rows = rows.take(self._stream("part").permutation(len(rows))[: step.rows])
            rows = merged(rows, self.schema, self.guard)
        if not len(rows):
            return Trained(models=models, losses=no_losses)
        random = self._stream("round", step.round, *([step.repeat] if step.repeat else []))
        order = sampling.batches(len(rows), step.batch_size, step.epochs, random)
        seed = int(random.integers(2**32))
        work = LocalRound(order, step.rate(len(rows)), step.clip, seed, step.decay)
        train = self._sgd_model.trainer(rows, work)
        parts = self._in_parts(
            lambda part: train(models[part], modifiers and modifiers.part(part)),
            len(models),
            _ROWS_A_TASK // order.size,
        )
        trained, losses = map(np.concatenate, zip(*parts, strict=True)) if parts[1:] else parts[0]
        return Trained(models=trained, losses=losses)

    def losses(self, models: np.ndarray) -> np.ndarray:
        """Each model's mean over the training rows."""
        if self.guard.is_few(self.people("training")):
            return np.zeros(len(models))

        def of_part(part: slice) -> np.ndarray:
            with np.errstate(all="ignore"):
                outputs = self.predict("training", models[part])
                return self._task.score("loss", outputs, self._training.targets)

        return np.concatenate(self._in_parts(of_part, len(models), 8))

    def score(
        self, models: np.ndarray, metrics: Sequence[Metric], errors_of: Metric | None = None
    ) -> Scores:
        self.require_stack(models)
        wanted = [metric for metric in metrics if metric in self.metrics]
        if not wanted:
            return Scores(metrics={})
        targets, predict = self._validation.outcomes, self._predictor("validation")
        errors_of = errors_of if errors_of in wanted and self.groups else None

        def errors(metric: Metric, outputs: np.ndarray) -> np.ndarray:
            return group_errors(metric, self._target.task, outputs, targets, self.grouping)

        def score_part(part: slice) -> list[np.ndarray]:
            outputs = self._treatment.outputs(predict(models[part]), self._validation, self.schema)
            # A model that overflowed has no score; a rank statistic would hide that.
            broken = ~np.isfinite(outputs).all(axis=(1, 2))
            with np.errstate(all="ignore"):
                judged = {metric: judged_by(metric, outputs, self._target) for metric in wanted}
                scores = [self._task.score(metric, judged[metric], targets) for metric in wanted]
                spread = [errors(errors_of, judged[errors_of])] if errors_of else []
                return [np.where(broken, np.nan, values) for values in scores] + spread

        most = _OUTPUTS_A_TASK // (len(targets) * self._target.outputs * 8)
        parts = self._in_parts(score_part, len(models), most)
        columns, found = list(map(np.concatenate, zip(*parts, strict=True))), None
        if errors_of:
            found = np.concatenate([columns.pop(), errors(errors_of, self._guesses)])
        return Scores(metrics=dict(zip(wanted, columns, strict=True)), errors=found)

    def gradients(self, models: np.ndarray, side: Side, direction: np.ndarray | None) -> np.ndarray:
        if not len(rows := self.own_rows(side)) or (side == "training" and not self.uses_rows):
            return np.zeros_like(models)
        parts = self._in_parts(
            lambda part: self._sgd_model.gradients(rows, models[part], direction),
            len(models),
            len(models) if len(rows) <= TINY else 1,
        )
        return np.concatenate(parts, dtype=np.float32)

    def rows(self, side: Side) -> Rows:
        return self._training if side == "training" else self._validation

    def fitted_rows(self, every_row: bool) -> Rows:
        """The training rows and, with `every_row`, any that are held out from them."""
        training, validation = self._training, self._validation
        if not every_row or self._request.every_row or self.folds or not len(validation):
            return training
        if self._both is not None:
            return self._both
        return replace(join_rows([training, validation]), site=self.name)

    def are_both_sides(self, rows: Rows) -> bool:
        """Whether these are just its training rows and its held-out ones."""
        return rows is self._both

    def predict(self, side: Side, models: np.ndarray) -> np.ndarray:
        return self._predictor(side)(models)

    def roc(self, model: np.ndarray) -> np.ndarray | None:
        if "auroc" not in self.metrics or not isinstance(self._task, Classification):
            return None
        outputs = self.predict("validation", model[None])[0]
        return self._task.roc_curve(outputs, self._validation.targets)

    @cached_property
    def initial(self) -> np.ndarray:
        return self.model.initial()

    def _predictor(self, side: Side) -> Predictor:
        if side not in self._predictors:
            self._predictors[side] = self.model.predictor(self.rows(side))
        return self._predictors[side]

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
        if models <= step:
            return [work(slice(None))]
        return list(self.workers.map(work, (slice(i, i + step) for i in range(0, models, step))))
