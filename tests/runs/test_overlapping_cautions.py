"""One finding gives one caution, and no caution advises what was already done."""

import polars as pl
import pytest
from helpers import run_network, sites, table, warnings_of

from fedmerit.cli.summaries import show_payment
from fedmerit.runs.report import wording
from fedmerit.runs.report.overview import pooled_sentence
from fedmerit.runs.report.page import render

STUDY = {"label": "outcome", "model": "glm", "measure": "aumann-shapley", "pool": 1000}


def mentioning(results, text):
    return [caution for caution in wording.cautions(results) if text in caution]


def test_a_site_with_a_negative_value_gets_one_caution():
    results = run_network(sites((2000, 2000, 1000)), **STUDY, plant="c=label-noise:0.7")
    assert warnings_of(results, "negative-value") and "'c'" in results["payment"]["notes"][0]
    assert len(mentioning(results, "'c'")) == 1
    (unflagged,) = mentioning({**results, "flags": []}, "'c'")
    assert "set the model back" in unflagged
    (slight,) = mentioning({**results, "flags": [], "warnings": []}, "'c'")
    assert "counts as zero" in slight


def test_a_file_entered_twice_gets_one_caution():
    tables = sites((600, 600))
    results = run_network({**tables, "twin": tables["b"]}, **STUDY, accept="identical-files")
    assert warnings_of(results, "identical-files")
    (caution,) = mentioning(results, "'twin'")
    assert caution.startswith("'b' and 'twin' may duplicate each other.")
    (unflagged,) = mentioning({**results, "flags": []}, "'twin'")
    assert "the same rows" in unflagged


def test_noise_is_said_once_and_amounts_by_rows_have_no_range(capsys):
    tables = {s: rows.with_columns(pl.col("outcome").shuffle(1)) for s, rows in sites().items()}
    results = run_network(tables, **STUDY)
    assert len(mentioning(results, "no more than noise")) == 1
    assert mentioning(results, "shared by rows")
    both = [{"kind": k, "detail": k, "caution": True} for k in ("no-signal", "miscalibrated")]
    assert mentioning({**results, "warnings": both[1:]}, "miscalibrated")
    assert not mentioning({**results, "warnings": both}, "miscalibrated")
    show_payment(results["payment"])
    assert "range" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("split", "ending"),
    [
        ("merit=100", ["Paying partly by rows, with --split, is steadier."]),
        ("rows=40,merit=60", ["That bears only on the 60% that is paid for merit."]),
        ("rows=100", []),
    ],
)
def test_the_advice_on_vague_merit_follows_the_split(split, ending):
    results = run_network(sites((300, 300)), **STUDY, split=split)
    assert [caution.split(". ")[-1] for caution in mentioning(results, "share")] == ending


def test_a_perfect_score_on_two_cases_is_called_vague():
    rows = table(1000, 5)
    ranked = run_network(sites(), **STUDY).model.predict_proba(rows)[:, 1].argsort()
    easy = pl.concat(
        rows[places].with_columns(outcome=pl.lit(label, rows["outcome"].dtype))
        for places, label in zip(
            (ranked[:150], ranked[-7:]), rows["outcome"].unique().sort(), strict=True
        )
    )
    results = run_network({**sites((1000, 1000)), "few": easy}, **STUDY)
    assert results["sites"]["few"]["utility"] == 1
    assert "at 'few' are uncertain" in warnings_of(results, "vague-score")[0]["detail"]


def test_a_payment_in_five_parts_fits_the_page_with_whole_names(browser):
    names = ("switzerland", "Massachusetts")
    tables = dict(zip(names, sites((600, 600)).values(), strict=True))
    terms = {"cost": 2000, "costs_first": True, "split": "base=10,rows=30,merit=60"}
    results = run_network(tables, **STUDY | {"pool": 100000}, **terms, cap={names[0]: 30000})
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.set_content(render(dict(results)).decode())
    assert "Cost" not in page.locator("#payouts thead th").all_inner_texts()
    assert page.locator("#payouts").bounding_box()["width"] <= 1032
    for name in page.locator(":is(#sites, #payouts) tbody bdi").all():
        assert name.bounding_box()["height"] < 30


def test_the_gap_to_pooled_training_is_that_of_the_printed_scores():
    for model, pooled, said in ((0.8404, 0.8396, "the same"), (0.8404, 0.8406, "0.001 more")):
        assert pooled_sentence(
            {"pooled": {"utility": pooled}, "model": {"utility": model}}
        ).endswith(f": {said}.")
