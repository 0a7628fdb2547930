"""At real sites, the first rounds of training travel with the exchanges that value the rows."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace

from fedmerit.core.errors import FedmeritError
from fedmerit.models.training.records import RoundRecord
from fedmerit.models.training.trainer import Trainer
from fedmerit.runs.ledger.journal import Journal
from fedmerit.runs.loop import ProgressListener, RoundLoop

# With more at a site, time goes into computing, and the valuation's copy of the rows takes memory.
_MOST_ROWS = 100_000


class _UntilValued(ProgressListener):
    is_valued = False

    def round_done(self, record: RoundRecord) -> None:
        if self.is_valued:
            raise CancelledError


def gains_from_head_start(loop: RoundLoop) -> bool:
    """Only a run whose ledger holds nothing but its plan."""
    is_small = max(own.rows_train for own in loop.plan.sites.values()) <= _MOST_ROWS
    is_new = len(loop.records) == 1
    return loop.federation.shares_exchanges and bool(loop.plan.basis) and is_small and is_new


def with_head_start(loop: RoundLoop, value: Callable[[], None], trainer: Trainer) -> bool:
    """`value`, and then save the rounds trained meanwhile, as if they had come after it.

    Returns whether they stand. They do not if a site left, since it would be in them without a value.
    """
    listener, lost, training = _UntilValued(), len(loop.federation.lost), trainer.context.training
    apart = replace(loop, journal=Journal(), progress=listener, goes_on=False)

    def valued() -> None:
        value()
        listener.is_valued = True

    def train() -> None:
        # The run's own loop meets any fault again, and deals with it.
        with suppress(CancelledError, FedmeritError):
            apart.run(trainer, "", training.participation, training.seed_of(0))

    loop.federation.together(valued, train)
    if (stands := len(loop.federation.lost) == lost) and apart.records:
        loop.journal.commit_all(apart.records, apart.state)
    return stands
