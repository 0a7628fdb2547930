"""`fedmerit compare`."""

import json

import polars as pl
import pytest
from helpers import already_read, command, run_network, sites, write

import fedmerit
from fedmerit.federation.site.learner import Learner
from fedmerit.runs.commands import compare as trials

OPTIONS = {"label": "outcome", "rounds": 4, "seeds": 2}


def opposed():
    tables = sites((200, 200))
    return tables | {
        "b": tables["b"].with_columns(pl.col("outcome").replace({"yes": "no", "no": "yes"}))
    }


@pytest.mark.slow
def test_the_command_recommends_personal_models_where_sites_disagree(tmp_path):
    write(tmp_path, opposed())
    study = 'files = ["a.csv", "b.csv"]\nlabel = "outcome"\n'
    study += 'rounds = 4\npool = 5\nalgorithm = "fedavg"\nseeds = 3\n'
    (tmp_path / "study.toml").write_text(study)
    output = command(
        "compare",
        tmp_path / "study.toml",
        "--candidate",
        "ditto lambda=0.05",
        "--out",
        tmp_path / "out",
    )
    assert "Recommended: ditto lambda=0.05" in output
    found = json.loads((tmp_path / "out" / "comparison.json").read_text())
    assert found["candidates"]["fedavg"]["report"]["worse_than_alone"] == ["a", "b"]
    assert pl.read_csv(tmp_path / "out" / "comparison.csv").height == 4
    assert "<svg" in (tmp_path / "out" / "report.html").read_text()


def test_a_tie_keeps_the_first_and_one_seed_reports_what_run_does():
    found = fedmerit.compare(sites(), **OPTIONS, candidate=["fedprox mu=0", "fedavg"])
    assert found["recommended"] == "fedprox mu=0"
    single = fedmerit.compare(sites(), **OPTIONS | {"seeds": 1}, algorithm="fedavg,median")
    run = run_network(sites(), label="outcome", rounds=4, measure="none", algorithm="fedavg")
    assert single["candidates"]["fedavg"]["report"]["mean"] == pytest.approx(
        run["model"]["utility"]
    )
    assert single["references"]["pooled"]["mean"] == pytest.approx(run["pooled"]["utility"])


def test_no_choosing_trial_sees_a_reporting_row(monkeypatch):
    start, seen = Learner.__init__, {True: [], False: []}

    def watched(learner, name, rows, request, *rest):
        start(learner, name, rows, request, *rest)
        used = [learner._validation, *[learner._training] * request.trial.nested]
        if name == "a":
            seen[request.trial.nested].append(
                {row.tobytes() for part in used for row in part.numbers}
            )

    monkeypatch.setattr(Learner, "__init__", watched)
    distinct = {
        site: rows.unique(["age", "dose"], maintain_order=True) for site, rows in sites().items()
    }
    fedmerit.compare(distinct, **OPTIONS, algorithm="fedavg,median")
    assert len(seen[False]) == 4 and all(rows == seen[False][0] for rows in seen[False])
    assert not seen[False][0] & set().union(*seen[True])


def test_it_resumes_and_refuses_changes(tmp_path, monkeypatch):
    options, trial, calls = (
        OPTIONS | {"algorithm": "fedavg,median", "out": tmp_path},
        trials._trial,
        [],
    )

    def counted(*arguments, **keywords):
        calls.append(arguments)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return trial(*arguments, **keywords)

    monkeypatch.setattr(trials, "_trial", counted)
    with pytest.raises(KeyboardInterrupt):
        fedmerit.compare(sites(), **options)
    with pytest.raises(fedmerit.InputError, match="not empty"):
        fedmerit.compare(sites(), **options)
    with pytest.raises(fedmerit.InputError, match="have changed"):
        fedmerit.compare(sites(seed=1), **options, resume=True)
    resumed = fedmerit.compare(sites(), **options, resume=True)
    assert len(calls) == 9 and resumed == fedmerit.compare(sites(), **options | {"out": None})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "ditto"}, "two candidates"),
        ({"candidate": ["fedavg", "ditto mu=1"]}, "Candidate 'ditto mu=1'"),
        ({"candidate": ["fedavg", "holdout=0.5"]}, "same for every candidate"),
        ({"seeds": 0}, "--seeds"),
    ],
)
def test_bad_comparisons_are_refused(options, message):
    with pytest.raises(fedmerit.InputError, match=message):
        fedmerit.compare(sites(), **OPTIONS | options)


def test_the_baselines_do_not_depend_on_the_order_of_candidates():
    tables, candidates = already_read(sites((80, 80))), ["fedavg rounds=1", "fedprox rounds=4"]
    one, other = (
        fedmerit.compare(tables, label="outcome", candidate=order, seeds=1)
        for order in (candidates, candidates[::-1])
    )
    assert one["references"] == other["references"]
