"""`fedmerit run`: starting or resuming a study, once `--model auto` has chosen its model."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from statistics import fmean

from fedmerit.core.errors import DivergedError, InputError
from fedmerit.core.progress import counted
from fedmerit.core.registry import load
from fedmerit.data.agreeing.outcome import OutcomeError
from fedmerit.data.stops import StoppedError
from fedmerit.federation.messages import Trial
from fedmerit.models.family import TooFewCasesError, UnsuitedError
from fedmerit.models.training.records import ModelChoice, Plan
from fedmerit.models.wording import warned
from fedmerit.runs import migrations
from fedmerit.runs.commands.estimators import ModelSource
from fedmerit.runs.connect import Scope, approved, connect, with_tables
from fedmerit.runs.documents import Results
from fedmerit.runs.horizontal import HorizontalRun
from fedmerit.runs.inputs import Inputs, with_approval
from fedmerit.runs.ledger.earlier import earlier_run, revised_payment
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
        # A wrong folder should not wait for the sites.
        earlier_run(study.rewards.since)
        revised_payment(study.rewards.revises)
    # Training will load it anyway, and until then the sites would take their slower way without it.
    import_module("numba")
    if inputs.candidates is None:
        return _run(inputs, progress)
    inputs = approved(inputs, progress.status, scope_of(inputs))
    trials = _Trials(inputs, progress)
    while True:
        chosen = trials.best()
        try:
            return _run(chosen, progress)
        except UnsuitedError as error:
            # Trials measure, repair and pay nothing, so only the run shows whether the model can.
            if study.privacy.epsilon is not None or not trials.rule_out(
                chosen.study.model.name, error
            ):
                raise


def plan_study(inputs: Inputs) -> Plan:
    """Refuse whatever a run on these files would before it trains. Under `auto`, some model must suit."""
    refusals = dict(inputs.candidates.refusals) if inputs.candidates else {}
    # With no trials, only the last is taken.
    for study in inputs.studies if inputs.study.privacy.epsilon is None else inputs.studies[-1:]:
        with connect(own := replace(inputs, study=study), ProgressListener().status) as federation:
            run = HorizontalRun(own, federation, ProgressListener())
            run.describe(None)
            try:
                return run.planned()[1]
            except UnsuitedError as error:
                refusals[study.model.name] = str(error)
    raise no_model(refusals)


def _run(inputs: Inputs, progress: ProgressListener) -> Results:
    study, folder = inputs.study, inputs.out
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
            run.describe(stored, has_begun=False)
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
    return Scope(candidates=inputs.studies, trial_seeds=MOST_SPLITS)


class _Trials:
    """Each candidate, trained on an inner split of the training rows."""

    def __init__(self, inputs: Inputs, progress: ProgressListener) -> None:
        assert inputs.candidates is not None
        self._inputs, self._studies = inputs, inputs.candidates.studies
        self._refusals, self._splits = dict(inputs.candidates.refusals), 0
        self._found: dict[str, list[float]] = {name: [] for name in self._studies}
        self._utility: str | None = None
        self._are_too_few = False
        # Trials would spend the sites' privacy on models that nobody receives.
        if len(self._studies) > 1 and inputs.study.privacy.epsilon is None:
            self._try_each(progress)

    def _try_each(self, progress: ProgressListener) -> None:
        self._inputs = inputs = with_tables(self._inputs)
        judged, rows = 0, 0
        # The --validation file takes no part, so all of the sites' rows are then training rows.
        trial = (
            Trial(split_seed=inputs.study.training.seed, nested=True)
            if inputs.validation is None
            else None
        )
        base = replace(
            inputs, out=None, validation=None, candidates=None, trial=trial, with_baselines=False
        )
        while len(self._found) > 1 and self._splits < MOST_SPLITS and judged < _ENOUGH_ROWS:
            again = f", with split {self._splits + 1}" * bool(self._splits)
            for name in counted(list(self._found), "Models tried"):
                progress.status(f"Trying {name} on the training rows{again}.")
                try:
                    study = trial_of(self._studies[name], self._splits)
                    results = _run(replace(base, study=study), ProgressListener())
                    _require_converged(results)
                except (StoppedError, OutcomeError):
                    raise
                except TooFewCasesError:
                    self._found, self._are_too_few = {name: [] for name in self._found}, True
                    return
                except (InputError, DivergedError) as error:
                    if not self.rule_out(name, error):
                        raise no_model(self._refusals) from None
                    continue
                self._found[name].append(results["model"]["utility"])
                self._utility = results["utility"]
                rows = sum(site["rows_validation"] for site in results["sites"].values())
            self._splits, judged = self._splits + 1, judged + rows

    def rule_out(self, name: str, error: Exception) -> bool:
        """Whether another is left."""
        self._refusals[name] = str(error)
        del self._found[name]
        return bool(self._found)

    def best(self) -> Inputs:
        left = list(self._found)
        scores = {name: round(fmean(own), 6) for name, own in self._found.items() if own}
        good = [name for name, score in scores.items() if score >= max(scores.values()) - _MARGIN]
        # Under --epsilon there are no trials, and the last one is the most flexible.
        chosen = good[0] if good else left[0 if self._are_too_few else -1]
        reason = _reason(chosen, left, scores, self._utility)
        if self._are_too_few:
            reason = (
                f"The automatic choice is {chosen}, without trials: too few cases to split again."
            )
        tried = {
            "utility": self._utility if scores else None,
            "splits": self._splits * bool(scores),
        }
        choice = ModelChoice(
            chosen=chosen, reason=reason, scores=scores, ruled_out=self._refusals, **tried
        )
        return replace(self._inputs, study=self._studies[chosen], candidates=None, choice=choice)


def _require_converged(results: Results) -> None:
    if detail := warned(results, "not-converged"):
        raise InputError(detail)


def _reason(chosen: str, left: list[str], scores: Mapping[str, float], utility: str | None) -> str:
    opening = f"The automatic choice is {chosen}"
    if len(left) == 1:
        return f"{opening}, the only one of its models that suits this study."
    if not scores:
        return f"{opening}, without trials, which would spend the sites' privacy."
    each = ", ".join(
        f"{name} {abs(s) if utility == 'loss' else s:.3f}" for name, s in scores.items()
    )
    why = (
        "did best"
        if scores[chosen] == max(scores.values())
        else f"is easier to read than the best, and came within {_MARGIN} of it"
    )
    return f"{opening}, which {why} on a split of the training rows ({utility}: {each})."
