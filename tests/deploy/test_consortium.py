"""Two periods of a consortium's life, on real FLARE processes and new kits that ask."""

import re
import shutil
import subprocess
import sys
from decimal import Decimal

import pytest
from deployment import Deployment, wait_until
from deployment import in_process as command
from helpers import COMMAND, ROOT, people, write

import fedmerit
from fedmerit import consortium

FLAGS = ["--label", "hired", "--model", "glm", "--currency", "EUR", "--purpose", "Hiring."]
# The default measure takes many more exchanges, and test_flare has it.
FLAGS += ["--measure", "shapley"]
FETCH = """
import sys, urllib.request as web
browser = web.build_opener(web.ProxyHandler({}), web.HTTPCookieProcessor())
print(browser.open(sys.argv[1]).read().decode())
"""


def waiting_plan(federation, site, run):
    def found():
        assert federation.parties[run].poll() is None, federation.log(run).read_text()
        return [one for one in fedmerit.plans(federation.kits[site]) if one.state == "waiting"]

    wait_until(found, federation.log(run).read_text)
    return found()[0].id


def pay_again(federation, run):
    """Each site approves the second payment, recomputes its amount, and signs for its statement."""
    kits, first = federation.kits, fedmerit.load(run)["payouts"]
    with pytest.warns(UserWarning, match="not agreed"):
        paid = fedmerit.pay(run, split="base=100", cap="a=400", period_name="2026 Q1")
    deliver = [*COMMAND, "deliver", run, "--kit", kits["analyst"]]
    federation.parties["again"] = federation.sandbox.start(deliver, federation.log("again"))
    for site in "ab":
        plan = waiting_plan(federation, site, "again")
        assert "The statements are for '2026 Q1'" in command("plans", kits[site])
        command("approve", kits[site], plan)
    federation.finish("again")
    for place, (site, amount) in enumerate({"a": "400.00", "b": "600.00"}.items(), start=1):
        new, old = fedmerit.received(kits[site])
        assert (old.is_replaced, new.amount, new.digest) == (True, amount, paid.digest)
        said = new.statement.read_text()
        assert said == (run / "statements" / f"{place}-{site}.html").read_text()
        assert "2026 Q1" in said and f"{abs(Decimal(amount) - Decimal(first[site]))} EUR" in said
        root = kits[site] / "startup/rootCA.pem"
        assert "'a', 'b'" in command(
            "verify", run, "--root", root, "--receipt", new.folder / "receipt.json"
        )
        with pytest.raises(fedmerit.RunError, match="replaced the payouts"):
            fedmerit.verify(run, receipt=old.folder / "receipt.json")


def test_members_decide_come_and_go_and_two_periods_add_up(sandbox, tmp_path):
    a, b, c, d = write(tmp_path, {site: people(300, seed) for seed, site in enumerate("abcd")})
    federation = Deployment(sandbox, tmp_path, {"a": a, "b": b, "c": c}, asks=True)
    kits, authority = federation.kits, federation.kits["authority"]
    federation.start("coordinator", *"abc")

    federation.submit("q1", *FLAGS, "--pool", "1000.00")
    first = waiting_plan(federation, "a", "q1")
    assert "1000.00 EUR is shared" in command("plans", kits["a"])
    address = re.search(r"http://127\S+", federation.log("a").read_text())[0]
    sandbox.start([sys.executable, "-c", FETCH, address], federation.log("page")).wait(60)
    assert f"/plans/{first}" in federation.log("page").read_text()
    for site in "ab":
        command("approve", kits[site], waiting_plan(federation, site, "q1"))
    command("decline", kits["c"], waiting_plan(federation, "c", "q1"), "--reason", "No consent.")
    assert "'c' declined, saying 'No consent.'" in federation.finish("q1")

    pay_again(federation, tmp_path / "q1")

    # The first approval does not cover the same study with another label.
    other = ["--label", "sex", *FLAGS[2:], "--pool", "1000.00", "--sites", "a,b"]
    federation.submit("changed", *other, "--approval-timeout", 1)
    assert "has not yet approved" in federation.finish("changed", code=1)
    changed = fedmerit.log_summary(kits["a"])[-1]
    assert changed.study != first and set(changed.replies) == {"propose"}
    command("decline", kits["a"], changed.study)

    kits["d"], federation.files["d"] = tmp_path / "d", d
    asked = consortium.request("d", out=kits["d"])
    command("add", authority, asked.file, "--fingerprint", asked.fingerprint)
    command("remove", authority, "b")
    command("renew", authority, "a", "--days", 700)
    certificate = kits["a"] / "startup/client.crt"
    old, log = certificate.read_bytes(), (kits["a"] / "sent.jsonl").read_bytes()
    for party in ("coordinator", "d"):
        command("install", kits[party], authority / "members.json")
    federation.start("d")
    assert federation.parties["b"].wait(120) == 2
    assert "the site was removed" in federation.log("b").read_text()

    federation.submit("q2", *FLAGS, "--pool", "500.00")
    for site in "acd":
        command("approve", kits[site], waiting_plan(federation, site, "q2"))
    federation.finish("q2")
    assert certificate.read_bytes() != old
    assert (kits["a"] / "sent.jsonl").read_bytes().startswith(log)

    runs = [tmp_path / "q1", tmp_path / "q2"]
    for run, signers in zip(runs, ("'a', 'b'", "'a', 'c', 'd'"), strict=True):
        assert signers in command("verify", run, "--root", kits["c"] / "startup/rootCA.pem")
    books = {
        row["site"]: Decimal(str(row["earned"]))
        for row in fedmerit.account(runs).balances.to_dicts()
    }
    standing = {s: [r for r in fedmerit.received(kits[s]) if not r.is_replaced] for s in "abcd"}
    assert books == {site: sum(Decimal(r.amount) for r in own) for site, own in standing.items()}
    assert sum(books.values()) == 1500


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd's checker")
@pytest.mark.parametrize("party", ["site", "coordinator"])
def test_systemd_accepts_the_units(party, tmp_path):
    text = (ROOT / "deploy" / f"fedmerit-{party}.service").read_text()
    (unit := tmp_path / "own.service").write_text(
        text.replace("/opt/fedmerit/bin/fedmerit", COMMAND[0])
    )
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (done.returncode, "own.service" in done.stderr) == (0, False), done.stderr
