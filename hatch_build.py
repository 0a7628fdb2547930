"""The build compiles the Numba loops, so that the first study need not. No C compiler is used.

Small studies fill Numba's cache, which the wheel then carries. Numba takes from it only what fits
the processor, its own version and the source, and compiles anything else on first use.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Each list runs in a process of its own. They share few loops.
STUDIES = (
    ("--model trees --pool 100", "--model trees --label age", "--model glm --measure shapley"),
    ("--model mlp --rounds 2 --pool 100",),
)
_ROWS = 400


class CompiledLoops(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch, source = tempfile.TemporaryDirectory(), Path(self.root, "src")
        if version == "editable":
            self._compile(source)
            return
        # A copy has no code left from older source.
        copy = Path(self._scratch.name, "src")
        shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__"))
        self._compile(copy)
        for path in copy.rglob("*.nb[ic]"):
            build_data["force_include"][str(path)] = path.relative_to(copy).as_posix()

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

    def _compile(self, source: Path) -> None:
        path = os.pathsep.join(filter(None, (str(source), os.environ.get("PYTHONPATH"))))
        env = os.environ | {"PYTHONPATH": path, "NUMBA_CACHE_DIR": ""}
        started = [
            subprocess.Popen([sys.executable, __file__, *own], env=env, stdout=subprocess.DEVNULL)
            for own in STUDIES
        ]
        if any([process.wait() for process in started]):  # noqa: C419
            self.app.display_warning("Some loops were not compiled. They will be on first use.")


def _run(studies: list[str]) -> None:
    from fedmerit.cli import main
    from fedmerit.demo import site_tables

    for study in studies:
        with tempfile.TemporaryDirectory() as folder:
            files = []
            for site, table in site_tables().items():
                files.append(f"{folder}/{site}.csv")
                table.head(_ROWS).write_csv(files[-1])
            options = ["--label", "income", "--accept", "all", "--out", f"{folder}/run"]
            sys.argv = ["fedmerit", "run", *files, *options, *study.split()]
            try:
                main()
            except SystemExit as end:
                if end.code:
                    raise


if __name__ == "__main__":
    _run(sys.argv[1:])
