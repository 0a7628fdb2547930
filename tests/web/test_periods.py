"""A harmful site, and a second period, in the app."""

import re

import edits
import numpy as np
import pytest
from pages import text
from problems import sample

import fedmerit
from fedmerit.web.analyst import running

ROWS = sample("Number", 3000, 0)
CHOICES = {"label": "y", "model": "glm", "pool": "900"}


def finished(visitor, workspace, tables, **choices):
    address = visitor.begin({f"{site}.csv": table for site, table in tables.items()})
    review = text(visitor.post(f"{address}/choices", **CHOICES | choices))
    study = workspace.find(address.rpartition("/")[2])
    running.run(study.path)
    return address, study, review


def test_a_second_period_pays_for_new_rows_also_once_the_first_is_deleted(visitor, workspace):
    first = {"a": ROWS[:500], "b": ROWS[1000:1500], "c": ROWS[2000:2500]}
    _, earlier, _ = finished(visitor, workspace, first, title="Spring")
    since, grown = f"../{earlier.key}/run", first | {"a": ROWS[:900], "b": ROWS[1000:1700]}
    address, study, review = finished(visitor, workspace, grown, since=since)
    due = {"a": "600.00", "b": "300.00", "c": "0.00"}
    assert "Pay for rows new since Spring" in review and fedmerit.load(study.run)["payouts"] == due

    def paid(**terms):
        visitor.pay(address, pool="900", rule="rows=100", **terms)
        return fedmerit.load(study.run)["payouts"]

    assert paid(since="")["c"] == "214.29" and paid(since=since) == due
    earlier.delete()
    assert re.search(f'value="{since}" selected', visitor.get(f"{address}/payment").text)
    assert paid(since=since) == due
    assert (
        visitor.post(f"{address}/payment", pool="9", rule="rows=100", since="..").status_code == 400
    )


@pytest.mark.parametrize("harmful", ["", "keep"])
def test_a_harmful_site_is_left_out_unless_it_is_kept(visitor, workspace, harmful):
    tables = {site: ROWS[place::3] for place, site in enumerate("abc")}
    tables["b"] = edits.with_wrong_labels(tables["b"], np.random.default_rng(0), 1)
    address, _, _ = finished(visitor, workspace, tables, harmful=harmful)
    page = text(visitor.get(f"{address}/results"))
    assert ("trained without 'b'" in page) == (not harmful) and "--harmful" not in page
    assert not re.search(r"attended \d", visitor.get(f"{address}/report").text)
    other = visitor.get(f"{address}/download/with-all-sites/coefficients.csv")
    assert other.status_code == (404 if harmful else 200)
