"""A command may stop at any write, and `verify` judges the files that people read."""

import csv
import shutil
import subprocess
import sys
from itertools import count

import polars as pl
import pytest
from helpers import sites, write
from python_calamine import CalamineWorkbook
from report_cache import reports_drawn_once  # noqa: F401

import fedmerit
from fedmerit import InputError, RunError
from fedmerit.core import files
from fedmerit.runs.inputs import gather

NAMES = ["Zürich 東京", "1.10", "=a\x1b[2J\nb"]


@pytest.fixture(scope="module")
def paid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paid") / "run"
    tables = dict(zip(NAMES, sites((250, 150, 100)).values(), strict=True))
    fedmerit.run(tables, label="outcome", model="glm", pool="1000", split="rows=100", out=folder)
    return folder


def contents(folder):
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("[!.]*") if p.is_file()
    }


def stops(work, prepare):
    """Yields after `work` was stopped at its first write, then at its second, until it gets through."""
    for place in count():
        prepare()
        writes, write = count(), files._write

        def stopping(path, mode, content, writes=writes, write=write, place=place):
            if next(writes) == place:
                write(path, mode, content[: len(content) // 2])
                raise KeyboardInterrupt
            write(path, mode, content)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(files, "_write", stopping)
            try:
                work()
            except KeyboardInterrupt:
                pass
            else:
                assert place, "nothing was written"
                return
        yield


@pytest.mark.slow
def test_a_payment_stopped_at_any_write_is_old_or_new_or_says_that_it_is_neither(paid, tmp_path):
    def fresh():
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(paid, run)

    run, outcomes = tmp_path / "run", set()
    for _ in stops(lambda: fedmerit.pay(run, pool="777"), fresh):
        try:
            fedmerit.verify(run)
        except RunError as error:
            assert "cut short" in str(error)
            outcomes.add("cut short")
            fedmerit.rebuild_report(run)
            fedmerit.verify(run)
        shown = pl.read_csv(run / "payouts.csv")["payout"].sum()
        assert shown == float(fedmerit.load(run)["payment"]["paid"])
        outcomes.add(shown)
    assert outcomes == {1000, 777, "cut short"}


@pytest.mark.parametrize(
    "name", ["predict", "report", "export", "evaluate", "describe", "account", "pay", "audit"]
)
def test_other_commands_stopped_at_any_write_leave_whole_files_and_harm_nothing(
    name, paid, tmp_path
):
    data, out, before = write(tmp_path, sites((60, 60))), tmp_path / "out", contents(paid)
    claims = pl.DataFrame({"site": [*"ab"], "contribution": [1, 2]})
    decided = {s: t.with_columns(decision="outcome") for s, t in sites((90, 90)).items()}
    work = {
        "predict": lambda: fedmerit.predict(paid, data[0], out=out / "scores.csv"),
        "report": lambda: fedmerit.rebuild_report(paid),
        "export": lambda: fedmerit.export(paid, format="csv", out=out / "card.csv"),
        "evaluate": lambda: fedmerit.evaluate(paid, data[0], out=out),
        "describe": lambda: fedmerit.describe(data, out=out),
        "account": lambda: fedmerit.account([paid], out=out),
        "pay": lambda: fedmerit.pay(claims, pool="9", out=out),
        "audit": lambda: fedmerit.audit(decided, prediction="decision", sensitive="ward", out=out),
    }[name]

    def empty():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()

    left = [contents(out) for _ in stops(work, empty)]
    assert all(part.items() <= contents(out).items() for part in left) and contents(paid) == before


@pytest.mark.parametrize("name", ["statements/4-extra.html", "statements/old/1.html"])
def test_an_added_statement_is_noticed(name, paid, tmp_path):
    run = shutil.copytree(paid, tmp_path / "run")
    (run / name).parent.mkdir(exist_ok=True)
    (run / name).write_text("999999.00")
    with pytest.raises(RunError, match=f"did not write '{name}'"):
        fedmerit.verify(run)


def test_an_edited_file_is_not_excused_by_a_hidden_copy(paid, tmp_path):
    run = shutil.copytree(paid, tmp_path / "run")
    fedmerit.pay(run, pool="777")
    shutil.copy(run / "payouts.csv", run / ".payouts.csv.next")
    (run / "payouts.csv").write_text("site,payout\na,999999.00\n")
    with pytest.raises(RunError, match="Do not pay by it"):
        fedmerit.verify(run)


def test_names_reach_programs_and_spreadsheets_as_text_without_control_characters(paid):
    with (paid / "payouts.csv").open(encoding="utf-8", newline="") as file:
        plain = {row["site"]: row["payout"] for row in csv.DictReader(file)}
    due = [fedmerit.load(paid)["payouts"][name] for name in NAMES]
    assert plain == dict(zip([*NAMES[:2], r"'=a\x1b[2J\nb"], due, strict=True))
    _, *rows = CalamineWorkbook.from_path(paid / "payouts.xlsx").get_sheet_by_index(0).to_python()
    assert [row[0] for row in rows] == sorted([*NAMES[:2], r"=a\x1b[2J\nb"])
    assert sorted(row[1] for row in rows) == sorted(map(float, due))


@pytest.mark.parametrize(
    "text", ["1,500.00", "12,500", "250,000", "1.500,00", "1500,50", "900,1,500.00"]
)
def test_budgets_that_could_be_one_amount_are_refused(text):
    with pytest.raises(InputError, match=r"--budgets: .* is ambiguous"):
        gather(None, {"budgets": text})


@pytest.mark.parametrize(
    "text", ["100,200,300", "1.00,500.00", "1500,800", "50, 100", "500.00,500.00"]
)
def test_clear_budgets_are_taken(text):
    assert len(gather(None, {"budgets": text}).study.rewards.budgets) == text.count(",") + 1


@pytest.mark.parametrize("module", ["typer", "fedmerit.cli.flags"])
def test_an_interrupt_while_the_command_loads_leaves_no_traceback(module):
    program = f"""
import os, signal, sys
def hook(event, details):
    if event == "import" and details[0] == {module!r}:
        os.kill(os.getpid(), signal.SIGINT)
sys.addaudithook(hook)
sys.argv = ["fedmerit", "run", "--help-all"]
from fedmerit.cli import main
main()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")
