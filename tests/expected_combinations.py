"""Which options go together, written out by name. Nothing here is derived from the package.

A choice is written as on the command line, without the dashes.
"""


def each(option, names):
    return {f"{option} {name}" for name in names.split()}


RETRAINING = each("measure", "shapley loo loo-normalised banzhaf individual")
PEER_GAMES = each("measure", "shapley-round loo-round")
CHAINED = each("measure", "shapley-federated shapley-federated-normalised song-multi-round")
UPDATE_GAMES = (
    PEER_GAMES | CHAINED | each("measure", "shapley-additive individual-round song-one-round")
)
OF_UPDATES = each("measure", "influence cosine fedadp fedcm learned")
COUNTED = each("measure", "volume variety rounds self-reported")
OWN_SCORES = each("measure", "loo-own fair-private everybody-else")
OWN = OWN_SCORES | {"measure path-own"}
OF_ROWS = {"measure aumann-shapley"}
OF_COLUMNS = each("measure", "verfedsv group-shapley")
MEASURES = RETRAINING | UPDATE_GAMES | OF_UPDATES | COUNTED | OWN | OF_ROWS | OF_COLUMNS
PER_ROUND_ESTIMATORS = each("estimator", "gtg gradient-path")
ESTIMATORS = PER_ROUND_ESTIMATORS | each("estimator", "exact regression permutation group-testing")

PERSONAL = each("algorithm", "fedper apfl fedamp heur-fedamp ditto")
NOT_AVERAGING = PERSONAL | each("algorithm", "qfedavg afl median trimmed-mean fedadam")
ALGORITHMS = NOT_AVERAGING | each("algorithm", "fednova fedprox scaffold")

MODEL_REWARDS = each("reward", "rffl cffl hffl sim credibility subjective-logic")
MONEY = each("reward", "proportional flexible fli contract rate")
IN_THE_LOSS = each("mitigation", "constraint fedfair zafar kamishima omnifair reweighing")
RETRAIN = IN_THE_LOSS | each("mitigation", "agnostic-fair fairfed feldman synthetic")
MITIGATIONS = RETRAIN | each("mitigation", "hardt gaussian-process")

ENCRYPTED = each("protocol", "paillier secureml")
PROTOCOLS = ENCRYPTED | {"protocol vfb2"}
MODELS = each("model", "mlp linear glm cox trees own:factory")
FORGED = each("plant", "a=sign-flip a=free-rider:random a=free-rider:replay")

# fmt: off
REFUSED = [
    ({"vertical"},
     (MEASURES - RETRAINING - OF_COLUMNS) | PER_ROUND_ESTIMATORS | ALGORITHMS | MODEL_REWARDS
     | (MITIGATIONS - IN_THE_LOSS) | FORGED
     | {"model glm", "model cox", "model own:factory", "topology ring",
        "secure-aggregation", "epsilon 20",
        "validation", "participation 0.6", "owner a=x", "baseline initial", "advice all",
        "stage-impact", "weighting equal", "dropout 0.1", "init kaiming", "site-column town",
        "absent continue", "keep skill", "person id", "complete-cases", "holdout 0"}),
    ({"topology ring"},
     (MEASURES - PEER_GAMES) | PER_ROUND_ESTIMATORS | ALGORITHMS | MODEL_REWARDS | MITIGATIONS
     | {"model glm", "model cox", "model trees", "secure-aggregation", "epsilon 20", "validation",
        "participation 0.6", "repeats 2", "owner a=x", "stage-impact"}),
    ({"secure-aggregation"},
     (MEASURES - OWN - OF_ROWS - each("measure", "volume rounds"))
     | (ALGORITHMS - each("algorithm", "fednova fedprox"))
     | MODEL_REWARDS | each("mitigation", "fairfed synthetic")
     | {"participation 0.6", "owner a=x", "advice all", "stage-impact", "site-effects fixed"}),
    ({"epsilon 20"},
     each("measure", "influence self-reported variety") | each("algorithm", "qfedavg afl")
     | MODEL_REWARDS | MITIGATIONS | {"advice all", "stage-impact", "complete-cases",
                                      "model cox", "model trees"}),
    ({"validation"}, OWN_SCORES | PERSONAL | {"site-effects fixed"}),
    ({"model glm", "model cox", "model trees"},
     (MEASURES - RETRAINING - OF_ROWS - each("measure", "volume variety")) | PER_ROUND_ESTIMATORS
     | ALGORITHMS | MODEL_REWARDS | RETRAIN | FORGED
     | {"participation 0.6", "repeats 2", "weighting equal", "epochs 2", "batch-size 64",
        "learning-rate 0.1", "init kaiming", "stage-impact"}),
    ({"model cox"}, {"mitigation gaussian-process"}),
    ({"model own:factory"}, {"init kaiming"}),
    (NOT_AVERAGING, UPDATE_GAMES | OF_UPDATES | PER_ROUND_ESTIMATORS),
    (ALGORITHMS | {"participation 0.6"}, MODEL_REWARDS),
    ((ALGORITHMS - {"algorithm fednova"}) | {"participation 0.6"}, RETRAIN | {"stage-impact"}),
    (PERSONAL | MODEL_REWARDS, MITIGATIONS | {"stage-impact"}),
    (ENCRYPTED | {"model trees"}, {"staleness 1"}),
    ({"owner a=x"}, OF_UPDATES | COUNTED),
    ({"baseline initial"}, CHAINED),
    ({"measure none"}, {"advice all", "second-phase 1"}),
    ({"repeats 2"}, {"absent continue"}),
    ({"leave-site-out", "refit"},
     PERSONAL | MODEL_REWARDS | {"vertical", "topology ring", "epsilon 20"}),
    ({"leave-site-out"}, {"secure-aggregation", "site-effects fixed"}),
    ({"refit"}, MITIGATIONS | {"validation", "holdout 0"}),
    ({"threshold 0.3"}, MITIGATIONS | {"vertical"}),
]
REFUSED_WITHOUT_VALIDATION = [
    ({"epsilon 20"},
     PER_ROUND_ESTIMATORS | {"secure-aggregation", "sensitive sex", "measure learned",
                             "threshold 0.3", "holdout 0"}),
    ({"holdout 0"}, MODELS - each("model", "glm cox")),
]
# Each of these is refused without its companion.
COMPANIONS = {
    **dict.fromkeys(OWN, ("secure-aggregation",)),
    **dict.fromkeys(OF_COLUMNS | {"staleness 1"}, ("vertical",)),
    **dict.fromkeys(PROTOCOLS, ("vertical", "model linear")),
    **dict.fromkeys(MITIGATIONS | {"stage-impact"}, ("sensitive sex",)),
    **dict.fromkeys(("hidden 4", "dropout 0.1"), ("model mlp",)),
    **dict.fromkeys(("reference town=north", "site-effects fixed"), ("model glm",)),
    "protocol secureboost": ("vertical", "model trees"),
    "model cox": ("time months",),
    **dict.fromkeys(("horizon 6",), ("time months", "model cox")),
    "reward sim": ("model linear",),
    "second-phase 1": ("topology ring",),
}
# fmt: on
CHOICES = sorted(
    {choice for sides in REFUSED + REFUSED_WITHOUT_VALIDATION for side in sides for choice in side}
    | {*COMPANIONS, *ESTIMATORS, *MONEY, *each("plant", "a=free-rider a=label-noise:0.2")}
)


def conflicts(chosen):
    """The pairs among these choices, which include a model, that do not go together."""
    table = REFUSED + REFUSED_WITHOUT_VALIDATION * ("validation" not in chosen)
    return [(a, b) for left, right in table for a in left & chosen for b in right & chosen]
