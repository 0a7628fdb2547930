"""The consortium's authority: it certifies members' keys and signs their list. It needs no network."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from cryptography import x509
from filelock import FileLock

from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.core.files import write_atomically, write_secret
from fedmerit.core.runtime import require_extra
from fedmerit.deploy.kits import installing
from fedmerit.deploy.kits.installing import PROJECT
from fedmerit.deploy.kits.kit import ANALYST, Card, installed_members, named, read_card, read_file
from fedmerit.deploy.kits.members import MEMBERS, Member, Members, Role
from fedmerit.deploy.kits.renewal import (
    SigningRequest,
    make_request,
    read_request,
    require_name,
    start_kit,
)

DAYS, _ROOT_DAYS = 360, 3650
_ROOT_KEY, _SERVER = "authority.key", "coordinator.fedmerit.invalid"
_LONGEST_SUBJECT, _LONGEST_HOST, _LONGEST_LABEL = 64, 253, 63
# Certificates start a little early, for members whose clocks are behind.
_CLOCK_SKEW = timedelta(hours=1)


@dataclass
class _Authority:
    key: Any
    members: Members

    def certify(
        self, role: Role, name: str, subject: str, key: Any, exchange_key: str, days: int
    ) -> Member:
        from nvflare.lighter.utils import Identity, generate_cert, serialize_cert

        now, end = datetime.now(UTC), self.members.authority.not_valid_after_utc
        if not 1 <= days <= _ROOT_DAYS:
            raise InputError(f"--days must be from 1 to {_ROOT_DAYS}, not {days}.")
        if end <= now:
            raise InputError("The authority's own certificate has expired. Provision again.")
        certificate = generate_cert(
            Identity(subject, installing.organisation(subject), "lead" * (role == "analyst")),
            Identity(PROJECT),
            self.key,
            key,
            server_default_host=self.members.host if role == "coordinator" else None,
            not_valid_before=now - _CLOCK_SKEW,
            not_valid_after=min(end, now + timedelta(days)),
        )
        member = Member(
            role=role,
            name=name,
            subject=subject,
            certificate=serialize_cert(certificate).decode(),
            exchange_key=exchange_key,
        )
        self.replace(self.members.find(role, name), member)
        return member

    def admit(self, role: Role, subject: str, request: SigningRequest, days: int) -> Member:
        known = {*self.members.retired, *(member.fingerprint for member in self.members.members)}
        if request.fingerprint in known:
            raise InputError(
                f"The key in {named(request.file)} is or was a member's. Ask the site to run "
                "`fedmerit request` again."
            )
        return self.certify(role, request.name, subject, request.key, request.exchange_key, days)

    def add(self, request: SigningRequest, days: int) -> Member:
        if request.name in self.members.sites:
            raise InputError(
                f"Site {quoted(request.name)} is a member already. To replace its key, use "
                "`fedmerit renew --request`."
            )
        taken = [member.subject.lower() for member in self.members.members]
        return self.admit("site", _flare_name(request.name, taken), request, days)

    def replace(self, old: Member | None, new: Member | None) -> None:
        kept = [member for member in (*self.members.members, new) if member and member is not old]
        retired = self.members.retired
        if old and (new is None or new.fingerprint != old.fingerprint):
            retired += (old.fingerprint,)
        self.members = self.members.model_copy(update={"members": tuple(kept), "retired": retired})

    def site(self, name: str) -> Member:
        if name not in (sites := self.members.sites):
            remedy = suggestion(name, sites) if sites else "There is none yet."
            raise InputError(f"No site {quoted(name)} is a member. {remedy}")
        return sites[name]

    def publish(self, folder: Path) -> bytes:
        issued = max(datetime.now(UTC), self.members.issued + timedelta(microseconds=1))
        self.members = self.members.model_copy(update={"issued": issued})
        write_atomically(folder / MEMBERS, content := self.members.signed(self.key))
        return content


def provision(
    sites: Sequence[str], host: str, port: int, out: Path, days: int = DAYS
) -> dict[str, Path]:
    """Write the kits, and return their folders by owner."""
    require_extra("flare", "Provisioning")
    from nvflare.lighter.utils import (
        Identity,
        generate_cert,
        generate_keys,
        serialize_cert,
        serialize_pri_key,
    )

    if len(set(sites)) < len(sites):
        raise InputError("Name each site once.")
    for site in sites:
        require_name(site)
    if out.is_file() or any(out.glob("*")):
        raise InputError(f"--out {named(out)} is not empty. Name a new folder.")
    if not (1 <= port <= 65535 and 1 <= days <= _ROOT_DAYS):
        raise InputError(f"--port must be from 1 to 65535, and --days from 1 to {_ROOT_DAYS}.")
    server, (key, public), now = _server_name(host), generate_keys(), datetime.now(UTC)
    itself = Identity(PROJECT)
    root = generate_cert(
        itself, itself, key, public, _ROOT_DAYS, ca=True, not_valid_before=now - _CLOCK_SKEW
    )
    members = Members(issued=now, host=host, port=port, root=serialize_cert(root).decode())
    authority, home = _Authority(key, members), out / "authority"
    start_kit(home, Card(role="authority", name="authority"))
    write_secret(home, _ROOT_KEY, serialize_pri_key(key))
    wanted: list[tuple[Role, str, str]] = [
        ("coordinator", "coordinator", server),
        ("analyst", "analyst", ANALYST),
    ]
    for site in sorted(sites):
        wanted.append(("site", site, _flare_name(site, [one[2].lower() for one in wanted])))
    parties, folders = [], {"the authority": home}
    for role, name, subject in wanted:
        folder = out / (f"sites/{subject.removeprefix('site-')}" if role == "site" else role)
        request = make_request(name, folder, role)
        parties.append((authority.admit(role, subject, request, days), folder))
        request.file.unlink()
        folders[f"site {name}" if role == "site" else f"the {role}"] = folder
    content = authority.publish(home)
    installing.write_flare_files(authority.members, parties)
    for member, folder in parties:
        installing.certify(folder, member, authority.members, content)
    return folders


def add_site(
    folder: Path, request: Path, days: int = DAYS, fingerprint: str | None = None
) -> Member:
    with _editing(folder) as authority:
        return authority.add(_confirmed(request, fingerprint), days)


def remove_site(folder: Path, name: str) -> Member:
    with _editing(folder) as authority:
        authority.replace(member := authority.site(name), None)
        return member


def renew(
    folder: Path,
    site: str | None = None,
    request: Path | None = None,
    days: int = DAYS,
    fingerprint: str | None = None,
) -> list[Member]:
    """New certificates for one site or for everyone. With a request, for that site's new key."""
    with _editing(folder) as authority:
        if request is not None:
            asked = _confirmed(request, fingerprint)
            if asked.name != site:
                raise InputError(
                    f"{named(request)} is the request of site {quoted(asked.name)}. Name that site."
                )
            return [authority.admit("site", authority.site(site).subject, asked, days)]
        renewed = []
        for old in authority.members.members if site is None else [authority.site(site)]:
            key = x509.load_pem_x509_certificate(old.certificate.encode()).public_key()
            renewed.append(
                authority.certify(old.role, old.name, old.subject, key, old.exchange_key, days)
            )
        return renewed


@contextmanager
def _editing(folder: Path) -> Iterator[_Authority]:
    read_card(folder, "authority")
    from nvflare.lighter.utils import load_private_key

    with FileLock(folder / ".lock"):
        try:
            key = load_private_key(read_file(folder / _ROOT_KEY).decode())
        except ValueError:
            raise InputError(
                f"{named(folder / _ROOT_KEY)} is damaged. Restore it from a backup."
            ) from None
        authority = _Authority(key, installed_members(folder))
        if authority.members.authority.public_key() != key.public_key():
            raise InputError(
                f"{named(folder / MEMBERS)} is another authority's. Restore this one's list."
            )
        yield authority
        authority.publish(folder)


def _confirmed(file: Path, fingerprint: str | None) -> SigningRequest:
    request = read_request(file)
    installing.confirm(request.fingerprint, fingerprint, named(file))
    return request


def _flare_name(site: str, taken: Collection[str]) -> str:
    stem = "site-" + (re.sub(r"[^A-Za-z0-9]+", "-", site).strip("-")[:40] or "x")
    names = (stem, *(f"{stem}-{number + 2}" for number in range(len(taken))))
    return next(name for name in names if name.lower() not in taken)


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
