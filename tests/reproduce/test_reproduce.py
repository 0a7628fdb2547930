import json
import sys

import numpy as np
import polars as pl
import pytest
from helpers import run_network
from matplotlib.layout_engine import ConstrainedLayoutEngine

import fedmerit
from fedmerit import cli, demo
from fedmerit.reproduce import adult as claims
from fedmerit.reproduce import centres, closed_forms
from fedmerit.reproduce.adult import SYMBOLS
from fedmerit.reproduce.centres import TABLE_1, synthetic_centres


@pytest.mark.parametrize("step", closed_forms.STEPS)
def test_section_5_3_matches_its_closed_forms_at_every_round(step):
    found, rho = closed_forms.compare(step, 60), closed_forms.CORRELATION
    assert found["ML"] == pytest.approx(
        [rho**2 * (1 - (1 - 2 * step) ** r) ** 2 for r in range(1, 61)], abs=1e-6
    )
    assert found["MLa"] == pytest.approx([4 * step**2 * rho**2] * 60, abs=1e-6)
    assert found["ratio"] == pytest.approx(1 / (4 * step**2), rel=1e-4)


def test_the_generator_follows_table_1_and_says_that_it_is_synthetic():
    table = synthetic_centres()
    assert table.shape == (8386, 2 + 2 + 5 + 65)
    for centre, expected in TABLE_1.items():
        rows = table.filter(pl.col("location") == f"{centre} (synthetic)")
        found = (
            len(rows),
            rows["synthetic_label"].mean(),
            (rows["sex"] == "male").mean(),
            rows["age"].median(),
        )
        assert found == pytest.approx(expected, abs=0.004)


def test_an_order_holds_with_one_swap_but_not_two():
    orders = [
        claims._order(np.array(values))
        for values in ([4, 3, 2, 1], [3, 4, 2, 1], [3, 4, 1, 2], [1, 2, 3, 4])
    ]
    assert orders == pytest.approx([1, 0.8, 0.6, -1])
    assert [claims._ordering("SZ", "", "", order)[3] for order in orders] == [
        True,
        True,
        False,
        False,
    ]


@pytest.fixture
def command(monkeypatch, capsys):
    """The real one, in this process so that its tables can be small."""
    few = demo.adult().select("age", "sex", "hours-per-week", "income").head(600)
    monkeypatch.setattr(demo, "adult", lambda: few)
    monkeypatch.setattr(centres, "TABLE_1", dict.fromkeys(TABLE_1, (80, 0.5, 0.5, 30)))
    monkeypatch.setattr(centres, "_SIGNS", 3)
    # Most of the time would go to the spacing of panels.
    monkeypatch.setattr(ConstrainedLayoutEngine, "execute", lambda *_: None)

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["fedmerit", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        output = "".join(capsys.readouterr())
        assert ended.value.code == code, output
        return output

    return run


@pytest.mark.slow  # It draws thirteen figures, and makes 28 short runs.
def test_the_command_counts_table_2_draws_every_figure_and_its_study_file_runs(command, tmp_path):
    out = tmp_path / "out"
    output = command("reproduce", "--rounds", 2, "--out", out, "--stroke", tmp_path / "absent.csv")
    assert "skipped" in output
    assert "SYNTHETIC" in output
    assert sorted(int(path.name[7:9]) for path in out.glob("figure-*.png")) == list(range(2, 13))
    findings = json.loads((out / "findings.json").read_text())
    assert set(findings) == {"table-2", "two-users", "adult", "synthetic"}
    assert all(row["counted"] == row["paper"] for row in findings["table-2"])
    at_four = {row["measure"]: row["counted"] for row in findings["table-2"] if row["users"] == 4}
    assert at_four == {"SV": [8, 11], "SVa": [1, 11], "ML": [4, 5], "MLa": [1, 5]}
    runs = [fedmerit.load(path.parent) for path in out.rglob("ledger.jsonl")]
    assert [run["settings"]["algorithm"] for run in runs] == ["fedavg"] * 7
    assert {name for run in runs for name in run.get("contributions", ())} == set(SYMBOLS)
    synthetic_centres().rename({"synthetic_label": "evd"}).write_csv(out / "ebola.csv")
    assert len(run_network(out / "ebola.toml", rounds=1)["roc"]) == 12
    assert "other files" in command("reproduce", "--out", tmp_path, code=2)


def test_figure_6_draws_the_paths_whose_losses_the_engine_finds():
    found, paths = closed_forms.compare(0.25, 4), closed_forms.paths(0.25, 4)
    # The joint loss is a model's squared length, and the intercept's part is the same on both paths.
    without_u1 = np.square(paths["alone"][1]).sum(axis=1) - np.square(paths["shared"]).sum(axis=1)
    assert found["ML"] == pytest.approx(without_u1[1:], abs=1e-5)
    assert paths["local"].mean(axis=0) == pytest.approx(paths["shared"][1:])
