"""Rewards in kind as an analysis: a scheme trains each site a model of its own, beside the shared one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import correlation
from typing import Any, ClassVar

import numpy as np

from fedmerit.analysis import Analysis, Session
from fedmerit.contrib.model_rewards.base import REASONS, Release, RewardStep, Scheme, screen
from fedmerit.contrib.model_rewards.credibility import spent_epsilon
from fedmerit.core.registry import load
from fedmerit.core.runtime import require_extra
from fedmerit.models.family import Setup
from fedmerit.models.training.records import Alone, Plan, Record, State, of_kind, own_rounds
from fedmerit.models.training.trainer import REWARDED, Algorithm
from fedmerit.payouts.settings import MODELS
from fedmerit.valuation.flags import free_riders

_PREFIX = REWARDED.removesuffix("models")


@dataclass(frozen=True)
class RewardRounds(Algorithm[RewardStep]):
    scheme: Scheme

    @property
    def rounds(self) -> int:
        return self.scheme.steps

    def owns(self, record: Record) -> bool:
        return isinstance(record, RewardStep)

    def spending(self, past: Sequence[RewardStep], records: Sequence[Record]) -> Release | None:
        if not (budget := self.scheme.releases(len(past) + 1)):
            return None
        count = 1 + sum(isinstance(record, Release) for record in records)
        return Release(epsilon=spent_epsilon(**budget, releases=count), delta=budget["delta"])

    def step(
        self, state: State, past: Sequence[RewardStep], sites: Sequence[str]
    ) -> tuple[State, RewardStep]:
        stored = {n.removeprefix(_PREFIX): a for n, a in state.items() if n.startswith(_PREFIX)}
        own, number = stored or self._start(), len(past) + 1
        screened = own.get("screened", 0 * own["removed"])
        reasons = {
            s: REASONS[r] for s, r in zip(self.scheme.plan.sites, screened, strict=True) if r
        }
        scheme = replace(self.scheme, flagged={*self.scheme.flagged, *reasons})
        changed, figures = scheme.step(own, number)
        own |= changed
        own["models"] = own["models"].astype(np.float32)

        def by_site(values: np.ndarray) -> dict[str, Any]:
            return dict(zip(self.scheme.plan.sites, values.tolist(), strict=True))

        record = RewardStep(
            number=number,
            figures={name: by_site(values) for name, values in figures.items()},
            removed={site: step for site, step in by_site(own["removed"]).items() if step},
            screened=reasons,
        )
        return state | {_PREFIX + name: array for name, array in own.items()}, record

    def _start(self) -> State:
        screened = screen(self.scheme)
        return self.scheme.start() | {"screened": screened, "removed": screened.clip(max=1)}


_SCREENED = {
    "free-rider": "as a free rider",
    "harmful": "from the start: the opposite of its first update scored far better than the update",
}


def add_model_rewards(
    results: dict[str, Any], plan: Plan, alone: Alone, records: Sequence[Record]
) -> None:
    steps = [record for record in records if isinstance(record, RewardStep)]
    if not steps:
        return
    last, scheme = steps[-1], plan.settings["reward"]
    for site, found in results["sites"].items():
        found["utility_shared"], found["utility"] = found["utility"], alone.together.get(site)
    kept = [pair for site, pair in alone.everywhere.items() if site not in last.removed]
    results["model_rewards"] = {
        "reward": scheme,
        "fairness": _pearson(kept),
        "sites": {
            site: {
                **dict(
                    zip(
                        ("utility_alone", "utility"),
                        alone.everywhere.get(site, (None, None)),
                        strict=True,
                    )
                ),
                "removed": last.removed.get(site),
                **{name: values[site] for name, values in last.figures.items()},
            }
            for site in plan.sites
        },
    }
    if rated := [step.figures["reputation"] for step in steps if "reputation" in step.figures]:
        results["history"]["reputation"] = {
            site: [found[site] for found in rated] for site in plan.sites
        }
    if releases := [record for record in records if isinstance(record, Release)]:
        results["model_rewards"]["generator"] = {
            "epsilon": releases[-1].epsilon,
            "delta": releases[-1].delta,
            "releases": len(releases),
        }
    for site, number in last.removed.items():
        why = f"from round {number} on, for its low reputation" if rated else "as a free rider"
        why = _SCREENED.get(last.screened.get(site, ""), why)
        detail = f"{scheme} left it out {why}."
        results["flags"].append({"site": site, "kind": "removed", "detail": detail})


def _pearson(pairs: Sequence[tuple[float, float]]) -> float | None:
    """Undefined if either score is the same everywhere, up to rounding. Two sites always give 1 or -1."""
    if len(pairs) < 3 or any(
        max(scores) - min(scores) < 1e-6 for scores in zip(*pairs, strict=True)
    ):
        return None
    return correlation([alone for alone, _ in pairs], [rewarded for _, rewarded in pairs])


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
        loop, context = run.loop, run.trainer.context
        flagged = {site for site, _, _ in free_riders(run.plan, own_rounds(loop.records)[1:])}
        shared = loop.state["models"][0]
        scheme = load(MODELS[name].code)(
            name, context, run.model, run.stored.table, shared, flagged
        )
        loop.run(RewardRounds(scheme), f"Each site's own model, by {name}")
        run.tensors = run.trainer.tensors(loop.state)

    def add_results(self, results: dict[str, Any], plan: Plan, records: Sequence[Record]) -> None:
        add_model_rewards(results, plan, of_kind(records, Alone)[0], records)


MODEL_REWARDS = ModelRewards()
