"""What this process runs on: cores, the garbage collector, the compiler of loops, and extras."""

import atexit
import gc
import os
import re
import sys
import zlib
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedmerit.core.errors import InputError

_IMPORT = re.compile(r"(?m)^from (fedmerit\S*) import (.*)")
_MODULES = {
    "torch": "torch",
    "flare": "nvflare",
    "flower": "flwr",
    "ray": "ray",
    "onnx": "onnx",
    "privacy": "dp_accounting",
    "vertical": "nacl",
    "paillier": "gmpy2",
    "web": "waitress",
}


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def collect_rarely() -> None:
    """For a process that is ours alone."""
    # Rows and sites make millions of objects and almost no cycles, which the default scans too often.
    gc.set_threshold(200_000)
    # The last scan, of every loaded library, would delay the exit by over half a second.
    atexit.register(gc.freeze)


class OnUse:
    """Stands for a module of compiled loops, which loads only once one of its names is used."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(self._module), name)


def has_compiler() -> bool:
    """Whether Numba is loaded already, so that a compiled loop costs little to start."""
    return "numba" in sys.modules


def compiled(loop: Callable[..., Any], **options: Any) -> Any:
    """The loop releases the interpreter's lock, and its code is cached on disk."""
    from numba import njit

    # Numba checks only the loop's own file, and would keep stale code and constants from others.
    loop.__qualname__ += f"_{_imports_digest(Path(loop.__code__.co_filename)):08x}"
    return njit(loop, nogil=True, cache=True, error_model="numpy", no_cfunc_wrapper=True, **options)


@cache
def _imports_digest(file: Path) -> int:
    """Of our modules that a file imports, and of what those beside it import in turn."""
    digest, root = 0, Path(__file__).parents[2]
    for module, names in _IMPORT.findall(file.read_text("utf-8")):
        place = root.joinpath(*module.split("."))
        for own in [place / name for name in names.split(", ")] if place.is_dir() else [place]:
            if (source := own.with_suffix(".py")).exists():
                further = _imports_digest(source) if source.parent == file.parent else 0
                digest = zlib.crc32(source.read_bytes(), digest ^ further)
    return digest


def vectorised(loop: Callable[..., Any]) -> Any:
    """Its sums may be reordered, so that they vectorise. NaN and infinity keep their meaning."""
    return compiled(loop, fastmath={"reassoc", "contract"})


def has_extra(extra: str) -> bool:
    return find_spec(_MODULES[extra]) is not None


def require_extra(extra: str, purpose: str) -> None:
    if not has_extra(extra):
        raise InputError(
            f'{purpose} needs the {extra} extra. Install it with: pip install "fedmerit[{extra}]"'
        )
