"""The plan, said before training, and the progress bar."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeRemainingColumn

from fedmerit.core.progress import to_stderr, watching
from fedmerit.core.text import console, plain, say
from fedmerit.models.registry import family_named
from fedmerit.models.training.records import Plan, RoundRecord
from fedmerit.models.wording import task_sentence
from fedmerit.runs.loop import ProgressListener
from fedmerit.runs.study.vertical import PROTOCOLS
from fedmerit.valuation.designs import SAMPLED


class ProgressBar(ProgressListener):
    def __init__(self, bar: Progress) -> None:
        self._bar, self.shows_time_left = bar, bar.console.is_terminal

    def planned(self, plan: Plan) -> None:
        for line in _plan_lines(plan):
            say(line)
        for notice in plan.notices:
            if notice.kind in (
                "cheaper-measure",
                "other-utility",
                "leak",
                "labels-exposed",
                "label-privacy",
                "not-masked",
            ):
                say(notice.detail, "yellow")

    def started(self, title: str, done: int, rounds: int) -> None:
        if done:
            say(f"Resuming after round {done}.")
        if not self._bar.tasks:
            self._bar.add_task(title, time="")
        self._bar.reset(
            TaskID(0), description=title, total=rounds, completed=done, time="left at most"
        )
        self._bar.start()

    def status(self, message: str) -> None:
        self._bar.console.print(plain(message, "yellow"), soft_wrap=True)

    def round_done(self, record: RoundRecord) -> None:
        self._bar.update(TaskID(0), completed=record.number)

    def finished(self) -> None:
        # An algorithm that has converged stops short of its limit.
        self._bar.update(TaskID(0), total=self._bar.tasks[0].completed, time="taken")


@contextmanager
def show_progress() -> Iterator[ProgressBar]:
    columns = (
        "{task.description}",
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        "{task.fields[time]}",
    )
    bar = Progress(*columns, console=console(stderr=True), refresh_per_second=4)
    try:
        with watching(to_stderr()):
            yield ProgressBar(bar)
    finally:
        if bar.live.is_started:
            bar.stop()


def _plan_lines(plan: Plan) -> Iterator[str]:
    rows, sites = sum(site.rows_train for site in plan.sites.values()), len(plan.sites)
    if plan.vertical is None:
        yield f"{sites} sites, {rows:,} training rows, {len(plan.columns)} columns."
    else:
        yield f"{sites} parties, {plan.vertical.people:,} people in common, {len(plan.columns)} columns."
        yield f"Protocol: {plan.vertical.protocol}. {PROTOCOLS[plan.vertical.protocol].meaning}"
    yield f"Task ({plan.task}): predict {task_sentence(plan.label, plan.task, list(plan.classes))}."
    yield f"Utility: {plan.utility}. Measures: {', '.join(plan.measures) or 'none'}."
    if plan.graph is not None:
        yield (
            f"Each peer trains its own model for {plan.settings['rounds']} rounds, and scores up to "
            f"{plan.evaluations.get('round', 0):,} coalitions of its neighbours in each."
        )
        return
    if method := family_named(plan.settings["model"]).method:
        count = len(plan.trained_masks)
        yield f"{count:,} coalition{'s' * (count > 1)} will {method}."
        return
    trained, design = len(plan.trained_masks), plan.designs.get("retraining")
    sampled = [name for name in design.estimators.values() if name in SAMPLED] if design else []
    how = f"a sample, for the {sampled[0]} estimator" if sampled else "all that exact values need"
    times = f", {plan.settings['repeats']} times over" * (plan.settings["repeats"] > 1)
    yield (
        f"{trained:,} coalition{'s' * (trained > 1)} will be trained for {plan.settings['rounds']} "
        f"rounds{times}{f' ({how})' if design else ''}."
    )
    if scored := sum(count for game, count in plan.evaluations.items() if game != "retraining"):
        yield f"About {scored:,} more will be scored in each round, without training."
    if plan.estimator == "gradient-path":
        yield "The estimator is the gradient path, which scores no coalitions."
