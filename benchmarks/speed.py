"""Time a round of the paper's experiment beside a plain PyTorch loop.

Adult, four equal sites, a 64-16-4 network, batch 32, all four measures in every round.
Our rounds include writing the checkpoint and the ledger.
"""

import itertools
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit

import numpy as np
from safetensors.numpy import load_file

RATE, ROUNDS, REFERENCE_ROUNDS, REPEATS = 0.01, 30, 5, 3


def ours():
    from fedmerit.demo import site_tables
    from fedmerit.runs.commands.train import run_study
    from fedmerit.runs.inputs import gather
    from fedmerit.runs.loop import ProgressListener

    ends = []

    class Clock(ProgressListener):
        def round_done(self, record):
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        options = {
            "label": "income",
            "hidden": "64,16,4",
            "init": "kaiming",
            "weighting": "equal",
            "learning_rate": RATE,
            "rounds": ROUNDS,
            "utility": "loss",
            "measure": "shapley,shapley-round,loo,loo-round",
            "out": folder,
        }
        results = run_study(
            gather(site_tables(dict.fromkeys("abcd", 0.25)), {"model": "mlp"} | options), Clock()
        )
        tensors = load_file(f"{folder}/model.safetensors")
    products = sum(tensor.size for name, tensor in tensors.items() if name.endswith("weight"))
    rows = results.sites.sum().row(0, named=True)
    # Each site trains 8 coalitions, at 6 operations a weight and row; 29 models are scored, at 2.
    work = products * (8 * 6 * rows["rows_train"] + 29 * 2 * rows["rows_validation"])
    seconds = [after - before for before, after in itertools.pairwise(ends)]
    return seconds, results["history"]["model"]["loss"][REFERENCE_ROUNDS], work


def peak():
    """Operations a second in a large float32 product, on all cores."""
    square = np.ones((2048, 2048), np.float32)
    return 2 * 2048**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=20))


def reference():
    import torch_reference

    from fedmerit.core.runtime import available_cores

    return *torch_reference.run(REFERENCE_ROUNDS, RATE, available_cores()), None


def main():
    if len(sys.argv) > 1:
        seconds, loss, work = {"fedmerit": ours, "pytorch": reference}[sys.argv[1]]()
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(json.dumps({"seconds": seconds[1:], "loss": loss, "memory": memory, "work": work}))
        return
    runs = {"fedmerit": [], "pytorch": []}
    # Taking turns spreads any drift in the machine's speed over both.
    for _ in range(REPEATS):
        for name, found in runs.items():
            found.append(json.loads(subprocess.check_output([sys.executable, __file__, name])))
    medians = {}
    for name, found in runs.items():
        medians[name] = statistics.median(second for run in found for second in run["seconds"])
        print(
            f"{name}: {1000 * medians[name]:.0f} ms a round (median, first round excluded), "
            f"loss {found[0]['loss']:.3f} after {REFERENCE_ROUNDS} rounds"
        )
    print(f"ratio: {medians['pytorch'] / medians['fedmerit']:.1f}")
    rate, most = runs["fedmerit"][0]["work"] / medians["fedmerit"], peak()
    print(f"as dense products, {rate / 1e9:.0f} of the machine's {most / 1e9:.0f} GFLOP/s")
    print(f"fedmerit's peak memory: {max(run['memory'] for run in runs['fedmerit']):.2f} GiB")


if __name__ == "__main__":
    main()
