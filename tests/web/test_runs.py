import io
import re
import zipfile

import pytest
from deployment import wait_until
from helpers import people, run_network, stopped_after
from pages import Visitor, previewed, text

import fedmerit
from fedmerit.web.analyst import jobs, running
from fedmerit.web.analyst.app import make_app
from fedmerit.web.analyst.studies import Workspace

MARKUP = "<img src=x onerror=alert(1)>'&"
TABLES = {
    site: people(rows, seed).rename({"sex": f"sex{MARKUP}", "hired": f"hired{MARKUP}"})
    for seed, (site, rows) in enumerate({"Zug": 300, MARKUP: 200, "Ålesund": 100}.items())
}
CHOICES = {"label": f"hired{MARKUP}", "model": "glm", "sensitive": f"sex{MARKUP}", "pool": "900"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A study that was interrupted after a round, and resumed as the app's process does it."""
    workspace = Workspace(tmp_path_factory.mktemp("studies"))
    visitor = Visitor(lambda guard: make_app(workspace, guard, 1))
    address = visitor.begin({f"{site}.csv": table for site, table in TABLES.items()})
    before = [visitor.get(f"{address}/{page}") for page in ("files", "choices")]
    before.append(visitor.post(f"{address}/choices", title=MARKUP, **CHOICES))
    ((study, _),) = workspace.studies()
    stopped_after(1, study.path / "study.toml", out=study.run)
    assert "The run is stopped" in text(visitor.get(f"{address}/"))
    running.run(study.path)
    return visitor, address, study, before


def test_a_resumed_run_gives_what_the_library_gives(finished):
    _, _, study, _ = finished
    direct = run_network(TABLES, **CHOICES)
    assert fedmerit.load(study.run)["contributions"] == direct["contributions"]


def test_foreign_text_stays_text_on_every_page(finished):
    visitor, address, _, before = finished
    pages = ("files", "review", "results", "payment", "model", "delete", "report")
    tried = visitor.post(f"{address}/payment", pool="5", rule="rows=100", site=MARKUP, cap="2")
    visitor.post(f"{address}/payment", discard="")
    for reply in (
        *before,
        visitor.get("/"),
        visitor.get("/accounts"),
        tried,
        *(visitor.get(f"{address}/{p}") for p in pages),
    ):
        assert "&lt;img src=x" in reply.text
        assert "<img src=x" not in reply.text
        assert "default-src 'none'" in reply.headers["Content-Security-Policy"]


def test_a_tried_split_changes_nothing_until_it_is_recorded_and_then_only_once(finished):
    visitor, address, study, _ = finished
    terms, digest = {"pool": "900", "rule": "rows=100"}, fedmerit.verify(study.run)
    assert "cannot be paid" in text(visitor.post(f"{address}/payment", **terms | {"pool": "lots"}))
    shown = visitor.post(f"{address}/payment", **terms)
    assert re.search(r"Zug 450.00 .* 300.00 .*Ålesund 150.00", text(shown))
    assert fedmerit.verify(study.run) == digest
    for _ in "12":
        reply = visitor.post(f"{address}/payment", record="", previewed=previewed(shown), **terms)
    assert "Nothing was recorded" in text(reply)
    results = fedmerit.load(study.run)
    assert results["payment"]["number"] == 2
    assert results["payouts"] == {"Zug": "450.00", MARKUP: "300.00", "Ålesund": "150.00"}


def test_each_link_gives_that_sites_own_statement(finished):
    visitor, address, study, _ = finished
    page = visitor.get(f"{address}/results").text
    links = re.findall(
        r'href="([^"]+)">Download<span class="unseen"> the statement of ([^<]+)', page
    )
    assert len(links) == 3
    for link, site in links:
        statement = visitor.get(link).text
        assert [name for _, name in links if name in statement.partition("<h1>")[2][:120]] == [site]
    packed = zipfile.ZipFile(io.BytesIO(visitor.get(f"{address}/statements.zip").data))
    assert len(packed.namelist()) == 5
    assert all(packed.read(name) == (study.run / name).read_bytes() for name in packed.namelist())


def test_only_sealed_files_are_handed_out_and_only_unchanged(finished):
    visitor, address, study, _ = finished
    for name in ("../draft.json", "%2e%2e/study.toml", "ledger.jsonl"):
        assert visitor.get(f"{address}/download/{name}").status_code == 404
    sealed = (path := study.run / "payouts.csv").read_bytes()
    path.write_bytes(sealed + b"\n")
    replies = visitor.get(f"{address}/download/payouts.csv"), visitor.post(f"{address}/verify")
    path.write_bytes(sealed)
    assert all("was changed after the run" in text(reply) for reply in replies)
    assert "Every file matches" in text(visitor.post(f"{address}/verify"))


def test_a_started_study_changes_only_as_a_copy(finished):
    visitor, address, study, _ = finished
    before = study.toml()
    assert visitor.post(f"{address}/files", missing="-1", autosave="1").status_code == 409
    copy = visitor.post(f"{address}/files", missing="-1").request.path.removesuffix("/files")
    assert copy != address and '"-1"' in visitor.get(f"{copy}/study.toml").text
    assert study.toml() == before


def test_a_run_that_fails_says_why_and_can_be_changed(visitor, workspace):
    address = visitor.begin({"a.csv": people(50, 0), "b.csv": people(50, 1)})
    assert "Choose the “Column to predict”" in text(visitor.post(f"{address}/start"))
    ((study, _),) = workspace.studies()
    study.start()
    wait_until(lambda: not jobs.is_running(study.path), lambda: "the run to end")
    assert "with “Column to predict”" in text(visitor.get(f"{address}/"))
    visitor.post(f"{address}/choices", label="hired", model="glm")
    assert study.state() == "draft"
