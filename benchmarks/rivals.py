"""fedmerit beside Flower with PyTorch and beside pyDVL, on Adult in four sites, in one run.

Usage: rivals.py PYTHON [pydvl|flower], where PYTHON has pyDVL, whose requirements clash with ours.
Flower and Ray run in a network namespace with loopback alone.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests"))

from deployment import Sandbox  # noqa: E402

from fedmerit.demo import site_tables  # noqa: E402
from fedmerit.runs.commands.train import run_study  # noqa: E402
from fedmerit.runs.inputs import gather  # noqa: E402
from fedmerit.runs.loop import ProgressListener  # noqa: E402


def ours(files, **options):
    ends, start = [], time.perf_counter()

    class Clock(ProgressListener):
        def round_done(self, record):
            ends.append(time.perf_counter())

    results = run_study(
        gather(files, {"model": "mlp", "label": "income", "skip_pooled": True, **options}), Clock()
    )
    rounds = [after - before for before, after in pairwise(ends[1:])]
    return time.perf_counter() - start, statistics.median(rounds), results


def flower(files, folder):
    sandbox, log = Sandbox(), folder / "flower.log"
    if not sandbox.prefix:
        sys.exit("This needs a network namespace (unshare, ip).")
    try:
        sandbox.start(
            [sys.executable, HERE / "rival_flower.py", folder / "flower.json"], log
        ).wait()
    finally:
        sandbox.close()
    assert (folder / "flower.json").exists(), log.read_text()
    theirs = statistics.median(json.loads((folder / "flower.json").read_text()))
    network = {"hidden": "64,16,4", "init": "kaiming", "learning_rate": 0.01, "utility": "loss"}
    _, mine, _ = ours(files, **network, measure="shapley-round")
    print(
        f"per-round Shapley, a round: Flower {theirs:.3f} s, fedmerit {mine:.3f} s, ratio {theirs / mine:.1f}"
    )


def pydvl(files, python):
    """The faster of one process and one for each core counts."""
    for model in ("linear", "mlp"):
        script = [python, HERE / "rival_pydvl.py", model]
        ways = (
            subprocess.check_output([*script, jobs, *files], stderr=subprocess.DEVNULL)
            for jobs in ("1", "-1")
        )
        theirs = min(map(json.loads, ways), key=lambda found: found["seconds"])
        ours(files, model=model, measure="none", rounds=3)  # Imports are timed on neither side.
        mine, _, results = ours(files, model=model, measure="shapley")
        print(
            f"retraining Shapley, {model}: pyDVL {theirs['seconds']:.1f} s at AUROC {theirs['auroc']:.3f}, "
            f"fedmerit {mine:.1f} s at {results['model']['auroc']:.3f}, ratio {theirs['seconds'] / mine:.1f}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tables = site_tables(dict.fromkeys("abcd", 0.25))
        paths = [Path(scratch, f"{site}.csv") for site in tables]
        for path, table in zip(paths, tables.values(), strict=True):
            table.write_csv(path)
        if "flower" not in sys.argv[2:]:
            pydvl(paths, sys.argv[1])
        if "pydvl" not in sys.argv[2:]:
            flower(paths, Path(scratch))
