"""A glm under --epsilon: its bound on one person's part, its intervals, and its use."""

import importlib.util
import threading

import numpy as np
import polars as pl
import pytest
from helpers import ROOT, already_read, sites, stopped_after, table, values, warnings_of

import fedmerit
from fedmerit.core.randomness import stream
from fedmerit.data.schema import Schema, Target
from fedmerit.deploy.site.policy import TEMPLATE
from fedmerit.federation.model import ModelSpec
from fedmerit.federation.release import Release
from fedmerit.federation.site import private
from fedmerit.models.glm import model as models
from fedmerit.models.glm.bounded_sums import SENSITIVITY, Bounds

FRAMES = sites((1500, 1000, 800))
SITES, PUBLIC = already_read(FRAMES), already_read({"v": table(500, 7)})["v"]
EXACT = {"label": "outcome", "model": "glm", "validation": PUBLIC, "measure": "none"}
OPTIONS = EXACT | {"epsilon": 5}


def benchmark(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "benchmarks" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    """Real noise would let a test fail by chance. Sites take turns in any order, so each has a stream."""
    answer, streams = Release.answer, {}

    def in_turn(site, request):
        with lock:
            own = streams.setdefault(site.data.name, stream(0, site.data.name))
            monkeypatch.setattr(private, "gaussian", own.standard_normal)
            return answer(site, request)

    lock = threading.RLock()
    monkeypatch.setattr(Release, "answer", in_turn)


@pytest.mark.parametrize("name", ["Binomial", "Multinomial", "Gaussian", "Poisson"])
def test_no_row_and_no_request_moves_the_sums_further_than_the_sensitivity(name):
    task = "multiclass" if name == "Multinomial" else "regression"
    target = Target.model_construct(task=task, mean=3, scale=2, classes=(None,) * 3)
    schema = Schema.model_construct(numbers=(), categories=(), target=target)
    family = getattr(models, name)(ModelSpec(name="glm"), schema)
    random, lengths = np.random.default_rng(0), []
    sizes = [0, 0.3, 0.6, 1, 3, 1e3, 1e150, 1e300, np.inf, np.nan]
    for _ in range(1500):
        inputs = random.choice(sizes) * random.normal(size=(1, 3))
        predictor = random.choice(sizes) * random.choice([-1, 1], (1, family.equations))
        label = random.integers(2, size=1) * (1e9 if name in ("Gaussian", "Poisson") else 1.0)
        bounds = Bounds(family, random.choice([1e-6, 1, 6, 1e12]))
        lengths.append(np.linalg.norm(bounds.packed(inputs, predictor, label, np.ones(1))))
    assert 0.7 * SENSITIVITY < np.max(lengths) <= SENSITIVITY


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_with_little_noise_it_is_near_the_exact_fit(task):
    tables, public = sites((1500, 1500), task), {"validation": table(500, 7, task)}
    exact, noised = (
        fedmerit.run(tables, **EXACT | public | more)["coefficients"]
        for more in ({}, {"epsilon": 500})
    )
    assert noised.keys() == exact.keys()
    for term, own in exact.items():
        assert noised[term]["estimate"] == pytest.approx(own["estimate"], abs=1.5 * own["se"])
        assert 0.95 * own["se"] < noised[term]["se"] < 1.5 * own["se"]


@pytest.mark.parametrize("masked", [False, True])
def test_standard_errors_include_the_noise(masked):
    """On fixed rows only the noise varies. It must be what the error has beyond the sampling's."""
    options = OPTIONS | {"epsilon": 1.5, "secure_aggregation": masked}
    runs = [fedmerit.run(SITES, **options) for _ in range(4 if masked else 12)]
    assert all(1.49 < own["epsilon"] <= 1.5 for own in runs[0]["privacy"].values())
    quiet = fedmerit.run(SITES, **OPTIONS | {"epsilon": 500})["coefficients"]
    scaled = [
        (own["estimate"] - quiet[term]["estimate"])
        / (own["se"] ** 2 - quiet[term]["se"] ** 2) ** 0.5
        for run in runs
        for term, own in run["coefficients"].items()
        if own["se"]
    ]
    assert len(scaled) > 3 * len(runs) and 0.5 < np.sqrt(np.mean(np.square(scaled))) < 1.3


@pytest.mark.slow
def test_intervals_hold_the_truth():
    simulated = benchmark("private_glm")
    held = [
        own["low"] < simulated.truth(term) < own["high"]
        for seed in range(40)
        for term, own in simulated.study("binomial", 3, 3000, 3, seed).items()
        if own["se"]
    ]
    assert len(held) > 200 and 0.92 < np.mean(held) < 1


@pytest.mark.slow
@pytest.mark.parametrize("case", ["DP-SGD, a person with 20 rows", "glm, one row"])
def test_the_audit_passes_this_build_and_exposes_halved_noise(case, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(private, "gaussian", np.random.default_rng(0).standard_normal)
    built, halved = benchmark("privacy_audit").audit(case, 3000)
    assert 1 < built < 3 < halved


def test_what_the_noise_hides_gets_no_figure_and_the_report_says_why(tmp_path):
    def changed(frame, rare):
        ward = pl.when(pl.int_range(len(frame)) < rare).then(pl.lit("zoo")).otherwise("ward")
        return frame.with_columns(ward=ward, years=pl.col("age") + 1)

    tables = {site: changed(frame, 2) for site, frame in FRAMES.items()}
    public = {"validation": changed(table(500, 7), 10)}
    results = fedmerit.run(tables, **OPTIONS | public, out=tmp_path)
    hidden = {term for term, own in results["coefficients"].items() if own["estimate"] is None}
    assert {"age", "years", "ward[zoo]"} <= hidden and "dose" not in hidden
    assert "'ward[zoo]'" in warnings_of(results, "too-noisy")[0]["detail"]
    page = (tmp_path / "report.html").read_text()
    assert "hidden by the privacy noise" in page and "equal to the fit" not in page
    assert fedmerit.verify(tmp_path)


def test_too_few_rounds_and_a_skewed_label_are_pointed_out():
    assert warnings_of(fedmerit.run(SITES, **OPTIONS | {"epsilon": 50}, rounds=1), "not-converged")
    spiked = pl.col("outcome") + 3000 * (pl.int_range(pl.len()) % 20 == 0)
    tables = {s: f.with_columns(spiked) for s, f in sites((3000, 3000), "regression").items()}
    options = OPTIONS | {"validation": table(500, 7, "regression"), "epsilon": 20}
    assert warnings_of(fedmerit.run(tables, **options), "cut-residuals")


def test_it_resumes_values_sites_and_predicts(tmp_path):
    options = OPTIONS | {"measure": "shapley", "validation": None, "epsilon": 30, "out": tmp_path}
    stopped_after(40, SITES, **options)
    results = fedmerit.run(SITES, **options, resume=True)
    assert results["model"]["auroc"] > 0.85 and min(values(results).values()) > 0
    assert all(29.5 < own["epsilon"] < 33 for own in results["privacy"].values())
    assert len(fedmerit.predict(tmp_path, table(5, 0))) == 5 and fedmerit.verify(tmp_path)


def test_people_are_the_unit_and_a_site_can_insist_on_it(link):
    visits = {s: pl.concat([f.with_row_index("id")] * 3) for s, f in FRAMES.items()}
    link.save(visits)
    policy = TEMPLATE.replace("# epsilon = 3.1", "epsilon = 5.1")
    link.set_policy("b", policy)
    with pytest.raises(
        fedmerit.InputError, match="'b' does not allow private studies with --person"
    ):
        link.run(**OPTIONS, person="id")
    link.set_policy("b", policy.replace('# person = "patient_id"', 'person = "ID"'))
    with pytest.raises(fedmerit.InputError, match="without --person 'ID'"):
        link.run(**OPTIONS)
    results = link.run(**OPTIONS, person="id", rounds=12)
    assert results["protection"]["neighbours"] == "add or remove one person"
    assert results["sites"]["a"]["rows_train"] == pytest.approx(1500, abs=50)
    once = fedmerit.run(SITES, **OPTIONS)["coefficients"]
    assert results["coefficients"]["age"]["se"] == pytest.approx(once["age"]["se"], rel=0.25)
    with pytest.raises(fedmerit.InputError, match="'ward', the sites have too few people"):
        fedmerit.run(SITES, **OPTIONS, person="ward")


@pytest.mark.parametrize("options", [{"model": "trees"}, {"model": "cox", "time": "age"}])
def test_models_without_a_private_form_are_refused(options):
    with pytest.raises(fedmerit.InputError, match=r"needs exact .* but --epsilon lets nothing"):
        fedmerit.run(SITES, **OPTIONS | options)
