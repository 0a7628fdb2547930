"""Adding, removing and renewing members, and `doctor`, with everything but FLARE's own processes."""

import json
import shutil
import ssl
from datetime import UTC, datetime, timedelta

import pytest
from deployment import as_of_87ea3ab
from deployment import in_process as command
from helpers import sites, write

from fedmerit import InputError, consortium
from fedmerit.deploy.flare import network, parties
from fedmerit.deploy.kits.kit import Kit

NAME = "St. Éloi: ward 1/2"


@pytest.fixture(scope="module")
def provisioned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("members")
    consortium.provision(["a", "b"], out=folder / "kits")
    consortium.provision(out=folder / "strangers")
    consortium.request(NAME, out=folder / "kits/new")
    return folder


@pytest.fixture
def kits(provisioned, tmp_path, monkeypatch):
    monkeypatch.setattr(parties, "_run_flare", lambda *_: None)
    monkeypatch.setattr(network, "ask", lambda *_: None)
    shutil.copytree(provisioned / "kits", tmp_path / "kits")
    monkeypatch.chdir(tmp_path / "kits")
    return tmp_path / "kits"


def contents(*folders):
    return {path: path.read_bytes() for f in folders for path in f.rglob("*") if path.is_file()}


def install(*folders):
    for folder in folders:
        command("install", folder, "authority/members.json")


def failures(*arguments):
    return {c.topic: c.detail for c in consortium.doctor(*arguments) if c.state != "ok"}


def test_a_site_joins_with_keys_that_never_leave_it(kits):
    others, before = contents(kits / "sites"), Kit(kits / "sites/a").contacts()
    assert "no certificate yet" in command("site", "new", "file.csv", code=2)
    assert "does not list site" in command("install", "new", "authority/members.json", code=2)
    command("add", "authority", "new/request.csr")
    install("new", "analyst")
    assert contents(kits / "sites") == others
    secrets = contents(kits / "new/keys").values()
    public = b"".join(
        [*contents(kits / "authority").values(), (kits / "new/request.csr").read_bytes()]
    )
    assert len(secrets) == 2 and not any(s in public or s.hex().encode() in public for s in secrets)
    files = Kit(kits / "new")
    ssl.create_default_context().load_cert_chain(files.certificate_file, files.key_file)

    install("sites/a")
    analyst = Kit(kits / "analyst").contacts()
    new, a = Kit(kits / "new").contacts(), Kit(kits / "sites/a").contacts()
    assert analyst.keys[NAME] == new.keys[NAME] and new.peer_keys["a"] == a.peer_keys[NAME]
    assert (a.keys, a.peer_keys["b"]) == (before.keys, before.peer_keys["b"])
    assert len({*analyst.keys.values(), *new.peer_keys.values(), a.peer_keys["b"]}) == 7
    assert "member already" in command("add", "authority", "new/request.csr", code=2)


def test_renewing_and_a_new_key_keep_the_sites_policy_log_and_account(kits):
    kit, (file, _) = kits / "sites/a", write(kits, sites((50, 50)))
    own = {"policy.toml": "min_count = 20\n", "spent.jsonl": "spent\n", "sent.jsonl": "sent\n"}
    for name, text in own.items():
        (kit / name).write_text(text)
    command("site", kit, file)
    first = consortium.members(kit)
    command("renew", "authority", "a", "--days", 700)
    install(kit)
    assert (Kit(kit).expires() - datetime.now(UTC)).days == 699

    asked = consortium.request("a", out=kit)
    assert not failures(kit), "the old key serves until the list names the new one"
    assert "Name that site" in command("renew", "authority", "b", "--request", asked.file, code=2)
    command("renew", "authority", "a", "--request", asked.file, "--fingerprint", asked.fingerprint)
    install(kit)
    last = consortium.members(kit)
    assert last.retired == (first.sites["a"].fingerprint,) and last.sites["b"] == first.sites["b"]
    assert {path.stem for path in (kit / "keys").iterdir()} == {asked.fingerprint}
    assert not failures(kit)
    command("site", kit, file)
    assert {name: (kit / name).read_text() for name in own} == own


def test_a_removed_site_has_no_key_with_anyone_and_an_old_list_cannot_bring_it_back(kits):
    command("add", "authority", "new/request.csr")
    shutil.copy("authority/members.json", "earlier.json")
    command("remove", "authority", NAME)
    install("analyst", "sites/a")
    assert set(Kit(kits / "analyst").contacts().keys) == {"a", "b"}
    assert set(Kit(kits / "sites/a").contacts().peer_keys) == {"a", "b"}
    assert "is older" in command("install", "analyst", "earlier.json", code=2)
    assert "is or was a member's" in command("add", "authority", "new/request.csr", code=2)
    assert "No site 'c'" in command("remove", "authority", "c", code=2)


def test_what_the_authority_or_the_site_did_not_sign_changes_nothing(kits, provisioned):
    document = json.loads((kits / "authority/members.json").read_text())
    document["list"]["members"][-1]["exchange_key"] = "09" + "00" * 31
    (kits / "edited.json").write_text(json.dumps(document))
    lines = (kits / "new/request.csr").read_text().splitlines()
    (kits / "edited.csr").write_text("\n".join([*lines[:-3], lines[-3][::-1], *lines[-2:]]))
    before = {path: text for path, text in contents(kits).items() if text}
    for words, message in [
        (("install", "sites/a", "edited.json"), "changed after it was signed"),
        (("install", "sites/a", "new/request.csr"), "not a list of members"),
        (("install", "sites/a", "nowhere.json"), "Cannot read"),
        (("install", "analyst", provisioned / "strangers/authority/members.json"), "another auth"),
        (("install", "new", "authority/members.json", "--fingerprint", "00"), "has the finger"),
        (("add", "authority", "edited.csr"), "changed on the way"),
        (("add", "authority", "new/request.csr", "--fingerprint", "00"), "has the fingerprint"),
        (("add", "authority", "new/request.csr", "--days", 0), "--days must be"),
        (("add", "analyst", "new/request.csr"), "Name the authority kit"),
        (("request", "b", "--out", "sites/a"), "kit of site 'a'"),
        (("request", "line\nbreak", "--out", "other"), "cannot name a site"),
    ]:
        assert message in command(*words, code=2)
    assert {path: text for path, text in contents(kits).items() if text} == before


def test_everyone_is_warned_two_months_before_a_certificate_expires(kits, monkeypatch):
    from fedmerit.deploy.flare.link import current_contacts

    (file, _), said = write(kits, sites((50, 50))), []
    command("renew", "authority", "a", "--days", 59)
    command("renew", "authority", "b", "--days", 61)
    install("sites/a", "sites/b", "analyst")
    assert "in 58 days" in failures("sites/a", file)["certificate"] and not failures(
        "sites/b", file
    )
    assert "site 'a' expires" in failures("authority")["members"]
    for invited in (["b"], []):
        current_contacts(Kit("analyst"), invited, said.append)
    assert len(said) == 1 and "site 'a' expires" in said[0]

    monkeypatch.setattr(Kit, "expires", lambda *_: datetime.now(UTC) - timedelta(1))
    assert "expired on" in command("site", "sites/a", file, code=2)


def test_doctor_names_what_is_wrong(kits, monkeypatch):
    kit, (file, _) = kits / "sites/a", write(kits, sites((50, 50)))
    assert "50 rows" in command("doctor", kit, file)
    assert "does not exist" in command("doctor", kit, "nowhere.csv", code=1)
    (kit / "policy.toml").write_text('hide = ["surname"]')
    assert "'surname'" in failures(kit, file)["file"]
    (kit / "policy.toml").write_text("min_count = 'many'")
    kit.chmod(0o755)
    shutil.copy(kits / "sites/b/startup/client.key", kit / "startup")
    assert set(failures(kit, file)) == {"kit", "certificate", "policy"}
    install(kit)
    assert "certificate" not in failures(kit, file)
    assert "no certificate yet" in failures("new", file)["kit"]
    for value in ("proxy:8080", "https://proxy:8080", "http://user:hidden@proxy:x"):
        monkeypatch.setenv("FEDMERIT_PROXY", value)
        assert "hidden" not in (found := failures("analyst")["connection"]) and "form" in found


def test_a_kit_of_the_first_release_is_told_how_to_move_on(kits):
    as_of_87ea3ab(kits / "sites/a")
    assert not failures("sites/a", write(kits, sites((50, 50)))[0])
    assert "--replaces" in command("install", "sites/a", "authority/members.json", code=2)
    assert "--replaces" in command("request", "a", "--out", "sites/a", code=2)
    with pytest.raises(InputError, match="predates"):
        consortium.members("sites/a")
