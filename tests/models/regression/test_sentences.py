"""What a run says of its rows, times and intervals is true, and what it cannot know it points out."""

from datetime import date, timedelta

import polars as pl
import pytest
from cohorts import cohorts, fitted, late_cohorts, with_gaps
from helpers import warnings_of
from scipy import stats

import fedmerit
from fedmerit import InputError
from fedmerit.models.cox.family import summary
from fedmerit.validation.report import calibration_sentence

pytestmark = pytest.mark.filterwarnings("ignore")
TABLES = cohorts()
GAPPY = {site: with_gaps(own, "dose", "sick", 0) for site, own in TABLES.items()}


def methods(results):
    return (results.folder / "paper" / "methods.txt").read_text()


def said(results, kind):
    return " ".join(own["detail"] for own in results["warnings"] if own["kind"] == kind)


def test_someone_with_a_competing_event_is_known_to_be_spared_the_event():
    """Nobody is censored here."""
    ended = pl.when(pl.col("died") == 1).then(pl.lit("relapse")).otherwise(pl.lit("death"))
    tables = {site: own.with_columns(died=ended) for site, own in TABLES.items()}
    options = {"positive": "relapse", "sensitive": "sex", "horizon": 10}
    results = fitted(tables, "cox", competing="death", **options)
    assert results["survival"]["rows_unaudited"] == 0
    assert fitted(tables, "cox", **options)["survival"]["rows_unaudited"] > 10
    assert "cumulative incidence" in summary(results)
    assert "as if no competing event" in calibration_sentence(results)


def test_late_entry_is_given_as_the_reason_for_unchecked_risks():
    assert "enter late" in calibration_sentence(fitted(late_cohorts(), "cox", entry="entry"))


def test_times_between_dates_are_called_days(tmp_path):
    def dated(own):
        last = [date(2020, 1, 1) + timedelta(round(30 * months)) for months in own["months"]]
        began = [None] * 9 + [date(2020, 1, 1)] * (len(own) - 9)
        return own.with_columns(months=pl.Series(last), began=pl.Series(began))

    tables = {site: dated(own) for site, own in TABLES.items()}
    results = fitted(tables, "cox", start="began", out=tmp_path)
    assert summary(results).startswith("By day ")
    assert "days from 'began' to 'months'" in methods(results)
    assert "'months' or 'began' are left out: 27" in said(results, "untimed-rows")


def test_imputation_lowers_the_degrees_of_freedom_of_few_clusters_and_says_so(tmp_path):
    results = fitted(GAPPY, "logistic", "dose + stage", cluster="site", out=tmp_path)
    own = results["coefficients"]["dose"]
    assert (own["high"] - own["estimate"]) / own["se"] > stats.t.ppf(0.975, 2)
    assert results["tests"]["stage"]["denominator"] < 2
    assert "2 degrees of freedom, lowered for imputation" in methods(results)


def test_the_flow_counts_a_site_that_the_filter_empties(tmp_path):
    rows = pl.concat([own.with_columns(site=pl.lit(site)) for site, own in TABLES.items()])
    results = fitted(rows, "logistic", site_column="site", where="site != 's2'", out=tmp_path)
    assert "Of 900 rows, those left out were 200 at 1 site" in methods(results)
    assert pl.read_csv(tmp_path / "paper/flow.csv").row(0) == ("Read at 3 sites", 900)
    assert not warnings_of(results, "unused-option")


def test_rows_that_a_filter_cannot_judge_are_counted_apart(tmp_path):
    results = fitted(GAPPY, "logistic", where="dose > 4", out=tmp_path)
    assert "(with 270 that lack a value" in methods(results)
    assert "left out: 270" in said(results, "undecided-rows")
    kept = fitted(GAPPY, "logistic", where="dose > 4 or missing(dose)")
    assert not warnings_of(kept, "undecided-rows")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"where": "stage in ('I', 'II', 'IIII')"}, "'IIII' is no value of 'stage'"),
        ({"where": "stage != 'lll' and sex != 'M'"}, "'lll' is no value"),
        ({"recode": "stage:II=I,IIII=I"}, "'stage:IIII=I' changed no cell"),
        ({"recode": {"stage": {"II": "I", "IIII": "I"}}}, "'stage:IIII=I' changed no cell"),
        ({"missing": "s00:dose=999"}, "no site 's00'"),
    ],
)
def test_a_value_that_matches_nothing_is_named(options, words):
    (found,) = warnings_of(fitted(TABLES, "logistic", "age + dose", **options), "unused-option")
    assert words in found["detail"]


def test_validation_in_time_is_described(tmp_path):
    results = fitted(TABLES, "logistic", holdout_after="years=2", out=tmp_path)
    assert "scored on those with 'years' after 2" in methods(results)
    assert "on the rows with &#39;years&#39; after 2" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"holdout_after": "years=9"}, "No site has .* after --holdout-after 'years=9'"),
        ({"formula": "age + sick"}, "^--formula.*also given to --label"),
        ({"formula": "age + site"}, "--site-effects"),
        ({"formula": "C(stage, ref='IV')"}, "^--formula: column 'stage' has no level 'IV'"),
        ({"formula": "age + offset(log(years))", "label": "visits"}, "family=poisson"),
    ],
)
def test_a_refusal_names_the_real_cause(options, message):
    with pytest.raises(InputError, match="(?s)" + message):
        fedmerit.run(TABLES, **{"label": "sick", "formula": "age", "measure": "none"} | options)


def test_numbered_levels_are_proposed_in_their_order():
    coded = TABLES["s1"].with_columns(pl.col("stage").replace({"I": "1", "II": "2", "III": "3"}))
    found = fedmerit.check(TABLES | {"s1": coded}, label="sick")["proposals"]
    assert [own["entry"] for own in found] == ["s1:stage:1=I,2=II,3=III"]
