"""Boosting as an algorithm of the round loop. The trees are spread evenly over the study's rounds.

Gradient boosting on histograms summed over the sites.
"""

from collections.abc import Sequence
from threading import Event

import numpy as np

from fedmerit.core.registry import Settings
from fedmerit.federation.averaging import LocalModels
from fedmerit.federation.messages import POOLED
from fedmerit.models.training.records import Alone, Round, State
from fedmerit.models.training.scoring import ModelStack
from fedmerit.models.training.trainer import Trainer, TrainingContext
from fedmerit.models.trees.booster import FEWEST_STOPPING_ROWS, Booster, Growth
from fedmerit.models.trees.layout import COLUMN
from fedmerit.models.trees.model import Trees
from fedmerit.models.trees.queries import agree_cuts
from fedmerit.models.trees.report import Forest


class BoostingRounds(Trainer):
    """Round 0 also agrees the bins. `min_count` is the largest of the study's and the sites' own."""

    def __init__(self, context: TrainingContext, model: Trees, min_count: int) -> None:
        self.context, self._model, self._min_count = context, model, min_count
        sites = np.array(list(context.plan.sites), object)
        self._coalitions = [list(sites[mask]) for mask in context.plan.trained_masks]
        self._observer = context.observer(context, [model.size])

    def is_done(self, state: State, past: Sequence[Round]) -> bool:
        return bool(past) and past[-1].summary is not None

    def start(self) -> tuple[State, Round]:
        context, columns = self.context, len(self._model.schema.numbers)
        bins, split = int(context.settings["bins"]), self._growth(self._min_count).split
        state = {
            "bins.cuts": agree_cuts(context.federation, columns, bins, self._min_count, split),
            "bins.least": np.array([self._min_count]),
        }
        state |= self._booster(state).start()
        measured, metrics = self._observer.start(self._model.initial())
        return measured | state, Round(number=0, model=metrics)

    def train_round(
        self, state: State, past: Sequence[Round], sites: Sequence[str]
    ) -> tuple[State, Round]:
        number, booster = len(past), self._booster(state)
        after, idle = booster.grow(state, number * -(-booster.growth.trees // self.rounds))
        models, is_last = booster.models(after), booster.is_done(after)
        updates = LocalModels(number, models[0], {}, self.context.weights)
        after, fields = self._observer.measure(
            after, ModelStack(models), updates, {}, past, is_last
        )
        return after, Round(
            number=number,
            attended=tuple(site for site in sites if site not in self.context.federation.lost),
            unchanged=tuple(sorted(idle)),
            summary=self._describe(booster, after).model_dump() if is_last else None,
            **fields,
        )

    def alone(self, state: State) -> Alone:
        lost, models = self.context.federation.lost, self._booster(state).models(state)
        plan = self.context.plan.without(lost)
        wanted = [s for s in plan.sites if plan.scorer_of(s) in plan.scorers and s not in lost]
        pairs = zip(self._coalitions, models, strict=True)
        own = {members[0]: model for members, model in pairs if len(members) == 1}
        if rest := [site for site in wanted if site not in own]:
            own |= dict(zip(rest, self._booster(state, [[s] for s in rest]).fit(), strict=True))
        return self._observer.scoring.alone({s: own[s] for s in wanted}, models[0], {})

    def refit_settings(self, state: State) -> Settings:
        return {"trees": len(_kept_trees(state)), "stop-share": 0}

    def pooled(self, state: State, abandoned: Event) -> np.ndarray:
        return self._booster(state, [[POOLED]]).fit()

    def coalition_models(self, state: State) -> ModelStack | None:
        if "retraining" not in self.context.plan.designs:
            return None
        return ModelStack(self._booster(state).models(state))

    def tensors(self, state: State) -> dict[str, np.ndarray]:
        return self._model.tensors(self._model.packed(_kept_trees(state)))

    def _growth(self, min_count: int) -> Growth:
        return Growth.of(self.context.settings, min_count, self.context.training.seed)

    def _booster(self, state: State, coalitions: Sequence[Sequence[str]] = ()) -> Booster:
        return Booster(
            self.context.federation,
            self._model,
            coalitions or self._coalitions,
            self._growth(int(state["bins.least"][0])),
            state["bins.cuts"],
        )

    def _describe(self, booster: Booster, state: State) -> Forest:
        layout, trees, growth = self._model.layout, _kept_trees(state), booster.growth
        columns = layout.splits(trees)[..., COLUMN].astype(int)
        gains, (fitted, stopping) = state["trees.gains"][0, 0], state["trees.rows"][0].tolist()
        grown, stopped = int(state["trees.done"][0]), "early"
        if not growth.split.share:
            stopped = "fixed"
        elif stopping < FEWEST_STOPPING_ROWS:
            stopped = "few-rows"
        elif grown - len(trees) < growth.patience:
            stopped = "limit"
        return Forest.model_validate(
            {
                "trees": len(trees),
                "grown": grown,
                "stopped": stopped,
                "depth": layout.depth,
                "min_leaf": growth.least,
                "rows_fitted": fitted,
                "rows_stopping": stopping,
                "gains": gains.tolist(),
                "splits": np.bincount(columns[columns >= 0], minlength=len(gains)).tolist(),
            }
        )


def _kept_trees(state: State) -> np.ndarray:
    return state["trees.grown"][0, : state["trees.kept"][0]]
