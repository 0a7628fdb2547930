import inspect
import os
import shutil
import tempfile
from functools import cache

import pytest
from deployment import Sandbox
from links import link  # noqa: F401

from fedmerit.core.runtime import collect_rarely
from fedmerit.vertical.crypto import psi

# These start first, so that no worker is left alone with one at the end.
LONGEST = [
    "flare",
    "slow_network",
    "consortium",
    "browser",
    "newton",
    "reproduce",
    "vertical",
    "pytorch",
    "real_data",
    "remote",
    "resume",
    "command",
    "ray",
    "algorithms",
    "mitigation",
]


def needs_network_browser_or_real_data(item):
    if not isinstance(item, pytest.Function):
        return False
    fixtures = {"sandbox", "browser"}.intersection(item.fixturenames)
    return bool(fixtures) or "real_data(" in inspect.getsource(item.function)


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if needs_network_browser_or_real_data(item):
            item.add_marker(pytest.mark.slow)
    places = {f"test_{name}": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


def pytest_configure(config):
    collect_rarely()
    # A site notes there which kit served its file.
    state = tempfile.TemporaryDirectory()
    config.add_cleanup(state.cleanup)
    os.environ["XDG_STATE_HOME"] = state.name


@cache
def remembering(function):
    return cache(function)


@pytest.fixture
def reused_matching(monkeypatch):
    """For tests of learning on thousands of ids: with one key, each point is computed only once."""
    sodium = psi.require_library()
    monkeypatch.setattr(psi, "_new_key", remembering(psi._new_key))
    for name in ("core_ed25519_from_uniform", "core_ed25519_add", "scalarmult_ed25519_noclamp"):
        name = f"crypto_{name}"
        monkeypatch.setattr(sodium, name, remembering(getattr(sodium, name)))


@pytest.fixture(scope="module")
def sandbox():
    found = Sandbox()
    if not found.prefix:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "needs a network namespace (unshare, ip)"
        )
    yield found
    found.close()


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=path, args=quiet)
