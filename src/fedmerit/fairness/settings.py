"""Which groups a study compares, and the register of the ways to close a gap."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, field_validator

from fedmerit.core.frozen import Frozen
from fedmerit.core.options import Names, Need, needing, option
from fedmerit.core.registry import Method, require_registered, setting
from fedmerit.fairness import gaps

_PARITY = ("statistical-parity",)
_ERRORS = ("equal-opportunity", "equalized-odds")
_ANY_RATE = (*_PARITY, gaps.DECLARED, "predictive-parity", *_ERRORS)
_CRITERIA = {
    "": "No, only measure it",
    "statistical-parity": "Equal rates of favourable decisions",
    "equal-opportunity": "Equal rates among those who qualify",
    "equalized-odds": "Equal rates of both kinds of error",
    "predictive-parity": "Favourable decisions are right equally often",
}
# For a model that is trained by SGD, and for any other.
DEFAULT, WITHOUT_SGD = "constraint", "hardt"


@dataclass(frozen=True)
class Mitigation(Method):
    """
    Attributes:
        code: Its `Mitigator`, as "module:class".
        aims: Whether it steers by the tolerance. If not, the tolerance only judges it.
    """

    code: str = ""
    when: Literal["before", "during", "after"] = "during"
    criteria: tuple[str, ...] = _PARITY + _ERRORS
    aims: bool = False


# A mitigation that changes only the loss also suits the label holder of a vertical study.
_IN_THE_LOSS = needing(Need.SHARED_MODEL, Need.LOCAL_SGD, Need.FEDAVG, Need.EVERY_SITE)
_ON_THE_ROWS = _IN_THE_LOSS | {Need.HORIZONTAL}
_BY_SITE = _ON_THE_ROWS | {Need.SITE_STATISTICS}
_ON_THE_SCORES = needing(Need.HORIZONTAL, Need.SHARED_MODEL)
_ROUNDS = {"fair-rounds": setting(
    None, "Further rounds of training. Default: twice --rounds.", ge=1, le=10**6, kind=int)}  # fmt: skip
_OURS = "fedmerit.fairness.mitigations"
_CONTRIB = "fedmerit.contrib.mitigations"

# fmt: off
MITIGATIONS = {
    "constraint": Mitigation(
        "Global constraint",
        "Each group's errors are priced by multipliers that follow the exact gap over all sites.",
        "Agarwal et al. 2018; Chu et al. 2021", _ROUNDS, f"{_OURS}:GlobalConstraint", aims=True,
        criteria=_ANY_RATE, needs=_IN_THE_LOSS),
    "fedfair": Mitigation(
        "FedFair",
        "Multipliers weight each group's loss until the gap in its error rates is within the tolerance.",
        "Chu et al. 2021",
        {**_ROUNDS, "beta": setting(4, "The multipliers' first step.", le=100, gt=0)},
        f"{_OURS}:FedFair", criteria=_ERRORS, aims=True, needs=_IN_THE_LOSS),
    "zafar": Mitigation(
        "Covariance constraint", "Bounds the covariance of the group and the model's score.",
        "Zafar et al. 2017", {**_ROUNDS, "covariance": setting(0, "The bound.")},
        f"{_CONTRIB}:CovarianceConstraint", needs=_IN_THE_LOSS),
    "kamishima": Mitigation(
        "Prejudice remover", "Penalises the information that the prediction holds about the group.",
        "Kamishima et al. 2012", {**_ROUNDS, "eta": setting(10, "The weight of the penalty.", le=10**4)},
        f"{_CONTRIB}:PrejudiceRemover", criteria=_PARITY, needs=_IN_THE_LOSS),
    "agnostic-fair": Mitigation(
        "AgnosticFair", "The covariance constraint, under the worst smooth reweighting of the rows.",
        "Du et al. 2021",
        {**_ROUNDS, "covariance": setting(0.002, "The bound."),
         "kernels": setting(200, "How many Gaussian kernels make up the weights.",
                            ge=1, le=1000, kind=int),
         "bound": setting(5, "The most weight of a kernel, over the mean.", ge=1),
         "width": setting(1, "Scales the kernels' squared width.", ge=0.05)},
        f"{_CONTRIB}:AgnosticFair", criteria=_PARITY, needs=_ON_THE_ROWS),
    "fairfed": Mitigation(
        "FairFed", "Sites reweigh their own rows, and count more if their gap is near the global one.",
        "Ezzeldin et al. 2023", {"beta": setting(1, "How fast the sites' weights move.", le=100)},
        f"{_CONTRIB}:FairFed", needs=_BY_SITE),
    "omnifair": Mitigation(
        "OmniFair", "Searches for the mildest row weights that meet the tolerance.",
        "Zhang et al. 2021", code=f"{_CONTRIB}:OmniFair", aims=True, criteria=_ANY_RATE, needs=_IN_THE_LOSS),
    "reweighing": Mitigation(
        "Reweighing", "Weights rows so that group and label are independent.",
        "Kamiran and Calders 2012", code=f"{_OURS}:Reweighing", when="before", needs=_IN_THE_LOSS),
    "feldman": Mitigation(
        "Quantile repair", "Moves each group's numbers to a common distribution.", "Feldman et al. 2015",
        {"amount": setting(1, "0 changes nothing; 1 aligns the distributions.", le=1)},
        f"{_OURS}:QuantileRepair", when="before", needs=_ON_THE_ROWS),
    "synthetic": Mitigation(
        "Fair synthetic rows",
        "Adds favourable rows to each group, and trains again, until its rate is the best group's.",
        "Abusitta et al. 2019", {"amount": setting(1, "The share of those rows to add.", le=1)},
        f"{_CONTRIB}:SyntheticRows", when="before", needs=_BY_SITE),
    "hardt": Mitigation(
        "Group thresholds", "Gives each group its own threshold, or a lottery among a few.",
        "Hardt et al. 2016", code="fedmerit.fairness.thresholds:GroupThresholds", when="after", aims=True,
        criteria=_ANY_RATE, needs=_ON_THE_SCORES),
    "gaussian-process": Mitigation(
        "Gaussian-process repair",
        "Fits the model's scores again, with a penalty on the gap. It needs no group to predict.",
        "Nguyen et al. 2021",
        {"weight": setting(10, "The weight of the gap, beside disagreement with the model."),
         "features": setting(512, "Random features that stand for the kernel.",
                             ge=1, le=2000, kind=int)},
        f"{_CONTRIB}:GaussianProcessRepair", when="after", aims=True,
        needs=_ON_THE_SCORES | {Need.CLASS_CHANCES}),
}
# fmt: on


class FairnessSettings(Frozen):
    # fmt: off
    sensitive: Names = option(
        (), "Fairness", "A,B",
        "Columns whose groups, and their intersections, are compared. age:25:60 cuts a number into "
        "bands. Give it to --drop too, to keep it out of the model's inputs.", needs=(Need.EXACT_SCORES,),
        title="Groups to compare")
    groups: Names = option((), "Fairness", "A,B", "Compare only these groups of their column.",
        only_with="sensitive", title="Only these groups")
    favourable: Annotated[str | None, BeforeValidator(str)] = option(
        None, "Fairness", "CLASS",
        "The outcome that is good for a person: a class, or '>50' or '<50' for a number. Default: the "
        "positive class, unless its word is a harm such as died; with --time, no event; with several "
        "classes or a number, each in turn.",
        only_with="sensitive", title="Favourable outcome")
    tolerance: float = option(
        0.02, "Fairness", "GAP", "The largest gap between groups that counts as fair.", ge=0, le=1,
        only_with="sensitive")
    fair: str | None = option(
        None, "Fairness", "NAME",
        "Close the gap in statistical-parity (demographic parity), equal-opportunity, equalized-odds, "
        "predictive-parity, or a rate of your own, such as '(FN+0.2*FP)/N'.",
        needs=(
            Need.SHARED_MODEL, Need.EXACT_STATISTICS, Need.TWO_CLASSES, Need.REPAIRED_MODEL,
            Need.OWN_THRESHOLDS),
        only_with="sensitive", title="Close the gap",
        hint="This changes the model, and may cost accuracy.", labels=_CRITERIA)
    mitigation: str | None = option(
        None, "Fairness", "NAME",
        f"How --fair does it; `fedmerit methods` lists the ways. Default: {DEFAULT}; for glm, cox and "
        f"trees, {WITHOUT_SGD}.", only_with="fair",
        title="Fairness method", labels=MITIGATIONS,
        hint="By default a network is trained under a constraint, and any other model gets group thresholds.")
    stage_impact: bool = option(
        False, "Fairness", "",
        "Train again with each preprocessing stage changed, to see its part in the gap.",
        needs=(
            Need.HORIZONTAL, Need.SHARED_MODEL, Need.LOCAL_SGD, Need.FEDAVG, Need.EVERY_SITE,
            Need.SITE_STATISTICS, Need.EXACT_STATISTICS, Need.TWO_CLASSES),
        only_with="sensitive", title="Impact of each stage")
    # fmt: on

    @field_validator("fair")
    @classmethod
    def _known_criterion(cls, text: str | None) -> str | None:
        return text and gaps.canonical(text)

    @field_validator("mitigation")
    @classmethod
    def _known_mitigation(cls, name: str) -> str:
        return require_registered(name, MITIGATIONS)

    @property
    def mitigation_name(self) -> str | None:
        return self.fair and (self.mitigation or DEFAULT)
