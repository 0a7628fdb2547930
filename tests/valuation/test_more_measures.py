"""Each remaining measure in its limiting case, and at its job."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from helpers import already_read, run_network, sites, table, values
from models.test_pytorch import zero_linear
from sklearn.linear_model import LinearRegression

import fedmerit
from fedmerit.contrib import measures as less_used
from fedmerit.runs.commands.train import run_study
from fedmerit.runs.inputs import gather
from fedmerit.runs.loop import ProgressListener
from fedmerit.runs.report import wording
from fedmerit.valuation.measures import HORIZONTAL_MEASURES as MEASURES
from fedmerit.valuation.values import reduce_rounds

SITES = already_read(sites())
QUICK = {"label": "outcome", "rounds": 4, "skip_pooled": True}


def run(tables=None, **options):
    return run_network(tables or SITES, **QUICK | options)


def array(results, measure):
    return np.array(list(values(results, measure).values()))


@pytest.fixture(scope="module")
def everything():
    return run(measure=list(MEASURES))


@pytest.mark.slow
def test_every_measure_resumes_verifies_is_reported_and_leaves_training_alone(tmp_path):
    class Interrupt(ProgressListener):
        def round_done(self, record):
            if (record.repeat, record.number) == (1, 2):
                raise KeyboardInterrupt

    options = {
        **QUICK,
        "model": "mlp",
        "measure": list(MEASURES),
        "repeats": 2,
        "participation": 0.6,
    }
    with pytest.raises(KeyboardInterrupt):
        run_study(gather(sites(), {**options, "out": tmp_path}), Interrupt())
    resumed = run(**options, out=tmp_path, resume=True)
    assert dict(resumed) == dict(run(**options))
    assert resumed["model"] == run(measure="none", participation=0.6)["model"]
    assert fedmerit.verify(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert all(f"<code>{name}</code>" in page for name in MEASURES)
    assert "self-reported: a site can claim any value" in page


def test_counts_and_individual_utilities(everything):
    assert values(everything, "volume") == {"a": 140, "b": 105, "c": 70}
    assert array(everything, "rounds").tolist() == [4 * 140, 4 * 105, 4 * 70]
    rows = everything.sites["rows_validation"].to_numpy()
    by_viewer = np.array([list(row.values()) for row in everything["peers"]["individual"].values()])
    assert by_viewer.diagonal() == pytest.approx(everything.sites["utility_alone"].to_numpy())
    assert array(everything, "individual") == pytest.approx(
        np.average(by_viewer, axis=0, weights=rows)
    )
    history = everything["history"]["contributions"]
    assert [line[0] for line in history["individual-round"].values()] == [
        line[0] for line in history["individual"].values()
    ]


def test_normalised_and_discounted_forms(everything):
    assert values(everything, "loo-normalised") == pytest.approx(values(everything, "loo", "share"))
    assert values(everything, "shapley-federated") == values(everything, "shapley-round")
    lines = np.array(
        list(everything["history"]["contributions"]["shapley-federated-normalised"].values())
    )
    assert np.linalg.norm(lines, axis=0) == pytest.approx(1)
    assert array(everything, "song-multi-round").sum() == pytest.approx(
        sum(0.8**t for t in range(1, 5))
    )
    history = reduce_rounds(
        "share", np.array([[0.02, -0.03], [-0.01, -0.02]]), np.ones((2, 2), bool)
    )[0]
    assert history.tolist() == [[1, 0], [0, 0]]


def test_songs_one_round_method_starts_as_retraining_and_shares_out_the_whole_gain(everything):
    history = everything["history"]["contributions"]
    song, retrained = (
        np.array(list(history[name].values())) for name in ("song-one-round", "shapley")
    )
    assert song[:, 0] == pytest.approx(retrained[:, 0], abs=1e-3)
    assert song[:, -1].sum() == pytest.approx(everything["model"]["utility"] - 0.5)


def test_measures_of_quality_put_a_site_with_opposite_labels_last():
    blind = {"volume", "variety", "rounds", "self-reported", "song-multi-round"}
    measures = [name for name in MEASURES if name not in blind]
    results = run(
        sites((300,) * 4),
        measure=measures,
        plant="c=label-noise:0.9",
        validation=table(500, 9),
        rounds=8,
    )
    assert {name: int(array(results, name).argmin()) for name in measures} == dict.fromkeys(
        measures, 2
    )


def test_variety_falls_with_a_narrow_site_and_self_report_believes_a_free_rider():
    tables = sites((300,) * 3)
    tables["b"] = tables["b"].filter(pl.col("age") < 45, ward="icu")
    results = run(tables, measure="variety,self-reported", plant="c=free-rider")
    by_row = array(results, "variety") / results.sites["rows_train"].to_numpy()
    assert by_row[1] < 0.7 < by_row[0] <= 1
    assert values(results, "self-reported")["c"] == 1 > values(results, "self-reported")["a"] > 0


def round_of(deltas, shares=None, number=1, **fields):
    updates = SimpleNamespace(deltas=deltas, shares=shares, number=number)
    return SimpleNamespace(updates=updates, trained=deltas, by_site=np.asarray, seed=0, **fields)


def fedcm(deltas, layers):
    return less_used.fedcm(round_of(deltas, layers=layers))


def test_similarities_by_hand():
    deltas, attended = np.array([[1.0, 0], [0, 1], [0, 0]]), np.ones((1, 3), bool)
    cosines = less_used.cosine(round_of(deltas, np.array([0.6, 0.3, 0.1])))
    assert cosines == pytest.approx([2 / 5**0.5, 1 / 5**0.5, 0])
    assert reduce_rounds("angle", np.array([[1.0, 0, np.pi]]), attended)[1] == pytest.approx(
        [5 * (1 - np.exp(-1)), 5, 0], abs=1e-3
    )
    assert fedcm(np.ones((2, 3)), [1, 2]) == pytest.approx([0.5, 0.5])
    parts = np.array([[1.0, -2], [2, -1], [0, 0], [-1, 1]])
    *honest, idle, opposed = shares = fedcm(parts, [2])
    assert min(honest) > idle == 0 > opposed and shares.sum() == pytest.approx(1)
    assert fedcm(-parts, [2]) == pytest.approx(shares)
    near, far = fedcm(np.array([[1.0], [3.0]]), [1])
    assert far > near
    assert reduce_rounds("decay", np.ones((3, 1)), np.ones((3, 1), bool))[1] == pytest.approx(
        1 + 0.7 + 0.49
    )


def test_the_learned_estimator_starts_indifferent_and_drops_a_sign_flipper():
    random, state = np.random.default_rng(0), {}
    for number in range(1, 31):
        honest = random.normal(size=50)
        deltas = np.array([1, 1, -1, 1])[:, None] * honest + random.normal(0, 0.3, (4, 50))

        def utilities(chosen, gains=deltas @ honest):
            return chosen @ gains / chosen.sum(axis=1).clip(1)

        view = round_of(deltas, np.full(4, 0.25), number, state=state, utilities=utilities)
        chances = less_used.learned_value(view)
        assert number > 1 or (chances == 0.5).all()
    assert chances[2] < 0.2 < 0.6 < np.delete(chances, 2).min()


@pytest.mark.parametrize("model", ["linear", zero_linear])
def test_influence_is_the_derivative_of_down_weighting_a_site(model):
    tables = {site: frame.drop("ward") for site, frame in sites(task="regression").items()}
    tables["b"], held = (
        tables["b"].with_columns(pl.col("outcome") + 3 * pl.col("dose")),
        table(300, 9, "regression").drop("ward"),
    )
    options = {"rounds": 40, "epochs": 1, "batch_size": 1000, "learning_rate": 0.3}
    results = run(tables, model=model, measure="influence", validation=held, **options)
    pooled = pl.concat(frame.with_columns(site=pl.lit(site)) for site, frame in tables.items())

    def loss(site, removed):
        weights = 1 - removed * (pooled["site"] == site).to_numpy()
        fit = LinearRegression().fit(pooled["age", "dose"].to_numpy(), pooled["outcome"], weights)
        errors = fit.predict(held["age", "dose"].to_numpy()) - held["outcome"].to_numpy()
        return np.mean(errors**2) / pooled["outcome"].var(ddof=0)

    slopes = {site: (loss(site, 1e-4) - loss(site, -1e-4)) / 2e-4 for site in tables}
    assert values(results, "influence") == pytest.approx(slopes, rel=0.02)


@pytest.mark.parametrize(
    ("task", "options", "tolerance"),
    [("regression", {"model": "linear"}, 1e-5), ("binary", {"utility": "loss"}, 2e-3)],
)
def test_the_gradient_path_matches_exact_additive_values(task, options, tolerance):
    tables, options = sites(task=task), {"measure": "shapley-additive", **options}
    path = run(tables, estimator="gradient-path", **options)
    assert array(path, "shapley-additive") == pytest.approx(
        array(run(tables, **options), "shapley-additive"), abs=tolerance
    )
    assert (
        run(tables, evaluations=2, **options)["estimators"]["shapley-additive"]["name"]
        == "gradient-path"
    )


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["regression", "permutation", "group-testing", "gtg"])
def test_each_estimator_runs_says_so_and_lands_near_the_exact_values(estimator):
    tables, options = (
        already_read(sites((200, 150, 100, 80, 60, 50))),
        {"measure": "shapley-additive", "utility": "loss"},
    )
    budget = {"regression": 45, "gtg": None}.get(estimator, 3000)
    found, truth = (
        run(tables, estimator=estimator, evaluations=budget, **options),
        run(tables, **options),
    )
    assert found["estimators"]["shapley-additive"]["name"] == estimator
    assert array(found, "shapley-additive") == pytest.approx(
        array(truth, "shapley-additive"), abs=0.008
    )
    assert ("coalition sampling" in found["estimators"]["shapley-additive"]["interval_covers"]) == (
        estimator != "gtg"
    )


def test_splitting_pays_unless_the_owner_is_valued_as_one():
    whole, options = sites((400,) * 3), {"validation": table(600, 9), "rounds": 15}
    split = {"a1": whole["a"][:200], "a2": whole["a"][200:], "b": whole["b"], "c": whole["c"]}
    before, apart = (
        values(run(whole, **options), field="share"),
        values(run(split, **options), field="share"),
    )
    joined = run(split, owner={"a1": "a", "a2": "a"}, measure="shapley,shapley-round", **options)
    assert apart["a1"] + apart["a2"] > before["a"] + 0.1
    # Two halves take fewer steps than the whole, so the owner may lose a little.
    assert before["a"] - 0.05 < joined["owners"]["a"]["share"] < before["a"] + 0.01
    assert joined["estimators"]["shapley-round"]["evaluations"] == 7
    assert sum(values(joined, "shapley-round").values()) == pytest.approx(
        joined["model"]["utility"] - 0.5
    )


def test_a_mean_covers_the_rounds_attended_and_gtg_keeps_its_budget():
    assert reduce_rounds(
        "mean", np.array([[0.5, 0], [0.7, 0.9]]), np.array([[1, 0], [1, 1]], bool)
    )[1] == pytest.approx([0.6, 0.9])
    results = run(
        sites((40,) * 9), measure="shapley-round", estimator="gtg", evaluations=65, rounds=1
    )
    assert 40 < results["estimators"]["shapley-round"]["evaluations"] <= 65


@pytest.mark.parametrize("measure", ["variety", "rounds"])
def test_variety_and_rounds_follow_the_volume(measure):
    shares = values(run(sites((1520, 380, 100)), measure=measure), measure, "share")
    assert list(shares.values()) == pytest.approx([0.76, 0.19, 0.05], abs=0.01)


def test_noise_is_planted_in_categories_or_in_one_named_column():
    tables = already_read(sites((1500, 300)))

    def alone(fault):
        results = run(tables, measure="none", plant=f"a={fault}", rounds=10)
        return results["sites"]["a"]["utility_alone"]

    clean = alone("category-noise:0")
    assert alone("category-noise:1") == alone("category-noise:1:Ward") < clean - 0.015
    assert alone("feature-noise:9") < alone("feature-noise:9:dose") - 0.1 < clean - 0.13
    plant = {"settings": {"plant": ["a=category-noise:0.3:ward", "b=feature-noise:2"]}}
    assert list(wording.planted(plant)) == [
        "30% of the categories in 'ward' at 'a' were swapped between rows on purpose.",
        "Noise of 2 standard deviations was added to the numbers at 'b'.",
    ]
    with pytest.raises(fedmerit.InputError, match="no column of numbers called 'ward'"):
        alone("feature-noise:1:ward")
