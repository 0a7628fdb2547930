import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import polars as pl
import pytest
from helpers import ROOT, parties, patients, people, write
from typer.main import get_command
from typer.testing import CliRunner

import fedmerit
from fedmerit.cli import reference
from fedmerit.cli.commands import app
from fedmerit.cli.deferred import complete
from fedmerit.cli.help import ALL, TOPIC
from fedmerit.data import stops
from fedmerit.deploy.site.plan_wording import BEYOND_THE_RULE

SOURCE, DOCS = ROOT / "src" / "fedmerit", ROOT / "docs"
MANUAL = sorted(DOCS.glob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL, *sorted(DOCS.glob("reference/*.md"))]
# These are run word for word, code included.
WALKTHROUGHS = [ROOT / "README.md", DOCS / "tutorial.md"]
# It needs data that is not bundled, so benchmarks/studies.py runs it.
EXAMPLE = re.search(r"(?s)## A worked example.*?\n## ", (DOCS / "regression.md").read_text())[0]
# Commands that a test cannot run, with the file and the words by which something else runs them.
RUN_ELSEWHERE = {
    "pip install .": ("tests/cli/test_command.py", "def test_the_demo_runs_from_a_wheel"),
    "make demo": (".ci/run", " lint demo\n"),
    "make test": (".ci/run", "\nmake test\n"),
}


def test_the_manual_is_short():
    assert len(MANUAL) <= 15 and sum(len(page.read_text().split()) for page in MANUAL) <= 20_000
    others = set(DOCS.rglob("*.md")) - set(MANUAL)
    generated = {DOCS / "reference" / name for name in reference.PAGES}
    assert generated <= others
    for page in others - generated:
        # The rest of the reference comes from docstrings.
        prose = re.sub(r"(?m)^(#|:::|    options:).*", "", page.read_text())
        assert len(prose.split()) < 50, page


@pytest.mark.parametrize("name", reference.PAGES)
def test_the_reference_is_current(name):
    page = (DOCS / "reference" / name).read_text()
    assert page == reference.PAGES[name](), "Run: python -m fedmerit.cli.reference docs"


def test_the_manual_gives_every_stop_and_the_limit_that_sites_approve():
    page = (DOCS / "input.md").read_text()
    assert [kind for kind in stops.KINDS if f"`{kind}`" not in page] == []
    assert BEYOND_THE_RULE in " ".join((DOCS / "privacy.md").read_text().replace("`", "").split())


def test_commands_options_and_extras_that_the_manual_names_exist():
    names = [own.callback.__name__ for own in app.registered_commands]
    complete(app, names)
    flags = {"--help", ALL, TOPIC, "--all-measures"}
    for command in get_command(app).commands.values():
        flags |= {flag for own in command.params for flag in (*own.opts, *own.secondary_opts)}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for page in {*WALKTHROUGHS, *MANUAL} - {DOCS / "performance.md"}:
        text = page.read_text()
        assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text)) <= flags, page
        assert set(re.findall(r"`fedmerit (\w+)", text)) <= set(names), page
        extras = ",".join(re.findall(r"'\.\[(.+?)\]'", text)).split(",")
        assert set(extras) <= {"", *project["optional-dependencies"]}, page


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_links_lead_to_headings_that_exist():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text()):
            text = (page.parent / target if target else page).read_text()
            headings = re.findall(r"(?m)^#+ (.+)$", text)
            anchors = {re.sub("[ -]+", "-", re.sub(r"[^\w -]", "", h).lower()) for h in headings}
            assert anchor in anchors, f"{page.name} links to {target}#{anchor}"


def test_source_files_that_the_manual_names_exist():
    for page in PAGES:
        for path in re.findall(r"`((?:\w+/)+\w+\.py)`", page.read_text()):
            assert (SOURCE / path).exists() or (ROOT / path).exists(), f"{page.name} names {path}"


def test_the_architecture_lists_the_layers_that_are_enforced():
    page = (ROOT / "CONTRIBUTING.md").read_text()
    table = page.split("## Layers")[1].split("\n## ")[0]
    cells = re.findall(r"(?m)^\| (`.+?) \|", table)
    tools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]
    enforced = " | ".join(tools["importlinter"]["contracts"][0]["layers"]).split(" | ")
    assert ["__main__", *re.findall(r"`(\w+)", " ".join(cells))] == enforced


def test_every_method_names_a_test_that_exists():
    rows = re.findall(r"(?m)^(--.+): (\w+) (\w+)$", (ROOT / "tests/method_tests.txt").read_text())
    wanted = {f"{option} {name}" for option, own in reference.METHODS.items() for name in own}
    assert wanted - {option for option, *_ in rows} == {"--estimator auto", "--estimator exact"}
    for _, file, name in rows:
        assert f"def test_{name}(" in next((ROOT / "tests").rglob(f"test_{file}.py")).read_text()


def test_the_command_leads_with_the_recommended_methods():
    shown = " ".join(CliRunner().invoke(app, ["methods"]).output.split("Every method")[0].split())
    assert "--mitigation constraint" in shown and "zafar" not in shown


def commands(page):
    """Those that need a server, a cluster or minutes have tests of their own."""
    blocks = re.findall(r"(?s)```sh\n(.*?)```", page.read_text().replace(EXAMPLE, ""))
    joined = (block.replace("\\\n", "") for block in blocks)
    lines = (shlex.split(line, comments=True) for block in joined for line in block.splitlines())
    elsewhere = {"provision", "coordinator", "site", "--engine", "--kit", "reproduce"}
    elsewhere |= {
        "request",
        "add",
        "remove",
        "renew",
        "install",
        "members",
        "doctor",
        "ui",
        "account",
    }
    elsewhere |= {
        "plans",
        "approve",
        "decline",
        "log",
        "received",
        "deliver",
        "--root",
        "--receipt",
    }
    return [
        words[1:] for words in lines if words[:1] == ["fedmerit"] and elsewhere.isdisjoint(words)
    ]


@pytest.mark.parametrize(
    "page",
    [p for p in MANUAL if commands(p) and p not in WALKTHROUGHS],
    ids=lambda p: p.stem,
)
@pytest.mark.slow
def test_the_manuals_commands_run(page, tmp_path, monkeypatch):
    names = ("north", "south", "east", "new", *"abcd")
    tables = {
        name: people(200, seed).with_columns(outcome="hired", decision="hired")
        for seed, name in enumerate(names)
    }
    # Only where the page needs them, since any other study would take them as inputs.
    further = {"income": pl.col("hired"), "patient_id": pl.int_range(pl.len()) // 2}
    named = {word for words in commands(page) for word in words}
    further = {name: column for name, column in further.items() if name in named}
    tables = {name: table.with_columns(**further) for name, table in tables.items()}
    write(
        tmp_path,
        tables
        | parties(100)
        | {name: patients(400, i) for i, name in enumerate(("lyon", "oslo", "bern", "patients"))}
        | {"measured": pl.DataFrame({"site": [*"ab"], "contribution": [1, 2]})},
    )
    tables["south"].write_excel(tmp_path / "south.xlsx")
    tables["east"].write_parquet(tmp_path / "east.parquet")
    for block in re.findall(r"(?s)```python\n# (\w+\.py)(.*?)```", page.read_text()):
        (tmp_path / block[0]).write_text("#" + block[1])
    monkeypatch.chdir(tmp_path)
    shorter = {
        "run": ["--rounds", "6", "--epochs", "1"],
        "compare": ["--rounds", "1", "--seeds", "1"],
    }
    for words in commands(page):
        # These take no epochs, and stop by themselves.
        brief = () if {"glm", "cox", "trees", "auto"} & set(words) else shorter.get(words[0], ())
        if words[0] == "run" and "patient_id" in further and "--person" not in words:
            brief = [*brief, "--drop", "patient_id", "--accept", "repeating-id"]
        complete(app, words)
        done = CliRunner().invoke(app, [*words, *brief], catch_exceptions=False)
        assert done.exit_code == 0, done.output


@pytest.mark.parametrize("page", WALKTHROUGHS, ids=lambda page: page.stem)
@pytest.mark.slow
def test_a_walkthrough_runs_as_written_and_prints_what_it_shows(page, tmp_path):
    assert_runs_as_written(text := page.read_text(), tmp_path)
    # Then the commands within sentences. One that has no arguments is only being named.
    for line in re.findall(r"`(fedmerit \w+ [^`]+)`", text):
        _printed(
            ["bash", "-c", line.replace("HEX", fedmerit.load(tmp_path / "run").digest)], tmp_path
        )


def assert_runs_as_written(text, folder):
    printed = []
    for language, block in re.findall(r"(?s)```(\w*)\n(.*?)```", text):
        if language == "text":
            # Figures may differ in their last digits on another processor.
            for word in block.split():
                assert word in printed or any(_near(word, own) for own in printed), (word, printed)
        elif language == "python":
            printed = _printed([sys.executable, "-c", block], folder)
        else:
            assert language == "sh"
            block = re.sub(r"(?m)^((?:make|pip) [^#\n]*).*", _assert_run_elsewhere, block)
            printed = _printed(["bash", "-e", "-c", block], folder)


def _assert_run_elsewhere(line):
    file, words = RUN_ELSEWHERE[line[1].strip()]
    assert words in (ROOT / file).read_text()
    return ""


def _printed(line, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "COLUMNS": "120"}
    done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def _near(shown, printed):
    try:
        one, other = (float(word.replace(",", "").rstrip("%")) for word in (shown, printed))
    except ValueError:
        return False
    return one == pytest.approx(other, rel=0.01, abs=0.002)


@pytest.mark.slow
def test_the_site_builds_strictly_with_search_and_the_python_reference(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(build, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    index = (tmp_path / "search" / "search_index.json").read_text().lower()
    assert all(term in index for term in ("confidence interval", "non-iid", "demographic parity"))
    assert not re.findall(
        r'<(?:script|link)[^>]+"(?:https?:)?//', (tmp_path / "index.html").read_text()
    )
    assert "Train one model across sites" in (tmp_path / "reference" / "python.html").read_text()
    assert "gain_margin" in (tmp_path / "reference" / "formats.html").read_text()
