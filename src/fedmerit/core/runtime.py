"""What this machine offers.

The garbage collector's settings, for processes that are ours alone.

Optional dependencies, which are imported only on use.
"""

import atexit
import gc
import os
from importlib.util import find_spec

from fedmerit.core.errors import InputError


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def collect_rarely() -> None:
    # Rows and sites make millions of objects and almost no cycles, which the default scans too often.
    gc.set_threshold(200_000)
    # The last scan, of every loaded library, would delay the exit by over half a second.
    atexit.register(gc.freeze)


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


def has_extra(extra: str) -> bool:
    return find_spec(_MODULES[extra]) is not None


def require_extra(extra: str, purpose: str) -> None:
    if not has_extra(extra):
        raise InputError(
            f'{purpose} needs the {extra} extra. Install it with: pip install "fedmerit[{extra}]"'
        )
