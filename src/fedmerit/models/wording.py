"""How a model scores, read from the results and put in words. Every analysis shares these."""

from fedmerit.core.text import Data, difference
from fedmerit.data.schema import TaskName
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.models.training.algorithms import ALGORITHMS

UTILITY_NAMES = {
    "auroc": "AUROC",
    "loss": "minus the loss",
    "accuracy": "accuracy",
    "r2": "R²",
    "concordance": "concordance",
}
UTILITY_MEANINGS = {
    "concordance": "how often the model ranks the earlier event first: 0.5 is a coin toss, 1 is perfect",
    "auroc": "how often the model ranks a case above a non-case: 0.5 is a coin toss, 1 is perfect",
    "loss": "the model's error with its sign turned, so that nearer zero is better",
    "accuracy": "the share of predictions that are right",
    "r2": "the share of the label's variation that the model explains: 1 is perfect",
}
_VAGUE_GAIN = 0.1


def gain(site: Data) -> float | None:
    scores = site["utility"], site["utility_alone"]
    return None if None in scores else difference(*scores)


def all_rounds(results: Data) -> int:
    """That sites were asked to attend. A model without harmful sites has a history of its own."""
    if "left_out" in results:
        return int(results["left_out"]["with_all_sites"]["rounds"])
    return len(results["history"]["model"]["utility"]) - 1


def folds(results: Data) -> int:
    """Of the cross-validation behind the scores; 0 if rows were held out."""
    return int(results.get("fit", {}).get("folds", 0))


def rows_used(results: Data, site: str) -> int:
    found = results["sites"][site]
    return int(found["rows_train"] + (0 if folds(results) else found["rows_validation"]))


def task_sentence(label: str, task: TaskName | None, classes: list[str]) -> str:
    return TASKS[task or "regression"].goal(label, classes)


def gain_verdict(results: Data, site: Data) -> int:
    """1 or -1 if the site clearly gains or loses by joining, and otherwise 0."""
    if site.get("gain_margin") is None and "graph" not in results:
        return 0  # Too few validation rows to tell.
    found = gain(site) or 0.0
    if abs(found) <= round(site.get("gain_margin") or 0, 3):
        return 0
    return 1 if found > 0 else -1


def is_vague(results: Data, site: Data) -> bool:
    """Whether chance could move a site's gain by more than the whole model is worth."""
    worth = results["model"]["utility"] - results["chance"]["utility"]
    return not gain_verdict(results, site) and (site.get("gain_margin") or 0) > max(
        worth, _VAGUE_GAIN
    )


def has_own_models(results: Data) -> bool:
    entry = ALGORITHMS.get(results["settings"].get("algorithm"))
    return "model_rewards" in results or bool(entry and entry.personal)


def warned(results: Data, kind: str) -> str:
    return next((own["detail"] for own in results["warnings"] if own["kind"] == kind), "")
