"""Train one model across sites that keep their rows, and measure what each site adds."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedmerit.core.errors import FedmeritError, InputError, RunError
from fedmerit.core.version import __version__

if TYPE_CHECKING:
    from fedmerit.api import *  # noqa: F403

__all__ = [
    "Account",
    "Comparison",
    "Description",
    "Evaluation",
    "FairnessAudit",
    "FedmeritError",
    "InputError",
    "PayoutComparison",
    "Payouts",
    "Results",
    "RunError",
    "__version__",
    "account",
    "approvals",
    "approve",
    "audit",
    "check",
    "compare",
    "decline",
    "deliver",
    "describe",
    "evaluate",
    "export",
    "load",
    "log_summary",
    "pay",
    "plans",
    "predict",
    "privacy_budget",
    "rebuild_report",
    "received",
    "run",
    "verify",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command starts quickly.
    if name in __all__:
        return getattr(import_module("fedmerit.api"), name)
    raise AttributeError(f"module 'fedmerit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
