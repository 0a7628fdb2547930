"""The register of contribution measures, and of the estimators of Shapley values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from fedmerit.core.options import Need, needing
from fedmerit.core.registry import Method, Registry
from fedmerit.models.training.records import GameName

PER_ROUND_GAMES: tuple[GameName, ...] = ("round", "additive")
AUMANN_SHAPLEY = "aumann-shapley"
# The defaults among peers.
PEER_MEASURES = ("shapley-round", "loo-round")
# How each round's numbers become the value; see `values.reduce_rounds`.
Reduction = Literal["last", "sum", "mean", "share", "unit-sum", "discounted", "angle", "decay"]


@dataclass(frozen=True, kw_only=True)
class Measure(Method):
    """A measure with a game applies `rule` to coalition scores; any other is observed directly.

    Attributes:
        code: Where no game is played, its function of an `observed.RoundView`, or "module:name".
        taken: When it is measured. One that is taken once has no history to show.
        caveat: What to know before paying on it.
    """

    reduction: Reduction
    game: GameName | None = None
    rule: Literal["shapley", "loo", "individual", "banzhaf"] | None = None
    code: str | Callable[[Any], dict[str, float]] = ""
    taken: Literal["each-round", "before-training", "at-start", "at-end"] = "each-round"
    caveat: str = ""

    def __post_init__(self) -> None:
        if self.code:  # Only a server's rounds run it, so peers and vertical studies refuse it.
            object.__setattr__(self, "needs", self.needs | {Need.HORIZONTAL, Need.SERVER})

    @property
    def per_round(self) -> bool:
        """Whether its game is played afresh in each round."""
        return self.game in PER_ROUND_GAMES


_RETRAINS = needing(Need.COALITION_MODELS)
_AVERAGES = needing(Need.HORIZONTAL, Need.SITE_UPDATES, Need.AVERAGED_UPDATES)
_ON_SERVER = _AVERAGES | {Need.SERVER}
_CHAINED = _ON_SERVER | {Need.PREVIOUS_MODEL}
_BY_SITE = needing(Need.HORIZONTAL, Need.SERVER, Need.SINGLE_SITES)
_UPDATES = _BY_SITE | _AVERAGES
_STATISTICS = _BY_SITE | {Need.SITE_STATISTICS, Need.EXACT_STATISTICS}
_MASKED = _BY_SITE | {Need.SECURE_SUMS, Need.LOCAL_SGD}
_OWN_SCORES = _MASKED | {Need.SITE_SCORES}
_COLUMNS = needing(Need.VERTICAL, Need.LOCAL_SGD)

_DRIFTS = "depends on the number of rounds, and can reward a free rider or wrong labels"
_BLIND = "ignores whether a site's data helps the model"
_CLAIMED = "is self-reported: a site can claim any value"
_DIRECTION = "looks only at the updates, not at what they do to the score"

_OURS, _CONTRIB = "fedmerit.valuation.observed", "fedmerit.contrib.measures"

# fmt: off
_BUILT_IN = {
    AUMANN_SHAPLEY: Measure(
        "Aumann-Shapley value",
        "The site's rows, without copies, times how much one of them improves predictions beside a typical "
        "row of the other sites. Only a difference that is beyond noise, and that others bear out, counts.",
        "Aumann and Shapley 1974",
        reduction="last", taken="before-training",
        needs=needing(Need.HORIZONTAL, Need.SERVER)),
    "shapley": Measure(
        "Shapley value",
        "What a site adds to the score, averaged over every order in which the sites could have "
        "joined. Each group of sites trains its own model.",
        "Berdoz et al. 2021 (SV)",
        reduction="last", game="retraining", rule="shapley", needs=_RETRAINS),
    "loo": Measure(
        "Leave-one-out", "How much the score falls when the model is trained without the site.",
        "Berdoz et al. 2021 (ML)",
        reduction="last", game="retraining", rule="loo", needs=_RETRAINS),
    "shapley-round": Measure(
        "Per-round Shapley value",
        "In each round, the Shapley value of averaging that round's local models; summed over rounds.",
        "Berdoz et al. 2021 (SVa)",
        reduction="sum", game="round", rule="shapley", needs=_AVERAGES, caveat=_DRIFTS),
    "loo-round": Measure(
        "Per-round leave-one-out",
        "In each round, how much the score falls when the site's model is left out of the "
        "average; summed over rounds.",
        "Berdoz et al. 2021 (MLa)",
        reduction="sum", game="round", rule="loo", needs=_AVERAGES, caveat=_DRIFTS),
    "shapley-additive": Measure(
        "Additive Shapley value",
        "In each round, the Shapley value of adding the sites' weighted updates to the model; "
        "summed over rounds. An empty update earns exactly zero.",
        "fedmerit, after Wang et al. 2020",
        reduction="sum", game="additive", rule="shapley", code=f"{_OURS}:gradient_path",
        needs=_ON_SERVER, caveat="favours large sites"),
    "loo-normalised": Measure(
        "Normalised leave-one-out", "Leave-one-out gains, clipped at zero, over their total.",
        "Zhou et al. 2021",
        reduction="share", game="retraining", rule="loo", needs=_RETRAINS,
        caveat="magnifies small, noisy differences"),
    "banzhaf": Measure(
        "Banzhaf value",
        "What a site adds, averaged over all groups of the others. Values need not sum to the gain.",
        "Wang and Jia 2023",
        reduction="last", game="retraining", rule="banzhaf", needs=_RETRAINS),
    "individual": Measure(
        "Individual utility", "The score of the model that the site trains alone.",
        "Zhou et al. 2021",
        reduction="last", game="retraining", rule="individual", needs=_RETRAINS,
        caveat="pays even for a chance-level model"),
    "individual-round": Measure(
        "Per-round individual utility", "The score of the site's local model; summed over rounds.",
        "Zhou et al. 2021",
        reduction="sum", game="round", rule="individual", needs=_ON_SERVER,
        caveat="pays a free rider for the shared model"),
    "shapley-federated": Measure(
        "Federated Shapley value",
        "The per-round Shapley value among each round's participants, with zero for absentees.",
        "Wang et al. 2020",
        reduction="sum", game="round", rule="shapley", needs=_CHAINED, caveat=_DRIFTS),
    "shapley-federated-normalised": Measure(
        "Normalised federated Shapley value",
        "The same, with each round's values scaled to unit length, so that late rounds count too.",
        "Wang et al. 2020",
        reduction="unit-sum", game="round", rule="shapley", needs=_CHAINED, caveat=_DRIFTS),
    "song-one-round": Measure(
        "One-round reconstruction",
        "The Shapley value of models rebuilt from the real run's updates, without retraining.",
        "Song et al. 2019",
        reduction="last", game="accumulated", rule="shapley", needs=_ON_SERVER,
        caveat="only approximates retraining"),
    "song-multi-round": Measure(
        "Multi-round reconstruction",
        "Each round's Shapley shares, discounted by 0.8 a round; equal if any value is negative.",
        "Song et al. 2019",
        reduction="discounted", game="round", rule="shapley", needs=_CHAINED,
        caveat="is decided by the first few rounds"),
    "influence": Measure(
        "Influence", "A first-order estimate of how much the loss would rise without the site.",
        "Koh and Liang 2017",
        reduction="last", code=f"{_CONTRIB}:influence", taken="at-end",
        needs=_STATISTICS | {Need.AVERAGED_UPDATES},
        caveat="is inaccurate for large sites and unconverged models"),
    "cosine": Measure(
        "Cosine similarity", "The mean cosine between the site's update and the round's average.",
        "Zhou et al. 2021",
        reduction="mean", code=f"{_CONTRIB}:cosine", needs=_UPDATES, caveat=_DIRECTION),
    "fedadp": Measure(
        "FedAdp similarity", "A decreasing function of the mean angle to the round's average update.",
        "Wu and Wang 2020",
        reduction="angle", code=f"{_CONTRIB}:angle", needs=_UPDATES, caveat=_DIRECTION),
    "fedcm": Measure(
        "FedCM similarity", "The site's attention-weighted part in each layer's step, with forgetting.",
        "Liu et al. 2020",
        reduction="decay", code=f"{_CONTRIB}:fedcm", needs=_UPDATES, caveat=_DIRECTION),
    "learned": Measure(
        "Learned value",
        "How often a small network, rewarded by the score, would pick the site's update.",
        "Zhao et al. 2021",
        reduction="mean", code=f"{_CONTRIB}:learned_value", needs=_UPDATES | {Need.EXACT_SCORES},
        caveat="is noisy, and has no unit"),
    "volume": Measure(
        "Volume", "The site's training rows.", "Zhou et al. 2021",
        reduction="last", code=f"{_OURS}:volume", taken="at-start", needs=_BY_SITE, caveat=_BLIND),
    "variety": Measure(
        "Variety", "The site's rows, times how much of each column's categories or spread they cover.",
        "Zhou et al. 2021",
        reduction="last", code=f"{_OURS}:variety", taken="at-start", needs=_STATISTICS,
        caveat=_BLIND),
    "rounds": Measure(
        "Rounds", "The site's rows, times the rounds that it attended.", "Zhou et al. 2021",
        reduction="sum", code=f"{_OURS}:rounds", needs=_BY_SITE | {Need.LOCAL_SGD}, caveat=_BLIND),
    "self-reported": Measure(
        "Self-reported score",
        "By its own unchecked account, the share of the chance-level loss that the site's training removes.",
        "after Pandey et al. 2020",
        reduction="mean", code=f"{_CONTRIB}:self_reported", needs=_STATISTICS | {Need.LOCAL_SGD},
        caveat=_CLAIMED),
    "path-own": Measure(
        "Own path value",
        "In each round, how far the site's update lowers the loss along the round's step, as the site itself "
        "works out; summed over rounds. The values must add up to the round's total.",
        "fedmerit",
        reduction="sum", code=f"{_OURS}:path_own", needs=_MASKED | {Need.AVERAGED_UPDATES},
        caveat="is self-reported, though checked against each round's total, and favours large sites"),
    "loo-own": Measure(
        "Own leave-one-out",
        "In each round, how much the site's own score falls without its update; summed over rounds.",
        "after Berdoz et al. 2021",
        reduction="sum", code=f"{_OURS}:loo_own", needs=_OWN_SCORES, caveat=_CLAIMED),
    "fair-private": Measure(
        "Fair-private score",
        "In each round, the mean of what the site's update adds to its own score first and last; "
        "summed over rounds.",
        "after Jaramillo Velez et al. 2026",
        reduction="sum", code=f"{_OURS}:fair_private", needs=_OWN_SCORES, caveat=_CLAIMED),
    "everybody-else": Measure(
        "Everybody-else score",
        "Each site reports what all the others add together, and a site gets the mean of the others' "
        "reports. No site grades itself.",
        "after Jaramillo Velez et al. 2026",
        reduction="sum", code=f"{_OURS}:everybody_else", needs=_OWN_SCORES,
        caveat="keeps shares close to equal, pays even a free rider, and favours a site with wrong labels"),
    "verfedsv": Measure(
        "Vertical federated Shapley value",
        "In each round, the Shapley value of moving parties from their old embeddings to their new ones; "
        "summed over rounds.",
        "Fan et al. 2022",
        reduction="sum", game="additive", rule="shapley", needs=_COLUMNS,
        caveat="is decided by the first few rounds"),
    "group-shapley": Measure(
        "Group Shapley value",
        "How far a party's columns move a prediction from that for median values, on average.",
        "Wang et al. 2019",
        reduction="last", taken="at-end", needs=_COLUMNS,
        caveat="shows what the model uses, not whether that helps"),
}

_ALONG_UPDATES = needing(Need.HORIZONTAL, Need.SERVER, Need.AVERAGED_UPDATES, Need.EXACT_SCORES)
SHAPLEY_ESTIMATORS = {
    "auto": Method("Automatic", "Chosen from the number of sites and of evaluations.", "fedmerit"),
    "exact": Method("Exact", "Scores every coalition.", "Shapley 1953"),
    "regression": Method(
        "Size-centred regression", "Fits the values to a sample of coalitions.", "fedmerit"),
    "permutation": Method(
        "Permutation sampling", "Averages what a site adds over random orders.", "Zhou et al. 2021"),
    "gtg": Method(
        "GTG-Shapley", "Follows guided orders through a round's updates, and cuts them short.",
        "Liu et al. 2022", needs=_ALONG_UPDATES),
    "group-testing": Method(
        "Group testing", "Infers the values from random coalitions' scores.", "Jia et al. 2019"),
    "gradient-path": Method(
        "Gradient path", "Integrates the utility's gradient along a round's step.", "fedmerit",
        needs=_ALONG_UPDATES),
}
# fmt: on
MEASURES = Registry[Measure]("measures", _BUILT_IN)
OWN_MEASURES = [name for name, one in _BUILT_IN.items() if Need.SECURE_SUMS in one.needs]
HORIZONTAL_MEASURES = [
    name for name, one in _BUILT_IN.items() if not one.needs & {Need.VERTICAL, Need.SECURE_SUMS}
]
