import csv
import json
from datetime import date, timedelta
from functools import cache

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import xgboost
from helpers import ROOT, command, run_network, sites, table

import fedmerit
from fedmerit import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

KINDS = ROOT / "tests" / "fixtures" / "format-1" / "kinds"
WARDS = ["East Wing", "ICU", "Straße", "Zürich", "<=5", "7", "2.5", "yes", "None", "a.b (c)", "A-"]
EPOCH = date(1970, 1, 1)
MODELS = {"mlp": {"hidden": "8,4", "rounds": 3}, "linear": {"rounds": 3}, "glm": {}, "cox": {}}
MODELS["trees"] = {"set": ["trees=30", "stop-share=0", "min-leaf=5"]}
TASKS = ("binary", "multiclass", "regression")


def rows(count, seed, task, new=False):
    """New rows also have missing values where training had none, and unseen categories."""
    random = np.random.default_rng(seed)
    ward, town = random.integers(len(WARDS), size=count), random.integers(70, size=count)
    age, dose = random.integers(20, 90, count), random.normal(5, 2, count).round(1)
    smokes, day = random.random(count) < 0.4, random.integers(18000, 19000, count)
    lost = random.random((6, count)) < 0.1
    signal = (age - 55) / 20 + np.where(lost[0], 1, (5 - dose) / 2) + np.sin(town) + smokes
    signal += np.where(lost[1], -1, ward % 3 - 1) + (day - 18500) / 400 + random.normal(size=count)
    labels = {
        "binary": np.where(signal > 0.5, "yes", "no"),
        "multiclass": np.array(["low", "mid", "high"])[np.digitize(signal, [-0.5, 1.5])],
        "regression": (100 + 20 * signal).round(3),
        "counts": random.poisson(np.exp(signal / 3)),
        "survival": (random.random(count) < 0.7).astype(int),
    }
    frame = pl.DataFrame(
        {
            "age": pl.Series(np.where(lost[2] & new, np.nan, age), nan_to_null=True),
            "score": np.where(lost[0], -999, dose),
            "ward": np.where(lost[1], "", np.where(lost[3] & new, "Annex", np.array(WARDS)[ward])),
            "town": [f"t{t + 100 * (new and gone)}" for t, gone in zip(town, lost[4], strict=True)],
            "smokes": np.where(lost[5], "", np.where(smokes, "Y", "N")),
            "seen": [EPOCH + timedelta(int(own)) for own in day],
            "y": labels[task],
        }
    )
    times = random.exponential(50 * np.exp(-signal / 2)).round(1)
    return frame.with_columns(days=times) if task == "survival" else frame


@cache
def trained(model, task, **more):
    tables = {site: rows(900, seed, task) for seed, site in enumerate(("North", "south-east"))}
    options = {"model": model, "measure": "none", "missing": "score=-999", **MODELS[model], **more}
    if task == "counts":
        options["set"] = "family=poisson"
    if task == "survival":
        options["time"] = "days"
    return run_network(tables, label="y", **options)


def by_onnx(path, frame):
    session = onnxruntime.InferenceSession(path)
    feed = {}
    for own in session.get_inputs():
        column = frame[own.name].to_physical()
        is_text = own.type == "tensor(string)"
        feed[own.name] = (column.fill_null("") if is_text else column.cast(float)).to_numpy()[
            :, None
        ]
    names = [own.name.rstrip("_") for own in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def by_xgboost(path, frame):
    """Follows only what the file says of itself."""
    booster, columns = xgboost.Booster(model_file=path), []
    for own in json.loads(booster.attr("fedmerit"))["features"].values():
        cells = frame[own["column"]].to_physical()
        if own["kind"] == "category":
            codes = {name: code for code, name in enumerate(own["categories"])} | {"": np.nan}
            columns.append([codes.get(cell, own["other"]) for cell in cells])
        elif own["kind"] == "yes-no":
            columns.append([{"Y": 1, "N": 0, "": np.nan}[cell] for cell in cells])
        else:
            codes = list(map(float, own["missing_values"]))
            columns.append([np.nan if cell is None or cell in codes else cell for cell in cells])
    kinds = {"feature_names": booster.feature_names, "feature_types": booster.feature_types}
    return booster.predict(xgboost.DMatrix(np.transpose(columns), enable_categorical=True, **kinds))


def by_scorecard(path, frame):
    """What a spreadsheet would do: a line of each column counts, and the formula gives the score."""
    lines = list(csv.reader(path.read_text().splitlines()))[1:]
    card = {tuple(line[:3]): np.array(line[3:], float) for line in lines if line[0] != "score"}
    (formula,) = (line[2] for line in lines if line[0] == "score")
    for row in frame.select(pl.all().to_physical()).iter_rows(named=True):
        total = card["intercept", "", ""].copy()
        for name in {column for _, column, _ in card} - {"", "y"}:
            cell = row[name]
            text = "" if cell is None else cell if isinstance(cell, str) else f"{cell:g}"
            word = {"Y": "yes", "N": "no"}.get(text)
            keys = [("level", name, text), ("missing", name, text), (word, name, "")]
            if found := [card[key] for key in (*keys, ("other", name, "")) if key in card]:
                total += found[0]
            else:
                total += cell * card.get(
                    ("per unit", name, ""), card.get(("per day since 1970", name, ""))
                )
        yield eval(formula, {"EXP": np.exp, "SUMPRODUCT": np.sum, "total": total, "totals": total})


def scores(found):
    """Every class's probability, or else the score."""
    return found.select("^probability_.*$" if found.width > 2 else "score").to_numpy()


def assert_onnx_agrees(results, frame, path, sums_in_float32=False, **options):
    fedmerit.export(results, path, **options)
    found, expected = by_onnx(path, frame), fedmerit.predict(results, frame, **options)
    assert expected["score"].std() > 0.01
    # In float32, a score near zero is as far off as the largest one.
    rounding = 2**-22 * expected["score"].abs().max() if sums_in_float32 else 0
    assert found["score"].ravel() == pytest.approx(
        expected["score"].to_numpy(), abs=max(1e-5, rounding), rel=1e-6
    )
    assert found["score"].ravel() == pytest.approx(
        expected["score"].to_numpy(), abs=1e-6 * expected["score"].abs().max()
    )
    if expected["prediction"].dtype == pl.String:
        assert found["prediction"].ravel().tolist() == expected["prediction"].to_list()
        width = scores(expected).shape[1]
        assert found["probabilities"][:, -width:] == pytest.approx(scores(expected), abs=1e-6)
        assert found["probabilities"].sum(axis=1) == pytest.approx(1)


@pytest.mark.parametrize(
    ("model", "task"),
    [*((model, task) for model in MODELS for task in TASKS if model != "cox"), ("glm", "counts")],
)
def test_onnxruntime_reproduces_predict(model, task, tmp_path):
    results, frame = trained(model, task), rows(500, 9, task, new=True)
    assert_onnx_agrees(results, frame, tmp_path / "m.onnx", model in ("mlp", "linear"))


@pytest.mark.parametrize("task", TASKS)
def test_xgboost_reproduces_predict(task, tmp_path):
    results, frame = trained("trees", task), rows(2000, 9, task, new=True)
    with pytest.warns(UserWarning, match="'town', 'ward' as codes"):
        path = fedmerit.export(results, tmp_path / "m.json")
    found = by_xgboost(path, frame).reshape(len(frame), -1)
    expected = scores(fedmerit.predict(results, frame))
    assert found == pytest.approx(expected, abs=1e-6 * expected.max())
    assert len(xgboost.Booster(model_file=path).get_score()) == 6


def test_xgboost_matches_a_frames_categories_by_name(tmp_path):
    def renamed(frame):
        return frame.drop("smokes", "seen").rename({"age": "âge <y>"}).filter(pl.col("score") > 0)

    tables = {site: renamed(rows(900, seed, "binary")) for seed, site in enumerate("ab")}
    results = fedmerit.run(tables, label="y", model="trees", measure="none", **MODELS["trees"])
    booster = xgboost.Booster(model_file=fedmerit.export(results, tmp_path / "m.json"))
    frame = renamed(rows(300, 9, "binary")).filter(~pl.col("ward").is_in(["Straße", "Zürich"]))
    frame = frame.with_columns(pl.col("ward").replace({"": None, "ICU": "(rare)"}))
    given = pd.DataFrame(frame.rename({"âge <y>": "âge _y>"}).to_dict(as_series=False))
    given = given[booster.feature_names].astype({"ward": "category", "town": "category"})
    expected = fedmerit.predict(results, frame)["score"].to_numpy()
    assert booster.inplace_predict(given) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("model", "task"), [*(("glm", task) for task in (*TASKS, "counts")), ("linear", "multiclass")]
)
def test_the_scorecard_reproduces_predict(model, task, tmp_path):
    results, frame = trained(model, task), rows(300, 9, task, new=True)
    found = list(by_scorecard(fedmerit.export(results, tmp_path / "m.csv"), frame))
    tolerance = 1e-9 if model == "glm" else 1e-6
    assert found == pytest.approx(scores(fedmerit.predict(results, frame)), abs=tolerance)


def test_the_scorecard_has_the_published_coefficients(tmp_path):
    results = trained("glm", "binary")
    card = pl.read_csv(fedmerit.export(results, tmp_path / "m.csv"), infer_schema_length=None)
    (slope,) = card.filter(kind="per unit", column="age")["points"]
    assert slope == pytest.approx(results["coefficients"]["age"]["estimate"])


@pytest.mark.parametrize("options", [{"horizon": 30}, {"horizon": 17, "site": "North"}])
def test_a_cox_model_is_exported_at_a_horizon(options, tmp_path):
    results, frame = trained("cox", "survival"), rows(300, 9, "survival", new=True)
    assert_onnx_agrees(results, frame, tmp_path / "m.onnx", **options)
    expected = scores(fedmerit.predict(results, frame, **options))
    path = fedmerit.export(results, tmp_path / "m.csv", **options)
    assert list(by_scorecard(path, frame)) == pytest.approx(expected, abs=1e-9)
    assert results.model.using(**options).predict_proba(frame)[:, 1:] == pytest.approx(expected)
    with pytest.raises(InputError, match="Give --horizon"):
        fedmerit.export(results, tmp_path / "other.onnx")
    assert fedmerit.export(results, tmp_path / "all.csv").read_text().count("baseline hazard") > 5


def test_the_threshold_and_the_sites_intercepts_are_in_the_graph(tmp_path):
    results = trained("glm", "binary", site_effects="fixed", threshold=0.2)
    frame = rows(300, 9, "binary", new=True)
    assert_onnx_agrees(results, frame, tmp_path / "one.onnx", site="south-east")
    frame = frame.with_columns(site=pl.Series(["North", "south-east"] * 150))
    expected = scores(fedmerit.predict(results, frame))
    found = by_scorecard(fedmerit.export(results, tmp_path / "m.csv"), frame)
    assert list(found) == pytest.approx(expected, abs=1e-9)
    frame = frame.with_columns(site=pl.Series(["north", "south-east", "South East"] * 100))
    assert_onnx_agrees(results, frame, tmp_path / "m.onnx")
    for odd in ({"site": pl.lit("west")}, {"smokes": pl.lit("often")}, {"age": np.inf}):
        found = by_onnx(tmp_path / "m.onnx", frame.with_columns(**odd))
        assert np.isnan(found["score"]).all() and set(found["prediction"].ravel()) == {""}


def test_the_graph_folds_spellings_as_predict_does(tmp_path):
    spellings = [
        "east wing",
        " EAST  WING ",
        "east_wing",
        "East - Wing.",
        "eastwing",
        "east\u00a0wing",
    ]
    spellings += ["STRASSE", "straße", "ZÜRICH", "Zu\u0308rich", "zurich", "icu.", "icu..", "icu\n"]
    spellings += [
        "007",
        "7.0",
        "7,00",
        "70",
        "7.000",
        "2,50",
        "02.5",
        "25",
        "2x5",
        "Y",
        "TRUE",
        "no",
    ]
    spellings += ["none", "NA", "n/a", "?", " ", "unknown", "A.B (C)", "axb (c)", "a-", "a", "<=5."]
    frame = rows(len(spellings), 9, "binary").with_columns(
        ward=pl.Series(spellings),
        smokes=pl.Series((["yes", "FALSE", " NA", "1"] * 10)[: len(spellings)]),
    )
    assert_onnx_agrees(trained("glm", "binary"), frame, tmp_path / "m.onnx")


@pytest.mark.parametrize("columns", [["age"], ["ward"]])
@pytest.mark.parametrize("model", ["mlp", "trees"])
def test_a_model_of_one_kind_of_column(model, columns, tmp_path):
    options = {**MODELS[model], "keep": columns, "measure": "none"}
    options |= {"activation": "tanh"} if model == "mlp" else {}
    results = fedmerit.run(sites(), label="outcome", model=model, **options)
    assert_onnx_agrees(results, table(50, 9), tmp_path / "m.onnx")


def test_trees_without_a_split_give_the_base_rate(tmp_path):
    options = {"model": "trees", "set": "min-leaf=400", "measure": "none"}
    results, frame = run_network(sites(), label="outcome", **options), table(9, 9)
    expected = pytest.approx(fedmerit.predict(results, frame)["score"].to_numpy(), abs=1e-6)
    assert by_xgboost(fedmerit.export(results, tmp_path / "m.json"), frame) == expected
    assert (
        by_onnx(fedmerit.export(results, tmp_path / "m.onnx"), frame)["score"].ravel() == expected
    )


@pytest.mark.parametrize("kind", ["peers", "personal", "rewarded"])
def test_a_sites_own_model_needs_its_name(kind, tmp_path):
    with pytest.raises(InputError, match=r"its own model\. Give --site"):
        fedmerit.export(KINDS / kind, tmp_path / "m.onnx")
    assert_onnx_agrees(KINDS / kind, pl.read_csv(KINDS / "new.csv"), tmp_path / "m.onnx", site="b")


@pytest.mark.parametrize(
    ("folder", "out", "options", "reason"),
    [
        ("vertical", "m.onnx", {}, "vertical model cannot be exported"),
        ("fair", "m.onnx", {}, "No export format holds that step"),
        ("../finished", "m.json", {}, "holds trees"),
        ("../finished", "m.csv", {}, "a sum of terms"),
        ("../finished", "m", {}, "Give --format"),
        ("../finished", "m.csv", {"format": "onnx"}, r"ends in \.onnx"),
        ("../finished", "m", {"format": "onx"}, "Did you mean 'onnx'"),
        ("../finished", "m.onnx", {"horizon": 3}, "with --time only"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_the_reason(folder, out, options, reason, tmp_path):
    with pytest.raises(InputError, match=reason):
        fedmerit.export(KINDS / folder, tmp_path / out, **options)
    assert not list(tmp_path.iterdir())


def test_an_own_module_is_refused_before_any_of_its_code_runs(tmp_path):
    schema = json.loads((KINDS / "../finished/schema.json").read_text())
    schema["model"]["name"] = "nets:make"
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    (tmp_path / "model.safetensors").write_bytes(
        (KINDS / "../finished/model.safetensors").read_bytes()
    )
    with pytest.raises(InputError, match="your own PyTorch module"):
        fedmerit.export(tmp_path, tmp_path / "m.onnx")


def test_the_command_replaces_a_file_only_by_force(tmp_path):
    (out := tmp_path / "model.bin").write_text("mine")
    words = "export", KINDS.parent / "finished", "--format", "onnx", "--out", out
    assert "--force" in command(*words, code=2) and out.read_text() == "mine"
    command(*words, "--force")
    expected = pl.read_csv(KINDS.parent / "predictions.csv")["score"].to_numpy()
    found = by_onnx(out, pl.read_csv(KINDS.parent / "a.csv"))["score"].ravel()
    assert found == pytest.approx(expected, abs=1e-5)
