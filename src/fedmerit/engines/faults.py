"""What can be planted in a simulated site, for a what-if study."""

from typing import Literal

from pydantic import Field

from fedmerit.core.frozen import Frozen


class Fault(Frozen):
    kind: Literal[
        "free-rider",
        "free-rider:random",
        "free-rider:replay",
        "sign-flip",
        "lying-scorer",
        "label-noise",
        "feature-noise",
        "category-noise",
    ]
    level: float = Field(default=0.0, ge=0)
    column: str | None = None
