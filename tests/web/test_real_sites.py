"""The analyst's app and the sites' pages, joined by real gates in this process."""

import re

import pytest
from pages import ORIGIN, Visitor, text

import fedmerit
from fedmerit.core.errors import FedmeritError
from fedmerit.web import site as site_app
from fedmerit.web.analyst import jobs, real_sites, running
from fedmerit.web.analyst.app import make_app
from fedmerit.web.analyst.studies import Workspace

MARKUP = "<img src=x onerror=alert(1)>"


def officer_at(kit):
    return Visitor(lambda guard: site_app.make_app(kit, kit.name, guard))


def decide(officer, study, verb, **form):
    seen = re.search(r'name="seen" value="(\w+)"', officer.get(f"/plans/{study}").text)[1]
    return officer.post(f"/plans/{study}/{verb}", **{"seen": seen} | form)


@pytest.fixture
def analyst(link, workspace, monkeypatch):
    """Its jobs run here, where the link is."""

    def start(folder, job):
        jobs.record(folder, jobs.Progress(job=job))
        try:
            running.run(folder)
        except FedmeritError as error:
            jobs.record(folder, jobs.Progress(job=job, error=str(error)))

    monkeypatch.setattr(jobs, "start", start)
    monkeypatch.setattr(real_sites, "members", lambda kit: list(link.files))
    return Visitor(lambda guard: make_app(Workspace(workspace.path, link.folder / "kit"), guard, 1))


def begin(analyst, **form):
    address = analyst.post("/consortium").request.path.removesuffix("/files")
    form = {"sites": [*"abc"], "title": MARKUP, "analyst": MARKUP, "purpose": MARKUP} | form
    return address, analyst.post(f"{address}/files", **form)


def test_a_study_goes_from_the_app_through_the_sites_pages_to_their_statements(link, analyst):
    officers, shown = {site: officer_at(link.folder / site) for site in link.files}, []

    def on_waiting(kit, study):
        officer = officers[kit.name]
        shown.extend([officer.get("/"), officer.get(f"/plans/{study}")])
        declines = kit.name == "c" and "is shared among" in text(shown[-1])
        decide(officer, study, "decline" if declines else "approve", reason=MARKUP, by="Office")

    link.officer = on_waiting
    address, checked = begin(analyst, check="")
    assert "a.csv · 200 rows" in text(checked) and "east wing, icu, surgery" in text(checked)
    review = analyst.post(
        f"{address}/choices", title=MARKUP, label="outcome", model="glm", pool="900"
    )
    assert "What a will read" in text(review) and "900.00 is shared" in text(review)
    results = analyst.post(f"{address}/start")
    assert "a Signed b Signed" in text(results) and f"declined, saying '{MARKUP}'" in text(results)

    local = fedmerit.run({s: link.files[s] for s in "ab"}, label="outcome", model="glm", pool="900")
    received = officers["b"].get("/received")
    assert local["payouts"]["b"] in text(received)
    statement = officers["b"].get(re.search(r'href="([^"]+statement.html)"', received.text)[1])
    assert (
        local["payouts"]["b"] in statement.text
        and "sandbox" in statement.headers["Content-Security-Policy"]
    )
    for reply in (*shown, checked, review, results, received, officers["c"].get("/log")):
        assert "&lt;img src=x" in reply.text and "<img src=x" not in reply.text

    with pytest.warns(UserWarning, match="not agreed"):
        assert "a Not yet" in text(analyst.pay(address, pool="80", rule="base=100"))
    assert "a Signed b Signed" in text(analyst.post(f"{address}/deliver"))
    assert re.search("40.00 .* Replaced by a later payment", text(officers["b"].get("/received")))


def test_the_app_shows_who_has_approved(link, analyst):
    link.officer = lambda kit, study: (
        kit.name != "a" and fedmerit.decline(kit, study, reason="Busy.")
    )
    address, _ = begin(analyst)
    analyst.post(f"{address}/choices", label="outcome", model="glm")
    assert "a Waiting b Declined Busy. c Declined Busy." in text(analyst.post(f"{address}/start"))


def test_a_sites_pages_approve_only_what_was_shown_and_only_for_its_officer(link):
    link.officer = lambda kit, study: None
    with pytest.raises(fedmerit.RunError):
        link.run(approval_timeout=0.01)
    officer, (plan,) = officer_at(kit := link.folder / "a"), fedmerit.plans(kit)
    assert "Read the plan again" in text(decide(officer, plan.id, "approve", seen="other words"))
    stranger = officer.app.test_client()
    for rule in officer.app.url_map.iter_rules():
        path = re.sub(r"<[^>]+>", plan.id, rule.rule)
        for method in rule.methods:
            assert stranger.open(path, method=method, headers={"Origin": ORIGIN}).status_code == 403
            foreign = {"Origin": "http://other.invalid"}
            assert officer.client.open(path, method=method, headers=foreign).status_code == 403
    assert fedmerit.plans(kit)[0].state == "waiting"
    assert officer.get(f"/received/{plan.digest}/001/policy.toml").status_code == 404
