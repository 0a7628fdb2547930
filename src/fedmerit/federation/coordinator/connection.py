"""The server's one verb: ask named sites, and check what they answer."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np

from fedmerit.core.errors import Notice, RunError, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.federation.coordinator.kept_replies import KeptReplies
from fedmerit.federation.coordinator.privacy_budget import PrivacyBudget
from fedmerit.federation.engines import Engine
from fedmerit.federation.messages import COORDINATOR, POOLED
from fedmerit.federation.query import Query

Reply = TypeVar("Reply", bound=Frozen)


class Connection:
    def __init__(
        self, engine: Engine, validator: Engine | None = None, kept: KeptReplies | None = None
    ) -> None:
        self._engine, self._validator, self._kept = engine, validator, kept
        self.sites = engine.sites
        self.has_validator = validator is not None
        self.can_pool = engine.can_pool
        self.lost: set[str] = set()
        # Of real sites: their approval as a run stores it, and who of those invited takes no part.
        self.approval: dict[str, Any] | None = None
        self.absences: list[Notice] = []
        self.budget: PrivacyBudget | None = None

    @property
    def engine(self) -> Engine:
        return self._engine

    def go_on_without(self, sites: Collection[str]) -> None:
        """From now on, requests to these sites are dropped and get no reply."""
        self.lost |= set(sites)
        self._engine.drop(sites)

    def ask(self, requests: Mapping[str, Query], expected: type[Reply]) -> dict[str, Reply]:
        requests = {site: request for site, request in requests.items() if site not in self.lost}
        for_sites = {site: request for site, request in requests.items() if site != COORDINATOR}
        if self.budget is not None:
            for_sites = self.budget.protect(for_sites)
            requests |= for_sites
        announce = partial(self.budget.count, for_sites) if self.budget else lambda: None
        replies = self._engine.exchange(for_sites, announce) if for_sites else {}
        if self._kept:
            self._kept.keep(
                for_sites, {site: own for site, own in replies.items() if site != POOLED}
            )
        if self._validator is not None and COORDINATOR in requests:
            replies |= self._validator.exchange({COORDINATOR: requests[COORDINATOR]}, lambda: None)
        checked = {}
        for site, request in requests.items():
            reply = replies[site]
            if not isinstance(reply, expected) or not request.accepts(reply):
                raise RunError(
                    f"Site {quoted(site)} sent a malformed reply to a {type(request).__name__} "
                    "request. Check that it runs the same version of fedmerit, then --resume."
                )
            checked[site] = reply
        return checked

    def keep_total(self, query: Query, total: np.ndarray) -> None:
        if self._kept:
            self._kept.keep_total(query, total)


def require_finite(scorer: str, when: str, scores: Iterable[np.ndarray | None]) -> None:
    if not all(values is None or np.isfinite(values).all() for values in scores):
        where = f"at site {quoted(scorer)}" if scorer else "on the validation file"
        raise RunError(
            f"The model diverged in {when}: its outputs {where} are not finite. "
            "Lower --learning-rate or leave it out, and use a new --out."
        )
