"""Rewards in kind: a model for each site, and reputations."""

import json
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from helpers import already_read, real_data, run_network, sites, stopped_after, table
from scipy.stats import norm, pearsonr
from sklearn.linear_model import Ridge

import fedmerit
from fedmerit.contrib.model_rewards import credibility as generator
from fedmerit.contrib.model_rewards import reputation as subjective_logic
from fedmerit.contrib.model_rewards.credibility import Credibility, Tabulate, trade
from fedmerit.data.encoding import encode
from fedmerit.federation.messages import Sums
from fedmerit.models.stored import StoredSchema
from fedmerit.payouts.settings import MODELS

QUICK = {"label": "outcome", "rounds": 4, "measure": "none", "skip_pooled": True}
SITES = already_read(sites())
CROWD = already_read(sites((200,) * 7))


def rewarded(results, field):
    return {site: found[field] for site, found in results["model_rewards"]["sites"].items()}


@pytest.mark.slow
@pytest.mark.parametrize("reward", MODELS)
def test_each_scheme_leaves_a_model_a_site_and_the_shared_one_alone(tmp_path, reward):
    options = QUICK | {"model": "linear", "measure": "loo", "utility": "accuracy"}
    stopped_after(4 + 1 + (reward != "sim"), SITES, **options, reward=reward, out=tmp_path)
    results = run_network(SITES, **options, reward=reward, out=tmp_path, resume=True)
    plain = run_network(SITES, **options, algorithm="fedavg")
    assert results["contributions"] == plain["contributions"]
    # Only the generator's noise is not repeatable.
    assert reward == "credibility" or results == run_network(SITES, **options, reward=reward)
    rows = table(500, 9)
    assert (
        fedmerit.predict(tmp_path, rows, site="c")["prediction"] == rows["outcome"]
    ).mean() > 0.7
    assert MODELS[reward].title in (tmp_path / "report.html").read_text() and fedmerit.verify(
        tmp_path
    )


@pytest.mark.parametrize(("reward", "setting"), [("rffl", "norm=9"), ("cffl", "norm=9,upload=1")])
def test_identical_sites_keep_equal_reputations_and_get_the_whole_update(reward, setting):
    rows, options = (
        table(60, 0),
        {"epochs": 1, "batch_size": 64, "rounds": 1, "utility": "loss", "model": "linear"},
    )
    options |= {
        "files": dict.fromkeys("abc", rows),
        "validation": rows,
        "accept": "identical-files",
    }
    results = run_network(**QUICK | options, reward=reward, set=setting, learning_rate=0.1)
    # A site keeps its own update, and adds the joint one; under CFFL, less its own third.
    expected = run_network(**QUICK | options, learning_rate={"rffl": 0.2, "cffl": 0.5 / 3}[reward])
    assert list(rewarded(results, "reputation").values()) == pytest.approx([1 / 3] * 3)
    assert rewarded(results, "utility")["a"] == pytest.approx(
        expected["model"]["utility"], abs=1e-6
    )
    assert results["model_rewards"]["fairness"] is None


def test_rffl_removes_cheats_and_no_honest_site():
    plant = {"a": "free-rider", "b": "sign-flip"}
    results = run_network(CROWD, **QUICK | {"rounds": 12}, reward="rffl", plant=plant)
    assert {site for site, when in rewarded(results, "removed").items() if when} == {"a", "b"}
    assert {flag["site"] for flag in results["flags"] if flag["kind"] == "removed"} == {"a", "b"}
    alone, final = (
        list(rewarded(results, field).values()) for field in ("utility_alone", "utility")
    )
    assert max(final[:2]) < 0.6 < 0.85 < min(final[2:])
    assert results["model_rewards"]["fairness"] == pytest.approx(pearsonr(alone[2:], final[2:])[0])


@pytest.mark.parametrize("reward", ["cffl", "hffl"])
def test_larger_sites_get_better_models(reward):
    options = QUICK | {"rounds": 10, "validation": table(3000, 9), "utility": "loss"}
    large, middle, small = rewarded(
        run_network(sites((900, 120, 20)), **options, reward=reward), "utility"
    ).values()
    assert large > middle > small


def test_hffl_with_one_level_is_fedavg():
    results = run_network(CROWD, **QUICK, reward="hffl", set="levels=1", utility="loss")
    assert list(rewarded(results, "utility").values()) == pytest.approx(
        [results["model"]["utility"]] * 7, abs=1e-6
    )


def test_sims_rewards_run_from_the_full_ridge_model_to_the_shapley_values(tmp_path):
    tables, options = (
        sites((300, 60, 20), "regression"),
        {"model": "linear", "validation": table(50, 9, "regression"), "min_count": 1},
    )
    run_network(tables, **QUICK | options, reward="sim", set="rho=0", out=tmp_path)
    rows = pl.concat(tables.values())
    numbers = rows.select("age", "dose").to_numpy()
    x = np.column_stack(
        [
            (numbers - numbers.mean(0)) / numbers.std(0),
            rows["ward"].to_dummies(),
            np.ones(len(rows)),
        ]
    )
    y = rows["outcome"].to_numpy()
    expected = Ridge(1, fit_intercept=False).fit(x, y - y.mean()).predict(x) + y.mean()
    assert fedmerit.predict(tmp_path, rows, site="c")["score"].to_numpy() == pytest.approx(
        expected, abs=0.01
    )
    results = run_network(tables, **QUICK | options, reward="sim", set="rho=0.3")
    values, gains = (
        np.array(list(rewarded(results, f).values()))
        for f in ("shapley_information", "information")
    )
    whole = np.linalg.slogdet(np.eye(6) + x.T @ x)[1] / 2
    assert values.sum() == pytest.approx(whole, rel=1e-4)
    assert (
        gains == pytest.approx(whole * (values / values.max()) ** 0.3, rel=1e-4)
        and gains[0] > gains[1] > gains[2]
    )


def test_trade_conserves_points_and_follows_credibility():
    random = np.random.default_rng(0)
    deltas, credibility = (
        random.normal(size=(4, 50)),
        random.random((4, 4)) * ~np.eye(4, dtype=bool),
    )
    credibility[:, 3] = 0
    _, points = trade(
        deltas, credibility / credibility.sum(axis=1, keepdims=True), np.full(4, 15), 5
    )
    assert points.sum() == 60 and 0 <= points[3] < 15 < points[:3].mean()


def test_credibility_excludes_a_site_with_opposite_labels():
    results = run_network(
        CROWD, **QUICK | {"rounds": 8}, reward="credibility", plant="a=label-noise:1"
    )
    assert [site for site, when in rewarded(results, "removed").items() if when] == ["a"]


def gaussian_delta(epsilon, multiplier):
    """The exact curve of Balle and Wang 2018."""
    half, scaled = 1 / (2 * multiplier), epsilon * multiplier
    return norm.cdf(half - scaled) - np.exp(epsilon) * norm.cdf(-half - scaled)


def test_the_generator_adds_the_noise_that_its_epsilon_needs_and_resembles_the_rows(tmp_path):
    run_network(SITES, **QUICK, out=tmp_path)
    schema = StoredSchema.model_validate_json((tmp_path / "schema.json").read_bytes()).table
    rows = encode(already_read({"a": table(20_000, 1)})["a"], schema)
    exact = generator.histograms(rows, schema)
    assert exact.sum() == 3 * len(rows)
    site = SimpleNamespace(learner=SimpleNamespace(schema=schema, rows=lambda side: rows))
    request = Tabulate(epsilon=0.5, delta=1e-6, shape=exact.shape, columns=3)
    sums = Sums(sums=request.sums(site))
    noise = np.array([request.add_noise(sums, site).sums - exact for _ in range(150)])
    multiplier = generator.noise_multiplier(0.5, 1e-6)
    assert gaussian_delta(0.5, multiplier) == pytest.approx(1e-6, rel=1e-3)
    assert noise.std() == pytest.approx(multiplier * 3**0.5, rel=0.06)
    sampled = generator.sample_rows(exact, schema, 20_000, np.random.default_rng(0))
    assert sampled.numbers.std(axis=0) == pytest.approx(rows.numbers.std(axis=0), abs=0.08)


def test_a_release_that_is_repeated_after_a_crash_is_counted(tmp_path, monkeypatch):
    opened = Credibility._open

    def crash(scheme):
        opened(scheme)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Credibility, "_open", crash)
        run_network(SITES, **QUICK, reward="credibility", out=tmp_path)
    run_network(SITES, **QUICK, reward="credibility", out=tmp_path, resume=True)
    spent = json.loads((tmp_path / "results.json").read_text())["model_rewards"]["generator"]
    assert spent["releases"] == 2
    assert gaussian_delta(
        spent["epsilon"], generator.noise_multiplier(1, 1e-6) / 2**0.5
    ) == pytest.approx(1e-6, rel=1e-3)


def test_opinions_add_up_and_fuse_as_the_article_says():
    verdicts = np.random.default_rng(0).integers(3, size=(3, 4, 5, 2))
    direct = subjective_logic.opinions(verdicts, 0.8)
    for found in (direct, subjective_logic.fuse(direct, subjective_logic.recommended(direct))):
        assert found.sum(axis=-1) == pytest.approx(1) and found.min() >= 0
    assert subjective_logic.fuse(direct, subjective_logic.VACUOUS) == pytest.approx(direct)
    assert subjective_logic.opinions(np.array([[3, 2]]), 0.8) == pytest.approx([0.4, 0.4, 0.2])
    assert subjective_logic.fuse(np.array([1.0, 0, 0]), np.array([0, 1.0, 0])) == pytest.approx(
        [0.5, 0.5, 0]
    )


def test_subjective_logic_distrusts_a_free_rider_and_a_poisoner():
    plant = {"a": "free-rider", "b": "label-noise:1"}
    results = run_network(CROWD, **QUICK, reward="subjective-logic", plant=plant, utility="loss")
    reputations = list(rewarded(results, "reputation").values())
    assert max(reputations[:2]) < 0.5 < min(reputations[2:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": "sim"}, "--model linear"),
        ({"reward": "rffl", "algorithm": "ditto"}, "rffl needs plain FedAvg"),
    ],
)
def test_unsuitable_studies_are_refused(options, message):
    with pytest.raises(fedmerit.InputError, match=message):
        run_network(SITES, **QUICK | options)


@pytest.mark.parametrize("reward", MODELS)
@pytest.mark.slow
def test_at_its_defaults_no_scheme_rewards_a_cheat_or_removes_an_honest_site(reward):
    plant = {"a": "free-rider", "b": "free-rider:random", "c": "sign-flip"}
    options = {"label": "outcome", "measure": "none", "skip_pooled": True, "model": "linear"}
    results = run_network(CROWD, **options, reward=reward, plant=plant)
    assert {site for site, when in rewarded(results, "removed").items() if when} == set(plant)
    final = list(rewarded(results, "utility").values())
    assert max(final[:3]) < 0.55 < 0.85 < min(final[3:])


@pytest.mark.parametrize("reward", ["rffl", "cffl", "credibility", "subjective-logic"])
@pytest.mark.slow
def test_no_stroke_country_is_removed_for_its_base_rate(reward):
    rows = pl.read_csv(real_data("stroke/twelve_countries.csv")).sample(4000, seed=0)
    options = {"site_column": "COUNTRY", "label": "DEAD_OR_DEPENDENT", "measure": "none"}
    options["skip_pooled"] = True
    assert not any(rewarded(run_network(rows, **options, reward=reward), "removed").values())
