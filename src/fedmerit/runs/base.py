"""What horizontal and vertical runs share: reading the sites, resuming, training and sealing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from operator import methodcaller
from typing import Any, TypeVar

import numpy as np

from fedmerit.core.errors import InputError, Notice, RunError, listed
from fedmerit.core.files import json_bytes
from fedmerit.data.summaries import Profile
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import COORDINATOR
from fedmerit.models.registry import family_of
from fedmerit.models.stored import MODEL, SCHEMA
from fedmerit.models.training.records import Plan, Round, RoundRecord
from fedmerit.models.training.trainer import Trainer, TrainingContext
from fedmerit.payouts.analysis import payment_files
from fedmerit.payouts.payments import Payment, make_payment, with_payment
from fedmerit.payouts.terms import Terms
from fedmerit.runs.documents import Results
from fedmerit.runs.inputs import Inputs
from fedmerit.runs.ledger.journal import FolderJournal, Journal
from fedmerit.runs.ledger.manifest import MANIFEST, Manifest, make_manifest, require_same
from fedmerit.runs.ledger.model_files import ModelFiles, Usage
from fedmerit.runs.ledger.records import sha256
from fedmerit.runs.ledger.sealed import REPORT, RESULTS, open_sealed
from fedmerit.runs.loop import ProgressListener, RoundLoop, run_side_by_side
from fedmerit.runs.registry import analyses
from fedmerit.runs.results import compute_results
from fedmerit.valuation.measuring import Measuring

Kind = TypeVar("Kind", bound=Trainer)


class Run(ABC):
    def __init__(self, inputs: Inputs, federation: Federation, progress: ProgressListener) -> None:
        self._inputs, self._study = inputs, inputs.study
        self.federation, self._progress = federation, progress
        self.profiles: Mapping[str, Profile] = {}
        self._schema_file = b""
        self.model_files: ModelFiles | None = None

    def describe(self, stored: Manifest | None) -> None:
        self.profiles = self._read_profiles()
        # A data officer may run a study on their own file, to see what would leave.
        may_be_alone = self._study.engine.keep_replies and not self._study.vertical.enabled
        if len(self.federation.sites) < 2 and not may_be_alone:
            raise InputError(
                f"There is only one site, {listed(self.federation.sites)}, and a federation needs "
                "at least two. Give one file for each site, or split one file with --site-column. "
                "To see what would leave this one, add --keep-replies DIR."
            )
        if stored is not None:
            require_same(stored, self._manifest(), self.federation.lost)

    @abstractmethod
    def start(self, open_journal: Callable[[], Journal]) -> Results: ...

    def resume(self, journal: FolderJournal, stored: Manifest) -> Results:
        """Go on with the stored schema and plan, whatever this release would have chosen."""
        plan = next(record for record in journal.records if isinstance(record, Plan))
        self.federation.go_on_without(
            {site for r in journal.records if isinstance(r, RoundRecord) for site in r.lost}
        )
        loop = self._loop(plan, journal)
        loop.attempt(partial(self.describe, stored))
        if journal.is_sealed:
            journal.tidy()
            return Results(open_sealed(journal.folder).results(), journal.folder, journal.head)
        path = journal.folder / SCHEMA
        if not path.exists() or sha256(path.read_bytes()) != plan.schema_sha256:
            raise RunError(f"Cannot resume: {SCHEMA} was changed. Restore it, or use a new --out.")
        self._schema_file = path.read_bytes()
        return self._continue(loop, self._schema_file)

    @abstractmethod
    def _read_profiles(self) -> dict[str, Profile]: ...

    @abstractmethod
    def _continue(self, loop: RoundLoop, schema_file: bytes) -> Results: ...

    def _begin(self, plan: Plan, schema_file: bytes, journal: Journal) -> RoundLoop:
        self._schema_file = schema_file
        manifest = self._manifest().model_copy(update={"approval": self._inputs.approval})
        journal.begin({MANIFEST: json_bytes(manifest.model_dump()), SCHEMA: schema_file})
        plan = plan.model_copy(update={"choice": self._inputs.choice})
        journal.commit(plan)
        return self._loop(plan, journal)

    def _loop(self, plan: Plan, journal: Journal) -> RoundLoop:
        goes_on = self._study.engine.absent == "continue"
        return RoundLoop(self.federation, plan, journal, self._progress, goes_on)

    def _context(self, plan: Plan, repeat: int = 0) -> TrainingContext:
        study = self._study
        return TrainingContext(
            self.federation, plan, study.training, study, study.method_settings, Measuring, repeat
        )

    def _train(
        self, loop: RoundLoop, trainer_of: Callable[[TrainingContext], Kind], at_once: int = 1
    ) -> Kind:
        """The run's own seed comes last, so that the final state holds the model that is saved."""
        training = self._study.training
        self._progress.planned(loop.plan)
        waiting: list[Callable[[RoundLoop], object]] = []
        for repeat in reversed(range(training.repeats)):
            trainer = trainer_of(self._context(loop.plan, repeat))
            title = f"Repeat {training.repeats - repeat}" if training.repeats > 1 else "Rounds"
            run = methodcaller(
                "run", trainer, title, training.participation, training.seed_of(repeat)
            )
            past = [r for r in loop.journal.records if isinstance(r, Round) and trainer.owns(r)]
            if not trainer.is_done(loop.journal.state, past):
                waiting.append(run)
            if waiting and (len(waiting) == at_once or not repeat):
                run_side_by_side(loop, waiting)
                waiting = []
        return trainer

    def _seal(self, journal: Journal, tensors: dict[str, np.ndarray]) -> Results:
        terms = self._study.money_terms if self._study.rewards.pays else None
        plan = next(record for record in journal.records if isinstance(record, Plan))
        files = ModelFiles(self._schema_file, tensors, Usage.of(self._study.settings, plan.sites))
        self.model_files = files
        return close_run(journal, {MODEL: files.model_file()}, terms)

    def _manifest(self) -> Manifest:
        inputs = self._inputs
        own = {} if inputs.validation is None else {COORDINATOR: inputs.validation}
        return make_manifest(self._study, self.profiles, inputs.files | own, inputs.out)


def close_run(
    journal: Journal, model_files: Mapping[str, bytes], terms: Terms | None = None
) -> Results:
    results = compute_results(journal.records)
    payment = next((record for record in journal.records if isinstance(record, Payment)), None)
    if terms is not None and payment is None:
        try:
            payment = make_payment(results, journal.records, terms.dated())
            journal.commit(payment)
        except InputError as error:
            # Some terms can be judged only now, and must not cost the run.
            detail = (
                f"The run itself paid nothing, and left the pool unspent. {error} Use `fedmerit pay`, "
                "which does not train again."
            )
            results["warnings"].insert(0, Notice(kind="unpaid", detail=detail).model_dump())
    results = with_payment(results, payment)
    if not isinstance(journal, FolderJournal):
        return Results(results)
    # A payment is the last entry before the seal.
    journal.finish({**model_files, **result_tables(results), **result_files(results, journal.head)})
    return Results(results, journal.folder, journal.head)


def result_tables(results: Mapping[str, Any]) -> dict[str, bytes]:
    """The spreadsheets that no payment changes."""
    parts = [family_of(results), *analyses()]
    return {name: content for part in parts for name, content in part.files(results).items()}


def result_files(results: Mapping[str, Any], payment_digest: str) -> dict[str, bytes]:
    """The files that a payment changes."""
    from fedmerit.runs.report.page import render

    paid = payment_files(results, payment_digest) if "payment" in results else {}
    return {**paid, REPORT: render(results), RESULTS: json_bytes(results)}
