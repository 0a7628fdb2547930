"""`fedmerit run`: starting or resuming a study, once `--model auto` has chosen its model."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from fedmerit.core.errors import DivergedError, InputError
from fedmerit.core.registry import load
from fedmerit.federation.messages import Trial
from fedmerit.models.family import TooFewCasesError
from fedmerit.models.training.records import ModelChoice
from fedmerit.runs import migrations
from fedmerit.runs.commands.estimators import ModelSource
from fedmerit.runs.connect import Scope, already_read, approved, connect
from fedmerit.runs.documents import Results
from fedmerit.runs.horizontal import HorizontalRun
from fedmerit.runs.inputs import Inputs, with_approval
from fedmerit.runs.ledger.earlier import earlier_run
from fedmerit.runs.ledger.journal import FolderJournal, Journal, open_folder, require_usable
from fedmerit.runs.ledger.manifest import MANIFEST, Manifest, read_manifest
from fedmerit.runs.loop import ProgressListener
from fedmerit.runs.registry import FINISH_AT_REAL_SITES, VERTICAL_RUN
from fedmerit.runs.study.build import no_model, trial_of

# A model that is harder to read must score this much more.
_MARGIN = 0.002
# Small studies take further splits, until this many rows have judged.
_ENOUGH_ROWS, MOST_SPLITS = 2000, 3


def run_study(inputs: Inputs, progress: ProgressListener) -> Results:
    study, folder = inputs.study, inputs.out
    if study.data.label is None:
        raise InputError("Name the column to predict with --label.")
    if folder is not None:
        require_usable(folder, study.engine.resume)
    elif study.engine.resume:
        raise InputError("--resume needs the run's folder. Give --out.")
    if not study.engine.resume:
        earlier_run(study.rewards.since)  # A wrong folder should not wait for the sites.
    if inputs.candidates is not None:
        inputs = _choose_model(approved(inputs, progress.status, scope_of(inputs)), progress)
    with ExitStack() as stack:

        def new_journal() -> Journal:
            return stack.enter_context(open_folder(folder, False)) if folder else Journal()

        journal, stored = None, None
        scope: Scope | None = Scope()
        if folder is not None and (folder / MANIFEST).exists():
            journal = stack.enter_context(open_folder(folder, resume=True))
            stored = read_manifest(folder)
            journal.restore()
            inputs, scope = _taken_up(inputs, journal, stored, progress)
        federation = stack.enter_context(connect(inputs, progress.status, scope))
        inputs = with_approval(inputs, federation.approval)
        kind = load(VERTICAL_RUN) if study.vertical.enabled else HorizontalRun
        run = kind(inputs, federation, progress)
        if stored and journal and journal.records:
            results = run.resume(journal, stored)
        else:
            # Nothing is written until the input is accepted, so bad input leaves nothing behind.
            run.describe(stored)
            results = run.start(lambda: journal or new_journal())
        if study.engine.name == "flare":
            load(FINISH_AT_REAL_SITES)(federation.engine, inputs, progress.status)
    # A run that had already finished has its model in its folder.
    source = ModelSource(run.model_files or Path(folder or "").absolute(), inputs.factory)
    return Results(dict(results), results.folder, results.digest, source)


def _taken_up(
    inputs: Inputs, journal: FolderJournal, stored: Manifest, progress: ProgressListener
) -> tuple[Inputs, Scope | None]:
    """Real sites keep their decisions. Only a run that a migration starts again is put to them anew."""
    if inputs.study.engine.name == "flare":
        inputs = with_approval(inputs, stored.approval)
    notice = migrations.notice(journal.folder, is_restarted=not journal.records)
    if notice and not journal.is_sealed:
        progress.status(notice.detail)
    if notice and not journal.records:
        return replace(inputs, approval=None), Scope()
    return inputs, None


def scope_of(inputs: Inputs) -> Scope:
    if inputs.candidates is None:
        return Scope()
    return Scope(candidates=[*inputs.candidates.studies.values()], trial_seeds=MOST_SPLITS)


def _choose_model(inputs: Inputs, progress: ProgressListener) -> Inputs:
    """Train each candidate on an inner split of the training rows, and keep the best."""
    assert inputs.candidates is not None
    studies, refusals = inputs.candidates.studies, dict(inputs.candidates.refusals)
    found: dict[str, list[float]] = {name: [] for name in studies}
    utility, splits, judged = None, 0, 0
    # The --validation file takes no part, so all of the sites' rows are then training rows.
    trial = None
    if inputs.validation is None:
        trial = Trial(split_seed=inputs.study.training.seed, nested=True)
    base = replace(
        inputs, out=None, validation=None, candidates=None, trial=trial, with_baselines=False
    )
    # Trials would spend the sites' privacy on models that nobody receives.
    compares = len(studies) > 1 and inputs.study.privacy.epsilon is None
    base = already_read(base) if compares else base
    while compares and len(found) > 1 and splits < MOST_SPLITS and judged < _ENOUGH_ROWS:
        for name in list(found):
            progress.status(f"Trying {name} on the training rows.")
            try:
                study = trial_of(studies[name], splits)
                results = run_study(replace(base, study=study), ProgressListener())
            except TooFewCasesError:
                why = "without trials: the cases are too few to split again"
                return _chosen(inputs, name, f"--model auto chose {name} {why}.")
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
    good = [name for name, score in scores.items() if score >= max(scores.values()) - _MARGIN]
    # Under --epsilon there are no trials, and the last one is the most flexible.
    chosen = good[0] if good else list(found)[-1]
    reason = _reason(chosen, list(found), scores, utility)
    return _chosen(
        inputs, chosen, reason, utility=utility, scores=scores, splits=splits, ruled_out=refusals
    )


def _chosen(inputs: Inputs, name: str, reason: str, **tried: Any) -> Inputs:
    assert inputs.candidates is not None
    untried = {"utility": None, "scores": {}, "splits": 0, "ruled_out": inputs.candidates.refusals}
    choice = ModelChoice(chosen=name, reason=reason, **untried | tried)
    return replace(inputs, study=inputs.candidates.studies[name], candidates=None, choice=choice)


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
