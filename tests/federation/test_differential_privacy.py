"""DP-SGD, its accounting and what it reveals."""

import json
import math

import numpy as np
import polars as pl
import pytest
import torch
from helpers import (
    already_read,
    command,
    lone_site,
    run_network,
    sites,
    stopped_after,
    table,
    values,
    write,
)
from scipy.special import logsumexp

import fedmerit
from fedmerit.data.encoding import encode
from fedmerit.data.settings import Dialect
from fedmerit.deploy.engine import LinkError
from fedmerit.deploy.site.policy import TEMPLATE
from fedmerit.federation.accounting import Event, epsilon_of_studies
from fedmerit.federation.messages import Noise, Step
from fedmerit.federation.model import ModelSpec
from fedmerit.federation.queries.learning import Score, Train
from fedmerit.federation.queries.masking import Sum
from fedmerit.federation.queries.reading import CountCells, CountRows, Describe
from fedmerit.federation.queries.summaries import NoisedSummary
from fedmerit.federation.release import Release
from fedmerit.federation.site import private
from fedmerit.models.registry import build_model
from fedmerit.models.stored import StoredSchema
from fedmerit.valuation.aumann_shapley.noised import NoisedFitSums

FRAMES = sites((1500, 1000, 800))
SITES, PUBLIC = already_read(FRAMES), already_read({"v": table(500, 7)})["v"]
NOISED = {"label": "outcome", "epsilon": 3, "rounds": 4, "model": "linear"}
OPTIONS = NOISED | {"validation": PUBLIC}


def independent_epsilon(releases, delta):
    """Mironov et al. 2019 for whole orders, converted as by Balle et al. 2020."""

    def divergence(order, rate, noise):
        if rate == 1:
            return order / (2 * noise**2)
        terms = [
            math.log(math.comb(order, k))
            + k * math.log(rate)
            + (order - k) * math.log1p(-rate)
            + (k * k - k) / (2 * noise**2)
            for k in range(order + 1)
        ]
        return logsumexp(terms) / (order - 1)

    return min(
        sum(count * divergence(order, rate, noise) for (rate, noise), count in releases.items())
        + math.log1p(-1 / order) - math.log(delta * order) / (order - 1)
        for order in range(2, 65)
    )  # fmt: skip


@pytest.fixture
def released(monkeypatch):
    """By site and kind of rows, what the sites were really asked for."""
    found, answer = {}, Release.answer

    def watched(site, request):
        reply, sides = answer(site, request), ()
        request = request.parts[0] if isinstance(request, Sum) and request.parts else request
        if site.data.name and isinstance(request, Train):
            rows = request.noise.rows
            sides, rate = ["training"], min(1, request.step.batch_size / rows)
            count = (
                len(request.models)
                * request.step.epochs
                * math.ceil(rows / request.step.batch_size)
            )
        elif site.data.name and isinstance(request, Score):
            sides, rate = ["validation"], 1
            count = len(request.models) * len(request.metrics) + ("auroc" in request.metrics)
        elif site.data.name and isinstance(
            request, NoisedSummary | CountCells | CountRows | NoisedFitSums
        ):
            sides, rate, count = ["training", "validation"], 1, 1
        for side in sides:
            own, key = (
                found.setdefault(site.data.name, {}).setdefault(side, {}),
                (rate, request.noise.multiplier),
            )
            own[key] = own.get(key, 0) + count
        return reply

    monkeypatch.setattr(Release, "answer", watched)
    return found


def spent(results):
    return {site: own["epsilon"] for site, own in results["privacy"].items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        OPTIONS,
        OPTIONS
        | {
            "measure": "shapley",
            "repeats": 2,
            "algorithm": "ditto",
            "validation": None,
            "epsilon": 8,
        },
        OPTIONS | {"secure_aggregation": True},
        NOISED | {"epsilon": 8, "measure": "song-one-round,shapley-additive"},
    ],
)
def test_epsilon_is_that_of_an_independent_calculation_over_every_release(options, released):
    results = run_network(SITES, **options)
    expected = {
        site: max(independent_epsilon(own, 0.5e-5) for own in sides.values())
        for site, sides in released.items()
    }
    assert spent(results) == pytest.approx(expected, rel=1e-9)
    assert all(0.99 * options["epsilon"] < own <= options["epsilon"] for own in expected.values())


def test_a_site_that_attends_less_spends_less():
    results = run_network(
        dict.fromkeys("abc", SITES["c"]), **OPTIONS | {"rounds": 7}, participation=0.3
    )
    attended = {site: own["rounds_attended"] for site, own in results["sites"].items()}
    assert len(set(attended.values())) > 1
    assert all(
        spent(results)[a] < spent(results)[b]
        for a in "abc"
        for b in "abc"
        if attended[a] < attended[b]
    )


def test_epsilon_only_grows_across_a_stop_and_a_resume(tmp_path):
    stopped_after(4, SITES, **OPTIONS, out=tmp_path)
    results = run_network(SITES, **OPTIONS, out=tmp_path, resume=True)
    entries = [
        json.loads(line)["entry"] for line in (tmp_path / "ledger.jsonl").read_text().splitlines()
    ]
    history = [entry["epsilon"]["a"] for entry in entries if entry["kind"] == "spend"]
    assert len(history) == 1 + 4 + 1 + 1 and (np.diff(history) > 0).all()
    assert (
        history[-1] == spent(results)["a"] > 3
        and results["warnings"][0]["kind"] == "epsilon-exceeded"
    )
    assert fedmerit.verify(tmp_path)


def test_a_request_repeated_on_the_wire_is_counted_and_a_site_keeps_its_own_account(link):
    link.set_policy("b", TEMPLATE.replace("# epsilon = 3.1", "epsilon = 3.6"))
    with pytest.raises(fedmerit.InputError, match="'b' does not allow studies without --epsilon"):
        link.run(measure="none")
    cut = []

    def meddle(site, request, reply):
        if isinstance(request, Train) and not cut:
            cut.append(site)
            raise LinkError
        return reply

    link.meddle = meddle
    assert min(spent(link.run(**OPTIONS, measure=None)).values()) > 3.2
    with pytest.raises(fedmerit.InputError, match=r"over all its studies, and allows 3.6"):
        link.run(**OPTIONS, measure=None)


@pytest.fixture(scope="module")
def schema(tmp_path_factory):
    out = run_network(
        SITES, label="outcome", rounds=1, measure="none", out=tmp_path_factory.mktemp("run")
    ).folder
    return StoredSchema.model_validate_json((out / "schema.json").read_bytes()).table


def module(inputs, outputs):
    return torch.nn.Sequential(
        torch.nn.Linear(inputs, 4), torch.nn.Tanh(), torch.nn.Linear(4, outputs)
    )


@pytest.mark.parametrize("name", ["mlp", "own:module"])
def test_each_row_is_clipped_by_itself(name, schema):
    model, rows = (
        build_model(ModelSpec(name=name, hidden=(8,)), schema, module),
        encode(PUBLIC, schema).take(np.arange(130)),
    )
    rows.numbers[0] = 1e4
    vector = np.random.default_rng(0).normal(0, 0.5, model.size).astype(np.float32)
    own = np.array(
        [
            model.gradients(rows.take(np.array([row])), vector[None], None)[0]
            for row in range(len(rows))
        ]
    )
    lengths = np.linalg.norm(own, axis=1, keepdims=True)
    clip = float(np.median(lengths))
    expected = (own * np.minimum(1, clip / lengths.clip(1e-30))).sum(axis=0)
    assert model.clipped_gradient(rows, vector, clip) == pytest.approx(expected, abs=1e-4)


def tied_module(inputs, outputs):
    first, second = (torch.nn.Linear(inputs, outputs, bias=False) for _ in range(2))
    second.weight = first.weight
    both = torch.nn.ModuleList([first, second])
    both.forward = lambda rows: first(rows) + second(rows)
    return both


def test_tied_weights_learn_and_stay_tied(schema):
    model, rows = (
        build_model(ModelSpec(name="own:tied"), schema, tied_module),
        encode(PUBLIC, schema),
    )
    step = Step(round=1, learning_rate=1, epochs=1, batch_size=100, clip=None)
    start, noise = np.zeros(model.size, np.float32), Noise(multiplier=0.5, rows=500)
    trained = private.train(model, rows, start, step, noise, None)
    assert np.array_equal(*np.split(trained, 2))
    assert ((model.predictor(rows)(trained[None]).ravel() > 0) == rows.targets).mean() > 0.75


def test_batches_are_poisson_and_the_noise_has_its_scale_and_ignores_the_seed(schema):
    class Silent:
        size, sizes = 20_000, []

        def trainable(self):
            return np.ones(self.size, bool)

        def tied(self, vector):
            return vector

        def clipped_gradient(self, rows, vector, clip):
            self.sizes.append(len(rows))
            return np.zeros(self.size)

    step = Step(round=1, learning_rate=0.5, epochs=20, batch_size=50, clip=None)
    moved = private.train(
        Silent(),
        encode(PUBLIC, schema),
        np.zeros(20_000),
        step,
        Noise(multiplier=2, clip=3, rows=500),
        None,
    )
    assert moved.std() == pytest.approx(0.5 * 2 * 3 / 50 * math.sqrt(200), rel=0.03)
    assert np.mean(Silent.sizes) == pytest.approx(50, abs=2.5) and np.var(
        Silent.sizes
    ) == pytest.approx(45, rel=0.5)
    first, second = (run_network(SITES, **OPTIONS)["model"] for _ in range(2))
    assert first["loss"] != second["loss"] and min(first["auroc"], second["auroc"]) > 0.85


@pytest.mark.parametrize("metric", ["auroc", "loss", "accuracy"])
def test_one_row_moves_a_released_sum_by_at_most_one(metric, schema):
    random = np.random.default_rng(0)
    for _ in range(200):
        outputs, labels = (
            random.normal(0, 20, (1, 12, 1)),
            (random.random(12) < random.random()).astype(float),
        )
        whole, less = (
            private._bounded_sums(metric, schema.target, outputs[:, :n], labels[:n])
            for n in (12, 11)
        )
        assert abs(whole - less)[0] <= 1 + 1e-9


def test_noised_summaries_are_near_the_truth_and_name_nothing_rare():
    rows = table(6000, 0).with_columns(
        ward=pl.when(pl.int_range(6000) < 8).then(pl.lit("secret")).otherwise("ward")
    )
    request = NoisedSummary(
        kinds={"age": "number", "ward": "category"},
        classes="words",
        noise=Noise(multiplier=4, delta=1e-12, rows=6000),
    )
    site = lone_site(rows)
    site.answer(Describe(label="outcome", dialect=Dialect(by_cell=True), min_count=1))
    found = [site.answer(request) for _ in range(300)]
    assert {name for one in found for name in one.categories["ward"].counts} == {
        "east wing",
        "icu",
        "surgery",
    }
    assert np.std([one.categories["ward"].counts["icu"] for one in found]) == pytest.approx(
        4 * 8**0.5, rel=0.2
    )
    assert np.median([one.moments["age"].mean for one in found]) == pytest.approx(
        rows["age"].mean(), rel=0.01
    )
    assert np.median([one.moments["age"].variance for one in found]) == pytest.approx(
        rows["age"].var(), rel=0.1
    )


def test_columns_that_the_noise_hides_are_blamed_on_it(monkeypatch):
    noised = private.summary

    def hidden(columns, least, noise, *rest):
        louder = noise.model_copy(update={"multiplier": 1e4}) if columns else noise
        return noised(columns, least, louder, *rest)

    monkeypatch.setattr(private, "summary", hidden)
    monkeypatch.setattr(private, "gaussian", np.zeros)
    with pytest.raises(
        fedmerit.InputError, match=r"'ward' is left out: at this .* raise --epsilon"
    ):
        run_network(SITES, **NOISED)


def test_classes_that_the_noise_hides_are_blamed_on_it(monkeypatch):
    # Real noise would lift a count over the threshold now and then.
    monkeypatch.setattr(private, "gaussian", np.zeros)
    with pytest.raises(fedmerit.InputError, match=r"too few rows to name two .* raise --epsilon"):
        run_network(SITES, **NOISED | {"epsilon": 0.05})


def test_a_narrow_column_keeps_its_scale():
    years = np.random.default_rng(0).integers(2010, 2024, 3000).astype(float)
    assert np.median(
        [private._moments(years, 3000, 20).variance for _ in range(20)]
    ) == pytest.approx(years.var(), rel=0.5)


def test_studies_add_up_whichever_side_a_row_was_on():
    one, other = ([Event(rows=rows, noise=2, count=1)] for rows in ("training", "validation"))
    assert epsilon_of_studies([one, other], 1e-5) == pytest.approx(
        independent_epsilon({(1, 2): 2}, 1e-5)
    )


def test_several_classes_are_learnt_from_noised_statistics_and_a_number_is_refused(tmp_path):
    with pytest.raises(fedmerit.InputError, match="Give a --validation file"):
        run_network(sites(task="regression"), **NOISED)
    results = run_network(
        sites((4000, 4000), "multiclass"), **NOISED | {"epsilon": 8}, out=tmp_path
    )
    assert results["model"]["utility"] > results["chance"]["utility"] + 0.2
    assert results["estimators"]["song-one-round"]["interval_covers"] == ["privacy noise"]
    assert min(values(results, "song-one-round", "low").values()) > 0


@pytest.mark.slow
def test_the_command_reports_epsilon_and_what_it_leaves_out(tmp_path):
    write(tmp_path, FRAMES)
    (tmp_path / "study.toml").write_text(
        'files = ["a.csv", "b.csv"]\nlabel = "outcome"\nepsilon = 8\nvalidation = "c.csv"'
    )
    assert "Epsilon spent by a site" in command(
        "run", tmp_path / "study.toml", "--rounds", 2, "--out", tmp_path / "run"
    )
    assert (
        "validation file, which gave the schema" in (tmp_path / "run" / "report.html").read_text()
    )
    assert fedmerit.load(tmp_path / "run")["measure"] == "aumann-shapley"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({name: bad}, "--" + name.replace("_", "-"))
            for name in ("epsilon", "delta", "row_clip")
            for bad in (0, -1, math.nan, math.inf)
        ),
        ({"epsilon": None, "delta": 1e-6}, "--delta needs --epsilon"),
        ({"epsilon": 1e-4, "delta": 1e-15}, "No amount of noise"),
        ({"algorithm": "afl"}, "exact counts, losses"),
        ({"measure": "influence"}, "without noise"),
        ({"sensitive": "ward", "fair": "statistical-parity"}, "exact counts"),
        ({"sensitive": "ward", "validation": None}, "give --validation"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(fedmerit.InputError, match=message):
        run_network(SITES, **OPTIONS | options)
