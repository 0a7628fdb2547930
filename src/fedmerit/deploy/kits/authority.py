"""The consortium's authority, and the requests that it certifies. It needs no network."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from filelock import FileLock

from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.core.files import require_new_folder, write_atomically, write_files, write_secret
from fedmerit.deploy.kits.installing import PROJECT, confirm, install, organisation
from fedmerit.deploy.kits.kit import (
    ANALYST,
    IDENTITY,
    KEYS,
    MEMBERS,
    Identity,
    Kit,
    Member,
    Members,
    PathLike,
    Role,
    fingerprint,
    named,
    read_file,
)
from fedmerit.deploy.plan import certificate_name
from fedmerit.deploy.site.policy import POLICY, TEMPLATE

REQUEST, _ROOT_KEY = "request.csr", "authority.key"
_DAYS, _ROOT_DAYS = 360, 3650
_SERVER = "coordinator.fedmerit.invalid"
_LONGEST_SUBJECT, _LONGEST_HOST, _LONGEST_LABEL = 64, 253, 63
# Certificates start a little early, for members whose clocks are behind.
_CLOCK_SKEW = timedelta(hours=1)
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


@dataclass
class _Authority:
    key: Any
    members: Members
    days: int

    def certify(self, role: Role, name: str, subject: str, key: Any, exchange_key: str) -> Member:
        from nvflare.lighter import utils

        now, end = datetime.now(UTC), self.members.authority.not_valid_after_utc
        if not 1 <= self.days <= _ROOT_DAYS:
            raise InputError(f"--days must be from 1 to {_ROOT_DAYS}, not {self.days}.")
        if end <= now:
            raise InputError("The authority's own certificate has expired. Provision again.")
        certificate = utils.generate_cert(
            utils.Identity(subject, organisation(subject), "lead" if role == "analyst" else ""),
            utils.Identity(PROJECT),
            self.key,
            key,
            server_default_host=self.members.host if role == "coordinator" else None,
            not_valid_before=now - _CLOCK_SKEW,
            not_valid_after=min(end, now + timedelta(self.days)),
        )
        pem = utils.serialize_cert(certificate).decode()
        new = Member(
            role=role, name=name, subject=subject, certificate=pem, exchange_key=exchange_key
        )
        self.replace(self.members.find(role, name), new)
        return new

    def admit(self, role: Role, subject: str, request: SigningRequest) -> Member:
        known = {*self.members.retired, *(member.fingerprint for member in self.members.members)}
        if request.fingerprint in known:
            raise InputError(
                f"The key in {named(request.file)} is or was a member's. Ask the site to run "
                "`fedmerit request` again."
            )
        return self.certify(role, request.name, subject, request.key, request.exchange_key)

    def replace(self, old: Member | None, new: Member | None) -> None:
        kept = tuple(one for one in (*self.members.members, new) if one and one is not old)
        retired = self.members.retired
        if old and (new is None or new.fingerprint != old.fingerprint):
            retired += (old.fingerprint,)
        self.members = self.members.model_copy(update={"members": kept, "retired": retired})

    def site(self, name: str) -> Member:
        if name not in (sites := self.members.sites):
            remedy = suggestion(name, sites) if sites else "There is none yet."
            raise InputError(f"No site {quoted(name)} is a member. {remedy}")
        return sites[name]

    def free_subject(self, site: str) -> str:
        stem, taken = certificate_name(site), [one.subject.lower() for one in self.members.members]
        names = (stem, *(f"{stem}-{number + 2}" for number in range(len(taken))))
        return next(name for name in names if name.lower() not in taken)

    def publish(self, folder: Path) -> bytes:
        issued = max(datetime.now(UTC), self.members.issued + timedelta(microseconds=1))
        content = self.members.model_copy(update={"issued": issued}).signed(self.key)
        write_atomically(folder / MEMBERS, content)
        return content


def provision(
    sites: Sequence[str] = (),
    *,
    out: PathLike,
    host: str = "localhost",
    port: int = 8002,
    days: int = _DAYS,
) -> dict[str, Path]:
    """Found a consortium: its authority, and kits for the coordinator, the analyst and any sites."""
    from nvflare.lighter import utils

    sites, out = [sites] if isinstance(sites, str) else sorted(sites), Path(out)
    if len(set(sites)) < len(sites):
        raise InputError("Name each site once.")
    for site in sites:
        _require_name(site)
    if out.is_file() or any(out.glob("*")):
        raise InputError(f"--out {named(out)} is not empty. Name a new folder.")
    if not (1 <= port <= 65535 and 1 <= days <= _ROOT_DAYS):
        raise InputError(f"--port must be from 1 to 65535, and --days from 1 to {_ROOT_DAYS}.")
    server, (key, public), now = _server_name(host), utils.generate_keys(), datetime.now(UTC)
    itself = utils.Identity(PROJECT)
    root = utils.generate_cert(
        itself, itself, key, public, _ROOT_DAYS, ca=True, not_valid_before=now - _CLOCK_SKEW
    )
    members = Members(issued=now, host=host, port=port, root=utils.serialize_cert(root).decode())
    authority, home, kits = _Authority(key, members, days), out / "authority", {}
    _start_kit(home, Identity(role="authority", name="authority"))
    write_secret(home, _ROOT_KEY, utils.serialize_pri_key(key))

    def enrol(role: Role, name: str, subject: str, folder: Path) -> Path:
        authority.admit(role, subject, _make_request(role, name, folder))
        (folder / REQUEST).unlink()
        return folder

    kits["the coordinator"] = enrol("coordinator", "coordinator", server, out / "coordinator")
    kits["the analyst"] = enrol("analyst", "analyst", ANALYST, out / "analyst")
    for site in sites:
        subject = authority.free_subject(site)
        folder = out / "sites" / subject.removeprefix("site-")
        kits[f"site {site}"] = enrol("site", site, subject, folder)
    content = authority.publish(home)
    for folder in kits.values():
        install(Kit(folder), content, MEMBERS)
    return {"the authority": home} | kits


def request(name: str, *, out: PathLike) -> SigningRequest:
    """Make a site's private keys in its kit `out`. The result's `file` goes to the authority."""
    _require_name(name)
    return _make_request("site", name, Path(out))


def add(
    folder: PathLike, request: PathLike, *, fingerprint: str | None = None, days: int = _DAYS
) -> Member:
    """Admit the site that sent this request. `folder` is the authority's."""
    with _editing(folder, days) as authority:
        asked = _read_request(Path(request), fingerprint)
        if asked.name in authority.members.sites:
            raise InputError(
                f"Site {quoted(asked.name)} is a member already. To replace its key, use "
                "`fedmerit renew --request`."
            )
        return authority.admit("site", authority.free_subject(asked.name), asked)


def remove(folder: PathLike, site: str) -> Member:
    """Take a site off the authority's list. It is refused once the coordinator installs that."""
    with _editing(folder) as authority:
        authority.replace(member := authority.site(site), None)
        return member


def renew(
    folder: PathLike,
    site: str | None = None,
    *,
    request: PathLike | None = None,
    fingerprint: str | None = None,
    days: int = _DAYS,
) -> list[Member]:
    """Issue a new certificate to one site, or to every party. With `request`, for a new key."""
    if fingerprint is not None and request is None:
        raise InputError("--fingerprint is that of a request. Add --request, or leave it out.")
    with _editing(folder, days) as authority:
        if request is None:
            return [
                authority.certify(old.role, old.name, old.subject, old.public_key, old.exchange_key)
                for old in (authority.members.members if site is None else [authority.site(site)])
            ]
        asked = _read_request(Path(request), fingerprint)
        if asked.name != site:
            raise InputError(
                f"{named(asked.file)} is the request of site {quoted(asked.name)}. Name that site."
            )
        return [authority.admit("site", authority.site(asked.name).subject, asked)]


@contextmanager
def _editing(folder: PathLike, days: int = _DAYS) -> Iterator[_Authority]:
    from nvflare.lighter.utils import load_private_key

    kit = Kit(folder, "authority")
    with FileLock(kit.folder / ".lock"):
        path = kit.folder / _ROOT_KEY
        try:
            key = load_private_key(read_file(path).decode())
        except ValueError:
            raise InputError(f"{named(path)} is damaged. Restore it from a backup.") from None
        authority = _Authority(key, kit.members(), days)
        if authority.members.authority.public_key() != key.public_key():
            raise InputError(
                f"{named(kit.folder / MEMBERS)} is another authority's. Restore this one's list."
            )
        yield authority
        authority.publish(kit.folder)


def _start_kit(folder: Path, identity: Identity) -> None:
    require_new_folder(folder)
    policy = {POLICY: TEMPLATE.encode()} if identity.role == "site" else {}
    stored = identity.model_dump_json(indent=1, exclude_none=True)
    write_files(folder, policy | {IDENTITY: stored.encode()})
    folder.chmod(0o700)


def _make_request(role: Role, name: str, folder: Path) -> SigningRequest:
    """Start a kit; or, in an existing one, make keys that wait until a list names them."""
    from nvflare.lighter.utils import generate_keys, serialize_pri_key, x509_name

    if not (folder / IDENTITY).exists():
        _start_kit(folder, Identity(role=role, name=name))
    kit = Kit(folder, role)
    kit.require_list()
    if kit.name != name:
        raise InputError(f"{kit.where} is the kit of {kit.title}. Give that name, or a new folder.")
    (key, public), exchange = generate_keys(), X25519PrivateKey.generate()
    write_secret(folder / KEYS, f"{fingerprint(public)}.key", serialize_pri_key(key))
    write_secret(folder / KEYS, f"{fingerprint(public)}.exchange", exchange.private_bytes_raw())
    uri = f"{_URI}{exchange.public_key().public_bytes_raw().hex()}:{quote(name, safe='')}"
    request = (
        x509.CertificateSigningRequestBuilder()
        .subject_name(x509_name(f"fedmerit {role}"))
        .add_extension(x509.SubjectAlternativeName([x509.UniformResourceIdentifier(uri)]), False)
        .sign(key, hashes.SHA256())
    )
    write_atomically(folder / REQUEST, request.public_bytes(serialization.Encoding.PEM))
    return _read_request(folder / REQUEST)


def _read_request(file: Path, expected: str | None = None) -> SigningRequest:
    content = read_file(file)
    with suppress(ValueError, x509.ExtensionNotFound, UnsupportedAlgorithm):
        request = x509.load_pem_x509_csr(content)
        names = request.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        (uri,) = names.get_values_for_type(x509.UniformResourceIdentifier)
        exchange, name = uri.removeprefix(_URI).split(":")
        # A degenerate key would fail here, and not later in every other member's kit.
        public = X25519PublicKey.from_public_bytes(bytes.fromhex(exchange))
        X25519PrivateKey.generate().exchange(public)
        key: Any = request.public_key()
        is_strong = isinstance(key, rsa.RSAPublicKey) and key.key_size >= 2048
        if is_strong and request.is_signature_valid:
            _require_name(unquote(name))
            confirm(fingerprint(key), expected, named(file))
            return SigningRequest(file, unquote(name), key, exchange)
    raise InputError(
        f"{named(file)} is not a request from `fedmerit request`, or was changed on the way. "
        f"Ask the site for its {REQUEST}."
    )


def _require_name(name: str) -> None:
    if not name.strip() or not name.isprintable():
        raise InputError(f"{quoted(name)} cannot name a site. Give printable text.")


def _server_name(host: str) -> str:
    """The subject of the server's certificate, which must be short and no one else's.

    It is the host where possible, since FLARE listens on loopback alone if it names loopback.
    """
    label = rf"[A-Za-z0-9]([A-Za-z0-9-]{{0,{_LONGEST_LABEL - 2}}}[A-Za-z0-9])?"
    if len(host) > _LONGEST_HOST or not re.fullmatch(rf"{label}(\.{label})*", host):
        raise InputError(
            f"--host {quoted(host)} is not a host name or IPv4 address. Give one without a scheme or "
            f"port, of at most {_LONGEST_HOST} characters and {_LONGEST_LABEL} between dots."
        )
    is_taken = host.lower() == PROJECT or host.lower().startswith("site-")
    return _SERVER if is_taken or len(host) > _LONGEST_SUBJECT else host
