"""What horizontal and vertical runs share: reading the sites, resuming, training and sealing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from operator import methodcaller
from typing import TypeVar

import numpy as np

from fedmerit.core.errors import InputError, RunError, listed
from fedmerit.data.summaries import Profile
from fedmerit.federation.server import Federation
from fedmerit.ledger.hash_chain import sha256
from fedmerit.ledger.journal import FolderJournal, Journal
from fedmerit.ledger.manifest import MANIFEST, Manifest
from fedmerit.ledger.model_files import ModelFiles, Usage
from fedmerit.ledger.records import Plan, Round
from fedmerit.ledger.round_record import RoundRecord
from fedmerit.ledger.saved_model import MODEL, SCHEMA
from fedmerit.ledger.sealed import open_sealed
from fedmerit.protocol import COORDINATOR
from fedmerit.results.documents import Results
from fedmerit.training.context import TrainingContext
from fedmerit.training.loop import ProgressListener, RoundLoop
from fedmerit.training.side_by_side import run_side_by_side
from fedmerit.training.trainer import Trainer
from fedmerit.workflows.closing import close_run
from fedmerit.workflows.inputs import Inputs
from fedmerit.workflows.manifest import make_manifest, require_same

Kind = TypeVar("Kind", bound=Trainer)


class Run(ABC):
    def __init__(self, inputs: Inputs, federation: Federation, progress: ProgressListener) -> None:
        self._inputs, self._study = inputs, inputs.study
        self._federation, self._progress = federation, progress
        self._profiles: Mapping[str, Profile] = {}
        self._schema_file = b""
        self.model_files: ModelFiles | None = None

    def describe(self, stored: Manifest | None) -> None:
        self._profiles = self._read_profiles()
        # A data officer may run a study on their own file, to see what would leave.
        may_be_alone = self._study.engine.keep_replies and not self._study.vertical.enabled
        if len(self._federation.sites) < 2 and not may_be_alone:
            raise InputError(
                f"There is only one site, {listed(self._federation.sites)}, and a federation needs "
                "at least two. Give one file for each site, or split one file with --site-column. "
                "To see what would leave this one, add --keep-replies DIR."
            )
        if stored is not None:
            require_same(stored, self._manifest(), self._federation.lost)

    @abstractmethod
    def start(self, open_journal: Callable[[], Journal]) -> Results: ...

    def resume(self, journal: FolderJournal, stored: Manifest) -> Results:
        """Go on with the stored schema and plan, whatever this release would have chosen."""
        plan = next(record for record in journal.records if isinstance(record, Plan))
        self._federation.go_on_without(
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
        journal.begin({MANIFEST: manifest.stored(), SCHEMA: schema_file})
        plan = plan.model_copy(update={"choice": self._inputs.choice})
        journal.commit(plan)
        return self._loop(plan, journal)

    def _loop(self, plan: Plan, journal: Journal) -> RoundLoop:
        goes_on = self._study.engine.absent == "continue"
        return RoundLoop(self._federation, plan, journal, self._progress, goes_on)

    def _context(self, plan: Plan, repeat: int = 0) -> TrainingContext:
        study = self._study
        return TrainingContext(
            self._federation, plan, study.training, study.method_settings, repeat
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
        return make_manifest(self._study, self._profiles, inputs.files | own, inputs.out)
