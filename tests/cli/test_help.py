"""Help fits a screen, is true to the options' declarations, and like `check` loads little."""

import re
import subprocess
import sys

import pytest
from helpers import sites, write
from typer.testing import CliRunner

from fedmerit import InputError
from fedmerit.cli.commands import app
from fedmerit.cli.deferred import complete
from fedmerit.cli.help import COMMON
from fedmerit.core.options import declared, flag
from fedmerit.runs.study.settings import OPTIONS

COMMANDS = {own.callback.__name__: own.callback for own in app.registered_commands}
HEAVY = {"numba", "llvmlite", "scipy", "matplotlib", "torch", "docx"}


def helped(*words, columns=80):
    complete(app, words[:1])
    done = CliRunner().invoke(app, words, env={"COLUMNS": str(columns)}, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def flags(text):
    return set(re.findall(r"(?m)^  (--[\w-]+)", text))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_one_screen_and_shows_only_options_that_the_command_has(name):
    short = helped(name, "--help")
    assert len(short.splitlines()) <= 40 and max(map(len, short.splitlines())) <= 80
    assert set(getattr(COMMANDS[name], "common_options", ())) <= flags(short)
    whole = flags(helped(name, "--help-all"))
    assert flags(short) <= whole and ("--help-all" in short or flags(short) == whole)


def test_the_rest_is_shown_whole_or_by_topic():
    assert flags(helped("run", "--help-all")) == {*map(flag, OPTIONS), "--out", "--validation"}
    privacy = {flag(name) for name, own in OPTIONS.items() if declared(own).topic == "Privacy"}
    assert flags(helped("run", "--help-on", "privacy")) == privacy
    assert "--kit" in flags(helped("run", "--help-on=real-sites"))
    assert "fairness" in helped("run", "--help-on")
    with pytest.raises(InputError, match=r"no topic 'money'\. --help-on takes .*rewards"):
        helped("run", "--help-on", "money")
    assert helped("run", "a.csv", "--rounds", "3", "--help") == helped("run", "--help")
    assert "A table for each site" in helped("run", "--help")


def test_the_short_help_has_the_declared_switches():
    for typed in (typed for own in COMMON.values() for typed in own):
        name, _, value = typed.partition(" ")
        assert bool(value) == bool(declared(OPTIONS[name[2:].replace("-", "_")]).metavar)


def loaded(code):
    program = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {code}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def loaded_by(*words):
    return loaded(f"sys.argv[1:] = {[*map(str, words)]}; from fedmerit.cli import main; main()")


@pytest.mark.parametrize(
    "words", [["--help"], ["run", "--help"], ["check", "--help"]], ids=" ".join
)
def test_help_loads_nothing_heavy(words):
    assert not loaded_by(*words) & {*HEAVY, "numpy", "polars"}


def test_check_loads_only_what_it_uses(tmp_path):
    paths = write(tmp_path, sites())
    assert not loaded_by("check", *paths) & HEAVY
    # With a label it seeks near-copies, by a Poisson tail.
    needed = {"scipy"}
    assert not loaded_by("check", *paths, "--label", "outcome") & (HEAVY - needed)


@pytest.mark.parametrize("module", ["train", "compare"])
def test_training_loads_scipy_before_an_engine_limits_its_threads(module):
    assert "scipy.special" in loaded(f"import fedmerit.runs.commands.{module}")
