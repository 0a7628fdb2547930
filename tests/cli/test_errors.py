import polars as pl
import pytest
from helpers import run_network, sites, table, write

import fedmerit


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": None}, "--label"),
        ({"label": "outcom"}, "Site 'a'.*no column 'outcom'.*Did you mean 'outcome'"),
        ({"rounds": 0}, "--rounds"),
        ({"learning_rate": float("nan")}, "--learning-rate"),
        ({"round": 3}, "Did you mean 'rounds'"),
        ({"measure": "shapely"}, "Did you mean 'shapley'"),
        ({"measure": "none,loo"}, "cannot be combined"),
        ({"evaluations": 3}, "at least 7 evaluations"),
        ({"estimator": "permutation", "evaluations": 10}, "at least 12 evaluations"),
        ({"estimator": "gtg", "measure": "shapley"}, "needs a per-round measure"),
        ({"measure": "individual-round", "utility": "loss"}, "against a site"),
        ({"estimator": "gradient-path"}, "needs --utility loss"),
        ({"owner": ["a=x", "b=x", "c=x"]}, "no one to compare"),
        ({"owner": "d=x"}, "--owner names no site"),
        ({"owner": "a=x", "measure": "cosine"}, "one by one, but --owner"),
        ({"measure": "song-multi-round", "baseline": "initial"}, "remove --baseline"),
        ({"evaluations": 10**9}, "--evaluations"),
        ({"utility": "r2"}, "does not suit a binary task"),
        ({"plant": "d=free-rider"}, "--plant.*'d'"),
        ({"plant": "a=label-noise:3"}, "not a fault"),
        ({"plant": "a=label-noise"}, "not a fault"),
        ({"decimal": "d=comma"}, "--decimal.*'d'"),
        ({"drop": "dos"}, "Did you mean 'dose'"),
        ({"drop": "age,dose,ward"}, "No column is left"),
        ({"task": "regression", "label": "ward"}, "is not a number"),
        ({"task": "binary", "label": "ward"}, "--positive"),
        ({"model": "linear", "hidden": "8"}, "--hidden applies"),
        ({"hidden": "100000,100000"}, "parameters"),
        ({"smooth": "mean:0"}, "--smooth"),
        ({"validation": table(50, 0).drop("age")}, "validation file.*'age'"),
        ({"validation": table(50, 0, "multiclass")}, "line 1, column 'outcome'"),
    ],
)
def test_bad_options_are_refused_and_leave_no_folder(options, message, tmp_path):
    with pytest.raises(fedmerit.InputError, match=message):
        run_network(sites(), **{"label": "outcome", **options}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (None, "No files"),
        (["nowhere.csv", "other.csv"], "Site 'nowhere'.*does not exist"),
        ("nowhere.toml", "cannot be read"),
        (sites((50,)), "only one site"),
        ({"a": 5, "b": 6}, "a path, a data frame"),
        (
            {s: t.with_columns(outcome=pl.lit("no")) for s, t in sites().items()},
            "one class at every site",
        ),
    ],
)
def test_bad_files_are_refused(files, message):
    with pytest.raises(fedmerit.InputError, match=message):
        run_network(files, label="outcome")


@pytest.mark.parametrize(("task", "rate"), [("regression", 50), ("binary", 1e6), ("binary", 1e300)])
def test_divergence_names_the_round_and_site(task, rate, tmp_path):
    with pytest.raises(
        fedmerit.RunError, match=r"diverged at site 'a' in round 1.*--learning-rate"
    ):
        run_network(sites(task=task), label="outcome", learning_rate=rate, out=tmp_path)
    assert not (tmp_path / "results.json").exists()


def test_an_existing_folder_is_never_overwritten(tmp_path):
    paths = write(tmp_path, sites())
    run_network(paths, label="outcome", rounds=1, out=tmp_path / "run")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    for out, resume in [
        (tmp_path / "run", False),
        (tmp_path, False),
        (tmp_path, True),
        (paths[0], False),
    ]:
        with pytest.raises(fedmerit.InputError, match="new folder"):
            run_network(paths, label="outcome", rounds=2, out=out, resume=resume)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
