"""Privacy as an analysis: dividing each site's budget, entering what it spends, and the results."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from fedmerit.analysis import Analysis, Loop, Session
from fedmerit.core.errors import Notice, listed
from fedmerit.federation.accounting import Event, Noises, least_noise, schedule
from fedmerit.federation.coordinator.privacy_budget import PrivacyBudget
from fedmerit.models.family import Setup
from fedmerit.models.training.records import Plan, Record, Round, Spend, last_round
from fedmerit.models.training.settings import TrainingSettings

_OF_SCORES = {"earlier": 0.25, "final model": 0.25, "final games": 0.5}


def calibrate(budget: PrivacyBudget, plan: Plan, training: TrainingSettings) -> dict[str, Noises]:
    """For a site that attends every round, so that one that misses some spends less."""
    models, limits = (
        plan.trained_masks.sum(axis=0).tolist(),
        (budget.privacy.epsilon, budget.privacy.delta),
    )
    shared = 1 + max(map(len, plan.chance.values()))
    games = sum(plan.evaluations.values()) + 1
    numbers = {
        "earlier": training.rounds * (shared + games),
        "final model": shared,
        "final games": games,
    }
    noises = {}
    for (site, rows), count in zip(plan.sites.items(), models, strict=True):
        # Without epochs, a round is one Newton step on all rows.
        rate, steps = (
            schedule(rows.rows_train, training.batch_size, plan.epochs) if plan.epochs else (1, 1)
        )
        steps *= count * training.algorithm_entry.jobs * training.rounds * training.repeats
        earlier = tuple(budget.events[site])
        whole = least_noise(earlier, Event(rows="validation", noise=1, count=1), *limits)
        noises[site] = Noises(
            summaries=earlier,
            training=least_noise(
                earlier, Event(rows="training", noise=1, count=steps, rate=rate), *limits
            ),
            scores={
                n: whole * math.sqrt(training.repeats * numbers[n] / part)
                for n, part in _OF_SCORES.items()
            },
        )
    return noises


def keep_account(budget: PrivacyBudget, plan: Plan, loop: Loop) -> None:
    recorded: dict[str, list[Event]] = defaultdict(list)
    for record in (record for record in loop.records if isinstance(record, Spend)):
        for site, events in record.events.items():
            recorded[site] += events
    budget.open(
        plan.noises,
        {site: (rows.rows_train, rows.rows_validation) for site, rows in plan.sites.items()},
        recorded,
        lambda events, epsilon: loop.commit(Spend(events=events, epsilon=epsilon)),
    )


_MOST_UNEXPLAINED = 0.01
_DESCRIPTION = (
    "Each file's name, hash, column names and row counts, and how many cells of a column are filled, "
    "distinct or numbers."
)
_HEADER = (
    "Each file's name, format and column names, and whether a real site's file has changed since an "
    "earlier study."
)
_NOT_A_TABLE = "That a file could not be opened as a table, or that your own model's code failed."
_ERRORS = "That a file was refused, and why."
_VALIDATION_FILE = "The coordinator's validation file, which gave the schema and all scores."
_SAME_PEOPLE = "Several rows of one person, and other runs on the same rows. Their epsilons add up."
_SEVERAL_IDS = (
    "A person who is at several sites or has several ids, and other runs on the same people. Their "
    "epsilons add up."
)
_OWN_VALUES = (
    "Each site's own aumann-shapley value and its errors at each point of the path, how many of its "
    "rows count and how many are copies, and one hash of all of them."
)


def add_privacy(results: dict[str, Any], plan: Plan, records: Sequence[Record]) -> None:
    settings, on_file = plan.settings, not any(rows.rows_validation for rows in plan.sites.values())
    masked, epsilon = bool(settings.get("secure_aggregation")), settings.get("epsilon")
    if not (masked or epsilon):
        return
    if masked and not on_file:
        results["validation"] = "sites together"
        for own in results["sites"].values():
            own |= {name: None for name in own if name.startswith("utility")}
    counts_noised = bool(plan.noises)
    results["protection"] = {
        "secure_aggregation": masked,
        "epsilon": epsilon,
        "noised_scores": bool(epsilon) and not on_file,
        "not_covered": list(_not_covered(masked, bool(epsilon), on_file, bool(plan.measures))),
    }
    if counts_noised:
        results["protection"] |= {
            "neighbours": f"add or remove one {'person' if settings.get('person') else 'row'}",
            "not_covered": list(_outside_epsilon(on_file, settings)),
        }
    if plan.threshold:
        results["protection"]["threshold"] = plan.threshold
        results["protection"]["not_covered"] += _beyond_masks(plan.threshold)
    if masked and plan.basis:
        results["protection"]["not_covered"].append(_OWN_VALUES)
    if epsilon:
        spent = dict.fromkeys(plan.sites, 0.0)
        for record in (record for record in records if isinstance(record, Spend)):
            spent |= record.epsilon
        results["privacy"] = {
            site: {"epsilon": own, "delta": settings["delta"], "noise": plan.noises[site].training}
            for site, own in spent.items()
        }
    results["warnings"][:0] = [notice.model_dump() for notice in _cautions(results, records)]


def _outside_epsilon(on_file: bool, settings: Mapping[str, Any]) -> Iterator[str]:
    yield _HEADER
    yield _NOT_A_TABLE
    if on_file:
        yield _VALIDATION_FILE
    if settings.get("site_column"):
        yield "The sites' names, and how the one file was cut into lines and sites."
    yield _SEVERAL_IDS if settings.get("person") else _SAME_PEOPLE


def _not_covered(masked: bool, noised: bool, on_file: bool, measured: bool) -> Iterator[str]:
    """Under masks alone, or in a stored private run whose sites gave exact counts."""
    yield _DESCRIPTION
    yield _ERRORS
    if noised:
        yield _VALIDATION_FILE if on_file else "How the label's classes are spelt."
        yield _SAME_PEOPLE
    else:
        yield "The names of each site's label classes and common categories."
        yield "Whatever the totals and the shared model reveal: there is no differential privacy."
    if masked and measured and not noised:
        yield "The few numbers that each site reports about its own update in each round."


def _beyond_masks(threshold: int) -> list[str]:
    return [
        "An entry of a total to which only one site adds anything is that site's own figure: the count, "
        "weights or sums of a category, class or group that only it has, and any such cell of a "
        "Hessian, histogram or calibration table.",
        "A total before a site dropped out, less the same total after, is that site's own figure.",
        f"An analyst who works with {threshold - 1} or more sites, or lies about who takes part.",
    ]


def _cautions(results: dict[str, Any], records: Sequence[Record]) -> Iterator[Notice]:
    target = results["protection"]["epsilon"]
    if over := [
        site
        for site, own in results.get("privacy", {}).items()
        if own["epsilon"] > target * (1 + 1e-9)
    ]:
        most = max(own["epsilon"] for own in results["privacy"].values())
        detail = (
            f"Steps were repeated after an interruption, so epsilon reached {most:.3f}, above "
            f"{target:g}, at {listed(over)}."
        )
        yield Notice(kind="epsilon-exceeded", detail=detail)
    if results["protection"].get("neighbours", "").endswith("person"):
        detail = (
            "With --person and --epsilon, each person weighs the same, and every count of a site's rows is "
            "a noised count of its people. Rows without an id are left out."
        )
        yield Notice(kind="people-counted", detail=detail, caution=False)
    if results["protection"]["noised_scores"]:
        detail = (
            "Every score carries privacy noise, those before the last round much more. A --validation file "
            "would give exact ones."
        )
        yield Notice(kind="noised-scores", detail=detail)
    rounds = (record for record in records if isinstance(record, Round))
    if wrong := [r.number for r in rounds if abs(r.unexplained or 0) > _MOST_UNEXPLAINED]:
        detail = (
            f"The sites' own path-own values do not add up to the round's total in {len(wrong)} rounds, "
            f"first in round {wrong[0]}. At least one site misreported. Do not pay on them."
        )
        yield Notice(kind="reports-disagree", detail=detail)


class PrivacyAnalysis(Analysis):
    records = (Spend,)
    sections: ClassVar = {60: "fedmerit/runs/report/privacy.html"}

    def plan(self, setup: Setup, plan: Plan) -> Plan:
        if budget := setup.federation.budget:
            noises = calibrate(budget, plan, setup.options.topic(TrainingSettings))
            plan = plan.model_copy(update={"noises": noises})
        if totals := setup.federation.totals:
            plan = plan.model_copy(update={"threshold": totals.summing.threshold})
        return plan

    def before_training(self, run: Session) -> None:
        if budget := run.federation.budget:
            keep_account(budget, run.plan, run.loop)

    def add_results(self, results: dict[str, Any], plan: Plan, records: Sequence[Record]) -> None:
        add_privacy(results, plan.without(last_round(records).lost), records)


PRIVACY = PrivacyAnalysis()
