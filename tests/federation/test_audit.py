"""The disclosure audit in brief: small studies that together ask every registered query."""

import numpy as np
import polars as pl
import pytest
from disclosure_audit import attack, planted_sites
from helpers import people, run_network

import fedmerit
from fedmerit.deploy.messages import every_query
from fedmerit.deploy.site.policy import TEMPLATE

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = 200
BRIEF = {"label": "y", "skip_pooled": True, "rounds": 3}
NETWORK = BRIEF | {"model": "linear", "measure": "none"}
# Each study's options, and the queries that it is here for.
STUDIES = {
    "glm": (
        BRIEF | {"model": "glm", "rounds": 20, "sensitive": "town"},
        "describe keys classes class-sizes class-counts number-census number-reach moments summarise "
        "prepare column-census pair-census relation-census own-columns newton-sums row-sketch "
        "path-sums own-value cell-sketch own-fit kind-worth fold-gradients score score-alone "
        "count count-census calibration-sums calibration-bins site-validation final-sums baseline-sums",
    ),
    "cox, by person": (
        BRIEF | {"time": "time", "person": "id", "rounds": 20, "measure": "none"},
        "person-sums hazard-trends survival-curves cut-census life-sums",
    ),
    "imputed, by subgroup": (
        BRIEF
        | {
            "formula": ". + skill:town",
            "by": "town",
            "rounds": 20,
            "measure": "none",
            "gaps": True,
        },
        "input-products",
    ),
    "random intercepts": (
        BRIEF
        | {"formula": ". + cr(skill)", "site_effects": "random", "rounds": 20, "measure": "none"},
        "knot-counts mixed-sums site-intercept",
    ),
    "separated": (
        BRIEF | {"model": "glm", "rounds": 50, "measure": "none", "separates": True},
        "firth-sums",
    ),
    "curves by group": (
        BRIEF | {"time": "time", "by": "town", "rounds": 20, "measure": "none"},
        "log-rank-sums",
    ),
    "a number, on a validation file": (
        BRIEF | {"label": "skill", "model": "glm", "validation": True},
        "label-counts fit-alone input-sums",
    ),
    "a long tail": (
        BRIEF | {"model": "glm", "keep": "debt,skill", "measure": "none"},
        "column-reach",
    ),
    "trees": (
        BRIEF | {"model": "trees", "set": {"trees": 2}, "measure": "loo"},
        "counts-below histograms",
    ),
    "a network, with a liar": (
        BRIEF | {"measure": ["aumann-shapley", "influence"], "plant": "s01=lying-scorer"},
        "train differentiate pad-products",
    ),
    "secure sums": (
        NETWORK | {"secure_aggregation": True, "measure": "fair-private"},
        "sum category-counts self-report",
    ),
    "noise": (
        BRIEF | {"model": "glm", "epsilon": 50, "keep": "town,far0,level00"},
        "count-cells noised-summary count-rows noised-newton-sums noised-fit-sums",
    ),
    "credibility": (NETWORK | {"reward": "credibility"}, "tabulate"),
    "sim": (NETWORK | {"reward": "sim"}, "multiply"),
    "peers": (BRIEF | {"topology": "ring"}, "share mix reveal"),
    "describe": ({"command": fedmerit.describe}, "quantiles baseline"),
    "audit": (
        {"command": fedmerit.audit, "label": "y", "prediction": "decision", "sensitive": "town"},
        "audit audit-census audit-total",
    ),
}
VERTICAL, WITHOUT_THE_RULE = "align join move predict", "distinct-times"


@pytest.fixture(autouse=True)
def uncompressed(monkeypatch):
    """Compressing would take a fifth of the time. `test_release.py` reads the files as they are."""
    monkeypatch.setattr(np, "savez_compressed", np.savez)


def planted(options, sites=3, seed=0):
    """Three people of the first site live in a town of their own."""
    frame, place = people(sites * ROWS, seed), pl.int_range(pl.len())
    frame = frame.select("skill", "town", y=(pl.col("hired") == "yes").cast(int))
    networks = options.get("model", "mlp") in ("mlp", "linear") and "rounds" in options
    networks &= "formula" not in options
    tables, targets = planted_sites(frame, sites, ROWS, 32 if networks else 6, seed)
    further = {"time": 1 + place % 37, "id": place // 2, "decision": place % 3 // 2}
    named = {name: column for name, column in further.items() if name in options.values()}
    if options.pop("gaps", False):
        named["skill"] = pl.when(place % 5 > 0).then("skill")
    if options.pop("separates", False):
        named["spared"] = (pl.col("y") == 0) & (place % 3 == 0)
    # Each site has someone who dominates it, and yet the study has enough such people.
    if "debt" in options.get("keep", ""):
        named["debt"] = pl.when(place < 3).then(1000).otherwise(place % 7)
    town = pl.when(place < 3).then(pl.lit("hamlet")).otherwise("town")
    tables["s00"] = tables["s00"].with_columns(town=town)
    return {site: own.with_columns(**named) for site, own in tables.items()}, targets


def audited(name, sites=3, **more):
    options = STUDIES[name][0] | more
    (tables, targets), command = planted(options, sites), options.pop("command", run_network)
    options = {"model": "glm"} | options if "formula" in options else options
    if options.get("validation"):
        options["validation"] = planted(options, seed=1)[0]["s01"]
    return attack(lambda kept: command(tables, keep_replies=kept, **options), targets)


def test_the_studies_ask_every_registered_query():
    asked = [VERTICAL, WITHOUT_THE_RULE, *(own for _, own in STUDIES.values())]
    assert set(" ".join(asked).split()) == set(every_query())


@pytest.mark.parametrize("name", STUDIES)
def test_nobody_is_read_at_default_settings(name):
    found, met = audited(name)
    assert not found and met >= set(STUDIES[name][1].split())


@pytest.mark.parametrize("name", ["glm", "trees"])
def test_nor_with_two_sites(name):
    assert not audited(name, sites=2)[0]


@pytest.mark.parametrize(
    ("name", "ways"),
    [
        (
            "glm",
            {
                ("inputs", "lone level"),
                ("inputs", "lone missing value"),
                ("inputs", "extreme number"),
            }
            | {("counts", "count"), ("cells", "lone level"), ("cells", "extreme number")},
        ),
        ("cox, by person", {("inputs", "lone level"), ("inputs", "lone missing value")}),
        (
            "trees",
            {("leaves", "lone level"), ("leaves", "lone missing value"), ("counts", "histograms")},
        ),
        ("sim", {("labels", "lone level"), ("labels", "lone missing value")}),
        ("describe", {("counts", "baseline"), ("counts", "quantiles")}),
        ("audit", {("counts", "audit")}),
    ],
)
def test_with_the_rule_off_people_are_read(name, ways):
    # A lone level separates, and Firth's many steps would only give the attack more to sift.
    finite = {"set": "penalty=0.001"} if name.startswith(("glm", "cox")) else {}
    assert ways <= audited(name, min_count=1, **finite)[0].keys()


def test_the_analyst_of_a_vertical_study_reads_nobody(link, tmp_path):
    tables, targets = planted({}, sites=2)
    whole = tables["s00"].with_columns(id=np.arange(ROWS))
    link.save({"bank": whole.select("id", "skill", "y"), "shop": whole.drop("skill", "y")})
    for party in link.files:
        policy = TEMPLATE.replace("vertical = []", 'vertical = ["split"]')
        link.set_policy(party, policy.replace('"reveal"', '"reveal", "predict"'))

    def study(kept):
        options = {"vertical": True, "id": "id", "measure": "none", "keep_replies": kept}
        link.run(**BRIEF | options, out=tmp_path / "run")
        fedmerit.predict(tmp_path / "run", kit=tmp_path / "unused", keep_replies=kept)

    found, met = attack(study, targets)
    assert not found and met >= set(VERTICAL.split())
