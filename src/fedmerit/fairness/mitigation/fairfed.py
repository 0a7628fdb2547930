"""FairFed (Ezzeldin et al. 2023): local reweighing, and site weights that follow the gaps."""

import numpy as np

from fedmerit.fairness import gaps
from fedmerit.fairness.criteria import result_key
from fedmerit.fairness.mitigation.base import MitigatedModel, Mitigator, RoundResult
from fedmerit.fairness.mitigation.preprocessing import independence_weights
from fedmerit.fairness.mitigation.problem import Problem, loss_terms
from fedmerit.ledger.records import State
from fedmerit.models.treatment import Treatment
from fedmerit.training.context import TrainingContext


class FairFed(Mitigator):
    def rounds(self, context: TrainingContext) -> int:
        return context.training.rounds

    def start(self, problem: Problem) -> State:
        weights = np.array([problem.server.context.weights[site] for site in problem.sites])
        return {"model": problem.server.initial, "weights": weights}

    def step(self, problem: Problem, state: State, number: int) -> RoundResult:
        server, rounds = problem.server, self.rounds(problem.server.context)
        treatments = {
            site: Treatment(terms=loss_terms(independence_weights(sizes, problem.view.compared)))
            for site, sizes in problem.site_sizes.items()
        }
        weights = state["weights"]
        by_site = dict(zip(problem.sites, weights, strict=True))
        model = server.train_round(
            problem.sites, state["model"], number, rounds, treatments, by_site
        )
        outcomes = list(server.training_outcomes(model).values())
        tried = [problem.evaluate(model)]
        if number == rounds:
            return MitigatedModel(model), tried
        distances = _distances(problem, outcomes)
        change = problem.settings["beta"] * (distances - distances.mean())
        return {"model": model, "weights": (weights / weights.sum() - change).clip(0)}, tried


fairfed = FairFed()


def _distances(problem: Problem, outcomes: list[np.ndarray]) -> np.ndarray:
    """How far each site's gap is from the global one, or its accuracy where it has no gap."""
    local = [problem.view.compared_counts(own) for own in outcomes]
    total, criterion = np.sum(local, axis=0), result_key(str(problem.server.fairness.fair))
    pair = gaps.extremes(total, criterion)
    accuracy = np.sum(outcomes, axis=(0, 1)).trace() / max(1, np.sum(outcomes))
    distances = []
    for own, counts in zip(outcomes, local, strict=True):
        found, whole = (pair and gaps.signed_gap(part, *pair) for part in (counts, total))
        fallback = own.sum(axis=0).trace() / own.sum() - accuracy if own.any() else 0
        distances.append(abs(fallback if found is None or whole is None else found - whole))
    return np.array(distances)
