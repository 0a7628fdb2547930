import json

import polars as pl
import pytest
from helpers import run_network, sites


def advice(tables, **options):
    results = run_network(
        tables, **{"label": "outcome", "rounds": 3, "advice": "all", "skip_pooled": True} | options
    )
    return {
        site: {(item["kind"], item["column"]) for item in found["items"]}
        for site, found in results["advice"].items()
    }


@pytest.mark.parametrize("topology", ["star", "complete"])
def test_each_planted_difference_is_named_to_its_own_site(topology):
    tables = sites((500,) * 6)
    tables["a"] = tables["a"].with_columns(pl.col("dose") * 2.2)
    tables["b"] = tables["b"].drop("age")
    tables["c"] = tables["c"].with_columns(pl.col("ward").replace("surgery", "theatre"))
    assert advice(tables, topology=topology) == {
        "a": {("units", "dose")}, "b": {("missing", "age")}, "c": {("categories", "ward")},
        "d": set(), "e": set(), "f": set(),
    }  # fmt: skip


@pytest.mark.parametrize(("task", "kind"), [("binary", "label-rate"), ("regression", "label-mean")])
def test_another_label_rate_is_named(task, kind):
    tables = sites((500,) * 4, task)
    tables["a"] = tables["a"].filter(pl.col("age") > 55)
    found = advice(tables)
    assert (kind, "outcome") in found.pop("a")
    assert not any(found.values())


@pytest.mark.parametrize("seed", range(6))
def test_identical_sites_get_no_advice(seed):
    assert not any(advice(sites((400, 150, 60, 1000), seed=seed)).values())


def test_only_sites_that_opt_in_appear_and_small_counts_are_left_out(tmp_path):
    tables = sites()
    tables["a"] = tables["a"].with_columns(dose=pl.when(pl.int_range(200) > 2).then("dose"))
    assert set(advice(tables, advice="a,b", out=tmp_path)) == {"a", "b"}
    shared = json.loads((tmp_path / "ledger.jsonl").read_text().splitlines()[0])["entry"][
        "statistics"
    ]
    assert set(shared) == {"a", "b"}
    assert shared["a"]["gaps"] == {"age": 0, "ward": 0}
    assert "advice" not in run_network(tables, label="outcome", rounds=1)
