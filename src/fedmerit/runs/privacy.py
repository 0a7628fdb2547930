"""Privacy as an analysis: dividing each site's budget, entering what it spends, and the results."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from fedmerit.analysis import Analysis, Session
from fedmerit.core.errors import Notice, listed
from fedmerit.federation.accounting import Event, Noises, least_noise, schedule
from fedmerit.federation.coordinator.privacy_budget import PrivacyBudget
from fedmerit.models.family import Setup
from fedmerit.models.training.records import Plan, Record, Round, Spend, last_round
from fedmerit.models.training.settings import TrainingSettings
from fedmerit.valuation.aumann_shapley.noised import NoisedFitSums

_OF_SCORES = {"earlier": 0.25, "final model": 0.25, "final games": 0.5}
_MOST_UNEXPLAINED = 0.01


class PrivacyAnalysis(Analysis):
    records = (Spend,)
    sections: ClassVar = {60: "fedmerit/runs/report/privacy.html"}

    def plan(self, setup: Setup, plan: Plan) -> Plan:
        if budget := setup.federation.budget:
            noises = _calibrated(budget, plan, setup.options.topic(TrainingSettings))
            plan = plan.model_copy(update={"noises": noises})
        if totals := setup.federation.totals:
            plan = plan.model_copy(update={"threshold": totals.summing.threshold})
        return plan

    def before_training(self, run: Session) -> None:
        if not (budget := run.federation.budget):
            return
        recorded: dict[str, list[Event]] = defaultdict(list)
        for record in (record for record in run.loop.records if isinstance(record, Spend)):
            for site, events in record.events.items():
                recorded[site] += events
        budget.open(
            run.plan.noises,
            {site: (own.rows_train, own.rows_validation) for site, own in run.plan.sites.items()},
            recorded,
            lambda events, epsilon: run.loop.commit(Spend(events=events, epsilon=epsilon)),
        )

    def add_results(self, results: dict[str, Any], plan: Plan, records: Sequence[Record]) -> None:
        plan, settings = plan.without(last_round(records).lost), plan.settings
        masked, epsilon = bool(settings.get("secure_aggregation")), settings.get("epsilon")
        if not (masked or epsilon):
            return
        on_file = not any(rows.rows_validation for rows in plan.sites.values())
        if masked and not on_file:
            results["validation"] = "sites together"
            for own in results["sites"].values():
                own |= {name: None for name in own if name.startswith("utility")}
        results["protection"] = protection = {
            "secure_aggregation": masked,
            "epsilon": epsilon,
            "noised_scores": bool(epsilon) and not on_file,
            "not_covered": list(_not_covered(plan, on_file)),
        }
        if epsilon:
            unit = "person" if settings.get("person") else "row"
            protection["neighbours"] = f"add or remove one {unit}"
            spent, delta = dict.fromkeys(plan.sites, 0.0), settings["delta"]
            for record in (record for record in records if isinstance(record, Spend)):
                spent |= record.epsilon
            results["privacy"] = {
                site: {"epsilon": own, "delta": delta, "noise": plan.noises[site].training}
                for site, own in spent.items()
            }
        if plan.threshold:
            protection["threshold"] = plan.threshold
        results["warnings"][:0] = [notice.model_dump() for notice in _cautions(results, records)]


PRIVACY = PrivacyAnalysis()


def _calibrated(budget: PrivacyBudget, plan: Plan, training: TrainingSettings) -> dict[str, Noises]:
    """For a site that attends every round, so that one that misses some spends less."""
    limits = budget.privacy.epsilon, budget.privacy.delta
    shared = 1 + max(map(len, plan.chance.values()))
    games = sum(plan.evaluations.values()) + 1
    numbers = {
        "earlier": training.rounds * (shared + games),
        "final model": shared,
        "final games": games,
    }
    scales = {n: math.sqrt(training.repeats * numbers[n] / part) for n, part in _OF_SCORES.items()}
    models, noises = plan.trained_masks.sum(axis=0).tolist(), {}
    valuing = [Event(rows="all", noise=budget.multiplier(NoisedFitSums), count=1)] * bool(
        plan.basis
    )
    for (site, rows), count in zip(plan.sites.items(), models, strict=True):
        # Without epochs, a round is one Newton step on all rows.
        rate, steps = 1.0, 1
        if plan.epochs:
            rate, steps = schedule(rows.rows_train, training.batch_size, plan.epochs)
        steps *= count * training.algorithm_entry.jobs * training.rounds * training.repeats
        summaries = tuple(budget.events[site])
        earlier = (*summaries, *valuing)
        whole = least_noise(earlier, Event(rows="validation", noise=1, count=1), *limits)
        own = least_noise(earlier, Event(rows="training", noise=1, count=steps, rate=rate), *limits)
        scores = {name: whole * scale for name, scale in scales.items()}
        noises[site] = Noises(summaries=summaries, training=own, scores=scores)
    return noises


def _not_covered(plan: Plan, on_file: bool) -> Iterator[str]:
    settings = plan.settings
    if settings.get("epsilon"):
        yield (
            "Each file's name, format and column names, and whether a real site's file has changed since an "
            "earlier study."
        )
        yield "That a file could not be opened as a table, or that your own model's code failed."
        if on_file:
            yield "The coordinator's validation file, which gave the schema and all scores."
        if settings.get("site_column"):
            yield "The sites' names, and how the one file was cut into lines and sites."
        others = "Several rows of one person, and other runs on the same rows"
        if settings.get("person"):
            others = "A person who is at several sites or has several ids, and other runs on the same people"
        yield f"{others}. Their epsilons add up."
    else:
        yield (
            "Each file's name, hash, column names and row counts, and how many cells of a column are filled, "
            "distinct or numbers."
        )
        yield "That a file was refused, and why."
        yield "The names of each site's label classes and common categories."
        yield "Whatever the totals and the shared model reveal: there is no differential privacy."
        if plan.measures:
            yield "The few numbers that each site reports about its own update in each round."
    if plan.threshold:
        yield (
            "An entry of a total to which only one site adds anything is that site's own figure: the count, "
            "weights or sums of a category, class or group that only it has, and any such cell of a "
            "Hessian, histogram or calibration table."
        )
        yield "A total before a site dropped out, less the same total after, is that site's own figure."
        yield f"An analyst who works with {plan.threshold - 1} or more sites, or lies about who takes part."
    if settings.get("secure_aggregation") and plan.basis and not settings.get("epsilon"):
        yield (
            "Each site's own aumann-shapley value and its errors, twelve figures on its fit such as its "
            "calibration slope, how many of its rows count and how many are copies, and one hash of them all."
        )


def _cautions(results: dict[str, Any], records: Sequence[Record]) -> Iterator[Notice]:
    protection, target = results["protection"], results["protection"]["epsilon"]
    spent = {site: own["epsilon"] for site, own in results.get("privacy", {}).items()}
    if over := [site for site, own in spent.items() if own > target * (1 + 1e-9)]:
        yield Notice(
            kind="epsilon-exceeded",
            detail=f"Steps were repeated after an interruption, so epsilon reached "
            f"{max(spent.values()):.3f}, above {target:g}, at {listed(over)}.",
        )
    if protection.get("neighbours", "").endswith("person"):
        yield Notice(
            kind="people-counted",
            detail="With --person and --epsilon, each person weighs the same, and every count of a site's "
            "rows is a noised count of its people. Rows without an id are left out.",
            caution=False,
        )
    if protection["noised_scores"]:
        yield Notice(
            kind="noised-scores",
            detail="Every score carries privacy noise, those before the last round much more. A --validation "
            "file would give exact ones.",
        )
    rounds = (record for record in records if isinstance(record, Round))
    if wrong := [r.number for r in rounds if abs(r.unexplained or 0) > _MOST_UNEXPLAINED]:
        yield Notice(
            kind="reports-disagree",
            detail=f"The sites' own path-own values do not add up to the round's total in {len(wrong)} "
            f"rounds, first in round {wrong[0]}. At least one site misreported. Do not pay on them.",
        )
