"""Federated scoring: models go to the validation rows, and only scores come back.

A model's row of scores holds a utility for each remaining scorer, higher being better, and then
the error of each group of validation rows, in a place that stays fixed when a site is lost.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from fedmerit.core.limits import chunks
from fedmerit.data.scoring.tasks import Metric
from fedmerit.data.treatment import Treatment
from fedmerit.federation.coordinator.connection import require_finite
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import COORDINATOR, Scores
from fedmerit.federation.queries.learning import Score
from fedmerit.models.training.records import Alone, Plan

Metrics = dict[str, dict[Metric, float]]


@dataclass(frozen=True)
class ModelStack:
    """A model for each of K coalitions. A member that has its `own` scores that in place of the
    shared one.
    """

    shared: np.ndarray
    own: Sequence[Mapping[str, np.ndarray]] = ()

    def __len__(self) -> int:
        return len(self.shared)

    def __getitem__(self, part: slice) -> "ModelStack":
        return ModelStack(self.shared[part], self.own[part])

    def at(self, scorer: str) -> np.ndarray:
        if not self.own:
            return self.shared
        return np.stack(
            [own.get(scorer, shared) for own, shared in zip(self.own, self.shared, strict=True)]
        )


class Scoring:
    def __init__(self, federation: Federation, plan: Plan) -> None:
        self._federation, self._plan = federation, plan
        ends = np.cumsum([plan.groups[scorer] for scorer in plan.scorers]).tolist()
        self.places = {
            s: slice(end - plan.groups[s], end) for s, end in zip(plan.scorers, ends, strict=True)
        }
        self._groups = ends[-1]

    def shared_model(
        self, model: ModelStack, number: int, with_errors: bool
    ) -> tuple[Metrics, np.ndarray]:
        """Every metric by scorer, and the group errors of the model and of guessing."""
        defined = {scorer: tuple(own) for scorer, own in self._plan.chance.items()}
        replies = self._ask(self._requests(model, defined, with_errors), f"round {number}")
        metrics = {
            scorer: {metric: float(values[0]) for metric, values in reply.metrics.items()}
            for scorer, reply in replies.items()
        }
        return metrics, self._errors(replies, 2)

    def rows(self, models: np.ndarray | ModelStack, number: int, with_errors: bool) -> np.ndarray:
        return self._rows(
            models if isinstance(models, ModelStack) else ModelStack(models),
            f"round {number}",
            with_errors,
        )

    def utilities(self, models: ModelStack, when: str) -> np.ndarray:
        """`[models, scorers]`."""
        parts = chunks(len(models), models.shared[0].nbytes)
        rows = np.concatenate([self._rows(models[part], when, False) for part in parts])
        return rows[:, : rows.shape[1] - self._groups]

    def everywhere(
        self, alone: Mapping[str, np.ndarray], together: Mapping[str, np.ndarray]
    ) -> dict[str, tuple[float, float]]:
        """The utility of each site's two models on everyone's validation rows."""
        stack = np.stack([models[site] for site in alone for models in (alone, together)])
        weights = list(self._plan.without(self._federation.lost).scorers.values())
        pairs = np.einsum(
            "ks,s->k", self.utilities(ModelStack(stack), "the sites' own models"), weights
        ).reshape(-1, 2)
        return {
            site: (first, second)
            for site, (first, second) in zip(alone, pairs.tolist(), strict=True)
        }

    def _rows(self, models: ModelStack, when: str, with_errors: bool) -> np.ndarray:
        plan = self._plan
        requests = self._requests(models, dict.fromkeys(plan.scorers, (plan.utility,)), with_errors)
        replies = self._ask(requests, when)
        utilities = [plan.sign * reply.metrics[plan.utility] for reply in replies.values()]
        return np.column_stack([*utilities, self._errors(replies, len(models) + 1)[:-1]])

    def alone(
        self, models: Mapping[str, np.ndarray], shared: np.ndarray, own: Mapping[str, np.ndarray]
    ) -> Alone:
        """Each site's model trained alone beside its `own` or else the shared one, on the rows that
        validate for it.
        """
        plan, owners = self._plan, dict[str, list[str]]()
        for site in (site for site in models if plan.scorer_of(site) in plan.scorers):
            owners.setdefault(plan.scorer_of(site), []).append(site)
        requests = {}
        for scorer, sites in owners.items():
            stack = [
                *(models[site] for site in sites),
                *([own[site] for site in sites] if own else [shared]),
            ]
            requests[scorer] = self._request(scorer, np.stack(stack), (plan.utility,), True)
        return self.compared(self._federation.ask(requests, Scores), owners, bool(own))

    def compared(
        self, replies: Mapping[str, Scores], owners: Mapping[str, list[str]], own: bool = False
    ) -> Alone:
        """Each scorer's stack has its `owners`' models alone, and then their `own` or else the shared one."""
        plan, utilities, together, errors, of_groups = self._plan, {}, {}, {}, {}
        _require_finite(replies, "training alone")
        for scorer, reply in replies.items():
            scores = (plan.sign * reply.metrics[plan.utility]).tolist()
            for index, site in enumerate(owners[scorer]):
                other = len(owners[scorer]) + index * own
                utilities[site], together[site] = scores[index], scores[other]
                if reply.errors is not None:
                    errors[site] = float(np.linalg.norm(reply.errors[index] - reply.errors[other]))
                    of_groups[site] = reply.errors[index].tolist()
        return Alone(
            utilities=utilities, gain_errors=errors, together=together, group_errors=of_groups
        )

    def beside(self, alone: Alone, model: np.ndarray, treatment: Treatment) -> Alone:
        """The same models alone, with this one in the place of the shared one."""
        plan, treated = self._plan, {"treatment": treatment}
        scorers = {site: plan.scorer_of(site) for site in alone.utilities}
        requests = {
            scorer: self._request(scorer, model[None], (plan.utility,), True).model_copy(
                update=treated
            )
            for scorer in scorers.values()
        }
        replies, together, errors = self._ask(requests, "the mitigation"), {}, {}
        for site in (site for site in scorers if scorers[site] in replies):
            reply = replies[scorers[site]]
            together[site] = float(plan.sign * reply.metrics[plan.utility][0])
            if reply.errors is not None:
                errors[site] = float(np.linalg.norm(alone.group_errors[site] - reply.errors[0]))
        return alone.model_copy(update={"together": together, "gain_errors": errors})

    def _request(
        self, scorer: str, models: np.ndarray, metrics: tuple[Metric, ...], with_errors: bool
    ) -> Score:
        return self._score(models, metrics, self._groups_of(scorer) * with_errors)

    def _requests(
        self, models: ModelStack, metrics: Mapping[str, tuple[Metric, ...]], with_errors: bool
    ) -> dict[str, Score]:
        """Scorers that are asked the same share one request, which is then built and sent once."""
        if models.own:
            return {s: self._request(s, models.at(s), m, with_errors) for s, m in metrics.items()}
        shared = cache(partial(self._score, models.shared))
        return {s: shared(own, self._groups_of(s) * with_errors) for s, own in metrics.items()}

    def _groups_of(self, scorer: str) -> int:
        return self._plan.groups[scorer] if scorer in self._plan.scorers else 0

    def _score(self, models: np.ndarray, metrics: tuple[Metric, ...], groups: int) -> Score:
        return Score(
            models=models,
            metrics=metrics,
            errors_of=self._plan.utility if groups else None,
            groups=groups,
        )

    def _errors(self, replies: Mapping[str, Scores], count: int) -> np.ndarray:
        errors = np.zeros((count, self._groups))
        for scorer, reply in replies.items():
            if reply.errors is not None:
                errors[:, self.places[scorer]] = self._plan.sign * reply.errors
        return errors

    def _ask(self, requests: Mapping[str, Score], when: str) -> dict[str, Scores]:
        replies = self._federation.ask(requests, Scores)
        _require_finite(replies, when)
        return replies


def _require_finite(replies: Mapping[str, Scores], when: str) -> None:
    """One look at all of them, and only after a fault one at each."""
    arrays = {s: [*own.metrics.values(), own.errors] for s, own in replies.items()}
    every = [own for of_site in arrays.values() for own in of_site if own is not None]
    if every and not np.isfinite(np.concatenate(every, axis=None)).all():
        for scorer, own in arrays.items():
            require_finite(scorer, when, own)


def score_request(plan: Plan, models: np.ndarray, treatment: Treatment | None = None) -> Score:
    return Score(models=models, metrics=tuple(plan.chance[COORDINATOR]), treatment=treatment)
