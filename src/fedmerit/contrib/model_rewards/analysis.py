"""Rewards in kind as an analysis: what a scheme is, screening the sites, its rounds and its results.

Every scheme first leaves out free riders, and sites whose update does far worse than its opposite. They
get the untrained model. Four schemes depart from their articles:

- `cffl` punishes by half the number of sites, at most 5. More turns any lead into a monopoly.
- `hffl` sets its levels by training rows.
- `sim` works from sums of products, and expands a logistic model around the shared one.
- `credibility` takes agreement as the correlation of logits, since a constant model wins most votes. It
  averages bought entries, and its epsilon covers only its generators.
"""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import correlation
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from fedmerit.analysis import Analysis, Session
from fedmerit.core.registry import load
from fedmerit.core.runtime import require_extra
from fedmerit.data.schema import Schema
from fedmerit.federation.messages import Sums
from fedmerit.federation.model import Model
from fedmerit.federation.query import Statistic
from fedmerit.models.family import Setup
from fedmerit.models.sgd.rounds import train_jobs
from fedmerit.models.sgd.strategies import Job
from fedmerit.models.training.records import (
    Alone,
    Plan,
    Record,
    RoundRecord,
    State,
    of_kind,
    own_rounds,
)
from fedmerit.models.training.scoring import ModelStack, Scoring
from fedmerit.models.training.trainer import REWARDED, Algorithm, TrainingContext
from fedmerit.payouts.settings import MODELS
from fedmerit.valuation.flags import FEWEST_PARAMETERS, free_riders

# By site, what a step adds to the ledger.
Figures = dict[str, np.ndarray]
Reason = Literal["free-rider", "harmful"]
_PREFIX = REWARDED.removesuffix("models")
_FREE_RIDER, _HARMFUL = 1, 2
_REASONS: dict[int, Reason] = {_FREE_RIDER: "free-rider", _HARMFUL: "harmful"}
_SCREENED = {
    "free-rider": "as a free rider",
    "harmful": "from the start: the opposite of its first update scored far better than the update",
}
_REVERSED = -0.5  # Of the best site's lead.
# Mean cosines between a site's updates from one start: noise gives 0, and real rows nearly 1.
_TRIES, _AIMLESS, _STEADY = 8, 0.3, 0.8


class RewardStep(RoundRecord):
    """A step of a scheme of model rewards. `removed` gives the round from which a site is left out.

    `screened` gives the reason for those that were left out from the start.
    """

    kind: Literal["reward-step"] = "reward-step"
    figures: dict[str, dict[str, int | float]]
    removed: dict[str, int]
    screened: dict[str, Reason] = Field(default_factory=dict)


class Release(Record):
    """Each site is about to release its private generator. This is the total spent, that included."""

    kind: Literal["release"] = "release"
    epsilon: float
    delta: float


@dataclass
class Scheme(Algorithm[RewardStep]):
    """Its state has a row for each site in "models", and "removed": the step that excluded it, or 0.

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

    def __post_init__(self) -> None:
        self.federation, self.plan = self.context.federation, self.context.plan
        self.training, self.settings = self.context.training, self.context.settings
        self.sites = list(self.plan.sites)
        self.sizes = np.array([rows.rows_train for rows in self.plan.sites.values()])

    @property
    def rounds(self) -> int:
        return self.training.rounds

    def start(self) -> State:
        """What it keeps besides."""
        return {}

    @abstractmethod
    def advance(self, state: State, number: int) -> tuple[State, Figures]:
        """The entries of its state that change, and the step's figures."""

    def owns(self, record: Record) -> bool:
        return isinstance(record, RewardStep)

    def step(
        self, state: State, past: Sequence[RewardStep], sites: Sequence[str]
    ) -> tuple[State, RewardStep]:
        own = {n.removeprefix(_PREFIX): a for n, a in state.items() if n.startswith(_PREFIX)}
        if not own:
            own = {"screened": self._screen(), "models": self._initial()} | self.start()
            own["removed"] = own["screened"].clip(max=1)
        screened = own.setdefault("screened", np.zeros_like(own["removed"]))
        reasons = {site: _REASONS[code] for site, code in self._by_site(screened).items() if code}
        scheme = replace(self, flagged={*self.flagged, *reasons})
        changed, figures = scheme.advance(own, len(past) + 1)
        own |= changed
        own["models"] = own["models"].astype(np.float32)
        record = RewardStep(
            number=len(past) + 1,
            figures={name: self._by_site(values) for name, values in figures.items()},
            removed={site: step for site, step in self._by_site(own["removed"]).items() if step},
            screened=reasons,
        )
        return state | {_PREFIX + name: array for name, array in own.items()}, record

    def outside(self, sites: Iterable[str]) -> np.ndarray:
        return ~np.isin(self.sites, list(sites))

    def active(self, state: State) -> np.ndarray:
        return (state["removed"] == 0) & self.outside(self.federation.lost)

    def updates(
        self, starts: np.ndarray, who: np.ndarray, number: int, rows: int | None = None
    ) -> np.ndarray:
        """Each site's update to its row of `starts`; zero unless it is in `who`."""
        jobs = {self.sites[place]: [Job(starts[place])] for place in np.flatnonzero(who)}
        step = self.context.step(number).model_copy(update={"rows": rows})
        replies = train_jobs(self.federation, self.plan, jobs, step, f" of {self.name}")
        deltas = np.zeros(starts.shape)
        for place, site in enumerate(self.sites):
            if site in replies:
                deltas[place] = replies[site].models[0].astype(float) - starts[place]
        return deltas

    def short_updates(self, state: State, number: int) -> np.ndarray:
        """Each active site's update to its own model, no longer than the setting `norm`."""
        norm = self.settings["norm"]
        deltas = self.updates(state["models"], self.active(state), number)
        return deltas * norm / np.linalg.norm(deltas, axis=1, keepdims=True).clip(norm)

    def sums(self, query: Statistic, sites: Iterable[str]) -> np.ndarray:
        """By site, with zeros for those that are not asked or have left."""
        replies = self.federation.ask(dict.fromkeys(sites, query), Sums)
        nothing = np.zeros(query.shape)
        return np.array([replies[s].sums if s in replies else nothing for s in self.sites])

    def utilities(self, models: np.ndarray, plan: Plan | None = None) -> tuple[np.ndarray, Plan]:
        """`[models, scorers]`, and the plan that names and weighs the remaining scorers."""
        scoring = Scoring(self.federation, plan or self.plan)
        found = scoring.utilities(ModelStack(models.astype(np.float32)), self.name)
        return found, self.plan.without(self.federation.lost)

    def _initial(self) -> np.ndarray:
        return np.tile(self.model.initial(), (len(self.sites), 1))

    def _by_site(self, values: np.ndarray) -> dict[str, Any]:
        return dict(zip(self.sites, values.tolist(), strict=True))

    def _screen(self) -> np.ndarray:
        """By site, the reason to leave it out before any gets a model, or 0.

        Each site trains once from the untrained model, where any honest rows help. An update is harmful if
        its opposite scores far better than it does, also on the site's own held-out rows where it has any.
        """
        reasons = np.where(self.outside(self.flagged), 0, _FREE_RIDER)
        if not (asked := self.outside({*self.flagged, *self.federation.lost})).any():
            return 0 * reasons
        starts = self._initial()
        if starts.shape[1] < FEWEST_PARAMETERS and self.training.rounds >= _TRIES:
            aimless = self._aimless(starts, asked)
            reasons, asked = np.where(aimless, _FREE_RIDER, reasons), asked & ~aimless
        deltas = self.updates(starts, asked, 1)
        # A rank is blind to a site's base rate and to the length of its step.
        by_rank = all("auroc" in self.plan.chance[scorer] for scorer in self.plan.scorers)
        judging = self.plan.model_copy(update={"utility": "auroc"}) if by_rank else self.plan
        scores, plan = self.utilities(np.vstack([starts + deltas, starts - deltas]), judging)
        leads = np.subtract(*np.split(scores, 2))
        overall = leads @ list(plan.scorers.values())
        places = {scorer: place for place, scorer in enumerate(plan.scorers)}
        at_home = [leads[i, places[s]] if s in places else -1 for i, s in enumerate(self.sites)]
        is_reversed = (overall < _REVERSED * max(overall.max(), 0)) & (np.array(at_home) < 0)
        return np.where(asked & is_reversed, _HARMFUL, reasons)

    def _aimless(self, starts: np.ndarray, asked: np.ndarray) -> np.ndarray:
        """A small model's rounds cannot tell random updates from real ones; repeated tries can."""
        tries = np.array([self.updates(starts, asked, i + 1) for i in range(_TRIES)])
        units = tries / np.linalg.norm(tries, axis=2, keepdims=True).clip(1e-30)
        cosines = (np.square(units.sum(axis=0)).sum(axis=1) - _TRIES) / (_TRIES * (_TRIES - 1))
        answered = asked & tries.any(axis=2).all(axis=0)
        return answered & (cosines < _AIMLESS) & (cosines.max() > _STEADY)


class ModelRewards(Analysis):
    records = (RewardStep, Release)
    queries = ("fedmerit.contrib.model_rewards.credibility", "fedmerit.contrib.model_rewards.tiers")
    sections: ClassVar = {40: "fedmerit/contrib/model_rewards/model_rewards.html"}

    def plan(self, setup: Setup, plan: Plan) -> Plan:
        if (name := setup.options.option("reward")) not in MODELS:
            return plan
        if extra := MODELS[name].extra:
            require_extra(extra, f"--reward {name}")
        return plan.model_copy(update={"own_models": True})

    def after_training(self, run: Session) -> None:
        if (name := run.options.option("reward")) not in MODELS:
            return
        loop, kind = run.loop, load(MODELS[name].code)
        flagged = {site for site, _, _ in free_riders(run.plan, own_rounds(loop.records)[1:])}
        shared = loop.state["models"][0]
        scheme = kind(name, run.trainer.context, run.model, run.stored.table, shared, flagged)
        loop.run(scheme, f"Each site's own model, by {name}")
        run.tensors = run.trainer.tensors(loop.state)

    def add_results(self, results: dict[str, Any], plan: Plan, records: Sequence[Record]) -> None:
        if not (steps := of_kind(records, RewardStep)):
            return
        last, scheme, alone = steps[-1], plan.settings["reward"], of_kind(records, Alone)[0]
        kept = [pair for site, pair in alone.everywhere.items() if site not in last.removed]
        given = {"reward": scheme, "fairness": _pearson(kept), "sites": {}}
        results["model_rewards"] = given
        for site, found in results["sites"].items():
            found["utility_shared"], found["utility"] = found["utility"], alone.together.get(site)
            before, after = alone.everywhere.get(site, (None, None))
            own = {"utility_alone": before, "utility": after, "removed": last.removed.get(site)}
            given["sites"][site] = own | {name: each[site] for name, each in last.figures.items()}
        if rated := [step.figures["reputation"] for step in steps if "reputation" in step.figures]:
            results["history"]["reputation"] = {s: [each[s] for each in rated] for s in plan.sites}
        if releases := of_kind(records, Release):
            spent = releases[-1].model_dump(exclude={"kind"})
            given["generator"] = spent | {"releases": len(releases)}
        for site, number in last.removed.items():
            why = f"from round {number} on, for its low reputation" if rated else "as a free rider"
            detail = f"{scheme} left it out {_SCREENED.get(last.screened.get(site, ''), why)}."
            results["flags"].append({"site": site, "kind": "removed", "detail": detail})


MODEL_REWARDS = ModelRewards()


def _pearson(pairs: Sequence[tuple[float, float]]) -> float | None:
    """Undefined if either score is the same everywhere, up to rounding. Two sites always give 1 or -1."""
    if len(pairs) < 3 or np.ptp(pairs, axis=0).min() < 1e-6:
        return None
    return correlation(*zip(*pairs, strict=True))
