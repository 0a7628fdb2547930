"""What real sites get at the end, and what their signatures prove."""

import json
import shutil
from contextlib import contextmanager
from decimal import Decimal

import pytest
from helpers import run_network, sites
from links import give_identity

import fedmerit
from fedmerit import RunError
from fedmerit.deploy.analyst import asking, delivery
from fedmerit.deploy.site import approval
from fedmerit.deploy.site.studies import StudyFolder
from fedmerit.payouts.own_payout import PayoutError, checked_amount

STUDY = {"label": "outcome", "engine": "flare", "model": "glm", "timeout": 60}
STUDY |= {"pool": "900.00", "currency": "EUR", "split": "base=10,rows=30,merit=60", "cap": "a=350"}


@pytest.fixture
def signed(link, tmp_path):
    run_network(**STUDY, out=tmp_path / "run")
    return tmp_path / "run"


def root(link):
    return link.folder / "a/startup/rootCA.pem"


def test_each_site_gets_its_own_statement_the_model_and_figures_that_give_its_payout(link, signed):
    results, digest = fedmerit.load(signed), fedmerit.verify(signed, root=root(link))
    for site in link.files:
        (own,) = fedmerit.received(link.folder / site)
        assert (own.digest, own.amount) == (digest, results["payouts"][site])
        assert (
            own.statement.read_bytes()
            == next(signed.glob(f"statements/*-{site}.html")).read_bytes()
        )
        assert fedmerit.verify(signed, receipt=own.folder / "receipt.json") == digest
    assert fedmerit.predict(own.folder, file := link.files[site]).equals(
        fedmerit.predict(signed, file)
    )

    figures = json.loads((own.folder / "payout.json").read_text())
    assert set(figures["claims"]["totals"]) == {"this site", "other 1", "other 2"}
    plan = StudyFolder(link.folder / site, own.plan).proposal().plan
    less = figures | {"amount": str(Decimal(own.amount) - 1)}
    by_rows = figures | {"terms": figures["terms"] | {"split": ["rows=100"]}}
    for forged, why in (
        (less, "the approved rule gives it"),
        (by_rows, "not the one that it approved"),
    ):
        with pytest.raises(PayoutError, match=why):
            checked_amount(json.dumps(forged).encode(), site, plan.payment, plan.sites)


@contextmanager
def sites_of_the_analysts_own(link, authority):
    """In which site b's rows are worth less. A run on them is consistent to the last byte."""
    real, tables = (link.folder, link.files), sites()
    link.folder = link.folder / "forged"
    link.save(tables | {"b": tables["b"].head(60)})
    for site in link.files:
        give_identity(link.folder / site, site, authority)
    yield
    link.folder, link.files = real


def test_a_run_rewritten_under_the_real_plan_fails_without_anything_from_outside(
    link, signed, monkeypatch
):
    (real,) = fedmerit.plans(kit := link.folder / "a")
    plan = StudyFolder(kit, real.digest).proposal().plan
    monkeypatch.setattr(asking.Board, "with_nonce", lambda *_: plan)
    # The same keys sign the same approvals, as if they were copied from the real run.
    with sites_of_the_analysts_own(link, "consortium"), monkeypatch.context() as patch:
        patch.setattr(delivery._Courier, "deliver", lambda courier, *_: courier.unsigned.clear())
        forged = run_network(**STUDY, out=signed.with_name("rewritten"))
    assert forged["payouts"] != fedmerit.load(signed)["payouts"]
    with pytest.raises(RunError, match="none has signed"):
        fedmerit.verify(forged.folder)
    shutil.copy(signed / "signatures.json", forged.folder)
    with pytest.raises(RunError, match="the run was rewritten"):
        fedmerit.verify(forged.folder)
    (forged.folder / "signatures.json").unlink()
    unsigned = fedmerit.deliver(forged.folder).unsigned
    assert unsigned.keys() == {*"abc"} and "already signed the digest" in unsigned["b"]


@pytest.mark.slow
def test_a_run_rewritten_with_other_keys_or_none_fails_against_the_root_or_a_receipt(link, signed):
    with sites_of_the_analysts_own(link, "analyst"):
        run_network(**STUDY, out=(forged := signed.with_name("rewritten")))
    run_network(
        link.files, **STUDY | {"engine": "local", "timeout": None}, out=signed.with_name("bare")
    )
    receipt = fedmerit.received(link.folder / "b")[0].folder / "receipt.json"
    for folder, why in (
        (forged, "not from this consortium"),
        (signed.with_name("bare"), "No site approved"),
    ):
        assert fedmerit.verify(folder)
        with pytest.raises(RunError, match=why):
            fedmerit.verify(folder, root=root(link))
        with pytest.raises(RunError, match="which this folder lacks"):
            fedmerit.verify(folder, receipt=receipt)


def test_a_later_payment_counts_once_each_site_has_approved_it(link, signed):
    with pytest.warns(UserWarning, match="have not agreed"):
        paid = fedmerit.pay(signed, split="base=100")
    link.officer = lambda kit, study: (approval.decline if kit.name == "c" else approval.approve)(
        kit, study
    )
    assert fedmerit.deliver(signed).signed == ("a", "b")
    with pytest.raises(RunError, match="'c' signed the contributions, but not the payouts"):
        fedmerit.verify(signed, root=root(link))
    (declined,) = (one for one in fedmerit.plans(link.folder / "c") if one.state == "declined")
    fedmerit.approve(link.folder / "c", declined.id)
    assert not fedmerit.deliver(signed).unsigned
    assert fedmerit.verify(signed, root=root(link)) == paid.digest
    latest, first = fedmerit.received(link.folder / "c")
    assert (latest.amount, latest.is_replaced, first.is_replaced) == ("300.00", False, True)


def test_sites_sign_again_when_the_signatures_are_lost_but_not_for_other_files(link, signed):
    (signed / "signatures.json").unlink()
    for site, name in (("a", "payout.json"), ("b", "statement.html")):
        path = fedmerit.received(link.folder / site)[0].folder / "receipt.json"
        receipt = json.loads(path.read_text())
        # An earlier release wrote the same payout's workings in another form.
        receipt["files"][name] = "0" * 64
        path.write_text(json.dumps(receipt))
    found = fedmerit.deliver(signed)
    assert found.signed == ("a", "c") and "other files with this digest" in found.unsigned["b"]
