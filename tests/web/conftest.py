import pytest
from pages import Visitor, tab

from fedmerit.web.analyst import jobs, running
from fedmerit.web.analyst.app import make_app
from fedmerit.web.analyst.studies import Workspace
from fedmerit.web.serving import Guard, bind, in_background


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "studies").mkdir()
    return Workspace(tmp_path / "studies")


@pytest.fixture
def visitor(workspace):
    return Visitor(lambda guard: make_app(workspace, guard, most_megabytes=1))


@pytest.fixture
def address(workspace, monkeypatch):
    """The app on a real socket. Its runs take place here, which spares a process for each."""
    monkeypatch.setattr(jobs, "start", lambda folder, job: running.run(folder))
    with bind(0, "--port") as listening:
        guard = Guard(listening.getsockname()[1])
        with in_background(make_app(workspace, guard, 5), listening):
            yield guard.address


@pytest.fixture
def page(browser, address):
    """At a phone's width, where `press` finds anything that is clipped."""
    with tab(browser, address, width=360) as found:
        found.set_default_timeout(20_000)
        yield found
