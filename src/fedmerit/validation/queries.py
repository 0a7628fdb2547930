"""A site's part in validating a finished model: calibration, and its score on a model made elsewhere."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from pydantic import PositiveFloat, PositiveInt

from fedmerit.core.errors import DivergedError, quoted
from fedmerit.data.encoding import Rows, join_rows
from fedmerit.data.scoring.tasks import TASKS, Metric, judged_by
from fedmerit.data.treatment import Treatment
from fedmerit.federation.messages import Sums
from fedmerit.federation.query import Statistic, are_counts, registered
from fedmerit.federation.site.crowd import Crowd, Stacked
from fedmerit.federation.site.learner import Learner
from fedmerit.federation.site.site_data import SiteData
from fedmerit.validation import statistics
from fedmerit.validation.crowd import bin_totals, own_calibrations
from fedmerit.validation.statistics import BIN_WIDTH, ESTIMATE, WIDTH, Pairs, pairs


class Judgement(Statistic):
    """About one finished model, on the validation rows. Like a score, it is a mean over rows.

    A survival model gives risks only with a `baseline`: its cumulative hazard at the time that is checked.
    """

    permission = "score"
    only_in = ("exact",)
    model: np.ndarray
    treatment: Treatment | None = None
    baseline: PositiveFloat | None = None

    def outputs(self, learner: Learner, rows: Rows | None = None) -> np.ndarray:
        """`[rows, outputs]`, for the validation rows unless others are given."""
        learner, model = learner.treated(self.treatment), self.model[None]
        learner.require_stack(model)
        if rows is not None:
            found = learner.model.predictor(rows)(model)
        else:
            found = learner.predict("validation", model)
            if self.treatment is not None:
                found = self.treatment.outputs(found, learner.rows("validation"), learner.schema)
        if not np.isfinite(found).all():
            raise DivergedError(
                f"The model's outputs at site {quoted(learner.name)} are not finite. Lower "
                "--learning-rate or leave it out, and use a new --out."
            )
        return found[0]

    def held_out(self, learner: Learner) -> Pairs:
        rows, target = learner.rows("validation"), learner.schema.target
        return pairs(self.outputs(learner), rows, target, self.baseline)

    def all_held_out(self, crowd: Crowd) -> tuple[Stacked, Pairs] | None:
        """None where the sites must answer one by one, as to name one whose outputs are not finite."""
        stacked = crowd.rows("validation")
        if self.treatment is not None or not len(stacked.rows):
            return None
        (outputs,) = crowd.predict(stacked, self.model[None])
        if not np.isfinite(outputs).all():
            return None
        return stacked, pairs(outputs, stacked.rows, crowd.first.schema.target)


@registered
class CalibrationSums(Judgement):
    """The `Pairs.sums` at these `[outcomes, 2, 2]` lines."""

    name = "calibration-sums"
    is_total = True
    leaves = "The sums from which the finished model's calibration line is fitted."
    behind = "They are over all the held-out people."
    lines: np.ndarray

    def sums(self, site: SiteData) -> np.ndarray:
        learner = site.learner
        if self.lines.shape != (statistics.outcome_count(learner.schema.target), 2, 2):
            raise learner.mismatch()
        if not len(learner.rows("validation")):
            return np.zeros((len(self.lines), 2, WIDTH))
        return self.held_out(learner).sums(self.lines)

    def total_of(self, crowd: Crowd) -> np.ndarray | None:
        if self.lines.shape != (statistics.outcome_count(crowd.first.schema.target), 2, 2):
            return None
        return found[1].sums(self.lines) if (found := self.all_held_out(crowd)) else None

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return reply.sums[0, :, :2]

    def is_plausible(self, sums: np.ndarray) -> bool:
        return are_counts(sums[..., :2])


@registered
class CalibrationBins(Judgement):
    """The `bin_sums`. The edges follow from the schema, so no request can move them."""

    name = "calibration-bins"
    is_total = True
    leaves = "Rows, predictions and labels, summed in fixed bins of the prediction."
    behind = "A bin with too few people is merged with its neighbours."

    def sums(self, site: SiteData) -> np.ndarray:
        learner, target = site.learner, site.learner.schema.target
        if learner.people("validation") < site.rule.least:
            return np.zeros((len(statistics.edges(target)) + 1, BIN_WIDTH))
        return statistics.bin_sums(self.held_out(learner), target, site.rule.least)

    def total_of(self, crowd: Crowd) -> np.ndarray | None:
        if (found := self.all_held_out(crowd)) is None:
            return None
        return bin_totals(*found, crowd.first.schema.target, crowd.first.rule.least)

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return reply.sums[:, 0]

    def is_plausible(self, sums: np.ndarray) -> bool:
        return are_counts(sums[:, [0, -1]])


@registered
class SiteValidation(Judgement):
    """The site's own `FIELDS`, and under each whether its rows define it. They do not add up.

    `every_row` is for a model that was trained without the site.
    """

    FIELDS: ClassVar = ("rows", "utility", "utility_se", *ESTIMATE)
    name = "site-validation"
    leaves = "This site's own score, mean prediction and mean label, and its calibration intercept and slope."
    behind = "The means need enough people, and the line enough with each outcome."
    shape: tuple[PositiveInt, ...] = (2, len(FIELDS))
    every_row: bool = False
    metric: Metric | None = None

    def sums(self, site: SiteData) -> np.ndarray:
        learner, least = site.learner, site.rule.least
        target, figures = learner.schema.target, np.full(len(self.FIELDS), np.nan)
        rows = learner.rows("validation")
        if self.every_row and rows is not learner.rows("training"):
            rows = join_rows([learner.rows("training"), rows])
        if (rows.people or len(rows)) < least:
            return np.zeros((2, len(figures)))
        outputs = self.outputs(learner, rows if self.every_row else None)
        figures[0], task = len(rows), TASKS[target.task]
        if self.metric and self.metric in task.defined_metrics(rows.outcomes):
            judged = judged_by(self.metric, outputs[None], target)
            parts = task.influences(self.metric, judged, rows.outcomes)[0]
            if rows.persons is not None:
                parts = np.bincount(np.unique(rows.persons, return_inverse=True)[1], parts)
            figures[1] = task.score(self.metric, judged, rows.outcomes)[0]
            figures[2] = np.sqrt(parts @ parts * len(parts) / max(1, len(parts) - 1))
        figures[3:] = _own_calibration(pairs(outputs, rows, target, self.baseline), least)
        return np.stack([np.nan_to_num(figures), np.isfinite(figures)])

    def compute_all(self, crowd: Crowd) -> list[Sums] | None:
        if self.every_row or self.metric or (found := self.all_held_out(crowd)) is None:
            return None
        least, sizes = crowd.first.rule.least, found[0].sizes
        figures = np.full((len(sizes), len(self.FIELDS)), np.nan)
        figures[:, 0], figures[:, 3:] = sizes, own_calibrations(*found, least)
        figures[sizes < least] = np.nan
        return [
            Sums(sums=own) for own in np.stack([np.nan_to_num(figures), np.isfinite(figures)], 1)
        ]

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return reply.sums[0, :1]

    def is_plausible(self, sums: np.ndarray) -> bool:
        return are_counts(sums[0, :1]) and bool(np.isin(sums[1], (0, 1)).all())


def _own_calibration(found: Pairs, min_count: int) -> np.ndarray:
    found = replace(found, predictions=found.predictions[:1], outcomes=found.outcomes[:1])
    if found.has_cases(min_count):
        return statistics.estimate(found.sums, 1, found.logistic)[0][0]
    # A line through so few cases would describe them.
    figures = np.full(len(ESTIMATE), np.nan)
    if found.outcomes.size:
        figures[:2] = found.mean(found.predictions).mean(), found.outcomes.mean()
    return figures
