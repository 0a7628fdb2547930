"""After a run's training: mitigate and retrain if asked, then count by group on the validation rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fedmerit.analysis import Loop
from fedmerit.data.treatment import Treatment
from fedmerit.fairness import gaps
from fedmerit.fairness.mitigation.base import MITIGATED, constrained_rows, rate_weights
from fedmerit.fairness.outcomes import Outcome
from fedmerit.fairness.records import (
    Fairness,
    Mitigated,
    MitigationRound,
    Outcomes,
    flat,
    summed,
    views,
)
from fedmerit.fairness.rounds import RETRAINED, MitigationRounds, StageRetraining, stage_retrainings
from fedmerit.fairness.server import FairnessServer
from fedmerit.fairness.settings import MITIGATIONS
from fedmerit.models.training.records import State, first_of
from fedmerit.models.training.scoring import ModelStack


def require_enough_rows(server: FairnessServer) -> None:
    """Refuse groups that are too small to mitigate for. This needs no trained model."""
    criterion, view = str(server.fairness.fair), server.finest_view
    sizes = server.training_total(server.initial).sum(axis=2)
    # The most that a rate can rest on: every row gets the decision that puts it in the denominator.
    decisions = np.eye(2)[rate_weights(criterion, view.favourable)[1][0].argmax(axis=1)]
    constrained_rows(criterion, view, sizes[..., None] * decisions)


def is_audited(loop: Loop) -> bool:
    return first_of(loop.records, Fairness) is not None


def mitigate_and_audit(
    loop: Loop,
    server: FairnessServer,
    trained: ModelStack,
    count_coalitions: Callable[[Outcome], list[Outcomes]],
) -> None:
    """Write the `Fairness` record. A mitigation leaves its model and treatment in the run's state.

    Args:
        trained: The model that each holder of validation rows was given.
        count_coalitions: Gives the outcomes of each retrained coalition's model.
    """
    shared, rounds = trained.shared[0], []
    if method := server.fairness.mitigation_name:
        rounds = loop.run(MitigationRounds(server, shared, method), f"Mitigation, by {method}")
    stages = stage_retrainings(server, shared) if server.fairness.stage_impact else []
    for stage in stages:
        loop.run(stage, f"Retraining, for the impact of {stage.without}")
    loop.status("Counting outcomes by group.")
    count = partial(_count, server, loop.state, trained, rounds, stages, count_coalitions)
    kept = {name: array for name, array in loop.state.items() if not name.startswith(RETRAINED)}
    loop.commit(loop.attempt(count), kept)


def _count(
    server: FairnessServer,
    state: State,
    trained: ModelStack,
    rounds: Sequence[MitigationRound],
    stages: Sequence[StageRetraining],
    count_coalitions: Callable[[Outcome], list[Outcomes]],
) -> Fairness:
    """Every model is counted in this one step, so that all counts are of the same sites' rows."""
    for earlier in (server.rounded, server.blurred, server.small):
        earlier.clear()
    each = {own: _outcomes(replace(server, chosen=own), trained) for own in server.outcomes}
    server = replace(server, chosen=max(each, key=lambda own: _parity(server, each[own])))
    final, treatment, mitigated, outcomes = trained, None, None, each[server.outcome]
    if rounds:
        final, treatment = ModelStack(state[MITIGATED][None]), Treatment.from_tensors(state)
        last = rounds[-1]
        mitigated = Mitigated(
            **last.model_dump(include={"aim", "unsteered", "figures"}),
            method=last.stage,
            criterion=str(server.fairness.fair),
            # Any earlier rounds were given up when a site was lost.
            tried=[point for record in rounds[-1 - last.number :] for point in record.tried],
            needs_groups=treatment.needs_groups,
            before=outcomes,
            aims=MITIGATIONS[last.stage].aims,
            model=server.metrics(state[MITIGATED], treatment),
        )
        outcomes = _outcomes(server, final, treatment)
    consistency = server.held_out("consistency", final, treatment)
    errors = _errors(server, trained) if server.schema.target.task == "regression" else []
    is_personal = server.training.algorithm_entry.keeps_shared_model
    shared = _outcomes(server, ModelStack(trained.shared)) if is_personal else {}
    rounded = dict(sorted(server.rounded.items()))
    # One holder's rounding would drown the small differences between these models' gaps.
    is_lone = len(server.plan.chance) == 1 and not server.federation.totals
    coalitions = [] if rounded and is_lone else count_coalitions(server.outcome)
    without: dict[str, Outcomes | None] = {own.without: own.outcomes(state) for own in stages}
    are_exact = not (server.rounded and is_lone)
    return Fairness(
        groupings=server.schema.groupings,
        classes=server.outcome.classes,
        favourable=server.outcome.favourable,
        tolerance=server.fairness.tolerance,
        inputs=server.sensitive_inputs,
        outcomes=outcomes,
        consistency={holder: found[0] for holder, found in consistency.items() if found[1]},
        coalitions=coalitions if are_exact else [],
        stages=without if are_exact else {},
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
    """The sites' sums are of standardised numbers, and these in the label's units."""
    target = server.schema.target
    sums = np.sum(list(server.held_out("errors", model).values()), (0, 2))
    sums = sums * target.scale ** np.array([0, 1, 2, 1, 2, 1])
    sums[:, 2] += 2 * target.mean * sums[:, 1] + target.mean**2 * sums[:, 0]
    sums[:, 1] += target.mean * sums[:, 0]
    return sums.tolist()


def _outcomes(
    server: FairnessServer, model: ModelStack, treatment: Treatment | None = None
) -> dict[str, Outcomes]:
    found = server.held_out("outcomes", model, treatment)
    return {holder: flat(own) for holder, own in found.items()}
