"""The first answers of the report and the terminal: how good the model is, and who is owed what."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property

from fedmerit.core.errors import quoted
from fedmerit.core.text import Data, difference, number, percent
from fedmerit.models.flow import later_rows
from fedmerit.models.wording import UTILITY_NAMES, folds, has_own_models, warned
from fedmerit.payouts.run_claims import counted_rows
from fedmerit.runs.performance import site_performance
from fedmerit.runs.report import wording
from fedmerit.valuation.measures import AUMANN_SHAPLEY

_MANY_SITES, _ENDS = 100, ("share_low", "share_high")


@dataclass(frozen=True)
class Shares:
    """
    Attributes:
        order: By merit or, where that is noise, by rows.
        rows: Each site's share of the rows that count. Empty where parties hold columns.
        merit: Each site's entry in the measure paid on. Empty if there are no shares.
        doubt: A headline and the reason, if the measure's values are no findings.
    """

    order: list[str]
    unit: str
    counts: dict[str, float]
    rows: dict[str, float]
    merit: Data
    doubt: tuple[str, str] | None

    @cached_property
    def widest(self) -> float:
        highs = (found.get("share_high") or found["share"] for found in self.merit.values())
        return float(max([*highs, *self.rows.values()], default=0) or 1)

    def percent(self, share: float) -> str:
        return f"{share:.2%}" if len(self.order) > _MANY_SITES else percent(share)

    def range(self, site: str) -> str:
        ends = [self.merit[site].get(end) for end in _ENDS]
        shown = [] if None in ends else list(map(self.percent, ends))
        return " to ".join(shown) if len(set(shown)) > 1 else ""

    @property
    def has_ranges(self) -> bool:
        return any(map(self.range, self.merit))

    def rows_of(self, sites: Sequence[str]) -> str:
        return self.percent(sum(self.rows[site] for site in sites))

    def merit_of(self, sites: Sequence[str]) -> str:
        return self.percent(sum(self.merit[site]["share"] for site in sites))


def shares(results: Data) -> Shares:
    valuation, doubt = results.get("valuation", {}), wording.merit_doubt(results)
    counts = {site: float(count) for site, count in counted_rows(results).items()}
    total = 0 if "vertical" in results else sum(counts.values())
    paid = results.get("contributions", {}).get(wording.paid_measure(results), {})
    return Shares(
        order=sorted(counts, key=lambda s: -counts[s]) if doubt else wording.ranked_sites(results),
        unit=valuation.get("unit", "rows"),
        counts=counts,
        rows={site: count / total for site, count in counts.items() if total},
        merit={} if any(found["share"] is None for found in paid.values()) else paid,
        doubt=doubt,
    )


def paid_shares(results: Data) -> Shares:
    """Those behind the payouts: under --since, of the new rows alone."""
    whole, payment = shares(results), results.get("payment", {})
    if not payment.get("since"):
        return whole
    counts = {site: own["counted"] for site, own in payment["since"]["sites"].items()}
    merit = {
        site: {"share": own["share"], **dict(zip(_ENDS, own["share_range"] or (), strict=False))}
        for site, own in payment["sites"].items()
    }
    return replace(
        whole,
        order=sorted(whole.order, key=lambda site: -(merit[site]["share"] or 0)),
        unit=f"new {whole.unit}",
        counts=counts,
        rows={site: count / sum(counts.values()) for site, count in counts.items()},
        merit={} if any(own["share"] is None for own in merit.values()) else merit,
    )


def payout_of(results: Data, sites: Sequence[str]) -> str:
    return str(sum(Decimal(results["payouts"][site]) for site in sites))


def has_several_models(results: Data) -> bool:
    return "graph" in results or (has_own_models(results) and "model_rewards" not in results)


def model_verdict(results: Data) -> str:
    """How good is good enough is the user's call, so this only says when a model is of no use."""
    return "No: little or no better than guessing." if warned(results, "no-signal") else ""


def model_sentence(results: Data) -> str:
    model, chance, count = results["model"], results["chance"], folds(results)
    subject = "The shared model scores" if "model_rewards" in results else "It scores"
    subject = "On average the models score" if has_several_models(results) else subject
    later = later_rows(results)
    sentence = (
        f"{subject} {number(model['utility'])} ({UTILITY_NAMES[results['utility']]})"
        f"{f' in {count}-fold cross-validation' * bool(count)}"
        f"{later and f' on the rows{later}'}, where "
        f"{'guessing' if results['task'] else 'the initial model'} scores {number(chance['utility'])}."
    )
    if done := results.get("mitigation"):
        sentence += (
            f" Before the gap was closed it scored {number(done['before']['model']['utility'])}."
        )
    if "accuracy" not in model or results["utility"] == "accuracy":
        return sentence
    guessed = results["task"] and "accuracy" in chance
    against = f", against {percent(chance['accuracy'])} by guessing" if guessed else ""
    return f"{sentence} {percent(model['accuracy'])} of predictions are right{against}."


def model_choice(results: Data) -> list[str]:
    if not (choice := results.get("model_choice")):
        return []
    # Each refusal ends in a remedy, which is for someone who asked for that model.
    causes = {
        name: why.partition(". ")[0].removesuffix(".") for name, why in choice["ruled_out"].items()
    }
    return [choice["reason"], *(f"Not {name}: {why}." for name, why in causes.items())]


def value_digits(name: str, sites: Data) -> int:
    """Enough to tell apart the small values that many sites have."""
    if name in ("volume", "rounds"):
        return 0
    return 6 if len(sites) > _MANY_SITES else 5 if name == AUMANN_SHAPLEY and len(sites) > 10 else 4


def evenness_sentence(results: Data) -> str:
    found = site_performance(results)
    if found["spread"] is None:
        return ""
    among = " in the model" if "left_out" in results else ""
    return (
        f"The worst-served site{among} is {quoted(found['worst_site'])}, at {number(found['worst'])}; the "
        f"best has {number(found['best'])}, and the standard deviation across sites is "
        f"{number(found['spread'])}."
    )


def pooled_sentence(results: Data) -> str:
    if "pooled" not in results:
        return ""
    lead = difference(pooled := results["pooled"]["utility"], results["model"]["utility"])
    side = f"{number(abs(lead))} {'more' if lead > 0 else 'less'}" if lead else "the same"
    plain = ", with no mitigation," if "mitigation" in results else ""
    return f"One model trained on the pooled rows{plain} would score {number(pooled)}: {side}."
