"""`--model auto`: train each candidate on an inner split of the training rows, and keep the best.

Starting or resuming a study, of whichever kind.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

from fedmerit.core.errors import DivergedError, InputError
from fedmerit.core.registry import load
from fedmerit.federation.messages import Trial
from fedmerit.models.family import TooFewCasesError
from fedmerit.models.training.records import ModelChoice
from fedmerit.runs.base import Run
from fedmerit.runs.commands.estimators import ModelSource
from fedmerit.runs.connect import Scope, already_read, approved, connect
from fedmerit.runs.documents import Results
from fedmerit.runs.horizontal import HorizontalRun
from fedmerit.runs.inputs import Inputs, with_approval
from fedmerit.runs.ledger.journal import Journal, open_folder, require_usable
from fedmerit.runs.ledger.manifest import MANIFEST, read_manifest
from fedmerit.runs.loop import ProgressListener
from fedmerit.runs.registry import FINISH_AT_REAL_SITES, VERTICAL_RUN
from fedmerit.runs.study.build import Candidates, no_model, trial_of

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


def scope_of(inputs: Inputs) -> Scope:
    if inputs.candidates is None:
        return Scope()
    return Scope(candidates=[*inputs.candidates.studies.values()], trial_seeds=MOST_SPLITS)


def run_study(inputs: Inputs, progress: ProgressListener) -> Results:
    study, folder = inputs.study, inputs.out
    if study.data.label is None:
        raise InputError("Name the column to predict with --label.")
    if folder is not None:
        require_usable(folder, study.engine.resume)
    elif study.engine.resume:
        raise InputError("--resume needs the run's folder. Give --out.")
    scope: Scope | None = Scope()
    if folder is not None and (folder / MANIFEST).exists():
        # The sites keep their decisions. A run from before they were asked goes on without a plan.
        approval = read_manifest(folder).approval if study.engine.name == "flare" else None
        inputs, scope = with_approval(inputs, approval), None
    if inputs.candidates is not None:
        inputs = approved(inputs, progress.status, scope_of(inputs))
        assert inputs.candidates is not None
        silently = partial(run_study, progress=ProgressListener())
        inputs = choose_model(inputs, inputs.candidates, silently, progress.status)
    with ExitStack() as stack:
        federation = stack.enter_context(connect(inputs, progress.status, scope))
        inputs = with_approval(inputs, federation.approval)
        kind = load(VERTICAL_RUN) if study.vertical.enabled else HorizontalRun
        run = kind(inputs, federation, progress)
        results = _start_or_resume(run, folder, stack)
        if study.engine.name == "flare":
            load(FINISH_AT_REAL_SITES)(federation.engine, inputs, progress.status)
    # A run that had already finished has its model in its folder.
    place = run.model_files or Path(folder or "").absolute()
    return Results(
        dict(results), results.folder, results.digest, ModelSource(place, inputs.factory)
    )


def _start_or_resume(run: Run, folder: Path | None, stack: ExitStack) -> Results:
    if folder is not None and (folder / MANIFEST).exists():
        journal = stack.enter_context(open_folder(folder, resume=True))
        stored = read_manifest(folder)
        journal.restore()
        if journal.records:
            return run.resume(journal, stored)
        run.describe(stored)
        return run.start(lambda: journal)
    # The folder appears only once the input is accepted, so bad input leaves nothing behind.
    run.describe(None)
    return run.start(
        lambda: stack.enter_context(open_folder(folder, False)) if folder else Journal()
    )
