"""Vertical studies.

schema.json of a vertical run: each party's columns, and how ids are matched.
"""

from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from fedmerit.core.frozen import Frozen
from fedmerit.data.schema import Grouping, Schema, Target
from fedmerit.data.scoring.tasks import Metric
from fedmerit.data.treatment import Treatment
from fedmerit.fairness.records import Counting
from fedmerit.federation.messages import Mail, Step
from fedmerit.federation.model import ModelSpec
from fedmerit.models.stored import Roles
from fedmerit.vertical.split_network import Optimizer


class Matching(Frozen):
    """Take one step toward a list of the people whom every party has."""

    operation: Literal[
        "id_style", "psi_request", "psi_response", "intersect", "send_labels", "hold_out"
    ]
    roles: Roles
    ids: dict[str, str]
    as_numbers: bool
    label: str
    target: Target | None = None
    groupings: tuple[tuple[str, Grouping], ...] = ()
    holdout: float = Field(gt=0, lt=1)
    seed: int
    label_epsilon: float | None = Field(default=None, ge=0.1, le=20)
    mail: Mail = Field(default_factory=dict)


class Joining(Frozen):
    """Encode your columns for the people whom the label holder has listed."""

    roles: Roles
    id: str
    as_numbers: bool
    agreed: Schema
    model: ModelSpec
    all_inputs: PositiveInt
    optimizer: Optimizer
    label_epsilon: float | None = Field(default=None, ge=0.1, le=20)
    mail: Mail


class Growth(Frozen):
    """How to grow a tree, and the level that is being split."""

    level: NonNegativeInt = 0
    shrinkage: float = Field(gt=0, le=1)
    penalty: float = Field(ge=0)
    min_leaf: PositiveInt
    bins: int = Field(ge=2, le=4096)
    stop_share: float = Field(ge=0, le=0.5)
    patience: PositiveInt


class Predicting(Frozen):
    """Send the label holder your part of a finished model's output or, as that holder, add the parts."""

    operation: Literal["send_part", "combine"]
    roles: Roles
    id: str
    as_numbers: bool
    agreed: Schema
    model: ModelSpec
    weights: dict[str, np.ndarray]
    mail: Mail = Field(default_factory=dict)


class Operation(Frozen):
    """Run one operation of the protocol, for `[K, parties]` coalitions, everyone first.

    Attributes:
        backward, forward: The spans of the round's steps to apply gradients for, and to embed.
        arrays: From the coordinator itself: a key, triples, or coalitions to score.
        variance_reduction: A snapshot only renews SVRG's stored gradients; SAGA renews them as it goes.
    """

    operation: str
    coalitions: np.ndarray
    seed: int = 0
    step: Step | None = None
    backward: tuple[NonNegativeInt, PositiveInt] | None = None
    forward: tuple[NonNegativeInt, PositiveInt] | None = None
    utility: Metric | None = None
    rows: Literal["training", "validation"] = "validation"
    count: Counting | None = None
    treatment: Treatment | None = None
    variance_reduction: Literal["snapshot", "svrg", "saga"] | None = None
    growth: Growth | None = None
    arrays: dict[str, np.ndarray] = Field(default_factory=dict)
    mail: Mail = Field(default_factory=dict)
