"""The baseline table, against Polars on the rows, and against a reader who subtracts."""

import csv
from datetime import date, timedelta
from itertools import product

import numpy as np
import polars as pl
import pytest
from helpers import command, sites, write

import fedmerit
from fedmerit.deploy.site.policy import TEMPLATE
from fedmerit.runs.describe.queries import pooled_quartiles, spread, suppress

TABLES = sites((400, 250, 120))
FIGURES = ("mean", "sd", "q1", "median", "q3")


def line(found, column, site=None, **fields):
    wanted = {"column": column, "site": site, **fields}
    return next(own for own in found["table"] if wanted.items() <= own.items())


def figures(values):
    return [values.mean(), values.std(), *(values.quantile(q, "linear") for q in (0.25, 0.5, 0.75))]


def test_figures_equal_those_of_the_rows():
    incomplete = pl.when(pl.col("age") < 80).then("dose")
    tables = {site: table.with_columns(incomplete) for site, table in TABLES.items()}
    found = fedmerit.describe(tables)
    for site, table in {**tables, None: pl.concat(tables.values())}.items():
        for column in ("age", "dose"):
            own, expected = line(found, column, site), figures(table[column])
            assert [own[name] for name in FIGURES[:2]] == pytest.approx(expected[:2], rel=1e-12)
            allowed = 1e-12 if site else 0.03 * expected[1]
            assert [own[name] for name in FIGURES[2:]] == pytest.approx(expected[2:], abs=allowed)
            assert line(found, column, site, kind="missing")["count"] == table[column].null_count()
        for level, count in table["ward"].value_counts().iter_rows():
            own = line(found, "ward", site, level=level)
            assert (own["count"], own["percent"]) == (count, 100 * count / len(table))
    assert found.table["column"].unique(maintain_order=True).to_list() == [
        None,
        *TABLES["a"].columns,
    ]


@pytest.mark.parametrize("seed", range(20))
def test_pooled_quartiles_are_close_in_rank_and_no_group_is_small(seed):
    random = np.random.default_rng(seed)
    parts = [random.lognormal(random.normal(), 1, random.integers(5, 3000)) for _ in range(4)]
    parts[0][: len(parts[0]) // 2] = 0
    spreads, pooled = [spread(part, 5) for part in parts], np.concatenate(parts)
    assert all(own.groups[:, 0].min() >= 5 and len(own.groups) <= 200 for own in spreads)
    for share, value in zip((0.25, 0.5, 0.75), pooled_quartiles(spreads, False, 5), strict=True):
        assert (pooled < value).mean() - 0.005 <= share <= (pooled <= value).mean() + 0.005


def published(counts, least=5):
    """A site names only the levels that reach the smallest count. The last cell is of missing values."""
    *levels, missing = counts
    rare = any(0 < count < least for count in levels)
    named = {i: None if rare and count < least else count for i, count in enumerate(levels)}
    cells = suppress(
        named | {"other": None if rare else 0, "missing": missing}, sum(counts), least, "other"
    )
    return tuple(cells[key] for key in (*range(len(levels)), "missing"))


@pytest.mark.parametrize(("cells", "most"), [(2, 40), (3, 30), (4, 24)])
def test_no_small_count_follows_from_the_margins_and_the_method(cells, most):
    """Every table of up to `most` rows, grouped by all that is published of it."""
    alike = {}
    for counts in (c for c in product(range(most + 1), repeat=cells) if 5 <= sum(c) <= most):
        shown = published(counts)
        assert all(
            cell.low <= count <= cell.high for cell, count in zip(shown, counts, strict=True)
        )
        alike.setdefault((sum(counts), shown), []).append(counts)
    for tables in alike.values():
        for possible in map(set, zip(*tables, strict=True)):
            assert len(possible) > 1 or not 0 < min(possible) < 5, tables


def test_a_small_cell_changes_nothing_that_is_published():
    def with_women(count):
        sex = pl.Series("sex", ["f"] * count + ["m"] * (120 - count))
        tables = {
            site: t.with_columns(sex=pl.Series(["f", "m"] * (len(t) // 2)))
            for site, t in TABLES.items()
        }
        return fedmerit.describe(tables | {"c": TABLES["c"].with_columns(sex)})

    found = with_women(1)
    assert dict(found) == dict(with_women(4))
    assert [line(found, "sex", "c", level=level)["count"] for level in "fm"] == [None, None]
    women = line(found, "sex", level="f")
    assert (women["count"], women["count_low"], women["count_high"]) == (None, 325, 329)


def test_a_mean_gives_away_no_small_count():
    first = pl.int_range(pl.len()) < 2
    changes = {"flag": first.cast(int), "age": pl.when(~first).then("age")}
    tables = TABLES | {"tiny": TABLES["a"].tail(3)}
    found = fedmerit.describe({site: t.with_columns(**changes) for site, t in tables.items()})
    assert line(found, "flag", "a")["kind"] == "level" and line(found, "flag", "a")["count"] is None
    age = line(found, "age", "a")
    assert age["count"] is None and age["mean"] == round(TABLES["a"]["age"][2:].mean() * 2) / 2
    tiny = found.table.filter(site="tiny").drop("column", "kind", "level", "site")
    assert tiny.null_count().row(0) == (len(tiny),) * tiny.width
    assert line(found, "dose")["mean"] == pytest.approx(
        pl.concat(TABLES.values())["dose"].mean(), abs=0.05
    )


def test_ranges_hold_the_true_totals_under_masks_and_without():
    random = np.random.default_rng(0)
    tables = {
        s: t.with_columns(town=random.zipf(1.6, len(t)).clip(1, 40)) for s, t in TABLES.items()
    }
    true = dict(pl.concat(tables.values())["town"].value_counts().iter_rows())
    for secure in (False, True):
        found = fedmerit.describe(tables, categorical="town", secure_aggregation=secure)
        overall = found.table.filter(pl.col("site").is_null(), column="town", kind="level")
        assert len(overall) > 5
        for level, low, high in overall.select("level", "count_low", "count_high").iter_rows():
            assert low <= true[int(level)] <= high
        assert line(found, "town", kind="other")["count_high"] > 0
    assert found.table["site"].is_null().all() and line(found, "age")["median"] is None
    assert line(found, "age")["mean"] == pytest.approx(pl.concat(tables.values())["age"].mean())


def test_the_command_writes_a_page_and_a_csv_in_which_text_stays_text(tmp_path):
    def hostile(table):
        days = pl.Series([date(2020, 1, 1) + timedelta(age) for age in table["age"]])
        ward = pl.col("ward").replace("icu", "=cmd()<script>")
        return table.with_columns(ward, seen=days).rename({"dose": "@<b>dose"})

    files = write(tmp_path, {"=a": hostile(TABLES["a"]), "b": hostile(TABLES["b"])})
    assert "Median (quartiles)" in command("describe", *files, "--out", tmp_path / "out")
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<script>" not in page and "<b>dose" not in page and "&lt;script&gt;" in page
    with (tmp_path / "out" / "baseline.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert not any(cell.startswith(("=", "@")) for row in rows for cell in row.values())
    seen = next(row for row in rows if (row["column"], row["site"]) == ("seen", "b"))
    assert seen["mean"] == str(date(2020, 1, 1) + timedelta(round(TABLES["b"]["age"].mean())))


def test_real_sites_answer_within_their_policies(link):
    assert fedmerit.describe(engine="flare") == fedmerit.describe(link.files)
    link.set_policy("b", TEMPLATE.replace('"quantiles", "prepare"', '"prepare"'))
    strict = TEMPLATE.replace("min_count = 5", "min_count = 40").replace(
        "hide = []", 'hide = ["dose"]'
    )
    link.set_policy("c", strict)
    found = fedmerit.describe(engine="flare")
    medians = [line(found, "age", site)["median"] for site in ("a", "b", "c", None)]
    assert medians[0] and medians[1:] == [None] * 3 and line(found, "dose", "c")["mean"] is None
    assert not found.table.filter(pl.col("count").is_between(1, 39), site="c").height
    assert "no-quartiles" in [warning["kind"] for warning in found["warnings"]]


def test_what_it_cannot_do_is_refused(tmp_path):
    (tmp_path / "kept").touch()
    for options, message in [
        ({"epsilon": 3}, "Remove --epsilon"),
        ({"out": tmp_path}, "not empty"),
        ({"keep": "agee"}, "Did you mean"),
    ]:
        with pytest.raises(fedmerit.InputError, match=message):
            fedmerit.describe(TABLES, **options)


def test_the_page_fits_a_phone_and_shows_the_tables_figures(browser, tmp_path):
    found = fedmerit.describe(TABLES, out=tmp_path)
    page = browser.new_page(viewport={"width": 375, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    icu = line(found, "ward", "b", level="icu")
    cells = page.locator("#baseline tr", has_text="icu").locator("td").all_text_contents()
    assert cells[2] == f"{icu['count']} ({icu['percent']:.1f}%)"


def test_one_extreme_cell_is_left_out_of_the_means_and_its_site_is_not():
    far = pl.when(pl.int_range(pl.len()) == 0).then(1e6).otherwise(pl.col("dose") + 100)
    tables = TABLES | {"a": TABLES["a"].with_columns(dose=far)}
    found, doses = fedmerit.describe(tables), pl.concat(tables.values())["dose"]
    assert line(found, "dose", "a")["mean"] == pytest.approx(tables["a"]["dose"][1:].mean())
    assert line(found, "dose")["mean"] == pytest.approx(doses.filter(doses < 1e6).mean(), rel=0.002)
    assert [w["column"] for w in found["warnings"] if w["kind"] == "extreme-values"] == ["dose"]
