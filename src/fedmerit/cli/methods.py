"""The registers of methods by their option, the recommended ones, and `fedmerit methods`."""

from collections.abc import Mapping

from pydantic.fields import FieldInfo

from fedmerit.core.registry import Method
from fedmerit.core.text import say, show_table
from fedmerit.fairness.settings import MITIGATIONS
from fedmerit.models.registry import FAMILIES
from fedmerit.models.training.algorithms import ALGORITHMS
from fedmerit.payouts.settings import REWARDS
from fedmerit.runs.study.vertical import PROTOCOLS
from fedmerit.valuation.measures import MEASURES, SHAPLEY_ESTIMATORS

REGISTERS: dict[str, Mapping[str, Method]] = {
    "--model": FAMILIES,
    "--algorithm": ALGORITHMS,
    "--reward": REWARDS,
    "--mitigation": MITIGATIONS,
    "--protocol": PROTOCOLS,
}
METHODS: dict[str, Mapping[str, Method]] = {
    **REGISTERS,
    "--measure": MEASURES,
    "--estimator": SHAPLEY_ESTIMATORS,
}
RECOMMENDED = {
    "Predict from tables": "--model auto",
    "Publish odds ratios or coefficients": "--model glm",
    "Publish hazard ratios": "--model cox --time COLUMN",
    "Train a network on non-IID sites": "--algorithm fednova",
    "Give each site a personalised model": "--algorithm ditto",
    "Value each site's data": "--measure aumann-shapley",
    "Ask whether a site does harm": "--measure loo",
    "Share money": "--reward proportional",
    "Reward with models in place of money": "--reward rffl",
    "Close a gap between groups, in a network": "--mitigation constraint",
    "Close it in any model, if you may decide by group": "--mitigation hardt",
    "Join different columns about the same people": "--vertical --model trees",
    "The same, with the gradients encrypted": "--vertical --protocol secureboost",
}


def usage(item: tuple[str, FieldInfo]) -> str:
    """A setting's name, with its default if that is fixed."""
    name, default = item[0], item[1].default
    if default is None:
        return name
    return f"{name}={default}" if isinstance(default, str) else f"{name}={default:g}"


def show_methods() -> None:
    show_table(["To", "Use"], RECOMMENDED.items(), text_columns=2)
    say("Every method, for reference:")
    rows = [[name, found.meaning, found.source] for name, found in MEASURES.items()]
    show_table(["--measure", "What it tells", "Source"], rows, text_columns=3)
    for option, register in REGISTERS.items():
        rows = [
            [
                name,
                found.meaning,
                ", ".join(map(usage, found.settings.items())),
                found.source,
            ]
            for name, found in register.items()
        ]
        show_table([option, "What it does", "--set", "Source"], rows, text_columns=4)
