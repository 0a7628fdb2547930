"""The time that FLARE adds to a round: a real server and four sites on loopback."""

import json
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from deployment import Deployment, Sandbox, flags
from helpers import sites, write

from fedmerit.runs.commands.train import run_study
from fedmerit.runs.inputs import gather
from fedmerit.runs.loop import ProgressListener

ROUNDS = 30
# Small tables keep the arithmetic small; a network of the paper's size keeps the messages realistic.
OPTIONS = {"label": "outcome", "rounds": ROUNDS, "hidden": "128,32,4"}


def median_interval(times):
    return statistics.median(after - before for before, after in pairwise(times[2:]))


def local_seconds(files, measure):
    times = []

    class Clock(ProgressListener):
        def round_done(self, record):
            times.append(time.perf_counter())

    run_study(gather(files, {**OPTIONS, "measure": measure}), Clock())
    return median_interval(times)


def main():
    sandbox = Sandbox()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            paths = write(Path(scratch), sites((300,) * 4))
            federation = Deployment(sandbox, Path(scratch), {path.stem: path for path in paths})
            federation.start("coordinator", *federation.files)
            for measure, evaluations in (("loo", 5), ("shapley", 15)):
                name, times, log = f"run-{evaluations}", [], federation.kits["a"] / "sent.jsonl"
                log.unlink(missing_ok=True)
                federation.submit(name, *flags(OPTIONS), "--measure", measure)
                for number in range(ROUNDS):
                    federation.await_round(name, number)
                    times.append(time.perf_counter())
                federation.finish(name)
                sent = [json.loads(line) for line in log.read_text().splitlines()]
                trains = [index for index, entry in enumerate(sent) if entry["request"] == "train"]
                remote, local = (
                    (times[-1] - times[2]) / (ROUNDS - 3),
                    local_seconds(paths, measure),
                )
                print(
                    f"{evaluations} coalitions: {remote:.2f} s a round on FLARE, {local:.2f} s locally; "
                    f"{trains[2] - trains[1]} exchanges a round; largest reply "
                    f"{max(entry['bytes'] for entry in sent) / 1000:.0f} kB"
                )
        finally:
            sandbox.close()


if __name__ == "__main__":
    main()
