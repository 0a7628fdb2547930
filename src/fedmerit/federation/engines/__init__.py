"""Engines carry requests to sites and bring back their replies."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Protocol

from fedmerit.core.frozen import Frozen

# FLARE's processes import this package against a deadline, and most of them need no requests.
if TYPE_CHECKING:
    import numpy as np

    from fedmerit.federation.messages import Request

# Tells the user what a wait is for.
Status = Callable[[str], None]
# The title of an exchange's progress.
ANSWERED = "Sites that have answered"


class Engine(Protocol):
    # The sites' names, sorted.
    sites: tuple[str, ...]
    can_pool: bool
    # How many threads may call `exchange` at the same time, to some gain.
    at_once: int

    def drop(self, sites: Collection[str]) -> None:
        """Stop waiting for these sites; they will get no further request."""
        return  # No simulated site is ever waited for.

    def total(self, queries: Mapping[str, "Request"]) -> "np.ndarray | None":
        """The sum of these sites' masked replies, or None if they must be asked for one by one."""
        return None

    def exchange(
        self, requests: Mapping[str, "Request"], announce: Callable[[], None]
    ) -> dict[str, Frozen]:
        """Send each named site its request. Replies come in the order of the requests.

        `announce` is called before each attempt to send them.

        Raises:
            SitesLostError: Some sites did not answer in time.
        """
