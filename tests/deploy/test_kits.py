"""Provisioning, and moving to another kit, with everything but FLARE's own processes."""

import json
import shutil
import subprocess
import sys

import pytest
from deployment import LONG_HOST, as_of_87ea3ab
from deployment import in_process as command
from helpers import sites, write

from fedmerit.core.errors import RunError
from fedmerit.deploy.flare import parties
from fedmerit.deploy.kits.kit import Kit
from fedmerit.deploy.site.policy import TEMPLATE

STRICT = TEMPLATE.replace("min_count = 5", "min_count = 20")


@pytest.fixture(scope="module")
def provisioned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kits")
    command("provision", "a", "b", "--out", folder / "old")
    command("provision", "a", "--out", folder / "new")
    as_of_87ea3ab(folder / "old/sites/a")
    return folder


@pytest.fixture
def site(provisioned, tmp_path, monkeypatch):
    """Site a's old and new kits and its file, after a study under a policy of its own."""
    monkeypatch.setattr(parties, "_run_flare", lambda *_: None)
    old, new = (shutil.copytree(provisioned / n / "sites/a", tmp_path / n) for n in ("old", "new"))
    file = write(tmp_path, sites((50, 50)))[0]
    (old / "policy.toml").write_text(STRICT)
    assert "This kit is new" in command("site", old, file)
    (old / "spent.jsonl").write_text("first\n")
    (old / "sent.jsonl").write_text("sent\n")
    (old / "noise.key").write_text("secret")
    (old / "plans").mkdir()
    (old / "plans/one.json").write_text("{}")
    return old, new, file


def test_a_new_kit_does_not_reset_the_policy_or_the_account(site):
    old, new, file = site
    assert "--replaces" in command("site", new, file, code=2)
    command("site", new, file, "--replaces", old)
    names = ("policy.toml", "policy.new.toml", "spent.jsonl", "sent.jsonl")
    assert [(new / name).read_text() for name in names] == [STRICT, TEMPLATE, "first\n", "sent\n"]
    assert [(new / name).read_text() for name in ("noise.key", "plans/one.json")] == [
        "secret",
        "{}",
    ]
    assert "was replaced" in command("site", old, file, code=2)

    # The flag may stay in a service's command line.
    (new / "spent.jsonl").write_text("first\nsecond\n")
    (new / "policy.toml").write_text(TEMPLATE)
    command("site", new, file, "--replaces", old)
    command("site", new, file)
    assert (new / "spent.jsonl").read_text() == "first\nsecond\n"
    assert (new / "policy.toml").read_text() == TEMPLATE


def test_an_account_alone_stops_a_new_kit_and_accounts_add_up(site):
    old, new, file = site
    (new / "policy.toml").write_text(STRICT)
    command("site", new, file, code=2)
    command("site", new, file, "--fresh")
    (old / "spent.jsonl").write_text("first\ncut sh")
    (new / "spent.jsonl").write_text("second\n")
    command("site", new, file, "--replaces", old)
    assert (new / "spent.jsonl").read_text() == "first\nsecond\n"


def test_a_kit_unpacked_over_the_old_one_is_noticed(site):
    old, new, file = site
    shutil.copytree(new, old, dirs_exist_ok=True)
    assert "Restore that kit" in command("site", old, file, code=2)
    (old / "policy.toml").write_text(STRICT)
    command("site", old, file)


def test_only_the_sites_own_stopped_kit_is_taken_over(site, provisioned):
    old, new, file = site
    for kit, message in [
        (provisioned / "old/sites/b", "kit of site 'b'"),
        (provisioned / "old/analyst", "kit of the analyst"),
        (new, "same kit"),
    ]:
        assert message in command("site", new, file, "--replaces", kit, code=2)
    with parties.only_user(Kit(old)):
        assert "already running" in command("site", new, file, "--replaces", old, code=2)
    assert not (new / "spent.jsonl").exists()


@pytest.mark.parametrize("host", [LONG_HOST, "site-a", "fedmerit"])
def test_any_host_name_is_provisioned(host, tmp_path):
    from cryptography import x509

    command("provision", "a", "--host", host, "--out", tmp_path)
    (server,) = json.loads((tmp_path / "sites/a/startup/fed_client.json").read_text())["servers"]
    admin = json.loads((tmp_path / "analyst/startup/fed_admin.json").read_text())["admin"]
    assert (server["service"]["target"], admin["host"]) == (f"{host}:8002", host)
    found = x509.load_pem_x509_certificate(
        (tmp_path / "coordinator/startup/server.crt").read_bytes()
    )
    (subject,) = found.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    assert subject.value == server["identity"] == admin["server_identity"] != host
    names = found.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert names.get_values_for_type(x509.DNSName) == [host]


@pytest.mark.parametrize("host", ["", "a" * 64, "a." * 127 + "a", "a\n", "a:1", "https://a", "ü"])
def test_what_is_no_host_name_is_refused(host, tmp_path):
    output = command("provision", "a", "b", "--host", host, "--out", tmp_path, code=2)
    assert "not a host name" in output and not any(tmp_path.iterdir())


@pytest.mark.parametrize(("slow_starts", "starts", "message"), [(2, 3, "stopped"), (9, 5, "busy")])
def test_a_site_that_misses_flares_deadline_starts_again(
    provisioned, tmp_path, monkeypatch, slow_starts, starts, message
):
    kit, tries = shutil.copytree(provisioned / "new/sites/a", tmp_path / "a"), tmp_path / "tries"
    (kit / "startup/sub_start.sh").write_text(
        f"echo >> '{tries}'; [ $(wc -l < '{tries}') -gt {slow_starts} ] || "
        "echo 'RuntimeError: Client cell could not be created. Failed to login the client.'"
    )
    monkeypatch.setattr(parties._Flare, "_keep_up", lambda _: None)
    monkeypatch.setattr(parties.signal, "signal", lambda *_: None)
    with pytest.raises(RunError, match=message):
        parties._run_flare(Kit(kit), print)
    assert len(tries.read_text()) == starts


def test_what_flare_imports_against_its_deadlines_loads_no_numerical_library():
    program = (
        "import sys; from fedmerit.deploy.flare import components, driver; "
        "print(*{'numpy', 'polars', 'scipy', 'numba'}.intersection(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []
