"""What the families of messages share."""

from typing import ClassVar

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from fedmerit.core.frozen import Frozen
from fedmerit.models.tasks import Metric as Metric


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


# Envelopes, by topic and then by sender in a request, or by recipient in a reply.
Mail = dict[str, dict[str, np.ndarray]]


class Routed(Frozen):
    """`mail` is sealed for other parties, or for the party itself. Only `clear` is for the coordinator."""

    mail: Mail
    clear: dict[str, np.ndarray]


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
