"""SciPy's functions, loaded on their first call, since SciPy is slow to load and `check` seldom needs it.

Whatever trains must load SciPy before it starts an engine, which limits the threads only of a BLAS that
is already loaded.
"""

from collections.abc import Callable
from functools import cache
from pkgutil import resolve_name
from typing import Any

_resolved = cache(resolve_name)


def _on_use(name: str) -> Callable[..., Any]:
    def call(*values: Any, **options: Any) -> Any:
        return _resolved(name)(*values, **options)

    return call


block_diag = _on_use("scipy.linalg:block_diag")
chdtr = _on_use("scipy.special:chdtr")
chdtrc = _on_use("scipy.special:chdtrc")
expit = _on_use("scipy.special:expit")
fdtrc = _on_use("scipy.special:fdtrc")
helmert = _on_use("scipy.linalg:helmert")
ndtr = _on_use("scipy.special:ndtr")
ndtri = _on_use("scipy.special:ndtri")
pdtr = _on_use("scipy.special:pdtr")
solve_triangular = _on_use("scipy.linalg:solve_triangular")
stdtr = _on_use("scipy.special:stdtr")
stdtrit = _on_use("scipy.special:stdtrit")
