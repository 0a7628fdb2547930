"""A study's options for rewards, and the schemes that pay in models instead of money."""

import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, StringConstraints, field_serializer, field_validator

from fedmerit.core.errors import quoted
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import Names, Need, Options, Several, by_site, needing, option
from fedmerit.core.registry import Method, Registry, require_registered, setting, setting_name
from fedmerit.payouts.claims import as_amount, to_cents
from fedmerit.payouts.terms import (
    BY_SITE,
    LONGEST_TITLE,
    MONEY,
    OFFERS,
    Terms,
    read_split,
    subjects,
)

_CONTRIB = "fedmerit.contrib.model_rewards"
Amount = Annotated[str, BeforeValidator(lambda amount: as_amount(to_cents(str(amount))))]
Name = Annotated[
    str, BeforeValidator(str), StringConstraints(strip_whitespace=True, max_length=LONGEST_TITLE)
]

# Commas part the periods, so these could also be thousands or cents. 100,200,300 stays a list.
_ONE_AMOUNT = re.compile(
    r"(?<![\d.])(?:\d{1,2},\d{3}(?:\.\d+)?|\d{1,3},\d{3}\.\d+|[\d.]+,0\d+|\d{1,3}(?:\.\d{3})+,\d+)(?![\d.])"
    r"|^\d{4,},\d\d$"
)


@dataclass(frozen=True)
class ModelReward(Method):
    """A scheme that pays in models. `extra` names the optional dependencies that it imports."""

    extra: str = ""
    code: str = ""


# fmt: off
_NORM = setting(0.5, "The longest update that a site may upload.", gt=0)
_UPLOAD = setting(0.1, "The share of its update's entries that a site uploads.", le=1, gt=0)
_TRAINS = needing(
    Need.HORIZONTAL, Need.SERVER, Need.LOCAL_SGD, Need.FEDAVG, Need.EVERY_SITE, Need.SITE_UPDATES,
    Need.EXACT_STATISTICS, Need.UNSCALED_UPDATES)
_ADDS_UPDATES = _TRAINS | {Need.GRADIENT_STEPS}
_OWN_MODELS = {Need.SHARED_MODEL: "gives each site a model of its own"}
MODELS = {
    "rffl": ModelReward(
        "Robust and fair federated learning",
        "Reputation follows the direction of a site's updates, and sets how much of the "
        "joint update it gets.",
        "Xu and Lyu 2021",
        {"norm": _NORM,
         "memory": setting(0.95, "The weight of the old reputation in the new.", le=0.999),
         "grace": setting(10, "Rounds before any site can be removed.", kind=int)},
        code=f"{_CONTRIB}.reputation:Rffl",
        needs=_ADDS_UPDATES, rules_out=_OWN_MODELS),
    "cffl": ModelReward(
        "Collaborative fair federated learning",
        "Reputation follows the score of a site's uploads, and with its size sets how much it downloads.",
        "Lyu et al. 2020b",
        {"norm": _NORM, "upload": _UPLOAD,
         "punishment": setting(
             None, "How sharply reputations are spread. Default: half the number of sites, at most 5.",
             le=100, gt=0)},
        code=f"{_CONTRIB}.reputation:Cffl",
        needs=_ADDS_UPDATES, rules_out=_OWN_MODELS),
    "hffl": ModelReward(
        "Hierarchically fair federated learning",
        "Sites are put in levels by size, and each level's model sees more rows than the one below.",
        "Zhang et al. 2020",
        {"levels": setting(3, "The most levels.", ge=1, le=100, kind=int)},
        code=f"{_CONTRIB}.tiers:Hffl",
        needs=_TRAINS, rules_out=_OWN_MODELS),
    "sim": ModelReward(
        "Model rewards by information gain",
        "A site's linear model sees the others' labels through noise, less of it the higher "
        "its Shapley value.",
        "Sim et al. 2020",
        {"rho": setting(
            None, "0 gives everyone the full model; 1 is strictly proportional. "
            "Default: the most at which no site does better alone.", le=1),
         "variance": setting(1, "The assumed variance of the label's noise.", gt=0)},
        code=f"{_CONTRIB}.tiers:Sim",
        needs=_ADDS_UPDATES | {Need.LINEAR_MODEL, Need.ONE_OUTPUT, Need.SMALL_MODEL}, rules_out=_OWN_MODELS),
    "credibility": ModelReward(
        "Mutual credibility",
        "Sites rate each other on differentially private samples, and trade update entries for points.",
        "Lyu et al. 2020a",
        {"norm": _NORM, "upload": _UPLOAD,
         "epsilon": setting(1, "The privacy budget of each site's generator.", ge=0.01, le=100),
         "delta": setting(1e-6, "The chance that this guarantee fails.", ge=1e-12, le=0.01)},
        code=f"{_CONTRIB}.credibility:Credibility",
        needs=_ADDS_UPDATES | {Need.CLASSES, Need.TABLES, Need.THREE_SITES}, rules_out=_OWN_MODELS,
        extra="privacy"),
    "subjective-logic": ModelReward(
        "Subjective-logic reputation",
        "Each site judges every update on its own rows; only sites in good repute train and get the model.",
        "Kang et al. 2019",
        {"harm": setting(0.02, "The fall in score at which an update counts as bad."),
         "slot": setting(5, "Rounds in a time slot.", ge=1, kind=int),
         "reliability": setting(0.8, "The chance that a link delivers.", le=1, gt=0)},
        code=f"{_CONTRIB}.reputation:SubjectiveLogic",
        needs=_ADDS_UPDATES, rules_out=_OWN_MODELS),
}
# fmt: on
REWARDS = Registry[Method]("payout_rules", {**MONEY.built_in, **MODELS})


class RewardSettings(Frozen):
    # fmt: off
    pool: Amount | None = option(None, "Rewards", "AMOUNT", "The money to share, such as 10000.00.",
        title="Amount to share", hint="Such as 10000.00, with a point and no separators.")
    reward: str | None = option(
        None, "Rewards", "NAME", "A scheme that `fedmerit methods` lists. Default with --pool: proportional.",
        title="Reward scheme", labels=REWARDS)
    cost: Several = option(
        (), "Rewards", "[SITE=]AMOUNT", "What taking part costs a site, over the whole run.")
    periods: int | None = option(
        None, "Rewards", "N",
        "Pay in this many billing periods, with equal budgets. Default: once; under fli, every round.", ge=1)
    since: Annotated[str, BeforeValidator(str)] | None = option(
        None, "Rewards", "RUN",
        "Pay only for the rows that are new since the run in this folder, as when files grow each quarter.",
        needs=(Need.HORIZONTAL, Need.SERVER), title="Pay for rows new since",
        hint="If the files still hold rows that an earlier study paid for.")
    revises: Annotated[str, BeforeValidator(str)] | None = option(
        None, "Rewards", "RUN",
        "A paid run of the same period, whose payment this one replaces on statements and accounts.",
        needs=(Need.HORIZONTAL,), title="Revises the payment of",
        hint="A study of the same period. Statements then give the difference, and accounts count only this.")
    budgets: Names = option((), "Rewards", "A,B", "The budget of each period, in place of --pool.")
    pay_anyway: Several = option(
        (), "Rewards", "SITE", "Pay this site even if it is flagged as a free rider. The ledger records it.")
    split: Names = option(
        (), "Rewards", "PART=PERCENT,...",
        "Share the pool in parts, such as base=10,rows=30,merit=60: equally, by rows and by the measure. "
        "With --sensitive there are also fairness[:CRITERION] and coverage[:GROUP]. Default: merit=100.",
        title="Payment rule")
    costs_first: bool = option(False, "Rewards", "", "Repay each site's --cost, and share what is left.",
        title="Repay costs first")
    floor: Several = option(
        (), "Rewards", "[SITE=]AMOUNT", "The least that a site gets, if it is paid at all.",
        title="At least")
    cap: Several = option(
        (), "Rewards", "[SITE=]AMOUNT", "The most that a site gets. The rest goes to the others.",
        title="At most")
    currency: str | None = option(None, "Rewards", "CODE", "The currency of every amount, such as EUR.")
    payment_date: Annotated[str, BeforeValidator(str)] | None = option(
        None, "Rewards", "YYYY-MM-DD", "The date on the statements. Default: today.")
    title: Name | None = option(
        None, "Rewards", "TEXT", "What statements, accounts and real sites call the study.",
        title="Name of the study")
    period_name: Name | None = option(
        None, "Rewards", "TEXT", "What statements and accounts call the period, such as 2026 Q1.",
        title="Name of the period")
    # fmt: on

    @field_serializer("since", "revises")
    def _since_name(self, folder: str | None) -> str | None:
        """A run keeps what it needs of the earlier one, so it stores no path."""
        return folder and run_name(folder)

    @field_validator("reward")
    @classmethod
    def _known_reward(cls, name: str) -> str:
        return require_registered(name, REWARDS)

    @field_validator("budgets", mode="before")
    @classmethod
    def _parted_clearly(cls, given: Any) -> Any:
        if isinstance(given, str) and (found := _ONE_AMOUNT.search(given)):
            raise ValueError(
                f"{quoted(found[0])} is ambiguous: it may be one amount or two. Write each with a point and "
                "two decimals, and no other mark, such as 1500.00,800.00."
            )
        return given

    @field_validator("cost", "budgets", "floor", "cap")
    @classmethod
    def _known_amounts(cls, entries: tuple[str, ...], field: Any) -> tuple[str, ...]:
        for entry, (_, amount) in zip(entries, by_site(entries), strict=True):
            to_cents(entry if field.field_name == "budgets" else amount)
        return entries

    @field_validator("split")
    @classmethod
    def _known_split(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        percents = read_split(entries) if entries else {}
        names = {part: f"{part}:{of}" if of else part for part, of in subjects(entries).items()}
        return tuple(f"{names[part]}={float(size):.10g}" for part, size in percents.items() if size)

    @field_validator("currency")
    @classmethod
    def _known_currency(cls, code: str | None) -> str | None:
        if code and not re.fullmatch("[A-Za-z]{3}", code):
            raise ValueError(
                f"{quoted(code)} is no currency code. Write three letters, such as EUR."
            )
        return code.upper() if code else None

    @field_validator("title", "period_name")
    @classmethod
    def _none_if_empty(cls, name: str | None) -> str | None:
        return name or None

    @field_validator("payment_date")
    @classmethod
    def _known_date(cls, day: str | None) -> str | None:
        try:
            return None if day is None else date.fromisoformat(day).isoformat()
        except ValueError:
            raise ValueError(f"{quoted(str(day))} is not a date. Write it as 2025-03-31.") from None

    @property
    def pays(self) -> bool:
        return self.pool is not None or bool(self.budgets) or self.reward in MONEY


def run_name(folder: str) -> str:
    """A folder that is only called "run", as the app's are, goes by the one that it lies in."""
    parts = Path(folder).resolve().parts
    return "/".join(parts[-2:] if parts[-1] == "run" else parts[-1:])


def terms_of(options: Options) -> Terms:
    rewards = options.topic(RewardSettings)
    reward = str(rewards.reward) if rewards.reward in MONEY else "proportional"
    own = set(MONEY[reward].settings)
    if reward in OFFERS:
        # Their defaults follow from the costs, so only what the user set is a term.
        own &= {setting_name(entry) for entry in options.option("set")}
    given = {name: own for name, own in rewards if name in Terms.model_fields}
    given |= {n: sorted(getattr(rewards, n)) for n in (*BY_SITE, "pay_anyway")}
    terms = Terms(
        **given | {"reward": reward} | rewards.model_dump(include={"since"}),
        set=tuple(f"{n}={value}" for n, value in options.method_settings.items() if n in own),
        measure=next(iter(options.option("measure")), None),
    )
    terms.require_consistent()
    return terms
