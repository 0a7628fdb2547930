"""Runs that an earlier release left unfinished are finished by today's methods, and say so."""

import json
import shutil
import warnings
from itertools import count
from pathlib import Path

import pytest
from helpers import run_network, stopped_after, warnings_of
from links import OPTIONS as REMOTE
from report_cache import reports_drawn_once  # noqa: F401

import fedmerit
from fedmerit.federation.queries.learning import Train
from fedmerit.runs.commands.train import run_study
from fedmerit.runs.inputs import gather
from fedmerit.runs.ledger import manifest
from fedmerit.runs.loop import ProgressListener

STORED = Path(__file__).parent.parent / "fixtures" / "format-1"
FIRST_RUNS = json.loads((STORED / "runs.json").read_text())
PRIVATE = ["stopped/private", "ba4158c/stopped-private", "ba4158c/stopped-private-glm"]
NOISED = [*PRIVATE, "ba4158c/stopped-credibility"]
RESTARTED = [name for name, run in FIRST_RUNS.items() if "digest" not in run and name not in NOISED]
STOPPED = "ba4158c/stopped"


@pytest.fixture
def copy(tmp_path):
    """Copy a run, with the tables where its relative paths expect them."""
    for table in (*STORED.glob("*.csv"), *STORED.glob("tables/*"), *STORED.glob("ba4158c/*.csv")):
        (tmp_path / table.relative_to(STORED)).parent.mkdir(exist_ok=True)
        shutil.copy(table, tmp_path / table.relative_to(STORED))

    def copied(name):
        shutil.rmtree(tmp_path / name, ignore_errors=True)
        return shutil.copytree(STORED / name, tmp_path / name)

    return copied


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def resumed(folder):
    """The results, and their notice."""
    with pytest.raises(fedmerit.InputError, match="unfinished"):
        fedmerit.verify(folder)
    results = run_network(resume=True, out=folder)
    assert fedmerit.verify(folder) == results.digest
    assert not [*folder.rglob("checkpoint.safetensors"), *folder.rglob("hashes.json")]
    (notice,) = warnings_of(fedmerit.load(folder), "migrated")
    assert "earlier release" in (folder / "report.html").read_text()
    return results, notice["detail"]


def assert_set_aside(folder, name):
    kept = contents(STORED / name)
    del kept["checkpoint.safetensors"]
    assert contents(folder / "set-aside") == kept
    assert json.loads((folder / "study.json").read_text())["format"] == 2


def test_every_stopped_run_is_tested():
    stopped = {p.parent.relative_to(STORED).as_posix() for p in STORED.rglob("checkpoint.*")}
    assert stopped == {*RESTARTED, *NOISED, STOPPED}


@pytest.mark.slow
@pytest.mark.parametrize("name", RESTARTED)
def test_a_run_of_87ea3ab_is_trained_again_and_scores_as_well(name, copy):
    results, notice = resumed(folder := copy(name))
    stored = FIRST_RUNS[name]["results"]
    assert "trained again" in notice
    assert_set_aside(folder, name)
    assert results["contributions"].keys() == stored["contributions"].keys()
    assert results["model"]["auroc"] == pytest.approx(stored["model"]["auroc"], abs=0.05)
    assert ("payouts" in results) == ("payouts" in stored)


def test_it_ends_as_a_new_run_would_and_drops_a_retired_setting(copy):
    folder, said = copy(STOPPED), []
    listener = ProgressListener()
    listener.status = said.append
    results = run_study(gather(None, {"resume": True, "out": folder}), listener)
    assert said[0] == warnings_of(results, "migrated")[0]["detail"]
    assert "'rate-scale=1' no longer exists" in said[0]
    settings = json.loads((STORED / STOPPED / "study.json").read_text())["settings"]
    new = run_network([folder.parent / f"{site}.csv" for site in "ab"], **settings | {"set": None})
    assert all(results[key] == new[key] for key in ("model", "contributions", "payouts"))


@pytest.mark.parametrize(
    ("name", "table"),
    [(STOPPED, "ba4158c/a.csv"), (PRIVATE[0], "tables/a.csv"), (PRIVATE[1], "ba4158c/a.csv")],
)
def test_a_changed_file_is_refused_and_nothing_is_touched(name, table, copy, tmp_path):
    folder, path = copy(name), tmp_path / table
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(fedmerit.InputError, match=r"'a'.* has changed"):
        run_network(resume=True, out=folder)
    assert contents(folder) == contents(STORED / name)


def test_a_stop_at_any_step_of_setting_aside_loses_nothing(copy):
    """Each write and each move ends in a rename. The seventh saves the new plan."""
    rename = Path.replace
    for failing in range(8):
        folder, renames = copy(STOPPED), count()

        def stopping(path, target, renames=renames, failing=failing):
            if next(renames) == failing:
                raise KeyboardInterrupt
            return rename(path, target)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Path, "replace", stopping)
            run_network(resume=True, out=folder)
        assert "trained again" in resumed(folder)[1]
        assert_set_aside(folder, STOPPED)


@pytest.mark.parametrize("name", NOISED)
def test_noise_that_was_released_is_not_drawn_again(name, copy):
    results, notice = resumed(folder := copy(name))
    assert "goes on from its checkpoint" in notice and not (folder / "set-aside").exists()
    ledger = (folder / "ledger.jsonl").read_bytes()
    assert ledger.startswith((STORED / name / "ledger.jsonl").read_bytes())
    if name in PRIVATE:
        assert all(7 < own["epsilon"] <= 8 + 1e-6 for own in results["privacy"].values())
        protection, gave_counts = results["protection"], name == PRIVATE[0]
        assert ("neighbours" not in protection) == gave_counts
        assert ("no guarantee" in protection["not_covered"][0]) == gave_counts
    else:
        assert results["model_rewards"]["generator"]["releases"] == 1
    if "contributions" in results:
        assert fedmerit.pay(folder, pool=70).digest == fedmerit.verify(folder)


@pytest.mark.filterwarnings("ignore:Site .b. left")
@pytest.mark.parametrize("loses_a_site", [False, True])
def test_real_sites_approve_a_new_start_but_one_that_left_is_not_needed(
    loses_a_site, link, tmp_path
):
    def silent_from_round_2(site, request, reply):
        # The exchange that scores round 2 also trains round 3.
        is_gone = site == "b" and isinstance(request, Train) and request.step.round >= 3
        return "silent" if is_gone and loses_a_site else reply

    link.meddle, folder = silent_from_round_2, tmp_path / "run"
    options = {"measure": "shapley", "absent": "continue", "timeout": 2, "out": folder}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest, "FORMAT", 1)
        stopped_after(3, None, **REMOTE | options, engine="flare")
    results = link.run(**options, resume=True)
    (notice,) = warnings_of(results, "migrated")
    assert ("goes on from its checkpoint" in notice["detail"]) == loses_a_site
    assert (results["sites"]["b"]["rounds_attended"] == 1) == loses_a_site
    assert manifest.read_manifest(folder).approval
    with warnings.catch_warnings(action="ignore" if loses_a_site else "error"):
        assert fedmerit.verify(folder) == results.digest
