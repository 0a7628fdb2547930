"""After a run's training: mitigate and retrain if asked, then count by group on the validation rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fedmerit.fairness import gaps
from fedmerit.fairness.mitigation.problem import constrained_rows, rate_weights
from fedmerit.fairness.mitigation.rounds import MITIGATED, MitigationRounds
from fedmerit.fairness.outcomes import Outcome
from fedmerit.fairness.registry import MITIGATIONS
from fedmerit.fairness.server import FairnessServer
from fedmerit.fairness.stage_impact import RETRAINED, StageRetraining, outcomes_without, stages_used
from fedmerit.fairness.views import views
from fedmerit.ledger.fairness_records import (
    Fairness,
    Mitigated,
    MitigationRound,
    Outcomes,
    flat,
    summed,
)
from fedmerit.ledger.journal import Journal
from fedmerit.ledger.records import State
from fedmerit.models.treatment import Stage, Treatment
from fedmerit.training.loop import RoundLoop
from fedmerit.training.scoring import ModelStack


def require_enough_rows(server: FairnessServer) -> None:
    """Refuse groups that are too small to mitigate for. This needs no trained model."""
    criterion, view = str(server.fairness.fair), server.finest_view
    sizes = server.training_total(server.initial).sum(axis=2)
    # The most that a rate can rest on: every row gets the decision that puts it in the denominator.
    decisions = np.eye(2)[rate_weights(criterion, view.favourable)[1][0].argmax(axis=1)]
    constrained_rows(criterion, view, sizes[..., None] * decisions)


def is_audited(journal: Journal) -> bool:
    return any(isinstance(record, Fairness) for record in journal.records)


def mitigate_and_audit(
    loop: RoundLoop,
    server: FairnessServer,
    trained: ModelStack,
    count_coalitions: Callable[[Outcome], list[Outcomes]],
) -> None:
    """Write the `Fairness` record. A mitigation leaves its model and treatment in the run's state.

    Args:
        trained: The model that each holder of validation rows was given.
        count_coalitions: Gives the outcomes of each retrained coalition's model.
    """
    journal, rounds = loop.journal, []
    if method := server.fairness.mitigation_name:
        mitigation = MitigationRounds(server, method, trained.shared[0])
        rounds = loop.run(mitigation, f"Mitigation, by {method}")
    for stage in _stages(server):
        loop.run(
            StageRetraining(server, stage, trained.shared[0]),
            f"Retraining, for the impact of {stage}",
        )
    loop.progress.status("Counting outcomes by group.")
    record = loop.attempt(lambda: _count(server, journal.state, trained, rounds, count_coalitions))
    journal.commit(record, {n: a for n, a in journal.state.items() if not n.startswith(RETRAINED)})


def _stages(server: FairnessServer) -> list[Stage]:
    return stages_used(server.schema) if server.fairness.stage_impact else []


def _count(
    server: FairnessServer,
    state: State,
    trained: ModelStack,
    rounds: Sequence[MitigationRound],
    count_coalitions: Callable[[Outcome], list[Outcomes]],
) -> Fairness:
    """Every model is counted in this one step, so that all counts are of the same sites' rows."""
    final, treatment, mitigated = trained, None, None
    server.rounded.clear()
    server.blurred.clear()
    server.small.clear()
    each = {own: _outcomes(replace(server, chosen=own), trained) for own in server.outcomes}
    server = replace(server, chosen=max(each, key=lambda own: _parity(server, each[own])))
    outcomes = each[server.outcome]
    if rounds:
        final, treatment = ModelStack(state[MITIGATED][None]), Treatment.from_tensors(state)
        mitigated = _mitigated(server, rounds, state[MITIGATED], treatment, outcomes)
        outcomes = _outcomes(server, final, treatment)
    consistency = server.held_out("consistency", final, treatment)
    errors = _errors(server, trained) if server.schema.target.task == "regression" else []
    is_personal = server.training.algorithm_entry.keeps_shared_model
    shared = _outcomes(server, ModelStack(trained.shared)) if is_personal else {}
    rounded = dict(sorted(server.rounded.items()))
    # One holder's rounding would drown the small differences between these models' gaps.
    is_lone = len(server.plan.chance) == 1 and not server.federation.totals
    coalitions = [] if rounded and is_lone else count_coalitions(server.outcome)
    stages = {stage: outcomes_without(server, state, stage) for stage in _stages(server)}
    are_exact = not (server.rounded and is_lone)
    return Fairness(
        groupings=server.schema.groupings,
        classes=server.outcome.classes,
        favourable=server.finest_view.favourable,
        tolerance=server.fairness.tolerance,
        inputs=server.sensitive_inputs,
        outcomes=outcomes,
        consistency={holder: found[0] for holder, found in consistency.items() if found[1]},
        coalitions=coalitions if are_exact else [],
        stages=stages if are_exact else {},
        rounded=rounded,
        blurred=tuple(sorted(server.blurred)),
        small=tuple(sorted(server.small)),
        comparisons_withheld=not are_exact,
        mitigated=mitigated,
        lost=tuple(sorted(server.federation.lost)),
        each_outcome={own.name: found for own, found in each.items()} if len(each) > 1 else {},
        errors=errors,
        shared={site: own for site, own in shared.items() if site or len(shared) == 1},
        sizes=server.site_sizes(),
    )


def _parity(server: FairnessServer, outcomes: dict[str, Outcomes]) -> float:
    every = views(server.schema.groupings, 1)
    counts = (view.compared_counts(summed(outcomes)) for view in every)
    return max(gaps.gap(own, "statistical_parity", gaps.SMALL) or 0 for own in counts)


def _errors(server: FairnessServer, model: ModelStack) -> list[list[float]]:
    sums, target = (
        np.sum(list(server.held_out("errors", model).values()), (0, 2)),
        server.schema.target,
    )
    sums = sums * target.scale ** np.array([0, 1, 2, 1, 2, 1])
    sums[:, 2] += 2 * target.mean * sums[:, 1] + target.mean**2 * sums[:, 0]
    sums[:, 1] += target.mean * sums[:, 0]
    return sums.tolist()


def _outcomes(
    server: FairnessServer, model: ModelStack, treatment: Treatment | None = None
) -> dict[str, Outcomes]:
    found = server.held_out("outcomes", model, treatment)
    return {holder: flat(own) for holder, own in found.items()}


def _mitigated(
    server: FairnessServer,
    rounds: Sequence[MitigationRound],
    model: np.ndarray,
    treatment: Treatment,
    before: dict[str, Outcomes],
) -> Mitigated:
    last = rounds[-1]
    # Any earlier rounds were given up when a site was lost.
    kept = rounds[-1 - last.number :]
    return Mitigated.model_validate(
        {
            "method": last.stage,
            "criterion": server.fairness.fair,
            "aim": last.aim,
            "unsteered": last.unsteered,
            "tried": [point for record in kept for point in record.tried],
            "figures": last.figures,
            "needs_groups": treatment.needs_groups,
            "before": before,
            "aims": MITIGATIONS[last.stage].aims,
            "model": server.metrics(model, treatment),
        }
    )
