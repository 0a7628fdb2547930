"""Drawing a report costs more than a short run, so tests that repeat one run draw it once."""

import pytest

from fedmerit.core.files import json_bytes
from fedmerit.runs.report import page

_PAGES = {}


@pytest.fixture(autouse=True)
def reports_drawn_once(monkeypatch):
    render = page.render

    def remembered(results):
        if (key := json_bytes(results)) not in _PAGES:
            _PAGES[key] = render(results)
        return _PAGES[key]

    monkeypatch.setattr(page, "render", remembered)
