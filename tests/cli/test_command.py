"""The command, as real processes."""

import csv
import json
import os
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, command, run_network, sites, table, write

import fedmerit


@pytest.mark.slow
def test_flags_toml_and_python_give_one_result(tmp_path):
    paths = write(tmp_path / "data", sites())
    output = command(
        "run", *paths, "--label", "outcome", "--rounds", 2, "--hidden", "8,4", "--batch-size", 16,
        "--measure", "loo", "--measure", "shapley", "--plant", "b=feature-noise:0.5", "--cumulative",
        "--out", tmp_path / "flags",
    )  # fmt: skip
    assert "7 coalitions will be trained" in output
    assert output.splitlines()[-1].endswith(str(tmp_path / "flags" / "report.html"))
    (tmp_path / "study.toml").write_text(
        'files = ["data/a.csv", "data/b.csv", "data/c.csv"]\nlabel = "outcome"\nrounds = 9\n'
        'hidden = [8, 4]\nbatch-size = 16\nmeasure = ["loo", "shapley"]\ncumulative = true\n'
        '[plant]\nb = "feature-noise:0.5"\n'
    )
    command("run", tmp_path / "study.toml", "--rounds", 2, "--out", tmp_path / "toml")
    python = fedmerit.run(
        sites(), label="outcome", rounds=2, hidden=(8, 4), batch_size=16, measure=["loo", "shapley"],
        plant={"b": "feature-noise:0.5"}, cumulative=True,
    )  # fmt: skip
    for name in ("flags", "toml"):
        assert json.loads((tmp_path / name / "results.json").read_text()) == dict(python)
    assert python["measure"] == "loo"


@pytest.mark.slow
def test_the_commands_that_follow_a_run(tmp_path):
    folder, (new,) = tmp_path / "run", write(tmp_path, {"new": table(20, 5).drop("outcome")})
    results = run_network(sites(), label="outcome", rounds=2, out=folder)
    assert results.digest in command("verify", folder, "--digest", results.digest)
    command("verify", folder, "--digest", "0" * 64, code=1)
    command("verify", tmp_path, code=2)
    (folder / "report.html").unlink()
    assert "fedmerit report" in command("verify", folder, code=1)
    command("report", folder)
    assert fedmerit.verify(folder) == results.digest
    command("predict", folder, new, "--out", tmp_path / "out.csv")
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert (header, len(rows)) == (["prediction", "score"], 20)
    assert "shapley-additive" in command("methods")


@pytest.mark.slow
def test_exit_codes(tmp_path):
    run = ["run", *write(tmp_path, sites()), "--out", tmp_path / "run"]
    assert "no column 'nope'" in command(*run, "--label", "nope", code=2)
    assert "--rounds" in command(*run, "--label", "outcome", "--rounds", "many", code=2)
    assert "diverged" in command(*run, "--label", "outcome", "--learning-rate", "1e9", code=1)


def test_check_shows_the_reading_and_users_text_stays_text(tmp_path):
    tables = sites()
    tables["c"] = tables["c"].with_columns(dose=0)
    paths = write(tmp_path, {"[bold]é": tables["a"], "\x1b[31mb": tables["b"], "c": tables["c"]})
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    output = command("check", *paths, "--label", "outcome", env=ascii_only)
    assert "separator: comma" in output
    assert "'dose' is constant (0) at 'c'" in output
    assert "[bold]" in output
    assert "\x1b" not in output


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "installed")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "installed")}}
    options["env"].pop("NUMBA_CACHE_DIR", None)
    where = subprocess.check_output(
        [sys.executable, "-c", "import fedmerit; print(fedmerit)"], **options
    )
    assert b"installed" in where
    web = ROOT / "src" / "fedmerit" / "web"
    for path in (*web.glob("static/*"), *web.rglob("*.html")):
        assert (tmp_path / "installed" / path.relative_to(ROOT / "src")).is_file()
    built = sorted((tmp_path / "installed").rglob("*.nbc"))
    output = command("demo", **options)
    command("demo", "--files", "census", **options)
    files = sorted((tmp_path / "census").glob("*.csv"))
    command("run", *files, "--label", "income", "--pool", "10", "--out", "run", **options)
    # The wheel holds every loop that the README's commands need.
    assert built and sorted((tmp_path / "installed").rglob("*.nbc")) == built
    assert "on purpose" in output
    assert output.splitlines()[-1] == f"Report: {tmp_path / 'fedmerit-demo' / 'report.html'}"
    shares = fedmerit.load(tmp_path / "fedmerit-demo").contributions.filter(measure="shapley")
    assert shares.sort("share")["site"][0] == "East"
    paid = fedmerit.load(tmp_path / "fedmerit-demo")["payouts"]
    assert float(paid["East"]) < 300 < float(paid["West"]) < 1200
