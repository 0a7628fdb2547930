"""A query: one thing that the coordinator may ask of a site, with all that belongs to it.

It owns its fields, its computation, what it hides, the people behind its numbers, the check of its
reply and the sentences that a site approves. `release` runs its steps, for every engine.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from pydantic import PositiveInt

from fedmerit.core.errors import DivergedError, quoted
from fedmerit.federation import fixed_point
from fedmerit.federation.accounting import Event
from fedmerit.federation.messages import Noise, Request, Ring, Sums
from fedmerit.federation.site import private
from fedmerit.federation.site.crowd import Crowd
from fedmerit.federation.site.site_data import SiteData

Declared = TypeVar("Declared", bound=type["Query"])
QUERIES: dict[str, type["Query"]] = {}
NOBODY = np.zeros(0)
# A number's whole part and its fraction take a word each, to keep float64's precision.
_FRACTION_BITS = 52
# The parts into which a poll cuts one person.
POLL_GRAIN = 16


class Query(Request):
    """
    Attributes:
        name: In logs and kept replies.
        leaves, behind: What the reply holds, and who stands behind its numbers. Sites approve these.
        only_in: The `StudyPlan.traits` that a study must have to ask it.
        is_total: Whether the analyst usually gets it only within a masked total.
        is_exact_in_totals: Whether nothing is suppressed in it there.
        prepares: Whether it encodes the rows that later queries work on.
        is_dense: Whether its form for a crowd is mostly arithmetic, which threads can share.
    """

    name: ClassVar[str]
    leaves: ClassVar[str]
    behind: ClassVar[str]
    only_in: ClassVar[tuple[str, ...]] = ()
    is_total: ClassVar[bool] = False
    is_exact_in_totals: ClassVar[bool] = False
    prepares: ClassVar[bool] = False
    is_dense: ClassVar[bool] = False

    @abstractmethod
    def compute(self, site: SiteData) -> Any:
        """The reply, before anything is hidden in it."""

    def compute_all(self, crowd: Crowd) -> Sequence[Any] | None:
        """What `compute` gives at each of these sites, or None if there is no faster way to it."""
        return None

    def suppress(self, reply: Any, site: SiteData) -> Any:
        """The reply without what too few people stand behind."""
        return reply

    @abstractmethod
    def people(self, reply: Any, site: SiteData) -> ArrayLike:
        """How many stand behind the numbers that are left. A site refuses if any count is too small."""

    def add_noise(self, reply: Any, site: SiteData) -> Any:
        return reply

    @abstractmethod
    def accepts(self, reply: Any) -> bool:
        """The coordinator's check of the reply's shape and range."""

    @property
    def is_private(self) -> bool:
        """Whether the reply is noised for --epsilon, or else does not depend on the rows."""
        return False

    @property
    def event(self) -> Event | None:
        """What it costs under --epsilon."""
        return None

    @property
    def hides_own_part(self) -> bool:
        """Whether a site gives it outside a secure sum even under --secure-aggregation."""
        return False

    @property
    def parameters(self) -> int:
        """How many it fits exactly to a site's rows. A policy limits their ratio."""
        return 0

    @property
    def columns_read(self) -> Iterable[str]:
        """The table's columns that it names, which a plan must cover."""
        return getattr(self, "kinds", ())

    def is_brief(self, site: SiteData) -> bool:
        """Whether the answer is over before another thread could start on it."""
        return False

    @classmethod
    def sentence(cls) -> str:
        """As the plan and the manual give it."""
        masked = " They leave masked, so only the total over the sites can be read."
        return f"{cls.leaves}{masked if cls.is_total else ''} {cls.behind}"

    def in_parts(self, ways: int) -> list["Query"]:
        """Parts that several workers can answer, without changing a bit of the reply."""
        return [self]

    def joined(self, replies: Sequence[Any]) -> Any:
        """The reply, from those to several parts. Their arrays join along the first axis."""
        arrays = [name for name, field in replies[0] if isinstance(field, np.ndarray)]
        whole = {name: np.concatenate([getattr(one, name) for one in replies]) for name in arrays}
        return replies[0].model_copy(update=whole)


def registered(query: Declared) -> Declared:
    """Sites answer no other. It must say what leaves, and how many people stand behind that."""
    declared = "name", "permission", "reply", "leaves", "behind"
    lacking = [name for name in declared if not hasattr(query, name)]
    lacking += sorted(query.__abstractmethods__)
    if lacking:
        raise TypeError(f"The query {query.__name__} does not declare: {', '.join(lacking)}.")
    if QUERIES.setdefault(query.name, query) is not query:
        raise TypeError(f"Two queries are called {query.name!r}.")
    return query


class Statistic(Query):
    """An array that adds up over sites. With a `ring` it leaves masked, and only the total can be read.

    `bits`, where given, is a precision at which one word holds each number.
    """

    reply = Sums
    bits: ClassVar[int | None] = None
    shape: tuple[PositiveInt, ...]
    ring: Ring | None = None

    @abstractmethod
    def sums(self, site: SiteData) -> np.ndarray: ...

    def compute(self, site: SiteData) -> Sums:
        return Sums(sums=self.sums(site))

    def total_of(self, crowd: Crowd) -> np.ndarray | None:
        """These sites' `sums` added up, or None if there is no faster way to that."""
        return None

    @property
    def leaves_as_computed(self) -> bool:
        """Whether a site neither hides nor noises anything in its part of a total."""
        is_whole = self.is_exact_in_totals or type(self).suppress is Query.suppress
        return is_whole and not self.noise_multiplier

    @property
    def sensitivity(self) -> float | None:
        """The furthest that one row can move the sums. None if unbounded: it then has no private form."""
        return None

    @property
    def noise_multiplier(self) -> float:
        """The site adds Gaussian noise of this many times the sensitivity."""
        return 0

    def add_noise(self, reply: Sums, site: SiteData) -> Sums:
        if not (self.noise_multiplier and self.sensitivity):
            return reply
        noise = private.gaussian(reply.sums.size).reshape(reply.sums.shape)
        # Whole numbers leave no trace of the true sum in the last bits.
        return Sums(sums=(reply.sums + self.noise_multiplier * self.sensitivity * noise).round())

    def words(self, sums: np.ndarray, site: SiteData, sites: int) -> np.ndarray:
        """As integers modulo 2**64, for a sum over that many sites."""
        require_within(site.name, sums, self.room / sites)
        return self.blinded(self.encoded(sums, sites), site)

    @property
    def room(self) -> float:
        """No total can be larger."""
        return 2.0 ** (63 - (self.bits or 0))

    def blinded(self, words: np.ndarray, site: SiteData) -> np.ndarray:
        """So that the total tells no more than `read` takes from it."""
        return words

    def encoded(self, sums: np.ndarray, sites: int) -> np.ndarray:
        if self.bits is not None:
            return fixed_point.encode(sums.ravel(), self.bits)
        whole = np.trunc(sums.ravel())
        # So many fractions must not overflow either.
        fractions = fixed_point.encode(sums.ravel() - whole, _fraction_bits(sites))
        return np.concatenate([fixed_point.encode(whole, 0), fractions])

    def read(self, words: np.ndarray, sites: int) -> np.ndarray:
        if self.bits is not None:
            return fixed_point.decode(words, self.bits).reshape(self.shape)
        whole, fractions = words.reshape(2, *self.shape)
        return fixed_point.decode(whole, 0) + fixed_point.decode(fractions, _fraction_bits(sites))

    def accepts(self, reply: Sums) -> bool:
        if self.ring is not None:
            count = math.prod(self.shape) * (2 if self.bits is None else 1)
            return reply.sums.shape == (count,) and reply.sums.dtype == np.uint64
        return are_sums(reply.sums, self.shape) and self.is_plausible(reply.sums)

    def is_plausible(self, sums: np.ndarray) -> bool:
        """Whether any rows could give these finite sums."""
        return True

    def readable(self, total: np.ndarray) -> dict[str, Any]:
        """A total as --keep-replies stores it."""
        return {"sums": total}


class NoisedStatistic(Statistic):
    """It leaves only with the noise of differential privacy, which the coordinator's budget sets.

    One that is asked once has its `part` of that, in the sense in which Gaussian releases add up.
    """

    behind = "Each number has the noise of differential privacy."
    part: ClassVar[float] = 0
    rows_read: ClassVar[Literal["all", "training"]] = "all"
    noise: Noise | None = None

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return NOBODY

    def compute(self, site: SiteData) -> Sums:
        if not (self.noise and site.is_private):
            raise site.out_of_turn()
        return super().compute(site)

    @property
    def noise_multiplier(self) -> float:
        return self.noise.multiplier if self.noise else 0

    @property
    def is_private(self) -> bool:
        return self.noise is not None

    @property
    def event(self) -> Event | None:
        noise = self.noise_multiplier
        return Event(rows=self.rows_read, noise=noise, count=1) if noise else None


class NoisedStep(NoisedStatistic):
    """One round of a private fit, on all the training rows."""

    rows_read = "training"
    round: PositiveInt


class Poll(Statistic):
    """Counts of people, of which the analyst learns only whether each total is any, and is `needed`.

    That tells which sums are safe to ask for, without the small counts that make the others unsafe.
    """

    bits = 0
    behind = (
        "The counts leave masked and scaled, so the analyst learns only whether all sites together have "
        "nobody, too few or enough."
    )
    needed: PositiveInt

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        # Unblinded they are plain counts, and a lower bar would tell small ones apart.
        return reply.sums if self.ring is None else [self.needed]

    @property
    def hides_own_part(self) -> bool:
        return self.ring is not None

    @property
    def tells_anyone(self) -> bool:
        """If not, too few pass for nobody."""
        return True

    @property
    def room(self) -> float:
        """Each part is cut off at what is `needed`."""
        return np.inf

    def encoded(self, sums: np.ndarray, sites: int) -> np.ndarray:
        needed = POLL_GRAIN * self.needed
        anyone = needed * (sums.ravel() > 0) * self.tells_anyone
        parts = np.concatenate([anyone, POLL_GRAIN * sums.ravel()]).clip(0, needed)
        return parts.astype(np.int64).view(np.uint64)

    def blinded(self, words: np.ndarray, site: SiteData) -> np.ndarray:
        assert self.ring is not None
        return site.ring_masks.blinded(words, POLL_GRAIN * self.needed, self.ring)

    def read(self, words: np.ndarray, sites: int) -> np.ndarray:
        """`[2, *shape]`: any, and enough."""
        return (words.view(np.int64) > 0).reshape(2, *self.shape)

    def readable(self, total: np.ndarray) -> dict[str, Any]:
        return {"anyone": total[0], "enough": total[1]}

    def accepts(self, reply: Sums) -> bool:
        return reply.sums.shape == (2 * math.prod(self.shape),) and reply.sums.dtype == np.uint64


def _fraction_bits(sites: int) -> int:
    return min(_FRACTION_BITS, 62 - sites.bit_length())


def require_within(site: str, values: np.ndarray, limit: float) -> None:
    if limit < np.inf and not np.abs(values).max() < limit:
        raise DivergedError(
            f"A number at site {quoted(site)} is too large for the secure sum, and nothing is clipped. The "
            "model has probably diverged: lower --learning-rate or leave it out, and use a new --out."
        )


def are_counts(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values < 2**48) & (values == values.round())).all())


def are_sums(values: np.ndarray, shape: tuple[int, ...]) -> bool:
    return values.shape == shape and values.dtype == np.float64 and bool(np.isfinite(values).all())


def is_envelope(content: np.ndarray) -> bool:
    return content.ndim == 1 and content.dtype == np.uint8


def are_envelopes(mail: dict[str, dict[str, np.ndarray]]) -> bool:
    return all(is_envelope(one) for topic in mail.values() for one in topic.values())
