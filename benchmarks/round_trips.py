"""Exchanges with four real sites in each model's default study, and its time over a slow link.

python round_trips.py [COMMIT ...]: today's source beside those commits', by default 7fe55b2.

The study runs through the engine for real sites and each site's gateway, joined by the tests' link. So
approvals, keys and delivery count too. The link holds each exchange up for 100 ms. The sites work in turn
in one process, and FLARE's own overhead is left out: flare_overhead.py measures that.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from processes import FEDMERIT

ROOT, DELAY = Path(__file__).parent.parent, 0.1
# The others would wait for minutes, so they are only counted.
TIMED, COUNTED = ("glm", "cox", "mlp"), ("trees", "auto")
PATIENTS = {"a": 900, "b": 500, "c": 500, "d": 200}


def study(model, delay, census, folder):
    """Run in a child, on the source and the tests that its path names."""
    import links
    import polars as pl
    import pytest
    from helpers import patients

    import fedmerit

    link, trips, asked = links.link.__wrapped__(folder, pytest.MonkeyPatch()), Counter(), []
    if model == "cox":
        link.save({s: patients(rows, seed) for seed, (s, rows) in enumerate(PATIENTS.items())})
        options = {"label": "died", "time": "months"}
    else:
        link.save({own.stem: pl.read_csv(own, infer_schema=False) for own in census.iterdir()})
        options = {"label": "income"}
    forward = link.forward

    def noted(site, request, reply):
        asked.append(getattr(request, "name", type(request).__name__))
        return reply

    def delayed(ticket, payloads):
        asked.clear()
        answers = forward(ticket, payloads)
        if ticket != "greeting":
            trips[asked[0] if asked else "approval and delivery"] += 1
            time.sleep(delay)
        return answers

    link.forward, link.meddle, start = delayed, noted, time.perf_counter()
    fedmerit.run(engine="flare", model=model, out=folder / "run", **options)
    print(json.dumps({"seconds": time.perf_counter() - start, "trips": trips}))


def measured(tree, model, delay, census):
    path = os.pathsep.join(str(tree / part) for part in ("src", "tests"))
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, __file__, "--child", model, str(delay), census, folder]
        output = subprocess.check_output(line, env=os.environ | {"PYTHONPATH": path}, text=True)
    return json.loads(output.splitlines()[-1])


def show(model, found):
    """An exchange that holds several queries counts for the first."""
    print(f"\n{model:<24}" + "".join(f"{name:>10}" for name in found))
    each = [Counter(own["trips"]) for own in found.values()]
    for kind, _ in sum(each, Counter()).most_common():
        print(f"  {kind:<22}" + "".join(f"{own[kind]:>10,}" for own in each))
    print(f"  {'EXCHANGES':<22}" + "".join(f"{own.total():>10,}" for own in each), flush=True)
    if model in TIMED:
        seconds = "".join(f"{own['seconds']:>10.1f}" for own in found.values())
        print(f"  {f'SECONDS at {1000 * DELAY:.0f} ms':<22}{seconds}", flush=True)


def main(commits):
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pair:
        trees, census = {own: Path(scratch, own) for own in commits}, Path(scratch, "census")
        for commit, tree in trees.items():
            tree.mkdir()
            packed = subprocess.check_output(["git", "archive", commit, "src", "tests"], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", tree], input=packed, check=True)
        trees["today"] = ROOT
        subprocess.run([*FEDMERIT, "demo", "--files", census], check=True, capture_output=True)
        # These come first, and so fill the cache of compiled code.
        for model in COUNTED:
            started = {n: pair.submit(measured, own, model, 0, census) for n, own in trees.items()}
            show(model, {name: own.result() for name, own in started.items()})
        for model in TIMED:
            show(model, {name: measured(own, model, DELAY, census) for name, own in trees.items()})


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        study(sys.argv[2], float(sys.argv[3]), *map(Path, sys.argv[4:]))
    else:
        main(sys.argv[1:] or ["7fe55b2"])
