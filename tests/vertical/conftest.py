import pytest

from fedmerit.vertical.party.party import Party


@pytest.fixture
def joined(monkeypatch):
    """The simulated parties, so that a test can pool what they never do."""
    found, start = {}, Party.__init__

    def kept(party, *given):
        start(party, *given)
        found[party.name] = party

    monkeypatch.setattr(Party, "__init__", kept)
    return found
