"""Another package adds a family, an analysis, a measure and a payout rule, once pip has installed it."""

import json
import math
import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from helpers import ROOT, write
from scipy.special import expit

import fedmerit

pytestmark = pytest.mark.slow
SIZES = {"a": 3000, "b": 1500, "c": 750}


def table(rows, seed):
    random = np.random.default_rng(seed)
    label = random.integers(2, size=rows)
    noise = random.normal(size=(2, rows))
    return pl.DataFrame({"x": noise[0] + 0.5 * label, "z": noise[1], "y": label})


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    offline = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    install = [sys.executable, "-m", "pip", "install", *offline, "--target", folder / "installed"]
    subprocess.run([*install, ROOT / "examples" / "plugin"], check=True)
    write(folder, {site: table(rows, seed) for seed, (site, rows) in enumerate(SIZES.items())})
    path = os.pathsep.join([str(folder / "installed"), os.environ.get("PYTHONPATH", "")])

    def run(line):
        words = [sys.executable, "-m", "fedmerit", *line.split()]
        environment = os.environ | {"PYTHONPATH": path}
        done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return folder

    return run


@pytest.fixture(scope="module")
def folder(command):
    return command(
        "run a.csv b.csv c.csv --label y --model centroids --measure aumann-shapley,root-rows "
        "--reward equal --pool 900 --out run"
    )


def test_the_added_family_trains_is_valued_and_predicts(command, folder):
    results = json.loads((folder / "run" / "results.json").read_text())
    assert results["model"]["name"] == "centroids"
    assert results["contributions"]["aumann-shapley"]["a"]["share"] > 0.4
    command("predict run c.csv --out predicted.csv")
    # The classes lie half a deviation apart, and the model takes the pooled variance for theirs.
    expected = expit(0.5 * (table(750, 2)["x"].to_numpy() - 0.25) / 1.0625)
    assert pl.read_csv(folder / "predicted.csv")["score"].to_numpy() == pytest.approx(
        expected, abs=0.06
    )


def test_the_added_measure_and_rule_pay_report_and_verify(command, folder):
    results = json.loads((folder / "run" / "results.json").read_text())
    values = {site: own["value"] for site, own in results["contributions"]["root-rows"].items()}
    assert values == pytest.approx({s: math.sqrt(0.7 * n) for s, n in SIZES.items()}, abs=0.05)
    assert results["payouts"] == dict.fromkeys(SIZES, "300.00")
    page = (folder / "run" / "report.html").read_text()
    assert "Equal shares" in page and "Root of the rows" in page
    command("verify run")


def test_the_added_analysis_reports_and_its_run_opens_without_it(command, folder):
    assert "The model stores 3 numbers" in (folder / "run" / "report.html").read_text()
    command("run a.csv b.csv --label y --model glm --pool 10 --out own")
    assert fedmerit.load(folder / "own")["weights"] == 3
    assert fedmerit.pay(folder / "own", pool=20).digest == fedmerit.verify(folder / "own")
    assert len(fedmerit.predict(folder / "own", folder / "c.csv")) == SIZES["c"]


def test_without_the_package_its_run_names_what_is_missing(folder):
    with pytest.raises(fedmerit.InputError, match="No installed package adds 'centroids'"):
        fedmerit.predict(folder / "run", folder / "c.csv")
