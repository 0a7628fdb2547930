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
from typer.testing import CliRunner

from fedmerit.cli.commands import app
from fedmerit.cli.deferred import complete
from fedmerit.cli.reference import RECOMMENDED, REGISTERS, options_page, with_queries
from fedmerit.deploy.site.plan_wording import BEYOND_THE_RULE
from fedmerit.fairness.settings import MITIGATIONS
from fedmerit.models.training.algorithms import ALGORITHMS
from fedmerit.payouts.settings import REWARDS
from fedmerit.runs.study.vertical import PROTOCOLS
from fedmerit.valuation.measures import MEASURES

SOURCE = ROOT / "src" / "fedmerit"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These are run word for word, code included: the examples in benchmarks/studies.py.
WALKTHROUGHS = [ROOT / "README.md", ROOT / "docs" / "tutorial.md"]
EXAMPLES = {
    ROOT / "docs" / "example-clinical.md": "stroke/twelve_countries.csv",
    ROOT / "docs" / "example-multicentre.md": "stroke/twelve_countries.csv",
    ROOT / "docs" / "example-banks.md": "credit/UCI_Credit_Card.csv",
}


def test_the_page_on_what_leaves_a_site_is_current():
    page = (ROOT / "docs" / "what-leaves.md").read_text()
    assert page == with_queries(page) and BEYOND_THE_RULE in page.replace("`", "")


def test_the_options_page_is_current():
    assert (ROOT / "docs" / "options.md").read_text() == options_page()


@pytest.mark.parametrize(
    ("topic", "methods"),
    [
        ("measures", MEASURES),
        ("algorithms", ALGORITHMS),
        ("rewards", REWARDS),
        ("fairness", MITIGATIONS),
        ("vertical", PROTOCOLS),
    ],
)
def test_every_method_is_documented(topic, methods):
    page = (ROOT / "docs" / f"{topic}.md").read_text()
    assert [name for name in methods if f"`{name}`" not in page] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_links_lead_to_headings_that_exist():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text()):
            text = (page.parent / target if target else page).read_text()
            headings = re.findall(r"(?m)^#+ (.+)$", text)
            anchors = {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}
            assert anchor in anchors, f"{page.name} links to {target}#{anchor}"


def test_source_files_that_the_manual_names_exist():
    for page in PAGES:
        for path in re.findall(r"`((?:\w+/)+\w+\.py)`", page.read_text()):
            assert (SOURCE / path).exists() or (ROOT / path).exists(), f"{page.name} names {path}"


def test_the_architecture_lists_the_layers_that_are_enforced():
    page = (ROOT / "docs" / "architecture.md").read_text()
    table = page.split("## Layers")[1].split("\n## ")[0]
    cells = re.findall(r"(?m)^\| (`.+?) \|", table)
    tools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]
    enforced = " | ".join(tools["importlinter"]["contracts"][0]["layers"]).split(" | ")
    assert ["__main__", *re.findall(r"`(\w+)", " ".join(cells))] == enforced


def test_the_table_of_methods_is_whole_and_its_tests_exist():
    rows = re.findall(
        r"(?m)^\| `(.+?)` \|.*`(\w+): (\w+)` \|$", (ROOT / "docs" / "methods.md").read_text()
    )
    wanted = {
        f"{option} {name}"
        for option, own in {"--measure": MEASURES, **REGISTERS}.items()
        for name in own
    }
    assert wanted <= {option for option, *_ in rows}
    for _, file, name in rows:
        assert f"def test_{name}(" in next((ROOT / "tests").rglob(f"test_{file}.py")).read_text()


def test_the_command_and_the_manual_lead_with_the_same_recommendations():
    page = (ROOT / "docs" / "methods.md").read_text().split("## Every method")[0]
    assert dict(re.findall(r"(?m)^\| (.+) \| `(.+)` \|$", page)) == RECOMMENDED
    complete(app, ["methods"])
    shown = " ".join(CliRunner().invoke(app, ["methods"]).output.split("Every method")[0].split())
    assert "--mitigation constraint" in shown and "zafar" not in shown


def commands(page):
    """Those that need a server, a cluster or minutes have tests of their own."""
    blocks = re.findall(r"(?s)```sh\n(.*?)```", page.read_text())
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
    [p for p in PAGES if commands(p) and p not in (*WALKTHROUGHS, *EXAMPLES)],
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
    assert_runs_as_written(page, tmp_path)


def assert_runs_as_written(page, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment, printed = os.environ | {"PATH": path, "COLUMNS": "120"}, []
    for language, block in re.findall(r"(?s)```(sh|python|text)\n(.*?)```", page.read_text()):
        if language == "text":
            # Figures may differ in their last digits on another processor.
            for word in block.split():
                assert word in printed or any(_near(word, own) for own in printed), (word, printed)
            continue
        # Setting up is CI's own first step.
        block = re.sub(r"(?m)^(make|pip) .*", "", block)
        line = ["bash", "-e", "-c", block] if language == "sh" else [sys.executable, "-c", block]
        done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        printed = done.stdout.split()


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
    assert "Train one model across sites" in (tmp_path / "python.html").read_text()
