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

# The number of sites, and options. Each list runs in a process of its own, as they share few loops.
STUDIES = (
    (
        "4 --model trees --pool 100",
        "4 --model trees --label age",
        "4 --model glm --measure shapley",
    ),
    ("4 --model mlp --rounds 2 --pool 100", "40 --model mlp --rounds 2"),
)
_ROWS = 1600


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
    import polars as pl

    from fedmerit.cli import main
    from fedmerit.data.reading.scanning import scanned
    from fedmerit.demo import adult

    # Only large files are read in this way.
    scanned(b"a,b\n", ",", 1, 2)
    for sites, *options in map(str.split, studies):
        with tempfile.TemporaryDirectory() as folder:
            site = pl.format("s{}", pl.int_range(_ROWS) % int(sites))
            adult().head(_ROWS).with_columns(site=site).write_csv(file := f"{folder}/all.csv")
            common = ["--site-column", "site", "--label", "income", "--accept", "all"]
            sys.argv = ["fedmerit", "run", file, "--out", f"{folder}/run", *common, *options]
            try:
                main()
            except SystemExit as end:
                if end.code:
                    raise


if __name__ == "__main__":
    _run(sys.argv[1:])
