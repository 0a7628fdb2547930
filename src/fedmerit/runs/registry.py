"""All that a run loads from other folders, by name. It imports none of the layers above it."""

from fedmerit.analysis import Analysis
from fedmerit.core.registry import Registry
from fedmerit.core.text import Data

# In the order of their steps.
ANALYSES = Registry[Analysis](
    "analyses",
    {
        "valuation": "fedmerit.valuation.analysis:VALUATION",
        "harmful": "fedmerit.runs.harmful.analysis:HARMFUL",
        "payouts": "fedmerit.payouts.analysis:PAYING",
        "peers": "fedmerit.contrib.peers.rounds:PEERS",
        "model-rewards": "fedmerit.contrib.model_rewards.analysis:MODEL_REWARDS",
        "fairness": "fedmerit.fairness.analysis:FAIRNESS",
        "privacy": "fedmerit.runs.privacy:PRIVACY",
        "validation": "fedmerit.validation.analysis:VALIDATION",
    },
)
PLANTED_SITE = "fedmerit.contrib.planted:planted_site"
REAL_SITES = "fedmerit.deploy.analyst.asking:approved_sites"
FINISH_AT_REAL_SITES = "fedmerit.deploy.analyst.delivery:finish"
VERTICAL_RUN = "fedmerit.vertical.run:VerticalRun"
VERTICAL_CHECK = "fedmerit.vertical.setup"
VERTICAL_PREDICTION = "fedmerit.vertical.predict"


def analyses() -> list[Analysis]:
    return list(ANALYSES.values())


def analyses_in(results: Data) -> list[Analysis]:
    """Ours, and those of other packages that took part in the run and are still installed."""
    took_part = (*ANALYSES.built_in, *results.get("added_analyses", ()))
    return [ANALYSES[name] for name in took_part if name in ANALYSES]
