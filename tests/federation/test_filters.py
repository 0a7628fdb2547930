"""Filters choose the rows that they say, and no two of them show the few people between them."""

from datetime import date, timedelta
from itertools import combinations

import numpy as np
import polars as pl
import pytest
from cohorts import cohorts, fitted
from helpers import already_read, run_network, warnings_of

from fedmerit import InputError
from fedmerit.data.selection import eligible
from fedmerit.federation.disclosure import Rule
from fedmerit.federation.site.filters import safe_rows

pytestmark = pytest.mark.filterwarnings("ignore")
SMALL = pl.DataFrame(
    {
        "age": ["70", "69,5", "NA", "81"],
        "Blood Type": ["A", "b", "A", ""],
        "smokes": ["yes", "no", "no", "Y"],
        "seen": ["31.12.2020 17:30", "01.01.2021", "", "15.06.2019"],
    }
)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("age >= 70", [0, 3]),
        ("not age >= 70", [1]),
        ("age < 70 or blood_type == 'a'", [0, 1, 2]),
        ("!(age > 80 & smokes == 1)", [0, 1, 2]),
        ("`Blood Type` not in ('A', 'AB')", [1]),
        ("is.na(age) | missing(blood_type)", [2, 3]),
        ("smokes = 'Yes' AND age * 2 - 1 <> 139", [3]),
        ("seen <= 2020-12-31", [0, 3]),
        ("seen == '2020-12-31'", [0]),
        ("age in [69.5, -1]", [1]),
    ],
)
def test_a_filter_chooses_its_rows_and_never_one_for_which_it_is_unknown(text, rows):
    assert np.flatnonzero(eligible(already_read({"a": SMALL})["a"], text)).tolist() == rows


@pytest.mark.parametrize("seed", range(5))
def test_no_mix_of_answered_filters_is_about_fewer_than_five_people(seed, tmp_path):
    table, random = already_read(cohorts([300]))["s0"], np.random.default_rng(seed)
    asked = [random.random(300) < 0.7]
    for _ in range(12):
        one, other = (asked[place] for place in random.integers(len(asked), size=2))
        # A tracker: a large set, or its complement, that differs by a person or two.
        asked.append(
            random.choice([one, ~one, one & other, one | ~other]) ^ (random.random(300) < 0.007)
        )
    given = [safe_rows(table, own, Rule(5), tmp_path) for own in asked]
    assert all((own <= wanted).all() for own, wanted in zip(given, asked, strict=True))
    assert np.unique(np.array(given).T, axis=0, return_counts=True)[1].min() >= 5
    assert (given[0] == asked[0]).all() and sum(map(np.sum, given)) > 0.7 * sum(map(np.sum, asked))
    for own, wanted in zip(given, asked, strict=True):
        assert (safe_rows(table, wanted, Rule(5), tmp_path) == own).all()


def numbered():
    return {site: own.with_row_index("n") for site, own in cohorts().items()}


def used(results):
    return np.array([own["used"] for own in results["flow"]["sites"].values()])


def test_a_filter_that_leaves_out_one_person_leaves_out_five():
    results = fitted(numbered(), "linear", where="n != 7")
    assert used(results).tolist() == [395, 295, 195] and warnings_of(results, "withheld-rows")
    assert used(fitted(numbered(), "linear", where="n != 7", min_count=1)).tolist() == [
        399,
        299,
        199,
    ]


def test_real_sites_remember_across_studies_and_restarts(link):
    link.save(numbered())
    filters = ["n >= 100", "n >= 101", "n >= 100 and n != 150", "n >= 100"]
    runs = [fitted(None, "linear", where=own, engine="flare") for own in filters]
    for one, other in combinations(map(used, runs), 2):
        assert not Rule(5).is_few(np.abs(one - other)).any()
    assert (
        used(runs[0]).tolist() == [300, 200, 100]
        and runs[3]["coefficients"] == runs[0]["coefficients"]
    )


def test_a_simulation_that_shows_what_would_leave_remembers_too(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    one, other = (
        fitted(numbered(), "linear", where=f"n >= {n}", keep_replies=tmp_path / str(n))
        for n in (100, 101)
    )
    assert (used(one) - used(other)).tolist() == [5, 5, 5]


def test_the_flow_counts_every_row_once(tmp_path):
    tables, first = numbered(), pl.int_range(pl.len())
    tables["s0"] = tables["s0"].with_columns(
        pl.when(first >= 10).then("died"),
        pl.when(first < 380).then("months"),
        pl.when(first % 10 > 0).then("dose"),
    )
    results = fitted(tables, "cox", where="n < 50 or n >= 80", complete_cases=True, out=tmp_path)
    counts = {
        "read": 400,
        "unlabelled": 10,
        "filtered": 30,
        "untimed": 20,
        "incomplete": 34,
        "used": 306,
    }
    assert counts.items() <= results["flow"]["sites"]["s0"].items()
    assert pl.read_csv(tmp_path / "paper/flow.csv")["n"].to_list() == [
        900,
        10,
        90,
        20,
        34,
        746,
        746,
    ]
    assert (
        results["fit"]["rows"] == 746
        and "Which rows are used?" in (tmp_path / "report.html").read_text()
    )


def dated(tables):
    days = [date(2020, 1, 1) + timedelta(place) for place in range(400)]
    return {
        site: own.with_columns(seen=pl.Series(days[: len(own)])) for site, own in tables.items()
    }


def test_later_rows_are_held_out_and_show_a_model_that_has_aged():
    flipped = pl.when(pl.int_range(pl.len()) < 150).then("sick").otherwise(1 - pl.col("sick"))
    tables = {
        site: own.select("age", "dose", "seen", sick=flipped)
        for site, own in dated(cohorts()).items()
    }
    for model in ("glm", "mlp"):
        results = run_network(
            tables,
            label="sick",
            model=model,
            holdout_after="seen=2020-05-29",
            measure="none",
            rounds=10,
        )
        assert [own["rows_validation"] for own in results["sites"].values()] == [250, 150, 50]
        assert results["model"]["auroc"] < 0.4 and "seen" not in results["columns"]


def test_a_site_with_only_later_rows_is_named():
    with pytest.raises(InputError, match="Site 's0' has no row up to --holdout-after"):
        fitted(dated(cohorts()), "linear", holdout_after="seen=2019-01-01")
