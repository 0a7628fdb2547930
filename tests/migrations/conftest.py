import pytest

from fedmerit.fairness.queries import Hiding
from fedmerit.fairness.server import FairnessServer

# Training is in float32, which rounds differently on another processor.
ROUNDING = 1e-5
# The first release ticked these whatever was paid: the one compared payouts with their own
# figures, and offers are priced to fit the pool.
RETIRED = "/payment/properties/collaboration_fairness"
RETIRED_FOR_OFFERS = "/payment/properties/budget_balance"


def _differences(found, stored, path):
    if isinstance(stored, dict) and hasattr(found, "keys"):
        for key, part in stored.items():
            if key in found:
                yield from _differences(found[key], part, f"{path}/{key}")
            else:
                yield f"{path}/{key} is missing"
    elif isinstance(stored, list) and isinstance(found, list | tuple) and len(found) == len(stored):
        for place, pair in enumerate(zip(found, stored, strict=True)):
            yield from _differences(*pair, f"{path}/{place}")
    else:
        near = isinstance(stored, float)
        if found != (pytest.approx(stored, abs=ROUNDING, rel=ROUNDING) if near else stored):
            yield f"{path} is {found!r}, and was {stored!r}"


@pytest.fixture
def assert_as_stored():
    """Compare nested results to rounding. Keys that were not stored are ignored."""

    def check(found, stored):
        differences = list(_differences(found, stored, ""))
        reward = isinstance(stored, dict) and stored.get("payment", {}).get("reward")
        is_offer = reward in ("contract", "rate")
        retired = (RETIRED, *[RETIRED_FOR_OFFERS] * is_offer)
        differences = [line for line in differences if not line.startswith(retired)]
        assert not differences, "\n".join(differences)

    return check


@pytest.fixture
def exact_tables(monkeypatch):
    """The stored figures by group are of simulated sites that hid no small cell."""
    monkeypatch.setattr(FairnessServer, "_census", lambda *_: None)
    monkeypatch.setattr(Hiding, "sums", lambda self, request, sums: (sums, 0))
    monkeypatch.setattr("fedmerit.fairness.queries.behind_counts", lambda *_: ())
    monkeypatch.setattr("fedmerit.vertical.queries.behind_counts", lambda *_: ())
