"""Work in lock step gives what it would give in turn, in as many exchanges as its longest piece."""

from functools import partial

import pytest

from fedmerit.core.errors import InputError, SitesLostError
from fedmerit.federation.coordinator.lock_step import exchanged, in_lock_step, replies_of


class Echo:
    def __init__(self, lost_in=None):
        self.batches, self.lost_in = [], lost_in

    def exchange_all(self, batch):
        self.batches.append([own["a"] for own in batch])
        if len(self.batches) == self.lost_in:
            raise SitesLostError(["a"], "left")
        return [InputError(own["a"]) if own["a"].isupper() else own for own in batch]

    def spell(self, word):
        """One exchange a letter. Capitals are refused."""
        return "".join(replies_of(*exchanged(self, [{"a": own}]))["a"] for own in word)

    def together(self, *words):
        return in_lock_step(self, [partial(self.spell, word) for word in words])


def test_nested_work_shares_the_exchanges_in_order():
    echo = Echo()
    found = in_lock_step(echo, [partial(echo.together, "ab", "", "c"), partial(echo.spell, "def")])
    assert (found, echo.batches) == ([["ab", "", "c"], "def"], [["a", "c", "d"], ["b", "e"], ["f"]])


def test_the_first_failure_in_order_is_raised_and_later_work_asks_no_more():
    echo = Echo()
    with pytest.raises(InputError, match="C"):
        echo.together("abC", "D", "efg")
    assert echo.batches == [["a", "D", "e"], ["b"], ["C"]]


def test_a_lost_site_ends_every_piece():
    echo = Echo(lost_in=2)
    with pytest.raises(SitesLostError):
        echo.together("abc", "def")
    assert len(echo.batches) == 2
