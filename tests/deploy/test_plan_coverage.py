"""A plan asks for all that its study needs: each kind of study ends, signed, at sites that enforce it."""

import polars as pl
import pytest
from helpers import people, run_network

import fedmerit
from fedmerit.deploy.messages import PERMISSIONS

POLICY = f"""
approval = "ask"
requests = {list(PERMISSIONS)}
models = ["mlp", "linear", "glm", "cox", "trees"]
vertical = ["split", "vfb2", "secureml"]
"""
FAIR = "sensitive=sex fair=statistical-parity"
STUDIES = [
    "model=auto pool=90 leave_site_out=1 refit=1",
    "model=glm holdout=0 site_effects=fixed complete_cases=1 person=id",
    "model=trees secure_aggregation=1 pool=90 set=trees=3",
    "model=cox time=age",
    "epsilon=8 validation=1 pool=90 rounds=2",
    "topology=ring second_phase=2 rounds=2 pool=90",
    "repeats=2 rounds=2 measure=influence algorithm=scaffold",
    "algorithm=ditto rounds=2 pool=90 reward=fli",
    *(f"reward={name} rounds=2" for name in ("hffl", "credibility")),
    "reward=sim rounds=8",
    f"{FAIR} rounds=2 stage_impact=1",
    f"{FAIR} rounds=2 mitigation=synthetic",
    f"vertical=1 {FAIR} rounds=2 pool=90",
    "vertical=1 model=trees set=trees=3 rounds=2 sensitive=sex pool=90",
    "vertical=1 protocol=vfb2 set=gradient=svrg rounds=1",
    f"vertical=1 protocol=secureml {FAIR} rounds=1",
    "sensitive=sex rounds=2 pool=90 split=coverage:f=20,fairness=20,merit=60",
    "vertical=1 protocol=secureml label_epsilon=2 rounds=1",
]


@pytest.mark.slow
@pytest.mark.parametrize("study", STUDIES)
def test_the_study_stays_within_its_plan(study, link, tmp_path):
    options = {"model": "linear"} | dict(word.split("=", 1) for word in study.split())
    tables = {site: people(300, seed).with_row_index("id") for seed, site in enumerate("abc")}
    if "vertical" in options:
        # Under encryption, half of the held-out rows steer a mitigation.
        tables["a"] = people(1200 if "fair" in options else 300, 0).with_row_index("id")
        tables = {"a": tables["a"]["id", "hired", "sex"], "b": tables["a"]["id", "skill", "town"]}
        options["id"] = "id"
    if "validation" in options:
        options["validation"] = people(200, 9).with_columns(id=pl.int_range(200))
    link.save(tables)
    for site in tables:
        link.set_policy(site, POLICY)
    results = run_network(
        engine="flare", label="hired", timeout=60, out=tmp_path / "run", **options
    )
    assert not any(
        own.refusals for site in tables for own in fedmerit.log_summary(link.folder / site)
    )
    assert (
        fedmerit.verify(results.folder, root=link.folder / "a/startup/rootCA.pem") == results.digest
    )
