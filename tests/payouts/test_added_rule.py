"""A payout rule that another package adds."""

from typing import Literal

import polars as pl
import pytest
from helpers import sites

import fedmerit
from fedmerit.core.registry import setting
from fedmerit.payouts.claims import Award
from fedmerit.payouts.settings import REWARDS
from fedmerit.payouts.terms import MONEY, PayoutRule

CLAIMS = pl.DataFrame({"site": ["a", "b"], "contribution": [1, -1]})


def fee_and_prize(claims, pool, settings):
    fee, best = round(100 * settings["fee"]), max(claims.totals, key=claims.totals.get)
    prize = pool - fee * len(claims.totals)
    parts = {site: {"fee": fee, "prize": prize if site == best else 0} for site in claims.totals}
    return Award(
        [{site: sum(own.values()) for site, own in parts.items()}],
        figures={"won_by": settings["winner"]},
        by_site={site: {"prize_place": int(site == best)} for site in parts},
        parts=parts,
    )


@pytest.fixture
def install(monkeypatch):
    def installed(code):
        settings = {
            "fee": setting(10, "What every site gets."),
            "winner": setting("merit", "Who gets the rest.", kind=Literal["merit"]),
        }
        rule = PayoutRule("Fee and prize", "A fee, and a prize.", "Nobody", settings, code=code)
        point = type("EntryPoint", (), {"load": lambda self: rule})()
        for registry in (MONEY, REWARDS):
            monkeypatch.setitem(vars(registry), "_added", {"prize": point})

    return installed


def test_it_runs_pays_verifies_and_is_explained(install, tmp_path):
    install(fee_and_prize)
    results = fedmerit.run(
        sites(), label="outcome", model="glm", reward="prize", pool=100, out=tmp_path
    )
    assert sorted(results["payouts"].values()) == ["10.00", "10.00", "80.00"]
    again = fedmerit.pay(tmp_path, reward="prize", set="fee=20")
    assert sorted(again["payouts"].values()) == ["20.00", "20.00", "60.00"]
    assert fedmerit.verify(tmp_path) == again.digest
    for page in ("report.html", "statements/1-a.html"):
        text = (tmp_path / page).read_text()
        assert "Fee and prize" in text and "Prize place" in text and "Won by: merit" in text
    assert "counts as zero" not in str(fedmerit.pay(CLAIMS, reward="prize", pool=50)["payment"])


@pytest.mark.parametrize(
    ("award", "message"),
    [
        (Award([{"a": 101}]), "more than the pool"),
        (Award([{"a": 102, "b": -2}]), "negative"),
        (Award([{"a": 0.5}]), "not an int"),
        (Award([{"z": 1}]), "no claim"),
        (Award([{"a": 1}, {"a": 1}]), "neither one payment"),
        (Award([{"a": 1}], parts={"a": {"fee": 2}}), "do not add up"),
    ],
)
def test_an_award_that_cannot_be_paid_is_refused(install, award, message):
    install(lambda *_: award)
    with pytest.raises(fedmerit.RunError, match=message):
        fedmerit.pay(CLAIMS, reward="prize", pool=1)
