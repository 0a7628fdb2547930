"""The plain data that crosses the boundary between the coordinator and a site.

Only envelopes sealed for another party grow with a site's rows.
"""

from typing import ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from fedmerit.core import limits
from fedmerit.core.frozen import Frozen
from fedmerit.data.schema import Schema
from fedmerit.data.scoring.tasks import Metric
from fedmerit.federation.model import ModelSpec

# The address of the --validation file's holder. No site can have an empty name.
COORDINATOR = ""
# Stands for a site where only a total is known.
ALL_SITES = "all sites"
# The simulated site that holds everyone's training rows, for comparison.
POOLED = "\0pooled"
# Envelopes, by topic and then by sender in a request, or by recipient in a reply.
Mail = dict[str, dict[str, np.ndarray]]


class Request(Frozen):
    """`permission` names it in a site's policy and log, so it never changes."""

    permission: ClassVar[str]
    reply: ClassVar[type[Frozen]]


class Noise(Frozen):
    """Answer with differential privacy: Gaussian noise of `multiplier` times what one row can change.

    `clip` bounds a row's gradient, and `delta` is the chance that a rare category gets named.
    `rows` stands for the site's number of rows, which is itself private: it is an earlier noised count.
    """

    multiplier: float = Field(ge=0.05)
    clip: PositiveFloat = 1
    delta: float = Field(default=1e-9, gt=0, lt=1)
    rows: PositiveInt = 1


class Routed(Frozen):
    """`mail` is sealed for other parties, or for the party itself. Only `clear` is for the coordinator."""

    mail: Mail = Field(default_factory=dict)
    clear: dict[str, np.ndarray] = Field(default_factory=dict)


class Failure(Frozen):
    """What a remote site sends in place of any reply. It quotes no cell.

    If the site has `withdrawn` its approval, the message is its reason.
    """

    message: str = Field(max_length=5000)
    bad_input: bool
    withdrawn: bool = False


class Sums(Frozen):
    """`rounded_to` is the step to which the site rounded counts by group, or 0 if it did not."""

    sums: np.ndarray
    rounded_to: NonNegativeInt = 0


class Ring(Frozen):
    """With whom a site masks its part of one total.

    Attributes:
        session, nonce: Name the sites' keys, and this total.
        neighbours: Their public keys, each sealed for this site.
        lead: The site that made the key with which polls are blinded.
        blind: From the lead, its public key and that key, sealed for this site.
    """

    session: str = Field(max_length=64)
    nonce: str = Field(max_length=64)
    sites: PositiveInt
    neighbours: dict[str, np.ndarray]
    lead: str
    blind: np.ndarray | None = None


class Among(Frozen):
    """Only the people on the list in `envelope`, which the lead of a vertical study sealed."""

    id: str
    as_numbers: bool
    lead: str
    envelope: np.ndarray


class Prepared(Frozen):
    """
    Attributes:
        chance: Each metric that the validation rows define, for a model that ignores its inputs.
        predictive_power: How well each column predicts the label alone, as AUROC or R squared.
        telling_missing: The columns that are filled, or empty, for one class only.
        groups: Into how many groups it splits its validation rows, for intervals.
        rows_incomplete: Those with a missing input, which was filled in or cost the row.
        people: Behind the training and the validation rows, with `--person`.
        copies, design_effect: As in `Copies`, and only for someone who checks their own files.
    """

    rows_train: NonNegativeInt
    rows_validation: NonNegativeInt
    chance: dict[Metric, float] = Field(default_factory=dict)
    predictive_power: dict[str, float] = Field(default_factory=dict)
    telling_missing: tuple[str, ...] = ()
    groups: int = Field(default=0, ge=0, le=100)
    rows_incomplete: NonNegativeInt | None = None
    people: tuple[NonNegativeInt, NonNegativeInt] | None = None
    copies: tuple[tuple[int, int], ...] = ()
    design_effect: float = 1


class Trial(Frozen):
    """One run of a comparison. `split_seed` fixes the held-out rows, and a `nested` run never sees them."""

    split_seed: int
    nested: bool


class Preparation(Frozen):
    """How to encode a site's rows and hold some out, and for which model.

    Under masks the reply says only how many rows there are, and under noise not even that. With
    `every_row` it trains on its validation rows too. With fewer than `leak_rows` it
    does not look for columns that leak the label.
    """

    agreed: Schema
    model: ModelSpec
    holdout: float = Field(ge=0, le=1)
    seed: int
    as_peer: bool = False
    complete_cases: bool = False
    every_row: bool = False
    leak_rows: NonNegativeInt = 0
    trial: Trial | None = None
    protection: Literal["masks", "noise"] | None = None


class Trained(Frozen):
    models: np.ndarray
    losses: np.ndarray
    start_losses: np.ndarray | None = None


class Step(Frozen):
    """How to train in one round.

    Attributes:
        rows: Use only a fixed random part of the training rows.
        reach: Lower the rate where it would exceed this, times the round's steps.
    """

    round: PositiveInt
    repeat: NonNegativeInt = 0
    learning_rate: PositiveFloat
    epochs: int = Field(ge=1, le=limits.EPOCHS)
    batch_size: PositiveInt
    clip: PositiveFloat | None
    decay: float = Field(default=0, ge=0, le=1)
    rows: PositiveInt | None = None
    reach: PositiveFloat | None = None

    def steps(self, rows: int) -> int:
        return self.epochs * max(1, -(-rows // self.batch_size))

    def rate(self, rows: int) -> float:
        """For a site that trains on this many rows."""
        return min(self.learning_rate, (self.reach or np.inf) / self.steps(rows))


class Scores(Frozen):
    """One number a model, for each requested metric that the validation rows define.

    `errors` is `[K + 1, groups]`: each group's part in the sampling error of each model's score,
    and last of guessing.
    """

    metrics: dict[Metric, np.ndarray]
    errors: np.ndarray | None = None
