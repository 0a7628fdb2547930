import numpy as np
import polars as pl
import pytest
from helpers import already_read, command, sites, stopped_after, table, write

import fedmerit
from fedmerit.federation.site.learner import Learner

AUTO = {"label": "outcome", "model": "auto", "measure": "none", "skip_pooled": True}


def chequered(rows, seed):
    x = np.random.default_rng(seed).uniform(0, 3, (rows, 2))
    return pl.DataFrame({"u": x[:, 0], "v": x[:, 1], "outcome": (x[:, 0] > 1) ^ (x[:, 1] > 2)})


@pytest.mark.slow
def test_it_keeps_the_glm_for_a_linear_rule_and_gives_that_models_run(tmp_path):
    tables = sites((2500, 1500))
    auto = fedmerit.run(tables, **AUTO, out=tmp_path / "run")
    assert auto["model_choice"]["chosen"] == auto["model"]["name"] == "glm"
    assert list(auto["model_choice"]["scores"]) == ["glm", "trees", "mlp"]
    assert auto["coefficients"] == fedmerit.run(tables, **AUTO | {"model": "glm"})["coefficients"]
    assert "automatic choice is glm" in (tmp_path / "run" / "report.html").read_text()
    fedmerit.verify(tmp_path / "run")


@pytest.mark.slow
def test_it_takes_trees_for_a_rule_of_steps():
    results = fedmerit.run({s: chequered(400, i) for i, s in enumerate("ab")}, **AUTO, rounds=12)
    scores = results["model_choice"]["scores"]
    assert results["model"]["name"] == "trees" and scores["trees"] > scores["glm"] + 0.1


def test_the_rows_that_judge_the_model_take_no_part_in_the_choice(monkeypatch):
    seen, start = [], Learner.__init__

    def recording(self, name, *arguments):
        start(self, name, *arguments)
        if name == "a":
            sides = (
                self.rows(side).numbers.astype(np.float32) for side in ("training", "validation")
            )
            seen.append([set(map(tuple, rows.round(4))) for rows in sides])

    monkeypatch.setattr(Learner, "__init__", recording)
    fedmerit.run({s: chequered(150, i) for i, s in enumerate("ab")}, **AUTO, rounds=12)
    *trials, (training, held_out) = seen
    assert len(trials) == 9 and len(held_out) == 45
    assert all((inner | judges) == training for inner, judges in trials)


def test_a_validation_file_takes_no_part_in_the_choice():
    tables = already_read(sites())
    first, second = (
        fedmerit.run(tables, **AUTO, rounds=2, validation=table(100, seed))["model_choice"]
        for seed in (7, 8)
    )
    assert first == second and first["scores"]


@pytest.mark.parametrize(
    ("options", "chosen"),
    [({"holdout": 0}, "glm"), ({"hidden": 8}, "mlp"), ({"set": "depth=2"}, "trees")],
)
def test_options_that_suit_one_model_decide(options, chosen):
    choice = fedmerit.run(sites(), **AUTO, rounds=8, **options)["model_choice"]
    assert choice["chosen"] == chosen and len(choice["ruled_out"]) == 2 and not choice["scores"]


def test_no_privacy_is_spent_on_trials():
    results = fedmerit.run(sites(), **AUTO, rounds=2, epsilon=5, validation=table(200, 7))
    choice = results["model_choice"]
    assert (choice["splits"], choice["chosen"], list(choice["ruled_out"])) == (0, "mlp", ["trees"])


def test_bad_input_is_named_once_and_contradictions_for_each_model():
    with pytest.raises(fedmerit.InputError, match="outcom") as refusal:
        fedmerit.run(sites(), **AUTO | {"label": "outcom"})
    assert "--model auto" not in str(refusal.value)
    with pytest.raises(fedmerit.InputError, match=r"no model.*For glm.*For trees.*For mlp"):
        fedmerit.run(sites(), **AUTO, hidden=8, holdout=0)


def test_a_stopped_run_goes_on_with_the_model_that_it_chose(tmp_path):
    tables, options = sites(), AUTO | {"rounds": 8, "out": tmp_path / "run"}
    stopped_after(1, tables, **options)
    resumed = fedmerit.run(tables, **options, resume=True)
    whole = fedmerit.run(tables, **options | {"out": None})
    assert (resumed["model"], resumed["model_choice"]) == (whole["model"], whole["model_choice"])


def test_it_is_the_default_in_python_toml_and_the_command(tmp_path):
    files = write(tmp_path, sites())
    (tmp_path / "study.toml").write_text(
        'files = ["a.csv", "b.csv", "c.csv"]\nlabel = "outcome"\nmeasure = "none"'
    )
    given = fedmerit.run(files, label="outcome", measure="none")["model_choice"]
    assert list(given["scores"]) == ["glm", "trees", "mlp"]
    assert fedmerit.run(tmp_path / "study.toml")["model_choice"] == given
    assert given["reason"] in " ".join(
        command("run", tmp_path / "study.toml", "--out", tmp_path / "run").split()
    )


@pytest.mark.parametrize(
    ("options", "model"),
    [
        ({"formula": "u * v"}, "glm"),
        ({"impute": 5}, "glm"),
        ({"cluster": "site"}, "glm"),
        ({"site_effects": "random"}, "glm"),
        ({"epochs": 2, "rounds": 2}, "mlp"),
        ({"sensitive": "u:1.5", "fair": "statistical-parity", "drop": "u", "rounds": 2}, "mlp"),
    ],
)
def test_it_takes_a_model_that_can_do_what_else_was_asked(options, model):
    tables = {site: chequered(300, seed) for seed, site in enumerate("ab")}
    assert (
        fedmerit.run(tables, label="outcome", measure="none", **options)["model"]["name"] == model
    )


def test_a_fit_that_would_not_converge_is_not_chosen():
    choice = fedmerit.run(sites(), label="outcome", measure="none", rounds=2)["model_choice"]
    assert choice["chosen"] != "glm" and "not converged" in choice["ruled_out"]["glm"]


def test_it_goes_on_to_the_next_best_where_only_the_run_shows_that_the_best_cannot():
    """A regression without some site needs each one's own sums, and one site has two cases."""
    tables = sites((2500, 1500, 200))
    cases = pl.when(pl.int_range(pl.len()) < 2).then(pl.lit("yes")).otherwise(pl.lit("no"))
    tables["c"] = tables["c"].with_columns(outcome=cases)
    choice = fedmerit.run(tables, label="outcome", measure="loo", harmful="keep")["model_choice"]
    assert choice["chosen"] != "glm" and "own sums" in choice["ruled_out"]["glm"]
