"""Retraining with one preprocessing stage changed, to see its part in the gap (Biswas and Rajan 2021).

After a run's training: mitigate and retrain if asked, then count by group on the validation rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedmerit.analysis import Loop
from fedmerit.core.errors import DivergedError
from fedmerit.data.schema import Schema
from fedmerit.data.treatment import Stage, Treatment
from fedmerit.fairness import gaps
from fedmerit.fairness.gaps import views
from fedmerit.fairness.mitigation.base import MITIGATED, MitigationRounds
from fedmerit.fairness.mitigation.problem import constrained_rows, rate_weights
from fedmerit.fairness.outcomes import Outcome
from fedmerit.fairness.records import Fairness, Mitigated, MitigationRound, Outcomes, flat, summed
from fedmerit.fairness.rounds import FairnessRounds
from fedmerit.fairness.server import FairnessServer
from fedmerit.fairness.settings import MITIGATIONS
from fedmerit.models.training.records import State
from fedmerit.models.training.scoring import ModelStack

# The retrained models stay in the run's state until the audit has counted their decisions.
RETRAINED = "without."
_HIDDEN = f"{RETRAINED}hidden columns"


@dataclass(frozen=True)
class StageRetraining(FairnessRounds):
    """It leaves no model if none can be trained without the stage."""

    without: Stage
    shared: np.ndarray

    @property
    def stage(self) -> str:
        return f"without {self.without}"

    @property
    def rounds(self) -> int:
        return self.server.training.rounds

    def advance(
        self, state: State, number: int, sites: Sequence[str]
    ) -> tuple[State, MitigationRound]:
        found = self._train(state, number, sites) if number else self._start()
        is_last = found is None or number == self.rounds
        if found is not None and is_last:
            names = {"model": RETRAINED + self.without, "hidden": _HIDDEN}
            found = {kept: found[name] for name, kept in names.items() if name in found}
        return found or {}, MitigationRound(number=number, stage=self.stage, is_last=is_last)

    def _start(self) -> State | None:
        initial = self.server.initial
        if self.without == "feature-selection":
            return {"model": initial, "hidden": self._weaker_columns()}
        if self.without == "sampling":
            sizes = [
                own.sum(axis=(0, 2)) for own in self.server.training_outcomes(initial).values()
            ]
            rows = np.array([2 * own.min() or own.sum() for own in sizes])
            return {"model": initial, "rows": rows}
        if self.without != "gap-filling":
            return {"model": initial}
        rows = np.concatenate(list(self.server.by_site("complete", initial, (1,)).values()))
        return {"model": initial, "rows": rows} if rows.any() else None

    def _weaker_columns(self) -> np.ndarray:
        """The half of the columns that the shared model's training loss misses least."""
        server, count = self.server, len(self.server.schema.features)
        losses = [
            server.total("scores", self.shared, (server.cells, 2, 4), Treatment(hidden=own))[
                ..., 1
            ].sum()
            for own in np.eye(count)
        ]
        return (np.argsort(np.argsort(losses, stable=True)) < count // 2).astype(float)

    def _train(self, state: State, number: int, sites: Sequence[str]) -> State | None:
        server, rows = self.server, None
        treatment = Treatment(without=self.without, hidden=state.get("hidden"))
        if "rows" in state:
            rows = dict(zip(server.reporters(sites), map(float, state["rows"]), strict=True))
        try:
            model = server.retrain_round(sites, state["model"], number, treatment, rows)
        except DivergedError:
            return None
        return state | {"model": model}


def stages_used(schema: Schema) -> list[Stage]:
    sensitive = {grouping.key for grouping in schema.groupings}
    used: dict[Stage, bool] = {
        "gap-filling": any(feature.has_missing for feature in schema.features),
        "scaling": bool(schema.numbers),
        "rare-categories": any(feature.has_rare for feature in schema.categories),
        "sensitive-inputs": any(feature.key in sensitive for feature in schema.features),
        "encoding": any(len(feature.categories) > 2 for feature in schema.categories),
        "sampling": True,
        "feature-selection": len(schema.features) > 1,
    }
    return [stage for stage, applies in used.items() if applies]


def outcomes_without(server: FairnessServer, state: State, stage: Stage) -> Outcomes | None:
    """On the validation rows; None if retraining left no model."""
    if (model := state.get(RETRAINED + stage)) is None:
        return None
    hidden = state[_HIDDEN] if stage == "feature-selection" else None
    treatment = Treatment(without=stage, hidden=hidden)
    return flat(server.held_out_totals(ModelStack(model[None]), treatment))


def require_enough_rows(server: FairnessServer) -> None:
    """Refuse groups that are too small to mitigate for. This needs no trained model."""
    criterion, view = str(server.fairness.fair), server.finest_view
    sizes = server.training_total(server.initial).sum(axis=2)
    # The most that a rate can rest on: every row gets the decision that puts it in the denominator.
    decisions = np.eye(2)[rate_weights(criterion, view.favourable)[1][0].argmax(axis=1)]
    constrained_rows(criterion, view, sizes[..., None] * decisions)


def is_audited(loop: Loop) -> bool:
    return any(isinstance(record, Fairness) for record in loop.records)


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
    rounds = []
    if method := server.fairness.mitigation_name:
        mitigation = MitigationRounds(server, method, trained.shared[0])
        rounds = loop.run(mitigation, f"Mitigation, by {method}")
    for stage in _stages(server):
        loop.run(
            StageRetraining(server, stage, trained.shared[0]),
            f"Retraining, for the impact of {stage}",
        )
    loop.status("Counting outcomes by group.")
    record = loop.attempt(lambda: _count(server, loop.state, trained, rounds, count_coalitions))
    loop.commit(record, {n: a for n, a in loop.state.items() if not n.startswith(RETRAINED)})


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
