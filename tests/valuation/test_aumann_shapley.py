import numpy as np
import polars as pl
import pytest
from helpers import already_read, run_network, sites, stopped_after, table
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import fedmerit
from fedmerit.valuation.aumann_shapley import planning as basis_size
from fedmerit.valuation.aumann_shapley import value as aumann_shapley
from fedmerit.valuation.aumann_shapley.basis import PathPoint
from fedmerit.valuation.aumann_shapley.overlaps import row_weights
from fedmerit.valuation.aumann_shapley.planning import choose_inputs
from fedmerit.valuation.aumann_shapley.records import Overlap

MEASURE = "aumann-shapley"
QUICK = {"label": "outcome", "measure": MEASURE, "rounds": 1, "epochs": 1, "skip_pooled": True}
QUICK |= {"harmful": "keep"}


def run(tables, **options):
    return run_network(tables, **QUICK | options)


def column(results, field="share"):
    return np.array([found[field] for found in results["contributions"][MEASURE].values()])


def measured(results):
    return np.array([own["measured"] for own in results["valuation"]["sites"].values()])


def flags(results):
    return {(flag["site"], flag["kind"]) for flag in results["flags"]}


def numbers(rows, seed, label):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 4))
    return pl.DataFrame({f"x{i}": x[:, i] for i in range(4)} | {"outcome": label(x, random)})


def logistic(x, random):
    return x[:, 0] - x[:, 1] + random.logistic(size=len(x)) > 0


LABELS = {
    "binary": logistic,
    "classes": lambda x, r: np.array([*"pqr"])[
        (2 * x[:, :3] + r.gumbel(size=(len(x), 3))).argmax(1)
    ],
    "number": lambda x, r: x[:, 0] - x[:, 1] + r.normal(size=len(x)),
    "heavy tail": lambda x, r: np.exp(1.3 * (x[:, 0] - x[:, 1] + r.normal(size=len(x)))),
    "not linear": lambda x, r: 3 * x[:, 0] * x[:, 1] + r.logistic(size=len(x)) > 0,
}


def drawn(sizes, label=logistic, seed=0):
    return {chr(97 + i): numbers(rows, [seed, i], label) for i, rows in enumerate(sizes)}


@pytest.mark.parametrize("own_intercepts", [False, True])
def test_values_equal_the_integral_of_refitted_models(own_intercepts, monkeypatch):
    """scikit-learn refits the weighted model around every point of the path, and scores it."""
    tables, judge = drawn([900, 300]), numbers(2000, 9, logistic)
    tables["b"] = tables["b"].with_columns(pl.col("x1") * -1)
    if own_intercepts:  # As without a validation file, where refits have no exact counterpart.
        choose = choose_inputs
        monkeypatch.setattr(aumann_shapley, "choose_inputs", lambda *a: choose(*a[:4], False, a[5]))
        monkeypatch.setattr(
            aumann_shapley, "PathPoint", lambda **a: PathPoint(**a | {"own_intercept": True})
        )
    results = fedmerit.run(tables, validation=judge, label="outcome", measure=MEASURE, model="glm")
    whole = pl.concat(tables.values())
    x, y, owner = whole.drop("outcome").to_numpy(), whole["outcome"], np.repeat([0, 1], [900, 300])

    def inputs(raw):
        return 2 * np.arcsinh((raw - x.mean(axis=0)) / x.std(axis=0) / 2)

    # A column this long is all but free of the penalty: an intercept for each site.
    design = np.column_stack([inputs(x), 1e3 * owner * own_intercepts])
    held = inputs(judge.drop("outcome").to_numpy())

    def utility(weights):
        fit = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(design, y, weights[owner])
        logits, intercept = held @ fit.coef_[0, :4], 0
        for _ in range(20):
            chances = 1 / (1 + np.exp(-logits - intercept))
            intercept += (judge["outcome"].mean() - chances.mean()) / (
                chances * (1 - chances)
            ).mean()
        return -log_loss(judge["outcome"], chances)

    times = np.geomspace(1e-6, 1 / results["valuation"]["penalty"], 40)
    slopes = [
        [
            (utility(t * (1 + 0.01 * own)) - utility(t * (1 - 0.01 * own))) / 0.02
            for own in np.eye(2)
        ]
        for t in times
    ]
    expected = np.trapezoid(slopes, np.log(times), axis=0)
    assert measured(results) == pytest.approx(expected, abs=0.02 * expected.sum())
    gain = utility(np.full(2, times[-1])) - utility(np.full(2, 1e-9))
    assert results["valuation"]["gain"] == pytest.approx(gain, rel=0.02)


def test_it_is_paid_on_by_default_beside_shapley_and_loo():
    options = {"label": "outcome", "rounds": 3, "pool": 100, "skip_pooled": True}
    tables = sites((700, 200, 100))
    new, old = run_network(tables, **options), run_network(tables, **options, measure="shapley")
    assert list(new["contributions"]) == [MEASURE, "shapley", "loo"]
    assert new["contributions"]["shapley"] == old["contributions"]["shapley"]
    assert [float(paid) for paid in new["payouts"].values()] == pytest.approx(
        100 * column(new), abs=0.01
    )
    assert float(new["payouts"]["a"]) > 60 > 45 > float(old["payouts"]["a"])


@pytest.mark.parametrize("kind", LABELS)
def test_shares_follow_rows_and_fall_with_wrong_labels(kind):
    tables = already_read(drawn([2800, 800, 400], LABELS[kind]))
    clean, noisy = run(tables), run(tables, plant={"b": "label-noise:0.4"})
    assert column(clean) == pytest.approx([0.7, 0.2, 0.1], abs=0.06)
    assert not flags(clean)
    assert column(noisy)[1] < 0.6 * column(clean)[1]
    assert ("b", "differs") in flags(noisy)


def test_splitting_and_copying_do_not_pay():
    tables = drawn([1500, 1500, 1500])
    own, tables = tables["c"], already_read(tables)
    honest = column(run(tables))[2]
    cheats = {
        "split": ({f"c{i or ''}": own[i::4] for i in range(4)}, None),
        "tripled": ({"c": pl.concat([own] * 3)}, "copied-rows"),
        "partly repeated": ({"c": pl.concat([own, *[own[:300]] * 4])}, "copied-rows"),
        "twice, reordered": ({"c2": own.reverse()}, "near-duplicate"),
        "twice, in part": ({"c2": own[:1000]}, "near-duplicate"),
    }
    for name, (changed, flag) in cheats.items():
        results = run(tables | changed, accept="identical-files")
        assert column(results)[2:].sum() == pytest.approx(honest, abs=0.02), name
        assert {kind for _, kind in flags(results)} == {flag} - {None}, name


def test_honest_repeats_count_and_a_table_of_them_entered_again_does_not():
    def few(rows, seed):
        return table(rows, seed).select("ward", "outcome", old=pl.col("age") // 25)

    tables = {"a": few(3000, 0), "b": few(1000, 1)}
    results = run(tables)
    assert [own["counted"] for own in results["valuation"]["sites"].values()] == [3000, 1000]
    assert column(results) == pytest.approx([0.75, 0.25], abs=0.06)
    tripled, twice = (
        run(tables | c) for c in ({"b": pl.concat([tables["b"]] * 3)}, {"c": tables["b"]})
    )
    assert column(tripled) == pytest.approx(column(results), abs=0.005)
    assert column(twice)[0] == pytest.approx(column(results)[0], abs=0.01)


def test_rows_that_three_sites_hold_count_once():
    overlaps = [Overlap(sites=pair, rows=90) for pair in (("a", "b"), ("a", "c"), ("b", "c"))]
    assert sum(row_weights(dict.fromkeys("abc", 90), overlaps).values()) == pytest.approx(1)


def test_a_free_rider_and_a_base_rate_earn_nothing():
    tables = drawn([800] * 4)
    tables["c"] = numbers(800, 5, lambda x, random: random.random(len(x)) < 0.95)
    results = run(tables, plant={"d": "free-rider:random"})
    assert column(results, "value")[3] == 0 and column(results)[2] < 0.02


@pytest.mark.parametrize("task", ["binary", "number"])
@pytest.mark.parametrize("secure", [False, True])
def test_a_site_is_paid_for_a_subgroups_higher_risk_only_if_the_validation_rows_need_it(
    task, secure
):
    def with_rare(rows, seed, share):
        rare = np.random.default_rng([seed, 1]).random(rows) < share

        def label(x, random):
            risk = x[:, 0] + 3 * rare - 1 + random.logistic(size=rows)
            return risk > 0 if task == "binary" else risk

        return numbers(rows, seed, label).with_columns(
            kind=pl.Series(np.where(rare, "rare", "usual"))
        )

    tables = {"a": with_rare(1800, 0, 0), "b": with_rare(1800, 1, 0), "c": with_rare(400, 2, 1)}
    needed, unneeded = (
        run(tables, validation=with_rare(1500, 3, share), secure_aggregation=secure)
        for share in (0.3, 0)
    )
    assert column(needed, "share_low")[2] > 0.2 and column(unneeded)[2] < 0.13
    assert needed["valuation"]["adds_up"]


@pytest.mark.parametrize("model", ["glm", "mlp"])
def test_a_validation_file_that_needs_a_subgroup_does_not_hand_over_the_pool(model):
    def opposed(x, random):
        return ~logistic(x, random)

    def with_kind(rows, seed, kind):
        label = opposed if kind == "rare" else logistic
        return numbers(rows, seed, label).with_columns(kind=pl.lit(kind))

    tables = {site: with_kind(1900, seed, "usual") for seed, site in enumerate("abc")}
    tables["d"] = with_kind(300, 3, "rare")
    options = {"label": "outcome", "model": model, "measure": [MEASURE, "loo"], "skip_pooled": True}
    # A linear model learns nothing for a file in which most rows follow the opposite rule.
    for rare, is_said in ((450, True), (50, False), *[(3000, True)] * (model == "mlp")):
        judge = pl.concat([with_kind(1050, 4, "usual"), with_kind(rare, 5, "rare")])
        results = run_network(tables, validation=judge, **options, rounds=8)
        said = [own["detail"] for own in results["warnings"] if own["kind"] == "validation-differs"]
        assert bool(said) == is_said
        assert not {site for site, kind in flags(results) if kind == "harmful"} - {"d"}
        if is_said:
            assert "'kind'" in said[0] and "those of 'd'" in said[0]
            assert 0.1 <= column(results)[3] <= 0.5 and min(column(results)[:3]) > 0.16


def test_a_small_site_that_alone_teaches_a_needed_rule_earns_more_than_its_rows():
    def with_rare(rows, seed, share):
        rare = np.random.default_rng([seed, 1]).random(rows) < share
        label = lambda x, r: np.where(rare, 2 * x[:, 3], x[:, 0]) + r.logistic(size=rows) > 0  # noqa: E731
        return numbers(rows, seed, label).with_columns(
            kind=pl.Series(np.where(rare, "rare", "usual"))
        )

    tables = {"a": with_rare(1800, 0, 0), "b": with_rare(1800, 1, 0), "c": with_rare(400, 2, 1)}
    assert column(run(tables, validation=with_rare(1500, 3, 0.3)))[2] > 0.2
    assert column(run(tables, validation=with_rare(1500, 3, 0)))[2] < 0.05


def test_without_signal_merit_cannot_be_measured():
    runs = [
        run(drawn([200] * 3, lambda x, r: r.random(len(x)) < 0.4, s), model="linear")
        for s in range(8)
    ]
    silent = [results for results in runs if not results["valuation"]["measurable"]]
    assert len(silent) >= 7
    for results in silent:
        assert set(column(results)) == {None}
        assert any("cannot be measured" in notice["detail"] for notice in results["warnings"])


@pytest.mark.parametrize("options", [{}, {"validation": numbers(300, 7, LABELS["number"])}])
def test_masks_change_no_value(options):
    tables = drawn([300, 200, 100], LABELS["number"])
    plain, masked = run(tables, **options), run(tables, secure_aggregation=True, **options)
    for field in ("value", "low"):
        assert column(masked, field) == pytest.approx(column(plain, field), rel=1e-4)
    assert masked["valuation"]["adds_up"] is True


def test_the_values_by_judge_add_up_to_the_values():
    results = run(drawn([500, 300, 200]))
    seen = np.array([list(own.values()) for own in results["peers"][MEASURE].values()])
    assert np.array([0.5, 0.3, 0.2]) @ seen == pytest.approx(measured(results))


def test_an_owner_cannot_shed_its_worthless_rows_as_a_site_of_their_own():
    options = {"plant": {"c": "label-noise:0.5"}, "measure": [MEASURE, "loo"]}
    tables = drawn([900, 900, 900])
    apart, joined = run(tables, **options), run(tables, **options, owner={"b": "b", "c": "b"})
    assert measured(joined) == pytest.approx(measured(apart))
    assert column(joined)[1:].sum() < column(apart)[1:].sum()


@pytest.mark.slow
def test_tiny_sites_and_many_categories_are_valued(monkeypatch, tiny=50):
    monkeypatch.setattr(basis_size, "_MOST_INPUTS", 100)
    codes = np.random.default_rng(0).integers(700, size=7000)
    whole = numbers(7000, 0, logistic).with_columns(code=pl.Series([f"c{c}" for c in codes]))
    tables = {"big": whole[:3500]} | {f"s{i}": whole[3500 + i :: tiny] for i in range(tiny)}
    results = run(tables, model="linear", min_count=2)
    values = column(results, "value")
    assert results["valuation"]["measurable"] and results["valuation"]["inputs"] == 100
    assert values[0] / values.sum() == pytest.approx(0.5, abs=0.1)


def test_like_sites_with_a_heavy_tailed_label_are_paid_alike_and_not_flagged():
    for seed in range(5):
        results = run_network(
            drawn([600] * 3, LABELS["heavy tail"], seed),
            label="outcome",
            seed=seed,
            skip_pooled=True,
        )
        assert not flags(results)
        assert column(results) == pytest.approx([1 / 3] * 3, abs=0.06)


@pytest.mark.parametrize("commits", [0, 2])
def test_a_stopped_run_resumes_to_the_same_values(commits, tmp_path):
    tables, options = sites(), QUICK | {"rounds": 3}
    stopped_after(commits, tables, **options, out=tmp_path / "run")
    resumed = run_network(tables, **options, out=tmp_path / "run", resume=True)
    assert resumed["contributions"] == run_network(tables, **options)["contributions"]
    fedmerit.verify(tmp_path / "run")


def test_where_it_cannot_run_the_report_says_what_the_other_measure_misses():
    results = run_network(sites(), label="outcome", rounds=2, topology="complete")
    assert results["measure"] == "shapley-round"
    (notice,) = (n for n in results["warnings"] if n["kind"] == "other-measure")
    assert "entering as several" in notice["detail"]
    with pytest.raises(fedmerit.InputError, match=MEASURE):
        run(sites(), topology="complete")


def test_the_calibration_slope_is_that_of_a_logistic_fit():
    """One site's rule is a third as steep as the rest's, and far from the shared model."""
    tables = drawn([4000, 4000], lambda x, r: 3 * x[:, 0] + r.logistic(size=len(x)) > 0)
    tables["c"] = numbers(2000, 5, lambda x, r: x[:, 0] + r.logistic(size=len(x)) > 0)
    found = run(tables, model="linear")["valuation"]["sites"]
    fits = {
        s: LogisticRegression(C=1e9).fit(t.select("x0"), t["outcome"]).coef_
        for s, t in tables.items()
    }
    ratio = found["c"]["calibration_slope"] / found["a"]["calibration_slope"]
    assert ratio == pytest.approx((fits["c"] / fits["a"]).item(), abs=0.03)
