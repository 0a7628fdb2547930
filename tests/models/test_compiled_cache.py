import os
import shutil
import subprocess
import sys

from helpers import ROOT

LOOP = """
from fedmerit.core.runtime import compiled
from fedmerit.core.middle import STEP

@compiled
def step():
    return STEP
"""


def test_cached_code_is_kept_until_a_constant_two_imports_away_changes(tmp_path):
    core = tmp_path / "fedmerit" / "core"
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "src" / "fedmerit" / "core", core, ignore=skipped)
    (core.parent / "__init__.py").touch()
    (core / "loop.py").write_text(LOOP)
    (core / "middle.py").write_text("from fedmerit.core.far import STEP\n")
    code = "from fedmerit.core.loop import step; print(step(), len(step.stats.cache_hits))"

    def step_and_hits(value):
        (core / "far.py").write_text(f"STEP = {value}\n")
        env = os.environ | {"PYTHONPATH": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-B", "-c", code], env=env).split()

    assert list(map(step_and_hits, (1, 1, 2))) == [[b"1", b"0"], [b"1", b"1"], [b"2", b"0"]]
