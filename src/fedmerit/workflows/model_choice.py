"""`--model auto`: train each candidate on an inner split of the training rows, and keep the best."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from statistics import fmean

from fedmerit.core.errors import DivergedError, InputError
from fedmerit.ledger.model_choice import ModelChoice
from fedmerit.protocol import Trial
from fedmerit.results.documents import Results
from fedmerit.study.candidates import Candidates, no_model, trial_of
from fedmerit.workflows.connect import already_read
from fedmerit.workflows.inputs import Inputs
from fedmerit.workflows.narrowing import TooFewCasesError

# A model that is harder to read must score this much more.
_MARGIN = 0.002
# Small studies take further splits, until this many rows have judged.
_ENOUGH_ROWS, MOST_SPLITS = 2000, 3


def choose_model(
    inputs: Inputs,
    candidates: Candidates,
    run: Callable[[Inputs], Results],
    status: Callable[[str], None],
) -> Inputs:
    studies, refusals = candidates.studies, dict(candidates.refusals)
    found: dict[str, list[float]] = {name: [] for name in studies}
    utility, splits, judged = None, 0, 0
    # Trials would spend the sites' privacy on models that nobody receives.
    compares = len(studies) > 1 and inputs.study.privacy.epsilon is None
    # The --validation file takes no part, so all of the sites' rows are then training rows.
    trial = (
        Trial(split_seed=inputs.study.training.seed, nested=True)
        if inputs.validation is None
        else None
    )
    base = replace(
        inputs, out=None, validation=None, candidates=None, trial=trial, with_baselines=False
    )
    base = already_read(base) if compares else base
    while (
        compares
        and splits < MOST_SPLITS
        and judged < _ENOUGH_ROWS
        and (len(found) > 1 or not splits)
    ):
        for name in list(found):
            status(f"Trying {name} on the training rows.")
            try:
                results = run(replace(base, study=trial_of(studies[name], splits)))
            except TooFewCasesError:
                return _without_trials(inputs, candidates, name)
            except (InputError, DivergedError) as error:
                refusals[name] = str(error)
                del found[name]
                continue
            found[name].append(results["model"]["utility"])
            utility = results["utility"]
            rows = sum(site["rows_validation"] for site in results["sites"].values())
        if not found:
            raise no_model(refusals)
        splits, judged = splits + 1, judged + rows
    scores = {name: round(fmean(own), 6) for name, own in found.items() if own}
    best = max(scores.values(), default=0)
    chosen = next(name for name in found if scores.get(name, best) >= best - _MARGIN)
    if not scores:
        # Under --epsilon only the network's rounds value the sites at no further cost.
        chosen = list(found)[-1]
    choice = ModelChoice(
        chosen=chosen,
        reason=_reason(chosen, list(found), scores, utility),
        utility=utility,
        scores=scores,
        splits=splits,
        ruled_out=refusals,
    )
    return replace(inputs, study=studies[chosen], candidates=None, choice=choice)


def _without_trials(inputs: Inputs, candidates: Candidates, chosen: str) -> Inputs:
    reason = f"--model auto chose {chosen} without trials: the cases are too few to split again."
    choice = ModelChoice(
        chosen=chosen,
        reason=reason,
        utility=None,
        scores={},
        splits=0,
        ruled_out=candidates.refusals,
    )
    return replace(inputs, study=candidates.studies[chosen], candidates=None, choice=choice)


def _reason(chosen: str, left: list[str], scores: Mapping[str, float], utility: str | None) -> str:
    opening = f"--model auto chose {chosen}"
    if len(left) == 1:
        return f"{opening}, the only one of its models that suits this study."
    if not scores:
        return f"{opening} without trials, which would spend the sites' privacy."
    each = ", ".join(
        f"{name} {abs(s) if utility == 'loss' else s:.3f}" for name, s in scores.items()
    )
    why = (
        "did best"
        if scores[chosen] == max(scores.values())
        else f"is easier to read than the best, and came within {_MARGIN} of it"
    )
    return f"{opening}, which {why} on a split of the training rows ({utility}: {each})."
