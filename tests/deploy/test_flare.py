"""A real FLARE server and four sites, each a process. The tests share them, in this order."""

import json
import os
import shutil
import sys
from contextlib import contextmanager

import pytest
from deployment import Deployment, without_a_list
from helpers import COMMAND, HEART, command, parties, real_data, sites, values, write

import fedmerit

ROUNDS = 30


@pytest.fixture(scope="module")
def federation(sandbox, tmp_path_factory):
    folder = tmp_path_factory.mktemp("flare")
    try:
        paths, options = sorted(real_data("heart").iterdir()), dict(HEART)
    except pytest.skip.Exception:
        paths, options = write(folder, sites((200, 150, 100, 80))), {"label": "outcome"}
    found = Deployment(sandbox, folder, {path.stem: path for path in paths})
    found.options = options | {"rounds": ROUNDS, "measure": "shapley,loo,shapley-round"}
    found.flags = [part for name, value in found.options.items() for part in (f"--{name}", value)]
    found.last = paths[-1].stem
    # The analyst works in this folder, and must not take up FLARE settings that lie below it.
    (folder / "other project").mkdir()
    (folder / "other project" / "comm_config.json").write_text("not ours")
    found.start("coordinator", *found.files)
    return found


@contextmanager
def changed_policies(federation, old, new):
    paths = [federation.kits[site] / "policy.toml" for site in federation.files]
    policies = {path: path.read_text() for path in paths}
    for path, text in policies.items():
        path.write_text(text.replace(old, new))
    try:
        yield
    finally:
        for path, text in policies.items():
            path.write_text(text)


def assert_equals_local(federation, name):
    local, remote = (
        fedmerit.run(federation.files, **federation.options),
        fedmerit.load(federation.folder / name),
    )
    for measure in local["contributions"]:
        assert values(remote, measure) == pytest.approx(values(local, measure), abs=1e-6)
    assert fedmerit.verify(federation.folder / name)


def test_real_sites_give_the_local_engines_contributions(federation):
    federation.submit("whole", *federation.flags)
    assert "15 coalitions will be trained" in federation.finish("whole")
    assert_equals_local(federation, "whole")
    log = (federation.kits[federation.last] / "sent.jsonl").read_text()
    assert sum(json.loads(line)["request"] == "train" for line in log.splitlines()) == ROUNDS


def test_the_default_measure_on_real_sites_equals_the_local_engines(federation):
    options = {k: v for k, v in federation.options.items() if k != "measure"} | {"rounds": 3}
    # The usual ratio would leave the smallest site too few random features.
    with changed_policies(federation, "max_parameter_ratio = 0.33", "max_parameter_ratio = 1.0"):
        federation.submit("default", *(p for name, v in options.items() for p in (f"--{name}", v)))
        federation.finish("default")
    found, local = (
        fedmerit.load(federation.folder / "default"),
        fedmerit.run(federation.files, **options),
    )
    assert found["measure"] == local["measure"] == "aumann-shapley"
    assert any(values(local, "aumann-shapley").values())
    for measure in ("aumann-shapley", "shapley", "loo"):
        assert values(found, measure) == pytest.approx(values(local, measure), abs=1e-6)
    assert fedmerit.verify(federation.folder / "default")


def test_peers_on_real_sites_give_the_local_engines_values(federation):
    options = federation.options | {
        "rounds": 3,
        "measure": "shapley-round",
        "topology": "ring",
        "second_phase": 2,
    }
    federation.submit(
        "peers", *(p for name, v in options.items() for p in (f"--{name.replace('_', '-')}", v))
    )
    federation.finish("peers")
    local, remote = (
        fedmerit.run(federation.files, **options),
        fedmerit.load(federation.folder / "peers"),
    )
    assert remote.peers["value"].to_list() == pytest.approx(
        local.peers["value"].to_list(), abs=1e-6
    )
    assert remote["model"] == pytest.approx(local["model"], abs=1e-6)


def test_masked_sums_on_real_sites_equal_plain_ones(federation):
    options = federation.options | {"rounds": 2, "measure": "none"}
    flags = (part for name, value in options.items() for part in (f"--{name}", value))
    federation.submit("masked", "--secure-aggregation", *flags)
    federation.finish("masked")
    found, plain = (
        fedmerit.load(federation.folder / "masked"),
        fedmerit.run(federation.files, **options),
    )
    assert found["model"] == pytest.approx(plain["model"], abs=1e-6)


def test_a_glm_on_real_sites_gives_the_local_engines_coefficients(federation):
    options = federation.options | {"model": "glm", "measure": "loo"}
    if "columns" in options:
        options["keep"] = "age,sex,thalach,oldpeak"
    federation.submit("glm", *(part for name, v in options.items() for part in (f"--{name}", v)))
    federation.finish("glm")
    found, local = (
        fedmerit.load(federation.folder / "glm"),
        fedmerit.run(federation.files, **options),
    )
    assert all(term["se"] > 0 for term in local["coefficients"].values())
    assert found["coefficients"] == local["coefficients"]
    assert values(found, "loo") == pytest.approx(values(local, "loo"), abs=1e-6)


def test_cox_on_real_sites_gives_the_local_engines_coefficients_and_curves(federation):
    # The age at which the disease is found stands in for a time.
    options = federation.options | {"time": "age", "measure": "loo"}
    if "columns" in options:
        options["keep"] = "sex,thalach,oldpeak"
    federation.submit("cox", *(part for name, v in options.items() for part in (f"--{name}", v)))
    federation.finish("cox")
    found, local = (
        fedmerit.load(federation.folder / "cox"),
        fedmerit.run(federation.files, **options),
    )
    assert all(term["se"] > 0 for term in local["coefficients"].values())
    assert all(found[key] == local[key] for key in ("coefficients", "survival", "model"))


def test_trees_on_real_sites_equal_the_local_engines(federation):
    options = federation.options | {
        "model": "trees",
        "measure": "loo",
        "set": "trees=8",
        "rounds": 2,
    }
    with changed_policies(federation, '"describe", ', '"describe", "histogram", '):
        federation.submit("trees", *(p for name, v in options.items() for p in (f"--{name}", v)))
        federation.finish("trees")
    found = fedmerit.load(federation.folder / "trees")
    local = fedmerit.run(federation.files, **options)
    assert all(found[key] == local[key] for key in ("importance", "contributions", "model"))


def test_a_kit_from_another_provisioning_is_refused(federation):
    strangers = federation.provision("strangers")
    # A site remembers which kit last served a file, so the intruder gets a copy.
    file = shutil.copy(federation.files[federation.last], federation.folder / "intruder.csv")
    site = [*COMMAND, "site", strangers[federation.last], file]
    intruder = federation.sandbox.start(site, federation.log("intruder"))
    federation.submit("stranger", *federation.flags, "--timeout", 1, kit=strangers["analyst"])
    assert "one provisioning" in federation.finish("stranger", code=1)
    federation.await_text("intruder", "does not match this kit")
    intruder.terminate()
    assert "Ready" not in federation.log("intruder").read_text()
    assert not (federation.folder / "stranger").exists()


def test_a_job_with_shipped_code_is_refused(federation):
    program = """
import pathlib, sys
from nvflare.fuel.flare_api.flare_api import new_secure_session
from fedmerit.deploy.kits import kits; from fedmerit.deploy.flare import link
job = pathlib.Path(sys.argv[2])
link.write_job(job, "shipped", list(kits.read_kit(pathlib.Path(sys.argv[1]), "analyst").sites.values()))
(job / "app" / "custom").mkdir()
(job / "app" / "custom" / "extra.py").write_text("")
session = new_secure_session(kits.ANALYST, sys.argv[1])
print(session.wait_for_job(session.submit_job(str(job)), 60, 0.5)["status"])
session.close()
"""
    arguments = [
        sys.executable,
        "-c",
        program,
        federation.kits["analyst"],
        federation.folder / "job",
    ]
    federation.sandbox.start(arguments, federation.log("job")).wait(120)
    assert "FAILED_TO_RUN" in federation.log("job").read_text()
    assert "BYOC not permitted" in (federation.kits["coordinator"] / "flare.log").read_text()
    local = federation.kits[federation.last] / "local"
    assert (
        json.loads((local / "authorization.json").read_text())["permissions"]["lead"]["byoc"]
        == "none"
    )
    assert len(json.loads((local / "resources.json").read_text())["class_allow_list"]) == 1


def test_a_killed_site_and_a_killed_server_are_waited_for(federation):
    federation.submit("shaken", *federation.flags)
    for number, party in [(3, federation.last), (ROUNDS // 2, "coordinator")]:
        federation.await_round("shaken", number)
        federation.kill(party)
        federation.start(party)
    output = federation.finish("shaken")
    assert "No answer from" in output
    assert "Connected. Continuing." in output
    assert_equals_local(federation, "shaken")


def test_a_killed_analyst_resumes_and_goes_on_without_a_dead_site(federation):
    federation.submit("short", *federation.flags)
    federation.await_round("short", 5)
    federation.kill("short")
    federation.kill(federation.last)
    federation.submit("short", "--resume", "--timeout", 30, "--absent", "continue")
    assert f"Going on without site '{federation.last}'" in federation.finish("short")
    attended = fedmerit.load(federation.folder / "short").sites["rounds_attended"].to_list()
    assert attended[:3] == [ROUNDS] * 3
    assert 5 <= attended[3] < ROUNDS


def test_a_malformed_reply_is_rejected_by_name(federation):
    faulty = federation.folder / "faulty"
    faulty.mkdir()
    (faulty / "sitecustomize.py").write_text(
        "from fedmerit.deploy.site.gateway import Gateway\n"
        "Gateway.answer = lambda self, content: b'nonsense'\n"
    )
    first, name = next(iter(federation.files)), federation.last
    site = [*COMMAND, "site", federation.kits[name], federation.files[name]]
    federation.log(name).unlink()
    federation.sandbox.start(
        site, federation.log(name), env=os.environ | {"PYTHONPATH": str(faulty)}
    )
    federation.await_text(name, "Ready for")
    federation.submit("faulty-run", *federation.flags, "--sites", f"{first},{name}")
    assert f"Site '{name}' sent a malformed reply" in federation.finish("faulty-run", code=1)


def test_mistakes_in_setting_up_are_explained(federation):
    kits = federation.kits
    assert "not empty" in command("provision", "a", "b", "--out", kits["analyst"], code=2)
    assert "kit of the analyst" in command("coordinator", kits["analyst"], code=2)
    assert "does not exist" in command("site", kits[federation.last], "nowhere.csv", code=2)
    with pytest.raises(fedmerit.InputError, match="--plant does not apply"):
        fedmerit.run(engine="flare", kit=kits["analyst"], label="y", plant="a=free-rider")


def test_a_vertical_study_on_kits_of_the_first_release_gives_the_local_result(sandbox, tmp_path):
    tables = parties(200)
    paths = write(tmp_path, {name: tables[name] for name in ("bank", "shop")})
    pair = Deployment(sandbox, tmp_path, {path.stem: path for path in paths})
    for role in ("coordinator", "analyst"):
        without_a_list(pair.kits[role], role)
    for party in pair.files:
        without_a_list(pair.kits[party], "site")
        policy = pair.kits[party] / "policy.toml"
        policy.write_text(policy.read_text().replace("vertical = []", 'vertical = ["split"]'))
    pair.start("coordinator", *pair.files)
    options = {"id": "id", "label": "outcome", "rounds": 3, "epochs": 2}
    pair.submit("run", "--vertical", *(p for name, v in options.items() for p in (f"--{name}", v)))
    pair.finish("run")
    assert fedmerit.load(tmp_path / "run") == fedmerit.run(paths, vertical=True, **options)
