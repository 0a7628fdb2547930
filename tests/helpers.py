"""Small tables with a known signal, and ways to run the product on them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import fedmerit
from fedmerit.data.reading.table import read_table
from fedmerit.data.settings import Dialect
from fedmerit.federation.engines.local import Simulation, SourceReader
from fedmerit.models.registry import build_model
from fedmerit.runs.ledger.journal import FolderJournal

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "fedmerit"]
ALL_MEASURES = ["shapley", "shapley-round", "loo", "loo-round", "shapley-additive"]
HEART = {
    "columns": "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num",
    "label": "num",
    "positive": "1,2,3,4",
    # Two hospitals write an unknown cholesterol as 0.
    "accept": "all",
}


def table(rows, seed, task="binary"):
    random = np.random.default_rng(seed)
    age, dose = random.integers(20, 90, rows), random.normal(5, 2, rows).round(2)
    ward = random.choice(["east wing", "icu", "surgery"], rows)
    signal = (age - 55) / 15 - (dose - 5) / 2 + 1.5 * (ward == "icu") + random.normal(0, 1, rows)
    labels = {
        "binary": np.where(signal > 0.5, "yes", "no"),
        "multiclass": np.array(["low", "mid", "high"])[np.digitize(signal, [-0.5, 1.5])],
        "regression": (100 + 20 * signal).round(3),
    }
    return pl.DataFrame({"age": age, "dose": dose, "ward": ward, "outcome": labels[task]})


def people(rows, seed, bias=1, lead=0):
    """Men get `bias` beyond their skill, and `lead` more skill."""
    random = np.random.default_rng(seed)
    male, town = random.random(rows) < 0.6, random.choice(["east", "north", "south"], rows)
    skill = (random.normal(size=rows) + lead * (male - 0.6)).round(3)
    merit = 1.5 * skill + bias * (male - 0.6) + 0.3 * (town == "north") + random.normal(size=rows)
    return pl.DataFrame(
        {
            "skill": skill,
            "age": random.integers(20, 65, rows),
            "town": town,
            "sex": np.where(male, "m", "f"),
            "hired": np.where(merit > 0.4, "yes", "no"),
        }
    )


def patients(rows, seed, tied=True, rate=0.05, fading=False):
    """Months to death or censoring. With `fading`, the drug protects for the first eight only."""
    random = np.random.default_rng(seed)
    age, drug = random.normal(60, 10, rows).round(2), random.integers(0, 2, rows)
    stage, sex = random.choice(["I", "II", "III"], rows), random.choice(["f", "m"], rows)
    hazard = rate * np.exp(0.06 * (age - 60) + 0.8 * (stage == "III") + 0.7 * (sex == "m"))
    untreated, ratio = random.exponential(1 / hazard), np.exp(-0.9 * drug)
    death, last = untreated / ratio, random.uniform(0, 48, rows)
    if fading:
        death = np.where(death < 8, death, 8 + untreated - 8 * ratio)
    months = np.minimum(death, last)
    outcome = {"months": np.floor(months) if tied else months, "died": (death <= last).astype(int)}
    return pl.DataFrame({"age": age, "drug": drug, "sex": sex, "stage": stage} | outcome)


def sites(sizes=(200, 150, 100), task="binary", seed=0):
    return {chr(97 + i): table(rows, [seed, i], task) for i, rows in enumerate(sizes)}


def parties(rows, seed=0, task="binary"):
    whole = table(rows, seed, task).with_row_index("id")
    columns = {"bank": ["age", "outcome"], "shop": ["dose"], "telco": ["ward"]}
    return {party: whole.select("id", *own) for party, own in columns.items()}


def already_read(tables):
    """Reading costs more than a short run, so tests that run often do it once."""
    return {site: read_table(frame, Dialect(), site) for site, frame in tables.items()}


def lone_site(source, name="a", **options):
    """A simulated site, to be asked directly."""
    simulation = Simulation(lambda spec, schema: build_model(spec, schema, None), **options)
    return simulation.site(name, SourceReader(source, name), ThreadPoolExecutor(1))


def run_network(files=None, **options):
    """A run of the MLP, unless the options or a stored study call for another model."""
    is_stored = (files is None and options.get("resume")) or getattr(files, "suffix", "") == ".toml"
    is_other = is_stored or options.get("time") or options.get("vertical")
    return fedmerit.run(files, **options if is_other else {"model": "mlp"} | options)


def stopped_after(commits, tables, **options):
    """Start a run, and interrupt it once its ledger has that many entries after round 0."""
    commit = FolderJournal.commit

    def counted(journal, *arguments):
        commit(journal, *arguments)
        if len(journal.records) == commits + 2:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FolderJournal, "commit", counted)
        run_network(tables, **options)


def write(folder, tables):
    folder.mkdir(parents=True, exist_ok=True)
    for name, frame in tables.items():
        frame.write_csv(folder / f"{name}.csv")
    return [folder / f"{name}.csv" for name in tables]


def values(results, measure="shapley", field="value"):
    return {site: found[field] for site, found in results["contributions"][measure].items()}


def warnings_of(results, kind):
    return [warning for warning in results["warnings"] if warning["kind"] == kind]


def command(*arguments, code=0, **keywords):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **keywords
    )
    output = done.stderr + done.stdout
    assert "Traceback" not in output
    assert done.returncode == code, output
    return output


def real_data(name):
    path = Path(os.environ.get("FEDMERIT_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"{name} is not bundled; set FEDMERIT_DATA to the folder that holds it")
    return path
