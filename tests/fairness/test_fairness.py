"""The audit, against Fairlearn on the pooled rows and against published counts."""

import json

import numpy as np
import polars as pl
import pytest
from fairlearn import metrics
from helpers import already_read, command, people, real_data, run_network, write
from sklearn.metrics import precision_score
from sklearn.neighbors import NearestNeighbors

import fedmerit
from fedmerit.fairness import gaps
from fedmerit.fairness.queries import consistency

AUDIT = {"label": "hired", "prediction": "guess"}
PEOPLE = already_read({site: people(900, seed) for seed, site in enumerate("abc")})
QUICK = {"label": "hired", "sensitive": "sex", "rounds": 5, "skip_pooled": True}


def decided(rows, seed):
    table, random = people(rows, seed), np.random.default_rng([seed, 1])
    return table.with_columns(
        guess=np.where(table["skill"] + random.normal(size=rows) > 0.3, "yes", "no")
    )


def from_counts(**groups):
    """Each group is (label 0 refused, label 0 accepted, label 1 refused, label 1 accepted)."""
    rows = [
        (group, place // 2, place % 2)
        for group, counts in groups.items()
        for place, count in enumerate(counts)
        for _ in range(count)
    ]
    return pl.DataFrame(rows, ["sex", "hired", "guess"], orient="row")


def fairlearns(labels, decisions, groups):
    given = {"y_true": labels, "y_pred": decisions, "sensitive_features": groups}
    return {
        "statistical_parity": metrics.demographic_parity_difference(**given),
        "disparate_impact": metrics.demographic_parity_ratio(**given),
        "equal_opportunity": metrics.equal_opportunity_difference(**given),
        "equalized_odds": metrics.equalized_odds_difference(**given),
        "predictive_parity": metrics.MetricFrame(metrics=precision_score, **given).difference(),
    }


def kinds(found):
    return {note["kind"] for note in found["audit"]["notes"]}


@pytest.mark.parametrize(("seed", "favourable"), [(0, "yes"), (1, "no"), (2, "yes")])
def test_summed_counts_equal_fairlearn_on_the_pooled_rows(seed, favourable):
    rows, random = decided(1500, seed), np.random.default_rng(seed)
    place = random.integers(3, size=len(rows))
    place = np.where((place == 0) & (rows["sex"] == "f").to_numpy(), 3, place)
    tables = {f"s{index}": rows.filter(place == index) for index in range(4)}
    options = AUDIT | {"sensitive": "sex,town", "favourable": favourable}
    found, guarded = (fedmerit.audit(tables, **options, min_count=k) for k in (1, 5))
    found = found["fairness"]
    # The sites round their own tables, and their total is still exact.
    assert (
        guarded["audit"]["rounded_by_site"].keys() == tables.keys()
        and "rounded" not in guarded["audit"]
    )
    assert all(
        guarded["fairness"][n] | {"sites": 0} == own | {"sites": 0} for n, own in found.items()
    )
    assert list(found) == ["sex", "town", "sex & town"]
    for name, own in found.items():
        for part, ours in ((rows, own), (tables["s1"], own["sites"]["s1"])):
            labels, decisions = (
                (part[c] == favourable).to_numpy().astype(int) for c in ("hired", "guess")
            )
            expected = fairlearns(labels, decisions, part.select(name.split(" & ")).to_numpy())
            assert {key: ours[key] for key in expected} == pytest.approx(expected, abs=1e-9)
    assert found["sex"]["sites"]["s0"]["statistical_parity"] is None


@pytest.mark.parametrize("fair", [None, "statistical-parity"])
def test_a_runs_gaps_are_those_of_its_predictions(fair, tmp_path):
    held = people(1500, 9)
    results = run_network(PEOPLE, **QUICK, validation=held, fair=fair, drop="sex", out=tmp_path)
    decisions = (fedmerit.predict(tmp_path, held.drop("sex"))["prediction"] == "yes").to_numpy()
    expected = fairlearns((held["hired"] == "yes").to_numpy(), decisions, held["sex"].to_numpy())
    assert {key: results["fairness"]["sex"][key] for key in expected} == pytest.approx(
        expected, abs=1e-9
    )
    assert "sex" not in results["columns"] and results["audit"]["inputs"] == []


def test_compas_gives_the_published_counts():
    rows = pl.read_csv(real_data("compas/compas-two-years-reduced.csv"))
    found = fedmerit.audit(
        rows, site_column="age_cat", label="two_year_recid", prediction="score_text",
        predicted="Medium,High", sensitive="race",
    )["fairness"]["race"]["groups"]  # fmt: skip
    counts = [found[group]["counts"] for group in ("caucasian", "african american")]
    assert [own["false_positive_rate"] for own in counts] == [[349, 1488], [805, 1795]]
    assert [own["true_positive_rate"] for own in counts] == [[966 - 461, 966], [1901 - 532, 1901]]
    assert found["native american"]["small"] and not found["hispanic"]["small"]


def test_every_site_looks_fair_while_the_federation_is_not():
    tables = {
        "rich": from_counts(m=(180, 0, 0, 720), f=(20, 0, 0, 80)),
        "poor": from_counts(m=(80, 0, 0, 20), f=(720, 0, 0, 180)),
    }
    found = fedmerit.audit(tables, **AUDIT, sensitive="sex")
    own = found["fairness"]["sex"]
    assert [site["statistical_parity"] for site in own["sites"].values()] == [0, 0]
    assert own["statistical_parity"] == pytest.approx(0.48)
    (note,) = found["audit"]["notes"]
    assert "no site looks unfair" in note["detail"] and "0.480, against 'f'" in note["detail"]


def test_opposite_gaps_are_reported_and_agreeing_ones_are_not():
    one, other = (300, 0, 0, 100), (100, 0, 0, 300)
    leaning, opposite = from_counts(f=one, m=other), from_counts(f=other, m=one)
    for tables, expected in (
        ([leaning, opposite], {"unfair-locally"}),
        ([leaning, leaning], set()),
        ([leaning, leaning, opposite], {"reversed"}),
    ):
        assert kinds(fedmerit.audit(tables, **AUDIT, sensitive="sex")) == expected


def test_undefined_rates_are_never_a_gap_of_zero_and_small_groups_are_marked():
    rows = from_counts(m=(50, 10, 10, 30), f=(12, 0, 0, 0), **{"": (5, 5, 5, 5)})
    found = fedmerit.audit([rows], **AUDIT, sensitive="sex")
    own = found["fairness"]["sex"]
    assert [own[name] for name in gaps.RATES_OF] == [0.4, None, None, None]
    assert own["groups"]["f"]["true_positive_rate"] is None and own["groups"]["f"]["small"]
    assert own["groups"]["(missing)"]["rows"] == 20 and not own["groups"]["(missing)"]["compared"]
    assert kinds(found) == {"undefined", "small", "missing"}
    unlabelled = fedmerit.audit(
        [from_counts(m=(5, 5, 5, 5), f=(9, 1, 9, 1))],
        prediction="guess",
        sensitive="sex",
        min_count=1,
    )
    assert [unlabelled["fairness"]["sex"][name] for name in gaps.RATES_OF] == [
        0.4,
        None,
        None,
        None,
    ]


@pytest.mark.parametrize("rates", [(0.3, 0.3), (0.1, 0.4), (0.2, 0.2, 0.25, 0.5), (0.3,) * 5])
def test_intervals_cover_the_true_gap_without_being_vacuous(rates):
    random, rows = np.random.default_rng(0), np.array([60, 200, 400, 90, 150][: len(rates)])
    found = []
    for hits in random.binomial(rows, rates, (500, len(rates))):
        counts = np.stack([np.column_stack([rows - hits, hits]), np.zeros((len(rows), 2))], axis=1)
        found.append(
            [gaps.gap_interval(counts, "statistical_parity"), gaps.impact_interval(counts)]
        )
    low, high = np.transpose(found)
    truth = np.array([[np.ptp(rates)], [min(rates) / max(rates)]])
    assert (((low <= truth) & (truth <= high)).mean(axis=1) > 0.93).all()
    assert (high - low)[0].mean() < 3 / rows.min() ** 0.5


def test_one_row_proves_no_disparate_impact_and_hides_no_note():
    counts = np.array([[[500, 500], [0, 0]], [[0, 1], [0, 0]]])
    assert gaps.impact_interval(counts)[1] == 1
    assert gaps.impact_interval(np.array([[[500, 500], [0, 0]], [[400, 0], [0, 0]]]))[1] < 0.05
    one, other = (300, 0, 0, 100), (100, 0, 0, 300)
    tables = [from_counts(f=one, m=other, x=(0, 0, 0, 5)), from_counts(f=other, m=one)]
    assert "unfair-locally" in kinds(fedmerit.audit(tables, **AUDIT, sensitive="sex"))


def test_selection_rates_count_rows_whose_outcome_is_unknown():
    rows = from_counts(f=(60, 10, 10, 20), m=(20, 30, 10, 40))
    rows = rows.with_columns(pl.when(guess=1).then("hired"))
    found = fedmerit.audit([rows], **AUDIT, sensitive="sex", favourable=1)["fairness"]["sex"]
    assert found["statistical_parity"] == pytest.approx(0.4)
    assert found["predictive_parity"] == pytest.approx(2 / 3 - 4 / 7)


def test_an_audit_does_not_guess_what_sites_or_scores_mean():
    words, digits = (
        from_counts(yes=(9, 1, 9, 1), no=(1, 9, 1, 9)),
        from_counts(**{"1": (1, 9, 1, 9), "0": (9, 1, 9, 1)}),
    )
    assert (
        fedmerit.audit([words, digits], **AUDIT, sensitive="sex")["fairness"]["sex"][
            "statistical_parity"
        ]
        == 0
    )
    found = fedmerit.audit(
        [words, from_counts(f=(9, 0, 9, 0), m=(9, 0, 9, 0))], **AUDIT, sensitive="sex"
    )
    assert [warning["kind"] for warning in found["warnings"]] == ["group-spelling", "one-decision"]
    named = [words.with_columns(pl.col("hired").replace_strict({1: "approved", 0: "denied"}))]
    with pytest.raises(fedmerit.InputError, match="--positive"):
        fedmerit.audit(named, **AUDIT, sensitive="sex", predicted=1)
    found = fedmerit.audit(
        named, **AUDIT, sensitive="sex", predicted=1, positive="approved", min_count=1
    )
    assert found["fairness"]["sex"]["groups"]["no"]["selection_rate"] == 0.9


def test_newcombes_published_interval():
    low, high = gaps.differences(np.array([56, 48]), np.array([70, 80]), 1.96)
    assert (low[0, 1], high[0, 1]) == pytest.approx((0.0524, 0.3339), abs=1e-4)


def test_consistency_is_that_of_scikit_learns_neighbours():
    random = np.random.default_rng(0)
    numbers, codes = random.normal(size=(300, 2)), random.integers(3, size=(300, 1))
    decisions = numbers[:, 0] + random.normal(size=300) > 0
    near = (
        NearestNeighbors(n_neighbors=5)
        .fit(np.hstack([numbers, np.eye(3)[codes[:, 0]]]))
        .kneighbors()[1]
    )
    assert consistency(numbers, codes, decisions)[0] == pytest.approx(
        (decisions[near] == decisions[:, None]).mean()
    )


def test_bands_chosen_groups_and_a_threshold():
    rows = decided(600, 0)
    found = fedmerit.audit(
        [rows],
        prediction="skill",
        threshold=0.5,
        sensitive=["age:30:50", "town"],
        groups="North,south",
    )["fairness"]
    middle = rows.filter(pl.col("age").is_between(30, 49))
    assert (
        found["age"]["groups"]["30 to under 50"]["selection_rate"]
        == (middle["skill"] >= 0.5).mean()
    )
    north, south = ((rows.filter(town=town)["skill"] >= 0.5).mean() for town in ("north", "south"))
    assert found["town"]["statistical_parity"] == pytest.approx(abs(north - south))


def test_the_biased_site_moves_the_gap_and_the_sensitive_input_carries_it():
    tables = {"a": people(2000, 0, 0), "b": people(2000, 1, 0), "biased": people(2000, 2, 4)}
    tables["a"] = tables["a"].with_columns(pl.when(pl.col("age") > 25).then("age"))
    options = QUICK | {"validation": people(4000, 3, 0), "harmful": "keep"}
    found = run_network(tables, **options, stage_impact=True)["fairness"]["sex"]
    shapley, loo = (
        found["contributions"][name]["statistical_parity"] for name in ("shapley", "loo")
    )
    assert sum(shapley.values()) == pytest.approx(found["statistical_parity"])
    assert shapley["biased"] > 0.1 > 0 > shapley["a"] and loo["biased"] > 0.1
    stages = {stage: impact["statistical_parity"] for stage, impact in found["stages"].items()}
    assert list(stages) == [
        "gap-filling", "scaling", "sensitive-inputs", "encoding", "sampling", "feature-selection",
    ]  # fmt: skip
    blind = run_network(tables, **options, drop="sex", measure="none")["fairness"]["sex"]
    removed = found["statistical_parity"] - blind["statistical_parity"]
    assert stages["sensitive-inputs"] == pytest.approx(removed, abs=0.02)
    assert stages["sensitive-inputs"] > 0.1 > abs(stages["gap-filling"]) > 0


@pytest.mark.parametrize("way", [{"topology": "ring"}, {"algorithm": "ditto"}, {"reward": "rffl"}])
def test_each_site_is_audited_with_its_own_model(way):
    results = run_network(PEOPLE, **QUICK, **way, utility="accuracy", measure="none")
    groups = results["fairness"]["sex"]["groups"].values()
    right = sum(
        g["counts"]["true_positive_rate"][0] + np.diff(g["counts"]["false_positive_rate"])[0]
        for g in groups
    )
    assert right == round(
        sum(s["utility"] * s["rows_validation"] for s in results["sites"].values())
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sensitive": "sexx"}, "No site has the column 'sexx'"),
        ({"sensitive": "hired"}, "it is the label"),
        ({"sensitive": "age"}, "Cut it into bands"),
        ({"sensitive": "age:50:30"}, "rising numbers"),
        ({"sensitive": None, "fair": "equalized-odds"}, "--fair needs --sensitive"),
        ({"groups": "f"}, "fewer than two groups"),
        ({"groups": "x,f"}, "no group 'x'"),
        ({"favourable": "maybe"}, "no class 'maybe'"),
        ({"label": "town", "fair": "statistical-parity"}, "needs two classes"),
        ({"tolerance": float("nan")}, "--tolerance"),
        ({"mitigation": "hardt"}, "--mitigation needs --fair"),
        ({"fair": "statistical-parity", "mitigation": "fedfair"}, "is for equal-opportunity"),
        ({"fair": "statistical-parity", "algorithm": "ditto"}, "one shared model"),
        ({"fair": "statistical-parity", "algorithm": "afl"}, "--mitigation hardt"),
        ({"fair": "equal-opportunity", "holdout": 0.98}, "30 training rows"),
        ({"validation": people(50, 0).drop("sex"), "drop": "sex"}, "lacks the sensitive column"),
    ],
)
def test_a_run_is_refused_before_training(options, message, tmp_path):
    with pytest.raises(fedmerit.InputError, match=message):
        run_network(PEOPLE, **QUICK | options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prediction": None}, "--prediction"),
        ({"prediction": "town"}, "Site 'a'.*line \\d+, column 'town'.*--predicted"),
        ({"prediction": "town", "predicted": "nort"}, "No site has 'nort'"),
        ({"prediction": "town", "threshold": 1}, "is not a number"),
        ({"prediction": "hired", "fair": "equalized-odds"}, "trains nothing"),
    ],
)
def test_an_audit_names_what_is_wrong(options, message):
    with pytest.raises(fedmerit.InputError, match=message):
        fedmerit.audit(PEOPLE, label="hired", sensitive="sex", **options)


def test_the_audit_command_reads_a_study_and_keeps_names_as_text(tmp_path):
    rows = decided(400, 0).with_columns(pl.col("sex").replace("f", "<b>f"))
    write(tmp_path, {"a": rows[:200], "b": rows[200:]})
    (tmp_path / "audit.toml").write_text(
        'files = ["a.csv", "b.csv"]\nlabel = "hired"\nprediction = "guess"'
    )
    output = command(
        "audit", tmp_path / "audit.toml", "--sensitive", "sex", "--out", tmp_path / "out"
    )
    stored = json.loads((tmp_path / "out" / "results.json").read_text())
    assert f"{stored['fairness']['sex']['equalized_odds']:.3f}" in output
    page = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;b&gt;f" in page and "<b>f" not in page and "favourable outcome is &#39;yes" in page
