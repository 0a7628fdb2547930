"""What a scheme of model rewards is, and the means that it is given.

Finding the sites that no scheme should reward, before any of them gets a model.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import Field

from fedmerit.core.registry import Settings
from fedmerit.data.schema import Schema
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.model import Model
from fedmerit.models.sgd.local_jobs import train_jobs
from fedmerit.models.sgd.strategies import Job
from fedmerit.models.training.records import Plan, Record, RoundRecord, State
from fedmerit.models.training.scoring import ModelStack, Scoring
from fedmerit.models.training.settings import TrainingSettings
from fedmerit.models.training.trainer import TrainingContext
from fedmerit.valuation.flags import FEWEST_PARAMETERS

# By site, what a step adds to the ledger.
Figures = dict[str, np.ndarray]


@dataclass(frozen=True)
class Scheme:
    """A scheme's state has a row for each site in "models", and "removed": the step that excluded it, or 0.

    Attributes:
        shared: The trained shared model.
        flagged: The free riders that the shared model's rounds revealed, and then all that the
            screening left out.
    """

    name: str
    context: TrainingContext
    model: Model
    schema: Schema
    shared: np.ndarray
    flagged: Collection[str]

    @property
    def federation(self) -> Federation:
        return self.context.federation

    @property
    def plan(self) -> Plan:
        return self.context.plan

    @property
    def training(self) -> TrainingSettings:
        return self.context.training

    @property
    def settings(self) -> Settings:
        return self.context.settings

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.array([rows.rows_train for rows in self.plan.sites.values()])

    @property
    def steps(self) -> int:
        return self.training.rounds

    def start(self) -> State:
        count = len(self.sizes)
        return {
            "models": np.tile(self.model.initial(), (count, 1)),
            "removed": np.zeros(count, int),
        }

    def step(self, state: State, number: int) -> tuple[State, Figures]:
        """The entries of the state that change, and the step's figures."""
        raise NotImplementedError

    def releases(self, number: int) -> dict[str, Any]:
        """The privacy that this step is about to spend, if any."""
        return {}

    def active(self, state: State) -> np.ndarray:
        return (state["removed"] == 0) & ~np.isin(list(self.plan.sites), list(self.federation.lost))

    def updates(
        self, starts: np.ndarray, who: np.ndarray, number: int, rows: int | None = None
    ) -> np.ndarray:
        """Each site's update to its row of `starts`; zero unless it is in `who`."""
        sites, deltas = list(self.plan.sites), np.zeros(starts.shape)
        jobs = {sites[place]: [Job(starts[place])] for place in np.flatnonzero(who)}
        step = self.context.step(number).model_copy(update={"rows": rows})
        replies = train_jobs(self.federation, self.plan, jobs, step, f" of {self.name}")
        for place, site in enumerate(sites):
            if site in replies:
                deltas[place] = replies[site].models[0].astype(float) - starts[place]
        return deltas

    def utilities(self, models: np.ndarray) -> tuple[np.ndarray, Plan]:
        """`[models, scorers]`, and the plan that names and weighs the remaining scorers."""
        scoring = Scoring(self.federation, self.plan)
        found = scoring.utilities(ModelStack(models.astype(np.float32)), self.name)
        return found, self.plan.without(self.federation.lost)


def shortened(deltas: np.ndarray, norm: float) -> np.ndarray:
    return deltas * norm / np.linalg.norm(deltas, axis=1, keepdims=True).clip(norm)


def largest(vector: np.ndarray, count: float) -> np.ndarray:
    """
    >>> largest(np.array([1.0, -3.0, 2.0]), 2)
    array([ 0., -3.,  2.])
    """
    kept, places = np.zeros_like(vector), np.argsort(-np.abs(vector), stable=True)[: round(count)]
    kept[places] = vector[places]
    return kept


def normalised(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The positive values of some sites over their total or, if there are none, equal parts."""
    kept = values.clip(0) * among
    return kept / kept.sum() if kept.any() else among / max(1, among.sum())


def below_threshold(reputations: np.ndarray, active: np.ndarray) -> np.ndarray:
    return active & (3 * active.sum() * reputations < 1)


FREE_RIDER, HARMFUL = 1, 2
REASONS: dict[int, Literal["free-rider", "harmful"]] = {
    FREE_RIDER: "free-rider",
    HARMFUL: "harmful",
}
# Of the best site's lead.
_REVERSED = -0.5
# Mean cosines between a site's updates from one start: noise gives 0, and real rows nearly 1.
_TRIES, _AIMLESS, _STEADY = 8, 0.3, 0.8


def screen(scheme: Scheme) -> np.ndarray:
    """By site, the reason to leave it out, or 0.

    Each site trains once from the untrained model, where any honest rows help. An update is harmful if
    its opposite scores far better than it does, also on the site's own held-out rows where it has any.
    """
    sites = list(scheme.plan.sites)
    reasons = FREE_RIDER * np.isin(sites, list(scheme.flagged))
    asked = (reasons == 0) & ~np.isin(sites, list(scheme.federation.lost))
    if not asked.any():
        return 0 * reasons
    start = scheme.model.initial()
    starts = np.tile(start, (len(sites), 1))
    if len(start) < FEWEST_PARAMETERS and scheme.context.training.rounds >= _TRIES:
        aimless = _aimless(scheme, starts, asked)
        reasons, asked = np.where(aimless, FREE_RIDER, reasons), asked & ~aimless
    deltas = scheme.updates(starts, asked, 1)
    # A rank is blind to a site's base rate and to the length of its step.
    by_rank = all("auroc" in scheme.plan.chance[scorer] for scorer in scheme.plan.scorers)
    plan = scheme.plan.model_copy(update={"utility": "auroc"}) if by_rank else scheme.plan
    judge = replace(scheme, context=replace(scheme.context, plan=plan))
    scores, plan = judge.utilities(np.vstack([start + deltas, start - deltas]))
    leads = np.subtract(*np.split(scores, 2))
    overall, scorers = leads @ list(plan.scorers.values()), list(plan.scorers)
    at_home = [leads[i, scorers.index(s)] if s in scorers else -1 for i, s in enumerate(sites)]
    is_reversed = (overall < _REVERSED * max(overall.max(), 0)) & (np.array(at_home) < 0)
    return np.where(asked & is_reversed, HARMFUL, reasons)


def _aimless(scheme: Scheme, starts: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """A small model's rounds cannot tell random updates from real ones; repeated tries can."""
    tries = np.array([scheme.updates(starts, asked, i + 1) for i in range(_TRIES)])
    units = tries / np.linalg.norm(tries, axis=2, keepdims=True).clip(1e-30)
    cosines = (np.square(units.sum(axis=0)).sum(axis=1) - _TRIES) / (_TRIES * (_TRIES - 1))
    answered = asked & tries.any(axis=2).all(axis=0)
    return answered & (cosines < _AIMLESS) & (cosines.max() > _STEADY)


class RewardStep(RoundRecord):
    """A step of a scheme of model rewards. `removed` gives the round from which a site is left out.

    `screened` gives the reason for those that were left out from the start.
    """

    kind: Literal["reward-step"] = "reward-step"
    figures: dict[str, dict[str, int | float]]
    removed: dict[str, int]
    screened: dict[str, Literal["free-rider", "harmful"]] = Field(default_factory=dict)


class Release(Record):
    """Each site is about to release its private generator. This is the total spent, that included."""

    kind: Literal["release"] = "release"
    epsilon: float
    delta: float
