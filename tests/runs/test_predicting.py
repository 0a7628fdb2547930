import csv
import json
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import ROOT, command, parties, run_network, sites, table
from sklearn import metrics
from sklearn.calibration import CalibratedClassifierCV, CalibrationDisplay, calibration_curve
from sklearn.frozen import FrozenEstimator
from sklearn.inspection import permutation_importance

import fedmerit
from fedmerit import InputError, RunError

STORED = ROOT / "tests" / "fixtures" / "format-1"
FILES = ("schema.json", "model.safetensors")
QUICK = {"label": "outcome", "model": "glm", "measure": "none"}


def as_pandas(frame):
    return pd.DataFrame(frame.to_dict(as_series=False))


def copied(folder, to, names=FILES):
    to.mkdir()
    for name in names:
        shutil.copy(folder / name, to)
    return to


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_network(sites(), **QUICK, missing="-999", out=tmp_path_factory.mktemp("run"))


def test_two_files_predict_and_remember_the_codes_for_missing_values(results, tmp_path):
    rows, alone = table(20, 5), copied(results.folder, tmp_path / "alone")
    missing = fedmerit.predict(results.folder, rows.with_columns(age=None))
    assert fedmerit.predict(alone, rows.with_columns(age=-999)).equals(missing)
    assert not fedmerit.predict(alone, rows).equals(missing)


@pytest.mark.parametrize("with_ledger", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_a_changed_file_is_noticed(results, tmp_path, name, with_ledger):
    folder = (shutil.copytree if with_ledger else copied)(results.folder, tmp_path / "copy")
    content = (folder / name).read_bytes()
    changed = content.replace(b'"mean": 5', b'"mean": 6')
    (folder / name).write_bytes(changed if name == FILES[0] else content[:-8] + bytes(8))
    with pytest.raises(RunError, match="was changed"):
        fedmerit.predict(folder, table(5, 0))


def test_a_cut_or_absent_file_is_named(results, tmp_path):
    folder = copied(results.folder, tmp_path / "copy")
    (folder / FILES[1]).write_bytes((folder / FILES[1]).read_bytes()[:40])
    with pytest.raises(RunError, match="damaged"):
        fedmerit.predict(folder, table(5, 0))
    (folder / FILES[1]).unlink()
    with pytest.raises(InputError, match=r"no readable model\.safetensors"):
        fedmerit.predict(folder, table(5, 0))


@pytest.mark.parametrize("kind", ["fair", "peers", "personal", "rewarded", "vertical"])
def test_models_of_the_first_release_predict_without_their_ledger(kind, tmp_path):
    kinds = STORED / "kinds"
    folder = copied(kinds / kind, tmp_path / kind, (*FILES, "study.json"))
    expected = pytest.approx(pl.read_csv(kinds / f"{kind}.csv")["score"].to_list(), abs=1e-5)
    assert fedmerit.predict(folder, kinds / "new.csv", site="a")["score"].to_list() == expected
    (folder / "study.json").unlink()
    if kind in ("fair", "vertical"):
        with pytest.warns(UserWarning, match="which --missing"):
            assert fedmerit.predict(folder, kinds / "new.csv")["score"].to_list() == expected
    else:
        with pytest.raises(InputError, match=r"study\.json"):
            fedmerit.predict(folder, kinds / "new.csv", site="a")


def test_ids_are_copied_as_written(results, tmp_path):
    ids = [
        "007",
        "7",
        "1.50",
        "1e5",
        "NA",
        "",
        "a  b ",
        "\ufb01",
        "x,y",
        "12345678901234567890",
        "=1+1",
    ]
    table(len(ids), 0).with_columns(pl.Series("Case No", ids)).write_csv(tmp_path / "new.csv")
    out = tmp_path / "out.csv"
    command("predict", results.folder, tmp_path / "new.csv", "--id", "case_no", "--out", out)
    header, *rows = csv.reader(out.read_text().splitlines())
    assert header == ["Case No", "prediction", "score"]
    assert [row[0] for row in rows] == [*ids[:-1], "'=1+1"]
    frame = table(3, 0).with_columns(key=pl.Series([30, 10, 20]))
    for source in (frame, as_pandas(frame)):
        assert fedmerit.predict(results, source, id="key")["key"].to_list() == [30, 10, 20]
    with pytest.raises(InputError, match="no column 'nr' for --id"):
        fedmerit.predict(results, frame, id="nr")
    with pytest.raises(InputError, match="output column"):
        fedmerit.predict(results, frame.rename({"key": "score"}), id="score")


def test_only_earlier_predictions_are_replaced_without_force(results, tmp_path):
    new, out = tmp_path / "new.csv", tmp_path / "out.csv"
    table(5, 0).with_row_index("who").write_csv(new)
    for options in ({}, {}, {"id": "who"}, {"id": "who"}):
        fedmerit.predict(results.folder, new, out=out, **options)
    for content in (b"prediction,score,my notes\n", b"outcome,prediction,score\n", b"\xff\xfe\0"):
        out.write_bytes(content)
        with pytest.raises(InputError, match="--force"):
            fedmerit.predict(results.folder, new, out=out)
        assert out.read_bytes() == content
    fedmerit.predict(results.folder, new, out=out, force=True)
    assert pl.read_csv(out).shape == (5, 2)
    os.link(new, tmp_path / "link.csv")
    for taken in (new, tmp_path / "link.csv", results.folder / "schema.json", tmp_path):
        with pytest.raises(InputError, match="the input, or a file of the run"):
            fedmerit.predict(results, [new], out=taken, force=True)


@pytest.mark.parametrize(
    ("last", "predicted"),
    [
        ("Sum,icu,50,4", True),
        (",,,", True),
        ("Total: all,icu,50,4", True),
        ("Mary Jo Smith,,,", True),
        ("x,icu,330,24", True),
        ("Total,,sum of ages,", False),
    ],
)
def test_the_last_row_keeps_its_place(results, tmp_path, last, predicted):
    rows = "".join(f"p{number},icu,55,4\n" for number in range(6))
    (tmp_path / "new.csv").write_text(f"name,ward,age,dose\n{rows}{last}\n")
    with pytest.warns(UserWarning, match="[Ll]ine 8"):
        found = fedmerit.predict(results, tmp_path / "new.csv", id="name")
    assert found.height == 7 and found["name"][-1] == last.split(",")[0]
    assert (found["score"][-1] is not None) == predicted


def test_each_row_takes_the_intercept_of_its_site():
    whole = pl.concat(t.with_columns(Clinic=pl.lit(f"Site {s}")) for s, t in sites().items())
    run = run_network(whole, **QUICK, site_column="Clinic", site_effects="fixed")
    names = ["Site c", "Site a", "Site c", "Site b"]
    rows = table(4, 1).with_columns(clinic=pl.Series(names).str.to_uppercase())
    each = [fedmerit.predict(run, rows, site=name)["score"][i] for i, name in enumerate(names)]
    assert fedmerit.predict(run, rows)["score"].to_list() == pytest.approx(each, abs=1e-12)
    assert fedmerit.predict(run, rows, site="Site a")["score"][0] != each[0]
    with pytest.raises(InputError, match="line 1, column 'clinic': 'x' is no site"):
        fedmerit.predict(run, rows.with_columns(clinic=pl.lit("x")))
    with pytest.raises(InputError, match="or add the column 'Clinic'"):
        fedmerit.predict(run, rows.drop("clinic"))


def test_every_class_has_its_probability():
    run, rows = run_network(sites(task="multiclass"), **QUICK), table(200, 7, "multiclass")
    found = fedmerit.predict(run, rows)
    names = [f"probability_{name}" for name in run.model.classes_]
    assert found.columns[:2] == ["prediction", "score"] and sorted(found.columns[2:]) == names
    chances = run.model.predict_proba(rows)
    assert chances == pytest.approx(found[names].to_numpy())
    assert chances.sum(axis=1) == pytest.approx(1)
    assert chances.max(axis=1) == pytest.approx(found["score"].to_numpy())
    assert run.model.classes_[chances.argmax(axis=1)].tolist() == found["prediction"].to_list()
    assert metrics.get_scorer("roc_auc_ovr")(run.model, rows, rows["outcome"]) > 0.8


@pytest.mark.parametrize(
    ("no", "yes", "positive"),
    [("no", "yes", None), (0, 1, None), (False, True, None), (10, 2, "2"), ("well", "ill", "ill")],
)
def test_scikit_learn_scores_the_model_whatever_the_labels(no, yes, positive):
    def relabelled(frame):
        return frame.with_columns(pl.col("outcome").replace_strict({"no": no, "yes": yes}))

    tables = {site: relabelled(frame) for site, frame in sites().items()}
    run, rows = run_network(tables, **QUICK, positive=positive), relabelled(table(300, 7))
    area = metrics.roc_auc_score(rows["outcome"] == yes, fedmerit.predict(run, rows)["score"])
    assert area > 0.85 and run.model.classes_.tolist() == sorted([no, yes])
    for frame in (rows, as_pandas(rows)):
        labels = frame["outcome"]
        assert metrics.get_scorer("roc_auc")(run.model, frame, labels) == pytest.approx(area)
        assert -metrics.get_scorer("neg_log_loss")(run.model, frame, labels) < 0.5
        accuracy = metrics.get_scorer("accuracy")(run.model, frame, labels)
        assert run.model.score(frame, labels) == accuracy > 0.75


def test_joined_classes_are_zero_and_one():
    run = run_network(sites(task="multiclass"), **QUICK, positive="high,mid")
    rows = table(200, 7, "multiclass")
    assert metrics.get_scorer("roc_auc")(run.model, rows, rows["outcome"] != "low") > 0.85
    with pytest.raises(InputError, match=r"classes are \[0, 1\]"):
        run.model.score(rows, rows["outcome"])


def test_scikit_learns_inspection_tools_take_the_model(results):
    rows = table(300, 7).with_columns(noise=pl.int_range(300))
    inputs, labels, model = rows.drop("outcome"), rows["outcome"], results.model
    options = {"scoring": "roc_auc", "n_repeats": 2, "random_state": 0}
    falls = permutation_importance(model, as_pandas(inputs), labels, **options).importances_mean
    assert falls[:2].min() > 0.05 and falls[3] == 0
    with pytest.raises(InputError, match=r"using\(columns="):
        permutation_importance(model, inputs, labels, **options)
    named = model.using(columns=inputs.columns)
    assert permutation_importance(
        named, inputs, labels, **options
    ).importances_mean == pytest.approx(falls)
    shown = CalibrationDisplay.from_estimator(model, inputs, labels)
    observed, _ = calibration_curve(labels == "yes", fedmerit.predict(results, rows)["score"])
    assert shown.prob_true == pytest.approx(observed)
    again = CalibratedClassifierCV(FrozenEstimator(model)).fit(as_pandas(inputs), labels)
    assert again.score(as_pandas(inputs), labels) > 0.75
    with pytest.raises(InputError, match="already fitted"):
        model.fit(inputs, labels)


def test_a_regression_has_no_probabilities():
    run, rows = run_network(sites(task="regression"), **QUICK), table(200, 7, "regression")
    r2 = metrics.get_scorer("r2")(run.model, rows, rows["outcome"])
    assert run.model.score(rows, rows["outcome"]) == pytest.approx(r2) and r2 > 0.6
    assert not hasattr(run.model, "predict_proba") and run["model"]["r2"] > 0.6


def test_the_model_is_the_same_in_memory_loaded_and_pickled(results):
    rows = table(20, 7)
    expected = results.model.predict_proba(rows)
    loaded = fedmerit.load(results.folder)
    for other in (loaded, *(pickle.loads(pickle.dumps(own)) for own in (results, loaded))):
        assert np.array_equal(other.model.predict_proba(rows), expected)
    assert np.array_equal(pickle.loads(pickle.dumps(results.model)).predict_proba(rows), expected)
    assert results["model"] == json.loads((results.folder / "results.json").read_text())["model"]


def test_the_model_does_not_import_scikit_learn(results):
    script = (
        "import sys, fedmerit; fedmerit.load(sys.argv[1]).model.predict_proba(sys.argv[2]);"
        "sys.exit('sklearn' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, results.folder, STORED / "a.csv"], check=True)


def test_a_vertical_model_takes_a_joined_frame():
    run = fedmerit.run(
        parties(300), vertical=True, id="id", label="outcome", measure="none", rounds=8
    )
    rows = table(200, 7).with_row_index("id")
    assert metrics.get_scorer("roc_auc")(run.model, rows, rows["outcome"]) > 0.8
    assert fedmerit.predict(run, rows, id="id").columns == ["id", "prediction", "score"]


def test_a_notebook_shows_users_text_as_text():
    tag = "<img src=x onerror=alert(1)>"
    tables = {tag + s: t.rename({"dose": tag, "outcome": f"y{tag}"}) for s, t in sites().items()}
    run = fedmerit.run(tables, label=f"y{tag}", model="glm", pool=100)
    page = run._repr_html_()
    assert "<img" not in page and "&lt;img src=x onerror=alert(1)&gt;a" in page
    assert f"{run['model']['auroc']:.4g}" in page and run["payouts"][f"{tag}a"] in page


def test_another_sites_missing_code_or_names_are_pointed_out(tmp_path):
    tables = sites()
    coded = tables["b"].with_columns(age=pl.when(pl.col("age") < 25).then(-99).otherwise("age"))
    tables |= {"b": coded, "c": tables["c"].rename({"dose": "mg"})}
    changes = {"missing": "b:age=-99", "rename": "c:mg=dose"}
    fedmerit.run(tables, label="outcome", model="glm", out=tmp_path, **changes)
    with pytest.warns(UserWarning, match="'-99', which means unknown at 'b'"):
        fedmerit.predict(tmp_path, coded, site="a")
    with pytest.raises(fedmerit.InputError, match="the names of 'c', give that --site"):
        fedmerit.predict(tmp_path, tables["c"])
