"""Each algorithm at its limits, and on data where it should matter."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
from helpers import already_read, run_network, sites, stopped_after, values

import fedmerit
from fedmerit.core.registry import load
from fedmerit.models.sgd.strategies import ClientUpdates
from fedmerit.models.training.algorithms import ALGORITHMS

SITES = already_read(sites())
QUICK = {"label": "outcome", "rounds": 4, "measure": "none", "utility": "loss", "skip_pooled": True}
PERSONAL = [name for name, entry in ALGORITHMS.items() if entry.personal]


def scores(algorithm="fedavg", tables=SITES, field="utility", **options):
    results = run_network(tables, **QUICK | options, algorithm=algorithm)
    return [found[field] for found in results["sites"].values()]


def close(expected):
    return pytest.approx(expected, abs=2e-6)


def bare(name, size, **settings):
    defaults = {
        key: found.default
        for key, found in ALGORITHMS[name].settings.items()
        if found.default is not None
    }
    return load(ALGORITHMS[name].code)(defaults | settings, 10, np.zeros(size), np.ones(size, bool))


def returns(start, models, places=None, losses=None, members=None, rate=0.1):
    count = len(models)
    return ClientUpdates(
        1, rate, np.arange(count) if places is None else places, np.tile(start, (count, 1, 1)),
        models[:, None], None, losses, np.ones(count), np.ones(members or count),
    )  # fmt: skip


ONE_STEP = {"epochs": 1, "batch_size": 256}
EQUAL = {"weighting": "equal"}
# By default a personal model takes longer steps than the shared one.
OWN_RATE = {"learning_rate": 0.1}


@pytest.mark.parametrize(
    ("algorithm", "setting", "common", "reference"),
    [
        ("fedprox", "mu=0", {}, {}),
        ("fedprox", "mu=2", ONE_STEP, {}),
        ("scaffold", (), {"rounds": 1} | EQUAL, {}),
        ("qfedavg", "q=0", {}, {}),
        ("afl", "ascent=0,burn-in=1", ONE_STEP, EQUAL),
        ("trimmed-mean", "trim=0", {}, EQUAL),
        ("fedper", "layers=0", OWN_RATE, {}),
        ("apfl", "alpha=0,adaptive=0", {}, {}),
    ],
)
def test_limits_that_are_fedavg(algorithm, setting, common, reference):
    expected = scores(**common, **reference)
    assert scores(algorithm, set=setting, **common) == close(expected)
    assert scores(algorithm) != close(scores())


@pytest.mark.parametrize(
    ("algorithm", "setting"),
    [
        ("fedper", "layers=3"),
        ("apfl", "alpha=1,adaptive=0"),
        ("ditto", "lambda=0"),
        ("fedamp", "attention=0,mu=0"),
    ],
)
def test_limits_that_are_training_alone(algorithm, setting):
    alone = scores(field="utility_alone", **OWN_RATE)
    assert scores(algorithm, set=setting, **OWN_RATE) == close(alone)


def test_dittos_shared_model_is_fedavgs_whatever_lambda(tmp_path):
    def shared(name, **options):
        run_network(SITES, **QUICK, out=tmp_path / name, **options)
        return safetensors.numpy.load_file(tmp_path / name / "model.safetensors")["layer.0.weight"]

    assert shared("ditto", algorithm="ditto", set="lambda=2") == close(
        shared("plain", algorithm="fedavg")
    )


def test_scaffolds_control_is_the_mean_of_the_sites_even_when_some_are_absent():
    algorithm, random = bare("scaffold", 3), np.random.default_rng(0)
    memory = algorithm.start(np.zeros(3, np.float32), 4)
    for _ in range(5):
        places, start, before = np.sort(random.permutation(4)[:2]), memory["models"], memory
        models = random.normal(size=(2, 3))
        memory = memory | algorithm.aggregate(memory, returns(start, models, places, members=4))
        change = -before["control"] + (start - models) / 0.1
        assert memory["own.controls"][places] == pytest.approx(
            before["own.controls"][places] + change, abs=1e-4
        )
        assert memory["control"] == pytest.approx(
            before["control"] + change.sum(axis=0) / 4, abs=1e-4
        )


def test_qfedavg_follows_the_articles_formula_and_survives_zero_losses():
    start, models, losses = (
        np.zeros(3),
        np.random.default_rng(0).normal(size=(4, 3)) / 9,
        np.array([0.2, 0.5, 1, 2]),
    )
    gradients = 10 * (start - models)
    curvatures = 5 * losses**4 * np.square(gradients).sum(axis=1) + 10 * losses**5
    found = bare("qfedavg", 3, q=5).aggregate(
        {"models": start}, returns(start, models, losses=losses)
    )
    assert found["models"] == pytest.approx(-(losses**5) @ gradients / curvatures.sum())
    for q in (0, 0.5, 5, 100):
        for moved in (models, 0 * models):
            found = bare("qfedavg", 3, q=q).aggregate(
                {"models": start}, returns(start, moved, losses=np.zeros(4))
            )
            assert np.isfinite(found["models"]).all()


def test_fedadam_takes_pytorchs_adam_steps_at_a_falling_rate():
    torch = pytest.importorskip("torch")
    algorithm, theirs = bare("fedadam", 3), torch.zeros(3, requires_grad=True)
    memory = algorithm.start(np.zeros(3, np.float32), 1)
    adam = torch.optim.Adam([theirs], 0.05, (0.9, 0.99), 0.001)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 10, 0.005)
    for number, update in enumerate(np.random.default_rng(0).normal(size=(10, 3)), start=1):
        done = returns(memory["models"], (memory["models"] + update)[None])
        memory |= algorithm.aggregate(memory, replace(done, number=number))
        theirs.grad = -torch.tensor(update).float()
        adam.step()
        schedule.step()
    assert memory["models"] == close(theirs.detach().numpy())


def test_apfl_takes_the_articles_step():
    algorithm, (w, v, gradient) = bare("apfl", 3), np.random.default_rng(1).normal(size=(3, 3))
    memory = {"models": w, "own.local": v[None], "own.alphas": np.array([0.4])}
    ((_, job),) = algorithm.jobs(memory, np.array([0]))
    assert job.start == close(0.4 * v + 0.6 * w)
    starts, ends = (
        np.array([[w, job.start]]),
        np.array([[w, job.start - job.rate_scale * 0.1 * gradient]]),
    )
    found = algorithm.aggregate(
        memory,
        ClientUpdates(1, 0.1, np.array([0]), starts, ends, None, None, np.ones(1), np.ones(1)),
    )
    assert found["own.local"][0] == close(v - 0.1 * 0.4 * gradient)
    assert found["own.alphas"][0] == close(0.4 - 0.1 * (v - w) @ gradient)


def test_attention_rows_sum_to_one_and_have_the_articles_limits():
    models = np.random.default_rng(0).normal(size=(5, 4))
    for name in ("fedamp", "heur-fedamp"):
        for stack in (models, np.tile(models[0], (5, 1))):
            weights = bare(name, 4).mixing(stack)
            assert weights.sum(axis=1) == close(1) and weights.min() >= 0
    assert bare("heur-fedamp", 4, sigma=0, keep=0.2).mixing(models) == close(0.2)
    expected = 0.1 * np.exp(-np.square(models[0] - models[1]).sum() / 3)
    assert bare("fedamp", 4, sigma=3, attention=0.1).mixing(models)[0, 1] == close(expected)
    cosines = (
        models[1:] @ models[0] / np.linalg.norm(models[1:], axis=1) / np.linalg.norm(models[0])
    )
    shares = np.exp(2 * cosines) / np.exp(2 * cosines).sum()
    assert bare("heur-fedamp", 4, sigma=2, keep=0.5).mixing(models)[0, 1:] == close(shares / 2)


@pytest.mark.slow
def test_fedprox_and_scaffold_remove_drift_on_a_quadratic_problem(tmp_path):
    random, tables = np.random.default_rng(0), {}
    for site, (scale, slope) in {"a": (1.4, 3), "b": (0.3, -3)}.items():
        x = random.normal(0, scale, 64)
        tables[site] = pl.DataFrame({"x": x, "y": slope * x})
    rows = pl.concat(tables.values())
    optimum = np.polyval(np.polyfit(rows["x"], rows["y"], 1), rows["x"].to_numpy())

    def distance(algorithm, **options):
        fedmerit.run(
            tables, label="y", model="linear", validation=rows, algorithm=algorithm, out=tmp_path / algorithm,
            rounds=40, epochs=20, batch_size=64, learning_rate=0.05,
            measure="none", skip_pooled=True, **options,
        )  # fmt: skip
        return np.abs(
            fedmerit.predict(tmp_path / algorithm, rows)["score"].to_numpy() - optimum
        ).max()

    drift = distance("fedavg")
    assert (
        drift > 1
        and distance("fedprox", set="mu=10") < drift / 2
        and distance("scaffold") < drift / 1000
    )


def ruled(rules, sizes, seed=0):
    random, tables = np.random.default_rng(seed), {}
    for place, (rule, size) in enumerate(zip(rules, sizes, strict=True)):
        x = random.normal(size=(size, len(rule)))
        labels = x @ rule + 0.5 * random.logistic(size=size) > 0
        tables[f"s{place:02}"] = pl.DataFrame(x).with_columns(outcome=labels)
    return already_read(tables)


def test_a_larger_q_and_afl_lower_the_worst_sites_loss():
    tables = ruled(np.array([[2, 0], [2, 0], [0, 2.0]]), [600, 600, 300])
    options = {"tables": tables, "rounds": 30, "model": "linear"}
    plain, mild, strong = (min(scores("qfedavg", set={"q": q}, **options)) for q in (0, 1, 5))
    assert plain + 0.05 < mild < strong - 0.05
    assert min(scores("afl", **options)) > plain + 0.2


@pytest.fixture(scope="module")
def clusters():
    shared, own = np.linalg.qr(np.random.default_rng(0).normal(size=(20, 2)))[0].T
    tables = ruled([1.5 * shared + 1.5 * side * own for side in (1, -1) * 6], [240] * 12)
    options = {"tables": tables, "holdout": 0.8, "utility": "auroc"}
    return options, np.mean(scores(**options)), np.mean(scores(**options, field="utility_alone"))


@pytest.mark.parametrize("algorithm", PERSONAL)
@pytest.mark.slow
def test_personal_models_beat_fedavg_and_training_alone_on_small_sites_with_two_rules(
    clusters, algorithm
):
    options, fedavg, alone = clusters
    assert np.mean(scores(algorithm, **options)) > max(fedavg, alone) + 0.005


@pytest.mark.parametrize("algorithm", ["median", "trimmed-mean"])
def test_robust_aggregates_withstand_a_large_site_that_flips_its_updates(algorithm):
    options = {
        "tables": sites((150, 150, 150, 150, 600)),
        "plant": "e=sign-flip",
        "utility": "auroc",
        "rounds": 10,
    }
    assert np.mean(scores(**options)) < 0.6 < 0.85 < np.mean(scores(algorithm, **options))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", list(ALGORITHMS)[1:])
def test_every_algorithm_is_valued_by_retraining_and_resumes(tmp_path, algorithm):
    options = QUICK | {
        "algorithm": algorithm,
        "measure": "shapley,individual",
        "participation": 0.6,
        "utility": "auroc",
    }
    whole = run_network(SITES, **options, workers=1)
    assert sum(values(whole).values()) == pytest.approx(whole["model"]["auroc"] - 0.5)
    stopped_after(2, SITES, **options, out=tmp_path)
    assert run_network(SITES, **options, out=tmp_path, resume=True) == whole
    assert ALGORITHMS[algorithm].source in (tmp_path / "report.html").read_text()


def test_a_site_outside_a_coalition_is_scored_with_its_shared_model():
    # Ditto's shared model is FedAvg's.
    own, plain = (
        run_network(SITES, **QUICK | {"measure": "individual"}, algorithm=name)["peers"][
            "individual"
        ]
        for name in ("ditto", "fedavg")
    )
    assert own["a"]["b"] == close(plain["a"]["b"])
    assert own["a"]["a"] != close(plain["a"]["a"])


def test_predict_uses_the_sites_own_model(tmp_path):
    tables = sites((200, 200))
    tables["b"] = tables["b"].with_columns(pl.col("outcome").replace({"yes": "no", "no": "yes"}))
    run_network(tables, **QUICK, algorithm="ditto", out=tmp_path)
    for site, rows in tables.items():
        assert (
            fedmerit.predict(tmp_path, rows, site=site)["prediction"] == rows["outcome"]
        ).mean() > 0.75
    with pytest.warns(UserWarning, match="give --site"):
        fedmerit.predict(tmp_path, tables["a"])


def test_the_gap_to_pooled_training_vanishes_for_one_full_step_a_round():
    results = run_network(SITES, **QUICK | {"skip_pooled": False, "epochs": 1, "batch_size": 512})
    assert results["performance"]["gap_to_pooled"] == close(0)
    assert (
        run_network(SITES, **QUICK | {"skip_pooled": False})["performance"]["gap_to_pooled"] > 0.001
    )
    found = results.sites
    assert results["performance"]["worst_site"] == found.sort("utility")["site"][0]
    assert results["performance"]["spread"] == pytest.approx(found["utility"].std(ddof=0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "fedporx"}, "Did you mean 'fedprox'"),
        ({"algorithm": "rffl"}, "Use --reward rffl"),
        ({"set": "mu=1"}, "'mu' is no setting of this study's methods"),
        ({"algorithm": "fedprox", "set": "q=1"}, "'q' is no setting of fedprox"),
        ({"algorithm": "fedprox", "set": "mu=nan"}, "--set mu: .*not 'nan'"),
        ({"algorithm": "fedprox", "set": "mu=50"}, "overshoots"),
        (
            {"algorithm": "ditto", "measure": "shapley-round"},
            "fixed average.*Use --measure aumann-shapley, shapley, loo",
        ),
        (
            {"algorithm": "median", "measure": "cosine"},
            "fixed average.*Use --measure aumann-shapley, shapley, loo",
        ),
        ({"algorithm": "ditto", "validation": SITES["a"]}, "remove --validation"),
        ({"algorithm": "fedprox", "topology": "ring"}, "--topology star"),
    ],
)
def test_senseless_combinations_are_refused(options, message):
    with pytest.raises(fedmerit.InputError, match=message):
        run_network(SITES, **QUICK | options)


def test_fedper_says_when_nothing_is_shared():
    options = {"label": "outcome", "algorithm": "fedper", "rounds": 1, "measure": "none"}
    kinds = {
        model: [own["kind"] for own in fedmerit.run(sites(), **options, model=model)["warnings"]]
        for model in ("linear", "mlp")
    }
    assert "nothing-shared" in kinds["linear"] and "nothing-shared" not in kinds["mlp"]
