"""The register of training algorithms.

Four depart from their articles:

- Without `--learning-rate`, `fednova` cuts the combined step to 1.5 times the way to the sites' local
  optima, which many long local runs would overshoot. It ends with rounds in which every site goes equally
  far, so that predictions come out calibrated.
- `fedadam` averages as `fednova` does, corrects Adam's bias, and lets the server's rate decay.
- `qfedavg` takes the Lipschitz constant as 1 / (local steps * rate), since the article's 1 / rate all but
  stops learning after many local steps.
- `apfl` holds the shared model fixed for a round while it trains the mixture.
"""

from dataclasses import dataclass

from fedmerit.core.options import Need, needing
from fedmerit.core.registry import Method, setting


@dataclass(frozen=True)
class AlgorithmEntry(Method):
    """
    Attributes:
        code: Its strategy, as "module:name".
        jobs: The models that a site trains in a round.
        normalises: Whether each update is divided by its local steps.
        keeps_shared_model: Whether a personal algorithm also trains FedAvg's model.
    """

    code: str = ""
    jobs: int = 1
    normalises: bool = False
    keeps_shared_model: bool = False

    @property
    def averages(self) -> bool:
        """Whether its model is a fixed weighted average of local ones."""
        return Need.AVERAGED_UPDATES not in self.rules_out

    @property
    def personal(self) -> bool:
        """Whether each site ends with a model of its own."""
        return Need.SHARED_MODEL in self.rules_out


_ON_SERVER = needing(Need.HORIZONTAL, Need.SERVER, Need.LOCAL_SGD)
_BY_SITE = _ON_SERVER | {Need.SITE_UPDATES}
_BY_LOSS = _BY_SITE | {Need.EXACT_STATISTICS}
_OWN_ROWS = _BY_SITE | {Need.SITE_SCORES}
_CORRECTED = {Need.FEDAVG: "changes each site's local steps"}
_REWEIGHTED = dict.fromkeys((Need.FEDAVG, Need.AVERAGED_UPDATES), "weights sites by their loss")
_ROBUST = dict.fromkeys((Need.FEDAVG, Need.AVERAGED_UPDATES), "drops extreme values")
_PERSONAL = dict.fromkeys(
    (Need.SHARED_MODEL, Need.FEDAVG, Need.AVERAGED_UPDATES), "gives each site a model of its own"
)
_PROXIMAL = "The weight of the proximal term, which keeps the local model near"
_OURS, _CONTRIB = "fedmerit.models.sgd.strategies", "fedmerit.contrib.strategies"
# What trains in place of any of these, under a --topology without a server.
PEER_ROUNDS = "fedmerit.contrib.peers.rounds:PeerRounds"

# fmt: off
ALGORITHMS = {
    "fedavg": AlgorithmEntry(
        "FedAvg", "One model: the average of the sites' local ones.", "McMahan et al. 2017",
        code=f"{_OURS}:FedAvg"),
    "fednova": AlgorithmEntry(
        "FedNova", "FedAvg with each update divided by its local steps, so that a site's size counts once.",
        "J. Wang et al. 2020", code=f"{_OURS}:FedAvg", normalises=True,
        needs=_ON_SERVER | {Need.GRADIENT_STEPS},
        rules_out={Need.UNSCALED_UPDATES: "divides it by the site's local steps"}),
    "fedadam": AlgorithmEntry(
        "FedAdam", "The server takes an Adam step along the average update.", "Reddi et al. 2021",
        {"server-rate": setting(0.05, "The server's first step size; it decays to a tenth.", gt=0),
         "adaptivity": setting(0.001, "The article's tau: smaller adapts more.", gt=0)},
        f"{_OURS}:FedAdam", normalises=True, needs=_BY_SITE | {Need.GRADIENT_STEPS},
        rules_out=dict.fromkeys((Need.FEDAVG, Need.AVERAGED_UPDATES), "takes adaptive steps on the server")),
    "fedprox": AlgorithmEntry(
        "FedProx", "Keeps local models near the shared one.", "Li et al. 2020a",
        {"mu": setting(0.1, f"{_PROXIMAL} the shared one.")}, f"{_OURS}:FedProx",
        needs=_ON_SERVER, rules_out=_CORRECTED),
    "scaffold": AlgorithmEntry(
        "SCAFFOLD", "Corrects each site's drift with control variates.", "Karimireddy et al. 2020",
        code=f"{_OURS}:Scaffold", needs=_BY_SITE, rules_out=_CORRECTED),
    "qfedavg": AlgorithmEntry(
        "q-FedAvg", "Gives more weight to sites with a higher loss.", "Li et al. 2020b",
        {"q": setting(1, "0 is FedAvg; more is more even.", le=100),
         "steps": setting(
             None, "The step is damped as if the Lipschitz constant were 1 / (steps * rate); "
             "the article has 1. "
             "Default: each site's local steps.", gt=0)},
        f"{_CONTRIB}:QFedAvg", needs=_BY_LOSS, rules_out=_REWEIGHTED),
    "afl": AlgorithmEntry(
        "Agnostic federated learning", "Lowers the loss of the worst mixture of sites.", "Mohri et al. 2019",
        {"ascent": setting(0.5, "The step of the sites' weights, in each round."),
         "burn-in": setting(0.5, "The share of rounds left out of the averaged model.", le=1)},
        f"{_CONTRIB}:Agnostic", needs=_BY_LOSS, rules_out=_REWEIGHTED),
    "median": AlgorithmEntry(
        "Median", "Takes each parameter's median, so a minority of bad sites cannot steer it.",
        "Yin et al. 2018", code=f"{_OURS}:Median", needs=_BY_SITE | {Need.THREE_SITES}, rules_out=_ROBUST),
    "trimmed-mean": AlgorithmEntry(
        "Trimmed mean", "Averages each parameter without its extremes.", "Yin et al. 2018",
        {"trim": setting(0.2, "The share of sites dropped at each end, rounded up.", le=0.5)},
        f"{_OURS}:TrimmedMean", needs=_BY_SITE | {Need.THREE_SITES}, rules_out=_ROBUST),
    "fedper": AlgorithmEntry(
        "FedPer", "Shares the first layers; each site keeps the last.", "Arivazhagan et al. 2019",
        {"layers": setting(1, "How many layers stay personal.", kind=int)},
        f"{_CONTRIB}:FedPer", needs=_OWN_ROWS, rules_out=_PERSONAL),
    "apfl": AlgorithmEntry(
        "APFL", "Each site mixes the shared model with one of its own.", "Deng et al. 2020",
        {"alpha": setting(0.5, "The first weight of the site's own model.", le=1),
         "adaptive": setting(1, "1 learns that weight; 0 fixes it.", le=1, kind=int)},
        f"{_CONTRIB}:Apfl", jobs=2, keeps_shared_model=True, needs=_OWN_ROWS, rules_out=_PERSONAL),
    "fedamp": AlgorithmEntry(
        "FedAMP", "Each site learns from the sites whose models are near its own.", "Huang et al. 2021",
        {"mu": setting(0.01, f"{_PROXIMAL} its mixture: the article's lambda / alpha."),
         "sigma": setting(
             None, "The squared distance at which attention fades. "
             "Default: twice the typical one to a nearest site.", gt=0),
         "attention": setting(
             None, "The weight of an identical model: the article's alpha / sigma. It is "
             "lowered where a site "
             "would otherwise weigh less than that itself.", le=1)},
        f"{_CONTRIB}:FedAmp", needs=_OWN_ROWS, rules_out=_PERSONAL),
    "heur-fedamp": AlgorithmEntry(
        "HeurFedAMP", "FedAMP with attention by cosine, for large models.", "Huang et al. 2021",
        {"mu": setting(0.01, f"{_PROXIMAL} its mixture."),
         "sigma": setting(None, "The softmax factor. Default: from the typical cosine to a nearest site."),
         "keep": setting(0.3, "The weight of the site's own model.", le=1)},
        f"{_CONTRIB}:HeurFedAmp", needs=_OWN_ROWS, rules_out=_PERSONAL),
    "ditto": AlgorithmEntry(
        "Ditto", "Beside FedAvg, each site trains its own model near the shared one.", "Li et al. 2021",
        {"lambda": setting(0.1, f"{_PROXIMAL} the shared one.")}, f"{_CONTRIB}:Ditto",
        jobs=2, keeps_shared_model=True, needs=_OWN_ROWS, rules_out=_PERSONAL),
}
# fmt: on
