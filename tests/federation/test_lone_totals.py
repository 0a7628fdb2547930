"""A total to which one site alone adds is left unsummed, or named as not hidden."""

import polars as pl
import pytest
from helpers import run_network, sites

from fedmerit.federation.queries.masking import Sum

SECURE = {"label": "outcome", "rounds": 1, "measure": "none", "secure_aggregation": True}
SECURE |= {"model": "linear"}
FRAMES = sites()
WITH_ASSAY = FRAMES | {"b": FRAMES["b"].with_columns(assay=pl.col("dose") ** 2)}


def lone(results):
    return [(w["site"], w["column"]) for w in results["warnings"] if w["kind"] == "lone-total"]


def test_a_column_of_one_site_enters_no_sum(link):
    link.save(WITH_ASSAY)
    summed = set()

    def meddle(site, request, reply):
        if isinstance(request, Sum) and request.addend and request.addend.statistic:
            summed.update(request.addend.statistic.columns_read)
        return reply

    link.meddle = meddle
    results = link.run(**SECURE)
    assert summed == {"age", "dose", "ward"} and not lone(results)
    assert any("'assay' is left out: only 'b'" in w["detail"] for w in results["warnings"])


def test_such_a_column_can_be_asked_for():
    assert lone(run_network(WITH_ASSAY, **SECURE, numeric="assay")) == [("b", "assay")]


@pytest.mark.parametrize("model", ["linear", "glm", "trees"])
def test_a_category_of_one_site_is_named_as_not_hidden(model, tmp_path):
    burns = FRAMES["c"].with_columns(pl.col("ward").replace({"icu": "burns"}))
    options = SECURE | {"model": model, "set": {"trees": 2} if model == "trees" else ()}
    results = run_network(FRAMES | {"c": burns}, **options, out=tmp_path / "r")
    assert lone(results) == [("c", "ward")] and results["protection"]["threshold"] == 3
    assert "only one site adds anything" in (tmp_path / "r" / "report.html").read_text()


def test_a_class_of_one_site_is_named_too():
    tables = sites(task="multiclass")
    tables |= {site: tables[site].filter(pl.col("outcome") != "high") for site in "bc"}
    assert lone(run_network(tables, **SECURE)) == [("a", "outcome")]
