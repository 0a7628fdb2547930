"""Secure aggregation."""

from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from fedmerit.core.frozen import Frozen
from fedmerit.protocol.base import Mail


class Stage(Frozen):
    """One stage of the secure sum with this `id`. Greeting is needed only once.

    `absent` counts the study's sites that are not among the `keys`. They still set the threshold.
    """

    stage: Literal["greet", "share", "mask", "unmask"]
    id: str = ""
    keys: dict[str, np.ndarray] = Field(default_factory=dict)
    absent: NonNegativeInt = 0
    mail: Mail = Field(default_factory=dict)
    survivors: tuple[str, ...] = ()


class SelfReported(Frozen):
    along: float
    values: dict[str, float]
    unchanged: bool


# Stands for a site where only a total is known.
ALL_SITES = "all sites"
