"""Running a study of the app's, and writing down how far it is."""

from dataclasses import replace
from pathlib import Path
from threading import Lock

from fedmerit.core.errors import RunError
from fedmerit.core.progress import watching
from fedmerit.deploy.analyst.delivery import deliver
from fedmerit.models.training.records import RoundRecord
from fedmerit.runs.commands.train import run_study
from fedmerit.runs.inputs import gather
from fedmerit.runs.ledger.manifest import MANIFEST
from fedmerit.runs.loop import ProgressListener
from fedmerit.web.analyst import jobs, real_sites
from fedmerit.web.analyst.studies import StudyFolder

_MOST_MESSAGES = 6


def run(folder: Path) -> None:
    with watching((recorder := _Recorder(folder)).pace):
        _do(folder, recorder)


def _do(folder: Path, recorder: "_Recorder") -> None:
    out, draft = folder / jobs.RUN, StudyFolder(folder).draft()
    job = (jobs.progress(folder) or jobs.Progress()).job
    if job == "check":
        real_sites.check(folder, draft, recorder.status)
    elif job == "deliver":
        given = {name: draft.options.get(name) for name in ("kit", "purpose", "approval_timeout")}
        if unsigned := deliver(out, given, recorder.status).unsigned:
            raise RunError(" ".join(dict.fromkeys(unsigned.values())))
    else:
        inputs = gather(folder / jobs.STUDY, {"out": out, "resume": (out / MANIFEST).exists()})
        run_study(replace(inputs, files=StudyFolder(folder).sources(draft)), recorder)


class _Recorder(ProgressListener):
    def __init__(self, folder: Path) -> None:
        self._folder, self._latest = folder, jobs.progress(folder) or jobs.Progress()
        self._lock = Lock()

    def pace(self, sentences: list[str]) -> None:
        if sentences != self._latest.pace:
            self._update(pace=sentences)

    def status(self, message: str) -> None:
        earlier = [said for said in self._latest.messages if said != message]
        self._update(messages=[*earlier, message][-_MOST_MESSAGES:])

    def started(self, title: str, done: int, rounds: int) -> None:
        self._update(stage=title, done=done, rounds=rounds, messages=[])

    def round_done(self, record: RoundRecord) -> None:
        self._update(done=record.number)

    def finished(self) -> None:
        # An algorithm that has converged stops short of its limit.
        self._update(rounds=self._latest.done)

    def _update(self, **changes: object) -> None:
        with self._lock:
            self._latest = self._latest.model_copy(update=changes)
            jobs.record(self._folder, self._latest)
