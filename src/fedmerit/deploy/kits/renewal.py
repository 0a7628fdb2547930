"""A party's private keys, made in its own kit, and the request to have them certified.

Moving a site to another kit without losing its policy, its privacy account or its logs.

Whoever provisions has none of these, so the site carries them over itself. It also keeps a note
outside the kit of what last served each file, so that forgetting to do so stops the site.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from pydantic import ValidationError

from fedmerit.core.errors import InputError, RunError, quoted
from fedmerit.core.files import require_new_folder, write_atomically, write_files, write_secret
from fedmerit.core.frozen import Frozen
from fedmerit.core.runtime import require_extra
from fedmerit.deploy.kits.kit import CARD, KEYS, Card, Kit, named, read_card, read_file, read_kit
from fedmerit.deploy.kits.members import MEMBERS, Role, fingerprint
from fedmerit.deploy.site.consent import SPENT
from fedmerit.deploy.site.policy import POLICY, TEMPLATE, read_policy

REQUEST = "request.csr"
# The name and the exchange key travel in the request as one URI, and so are signed with it.
_URI = "urn:fedmerit:"


@dataclass(frozen=True)
class SigningRequest:
    """`file` is public, and goes to the authority."""

    file: Path
    name: str
    key: rsa.RSAPublicKey
    exchange_key: str

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.key)


def make_request(name: str, folder: Path, role: Role = "site") -> SigningRequest:
    """Start a kit; or, in an existing one, make keys that wait until a list names them."""
    require_extra("flare", "Making a kit")
    from nvflare.lighter.utils import generate_keys, serialize_pri_key, x509_name

    require_name(name)
    if not (folder / CARD).exists():
        start_kit(folder, Card(role=role, name=name))
    card = read_card(folder, role)
    if isinstance(card, Kit):
        raise InputError(
            f"The kit {named(folder)} has no authority to renew it. Name a new folder, and later "
            "name this one with `fedmerit site --replaces`."
        )
    if card.name != name:
        raise InputError(
            f"{named(folder)} is the kit of site {quoted(card.name)}. Give that name, or a new folder."
        )
    (key, public), exchange = generate_keys(), X25519PrivateKey.generate()
    stem = f"{KEYS}/{fingerprint(public)}"
    write_secret(folder, f"{stem}.key", serialize_pri_key(key))
    write_secret(folder, f"{stem}.exchange", exchange.private_bytes_raw())
    uri = f"{_URI}{exchange.public_key().public_bytes_raw().hex()}:{quote(name, safe='')}"
    request = (
        x509.CertificateSigningRequestBuilder()
        .subject_name(x509_name(f"fedmerit {role}"))
        .add_extension(x509.SubjectAlternativeName([x509.UniformResourceIdentifier(uri)]), False)
        .sign(key, hashes.SHA256())
    )
    write_files(folder, {REQUEST: request.public_bytes(serialization.Encoding.PEM)})
    return read_request(folder / REQUEST)


def read_request(file: Path) -> SigningRequest:
    content = read_file(file)
    with suppress(ValueError, x509.ExtensionNotFound, UnsupportedAlgorithm):
        request = x509.load_pem_x509_csr(content)
        names = request.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        (uri,) = names.get_values_for_type(x509.UniformResourceIdentifier)
        exchange, name = uri.removeprefix(_URI).split(":")
        # A degenerate key would fail here, and not later in every other member's kit.
        X25519PrivateKey.generate().exchange(
            X25519PublicKey.from_public_bytes(bytes.fromhex(exchange))
        )
        key = request.public_key()
        if request.is_signature_valid and isinstance(key, rsa.RSAPublicKey):
            require_name(unquote(name))
            if key.key_size >= 2048:
                return SigningRequest(file, unquote(name), key, exchange)
    raise InputError(
        f"{named(file)} is not a request from `fedmerit request`, or was changed on the way. "
        f"Ask the site for its {REQUEST}."
    )


def require_name(name: str) -> None:
    if not name.strip() or not name.isprintable():
        raise InputError(f"{quoted(name)} cannot name a site. Give printable text.")


def start_kit(folder: Path, card: Card) -> None:
    require_new_folder(folder)
    policy = {POLICY: TEMPLATE.encode()} if card.role == "site" else {}
    write_files(folder, policy | {CARD: card.model_dump_json(indent=1).encode()})
    folder.chmod(0o700)


NEW_POLICY, _RETIRED = "policy.new.toml", "replaced-by"
# All else in a kit is the site's memory, so a new kind of record needs no line here.
_KITS_OWN = {CARD, KEYS, MEMBERS, REQUEST, POLICY, NEW_POLICY, _RETIRED}
_FLARES_OWN = re.compile(
    r"\..*|startup|local|transfer|readme\.txt|(flare|audit)\.log|(error_)?log(_fl)?\.(txt|json).*"
    r"|.*\.fl|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
)


class _Note(Frozen):
    folder: str
    identity: str
    policy: str
    has_spent: bool


def carry_over(old: Path, new: Path) -> bool:
    """Whether there was anything left to do. Safe to repeat, also after a crash."""
    if _identity(old) == _identity(new):
        raise InputError(f"--replaces {_named(old)} is this same kit. Name the earlier one.")
    if (old / _RETIRED).exists() and (old / _RETIRED).read_text() == _identity(new):
        return False
    refuse_retired(old)
    (was,), (now,) = read_kit(old, "site").sites, read_kit(new, "site").sites
    if was != now:
        raise InputError(
            f"--replaces {_named(old)} is the kit of site {quoted(was)}, not {quoted(now)}. "
            "Name this site's earlier kit, or have it provisioned under its earlier name."
        )
    read_policy(old / POLICY)
    for path in sorted(old.iterdir()):
        if path.name not in _KITS_OWN and not _FLARES_OWN.fullmatch(path.name):
            _carry(path, new / path.name)
    if _read(old / POLICY) != _read(new / POLICY):
        write_atomically(new / NEW_POLICY, _read(new / POLICY))
        write_atomically(new / POLICY, _read(old / POLICY))
    write_atomically(old / _RETIRED, _identity(new).encode())
    return True


def _carry(old: Path, new: Path) -> None:
    if old.is_dir():
        new.mkdir(exist_ok=True)
        for path in old.iterdir():
            _carry(path, new / path.name)
    elif old.suffix in (".jsonl", ".log"):
        # A line without its end was cut short by a crash, before the reply that it announced.
        earlier, later = b"".join(_read(old).rpartition(b"\n")[:2]), _read(new)
        if not later.startswith(earlier):
            write_atomically(new, earlier + later)
    elif not new.exists():
        write_atomically(new, _read(old))
        shutil.copymode(old, new)


def refuse_retired(folder: Path) -> None:
    """Two kits with a copy of one account could each spend what is left of it."""
    if (folder / _RETIRED).exists():
        raise InputError(
            f"The kit {_named(folder)} was replaced, and its privacy account has moved. "
            "Use the newer kit."
        )


def refuse_reset(folder: Path, file: Path) -> None:
    """Stop a kit that would serve this file without the rules or the account of the last one."""
    try:
        note = _Note.model_validate_json(_note_path(folder, file).read_bytes())
    except (OSError, RuntimeError, ValidationError):
        return
    if note.identity == _identity(folder):
        return
    old = Path(note.folder)
    if is_there := _identity(old) == note.identity:
        note = _note(old)
    # A kit unpacked over the old one leaves the account in place, but not the policy.
    loses_account = note.has_spent and not (old == folder and (folder / SPENT).exists())
    if loses_account or note.policy != _note(folder).policy:
        remedy = (
            f"Add --replaces {_named(old)} to carry them over"
            if is_there
            else "Restore that kit to another folder and name it with --replaces"
        )
        raise InputError(
            f"This file was last served by another kit, in {_named(old)}, whose policy or privacy "
            f"account this kit lacks. {remedy}, or add --fresh to go on without them."
        )


def remember(folder: Path, file: Path, say: Callable[[str], None]) -> None:
    try:
        path = _note_path(folder, file)
        write_files(path.parent, {path.name: _note(folder).model_dump_json().encode()})
    except (InputError, RunError, RuntimeError):
        say(
            "Warning: no note of this kit could be kept, so a later kit will not ask for "
            "--replaces. Check its policy, and that XDG_STATE_HOME is a writable folder."
        )


def _note(folder: Path) -> _Note:
    return _Note(
        folder=str(folder),
        identity=_identity(folder),
        policy=read_policy(folder / POLICY).model_dump_json(exclude_defaults=True),
        has_spent=bool(_read(folder / SPENT)),
    )


def _note_path(folder: Path, file: Path) -> Path:
    (site,) = read_kit(folder, "site").sites
    key = hashlib.sha256(site.encode() + b"\0" + os.fsencode(file.resolve())).hexdigest()
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "fedmerit", f"{key}.json")


def _identity(folder: Path) -> str:
    return hashlib.sha256(_read(folder / CARD)).hexdigest()


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _named(folder: Path) -> str:
    return quoted(str(folder), 300)
