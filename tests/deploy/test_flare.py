"""A real FLARE server and four sites, each a process. The tests share them, in this order.

Each study starts another process at each of its sites, so most invite no more than they need.
"""

import json
import shutil
import sys
from contextlib import contextmanager

import pytest
from deployment import Deployment, as_of_87ea3ab, as_of_ba4158c, flags, in_process
from helpers import COMMAND, HEART, parties, real_data, run_network, sites, values, write

import fedmerit
from fedmerit.deploy.plan import certificate_name

ROUNDS = 10
# Only the process that FLARE starts for a job at the last site is changed.
FAULTY = """
import sys
if "worker_process" in " ".join(sys.orig_argv) and {subject!r} in sys.orig_argv:
    from fedmerit.deploy.site.gateway import Gateway
    Gateway.answer = lambda self, content: b"nonsense"
"""


@pytest.fixture(scope="module")
def federation(sandbox, tmp_path_factory):
    folder = tmp_path_factory.mktemp("flare")
    try:
        paths, options = sorted(real_data("heart").iterdir()), dict(HEART)
    except pytest.skip.Exception:
        paths, options = write(folder, sites((200, 150, 100, 80))), {"label": "outcome"}
    found = Deployment(sandbox, folder, {path.stem: path for path in paths})
    found.options = options | {
        "model": "mlp",
        "rounds": ROUNDS,
        "measure": "shapley,loo,shapley-round",
    }
    found.last = paths[-1].stem
    # The analyst works in this folder, and must not take up FLARE settings that lie below it.
    (folder / "other project").mkdir()
    (folder / "other project" / "comm_config.json").write_text("not ours")
    for party in ("coordinator", found.last):
        as_of_ba4158c(found.kits[party])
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


def submit(federation, name, invited, options, *more):
    federation.submit(name, *flags(options), "--sites", ",".join(invited), *more)


def remote_and_local(federation, name, count, options, *more):
    invited = dict(list(federation.files.items())[:count])
    submit(federation, name, invited, options, *more)
    local = run_network(invited, **options)
    federation.finish(name)
    return fedmerit.load(federation.folder / name), local


def assert_same_values(remote, local):
    for measure in local["contributions"]:
        assert values(remote, measure) == pytest.approx(values(local, measure), abs=1e-6)
    assert fedmerit.verify(remote.folder)


def test_real_sites_give_the_local_engines_contributions(federation):
    assert_same_values(*remote_and_local(federation, "whole", 4, federation.options))
    assert "15 coalitions will be trained" in federation.log("whole").read_text()
    log = (federation.kits[federation.last] / "sent.jsonl").read_text()
    assert sum(json.loads(line)["request"] == "train" for line in log.splitlines()) == ROUNDS


def test_the_default_measure_on_real_sites_equals_the_local_engines(federation):
    options = {k: v for k, v in federation.options.items() if k != "measure"} | {"rounds": 3}
    # The usual ratio would leave the smallest site too few random features.
    with changed_policies(federation, "max_parameter_ratio = 0.33", "max_parameter_ratio = 1.0"):
        found, local = remote_and_local(federation, "default", 2, options)
    assert found["measure"] == local["measure"] == "aumann-shapley"
    assert any(values(local, "aumann-shapley").values())
    assert {"aumann-shapley", "shapley", "loo"} <= local["contributions"].keys()
    assert_same_values(found, local)


def test_peers_on_real_sites_give_the_local_engines_values(federation):
    options = {"rounds": 3, "measure": "shapley-round", "topology": "ring", "second_phase": 2}
    found, local = remote_and_local(federation, "peers", 3, federation.options | options)
    assert found.peers["value"].to_list() == pytest.approx(local.peers["value"].to_list(), abs=1e-6)
    assert found["model"] == pytest.approx(local["model"], abs=1e-6)


def test_masked_sums_on_real_sites_equal_plain_ones(federation):
    options = federation.options | {"rounds": 2, "measure": "none"}
    found, plain = remote_and_local(federation, "masked", 3, options, "--secure-aggregation")
    assert found["model"] == pytest.approx(plain["model"], abs=1e-6)


def test_a_glm_on_real_sites_gives_the_local_engines_coefficients(federation):
    options = federation.options | {"model": "glm", "measure": "loo", "rounds": 30}
    if "columns" in options:
        options["keep"] = "age,sex,thalach,oldpeak"
    found, local = remote_and_local(federation, "glm", 2, options)
    assert all(term["se"] > 0 for term in local["coefficients"].values())
    assert found["coefficients"] == local["coefficients"]
    assert values(found, "loo") == pytest.approx(values(local, "loo"), abs=1e-6)


def test_cox_on_real_sites_gives_the_local_engines_coefficients_and_curves(federation):
    # The age at which the disease is found stands in for a time.
    options = federation.options | {"model": "cox", "time": "age", "measure": "loo", "rounds": 30}
    if "columns" in options:
        options["keep"] = "sex,thalach,oldpeak"
    found, local = remote_and_local(federation, "cox", 2, options)
    assert all(term["se"] > 0 for term in local["coefficients"].values())
    assert all(found[key] == local[key] for key in ("coefficients", "survival", "model"))


def test_trees_on_real_sites_equal_the_local_engines(federation):
    options = {"model": "trees", "measure": "loo", "set": "trees=4", "rounds": 2}
    found, local = remote_and_local(federation, "trees", 2, federation.options | options)
    assert all(found[key] == local[key] for key in ("importance", "contributions", "model"))


def test_a_kit_from_another_provisioning_is_refused(federation):
    strangers = federation.provision("strangers")
    # A site remembers which kit last served a file, so the intruder gets a copy.
    file = shutil.copy(federation.files[federation.last], federation.folder / "intruder.csv")
    site = [*COMMAND, "site", strangers[federation.last], file]
    intruder = federation.sandbox.start(site, federation.log("intruder"))
    federation.submit(
        "stranger", *flags(federation.options), "--timeout", 1, kit=strangers["analyst"]
    )
    assert "one provisioning" in federation.finish("stranger", code=1)
    federation.await_text("intruder", "does not match this kit")
    intruder.terminate()
    assert "Ready" not in federation.log("intruder").read_text()
    assert not (federation.folder / "stranger").exists()


def test_a_job_with_shipped_code_is_refused(federation):
    program = """
import pathlib, sys
from nvflare.fuel.flare_api.flare_api import new_secure_session
from fedmerit.deploy.flare.link import write_job
from fedmerit.deploy.kits.kit import ANALYST, Kit
job = pathlib.Path(sys.argv[2])
write_job(job, "shipped", list(Kit(sys.argv[1]).contacts().sites.values()))
(job / "app" / "custom").mkdir()
(job / "app" / "custom" / "extra.py").write_text("")
session = new_secure_session(ANALYST, sys.argv[1])
print(session.wait_for_job(session.submit_job(str(job)), 60, 0.5)["status"])
session.close()
"""
    kit = federation.kits["analyst"]
    arguments = [sys.executable, "-c", program, kit, federation.folder / "job"]
    # FLARE looks for its settings in everything below the working folder.
    federation.sandbox.start(arguments, federation.log("job"), cwd=kit).wait(120)
    assert "FAILED_TO_RUN" in federation.log("job").read_text()
    assert "BYOC not permitted" in (federation.kits["coordinator"] / "flare.log").read_text()
    local = federation.kits[federation.last] / "local"
    assert (
        json.loads((local / "authorization.json").read_text())["permissions"]["lead"]["byoc"]
        == "none"
    )
    assert len(json.loads((local / "resources.json").read_text())["class_allow_list"]) == 1


def test_a_killed_site_and_a_killed_server_are_waited_for(federation):
    pair = dict(list(federation.files.items())[-2:])
    # A killed party's job goes on for some seconds, in which a short study would end.
    options = federation.options | {"rounds": 5 * ROUNDS, "measure": "loo"}
    submit(federation, "shaken", pair, options)
    for number, party in [(2, federation.last), (5 * ROUNDS // 2, "coordinator")]:
        federation.await_round("shaken", number)
        federation.kill(party)
        federation.start(party)
    local = run_network(pair, **options)
    output = federation.finish("shaken")
    assert "No answer from" in output
    assert "Connected. Continuing." in output
    assert_same_values(fedmerit.load(federation.folder / "shaken"), local)


def test_a_killed_analyst_resumes_and_goes_on_without_a_dead_site(federation):
    federation.submit("short", *flags(federation.options))
    federation.await_round("short", 3)
    federation.kill("short")
    federation.kill(federation.last)
    federation.submit("short", "--resume", "--timeout", 30, "--absent", "continue")
    assert f"Going on without site '{federation.last}'" in federation.finish("short")
    attended = fedmerit.load(federation.folder / "short").sites["rounds_attended"].to_list()
    assert attended[:3] == [ROUNDS] * 3
    assert 3 <= attended[3] < ROUNDS


def test_a_malformed_reply_is_rejected_by_name(federation):
    first, name = next(iter(federation.files)), federation.last
    faulty = FAULTY.format(subject=certificate_name(name))
    (federation.folder / "hidden" / "sitecustomize.py").write_text(faulty)
    federation.start(name)
    submit(federation, "faulty-run", [first, name], federation.options)
    assert f"Site '{name}' sent a malformed reply" in federation.finish("faulty-run", code=1)


def test_mistakes_in_setting_up_are_explained(federation):
    kits = federation.kits
    assert "not empty" in in_process("provision", "a", "b", "--out", kits["analyst"], code=2)
    assert "kit of the analyst" in in_process("coordinator", kits["analyst"], code=2)
    assert "does not exist" in in_process("site", kits[federation.last], "nowhere.csv", code=2)
    with pytest.raises(fedmerit.InputError, match="--plant does not apply"):
        run_network(engine="flare", kit=kits["analyst"], label="y", plant="a=free-rider")


def test_a_vertical_study_on_kits_of_the_first_release_gives_the_local_result(sandbox, tmp_path):
    tables = parties(200)
    paths = write(tmp_path, {name: tables[name] for name in ("bank", "shop")})
    pair = Deployment(sandbox, tmp_path, {path.stem: path for path in paths})
    for role in ("coordinator", "analyst"):
        as_of_87ea3ab(pair.kits[role])
    for party in pair.files:
        as_of_87ea3ab(pair.kits[party])
        policy = pair.kits[party] / "policy.toml"
        policy.write_text(policy.read_text().replace("vertical = []", 'vertical = ["split"]'))
    pair.start("coordinator", *pair.files)
    options = {"id": "id", "label": "outcome", "rounds": 3, "epochs": 2}
    pair.submit("run", "--vertical", *flags(options))
    local = fedmerit.run(paths, vertical=True, **options)
    pair.finish("run")
    assert fedmerit.load(tmp_path / "run") == local
