"""Setting up and running real parties. Each function mirrors a command, and needs the flare extra."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fedmerit.core.errors import InputError
from fedmerit.core.runtime import has_extra, require_extra
from fedmerit.data.settings import Dialect
from fedmerit.deploy.flare import parties
from fedmerit.deploy.flare.doctor import Check, examine
from fedmerit.deploy.kits import authority, installing
from fedmerit.deploy.kits.kit import members_of, named, read_file, read_kit
from fedmerit.deploy.kits.members import Member, Members
from fedmerit.deploy.kits.renewal import SigningRequest, make_request
from fedmerit.deploy.site.policy import POLICY, read_policy

require_extra("flare", "Working with real sites")


__all__ = [
    "add",
    "coordinator",
    "doctor",
    "install",
    "members",
    "provision",
    "remove",
    "renew",
    "request",
    "site",
]
PathLike = str | os.PathLike[str]


def provision(
    sites: Sequence[str] = (),
    *,
    out: PathLike,
    host: str = "localhost",
    port: int = 8002,
    days: int = authority.DAYS,
) -> dict[str, Path]:
    """Found a consortium: its authority, and kits for the coordinator, the analyst and any sites."""
    names = [sites] if isinstance(sites, str) else list(sites)
    return authority.provision(names, host, port, Path(out), days)


def request(name: str, *, out: PathLike) -> SigningRequest:
    """Make a site's private keys in its kit `out`. The result's `file` goes to the authority."""
    return make_request(name, Path(out))


def add(
    folder: PathLike,
    request: PathLike,
    *,
    fingerprint: str | None = None,
    days: int = authority.DAYS,
) -> Member:
    """Admit the site that sent this request. `folder` is the authority's."""
    return authority.add_site(Path(folder), Path(request), days, fingerprint)


def remove(folder: PathLike, site: str) -> Member:
    """Take a site off the authority's list. It is refused once the coordinator installs that."""
    return authority.remove_site(Path(folder), site)


def renew(
    folder: PathLike,
    site: str | None = None,
    *,
    request: PathLike | None = None,
    fingerprint: str | None = None,
    days: int = authority.DAYS,
) -> list[Member]:
    """Issue a new certificate to one site, or to every party. With `request`, for a new key."""
    if fingerprint is not None and request is None:
        raise InputError("--fingerprint is that of a request. Add --request, or leave it out.")
    asked = None if request is None else Path(request)
    return authority.renew(Path(folder), site, asked, days, fingerprint)


def install(kit: PathLike, file: PathLike, *, fingerprint: str | None = None) -> Member:
    """Put the authority's members.json into a kit. `fingerprint` is the authority's."""
    path = Path(file)
    return installing.install(Path(kit), read_file(path), named(path), fingerprint)


def members(kit: PathLike) -> Members:
    """The list of members that this kit, or the authority's folder, holds."""
    if (found := members_of(Path(kit))) is None:
        raise InputError(
            f"The kit {named(Path(kit))} predates lists of members. Provision again to have one."
        )
    return found


def doctor(kit: PathLike, file: PathLike | None = None, **reading: Any) -> list[Check]:
    """Check a kit, its connection and a site's file. Each `state` is ok, warning or failed."""
    return examine(Path(kit), None if file is None else Path(file), _dialect(reading))


def coordinator(kit: PathLike, *, say: Callable[[str], None] = print) -> None:
    """Run the coordinator's server until it is interrupted. Call it in the main thread."""
    parties.serve_coordinator(Path(kit), say)


def site(
    kit: PathLike,
    file: PathLike,
    *,
    replaces: PathLike | None = None,
    fresh: bool = False,
    pages: bool | None = None,
    pages_port: int = 0,
    say: Callable[[str], None] = print,
    **reading: Any,
) -> None:
    """Run a site on its file until it is interrupted. Call it in the main thread.

    It serves its `pages` if its policy asks for approval and the web extra is installed.
    """
    earlier, folder = None if replaces is None else Path(replaces), Path(kit)
    (name,) = read_kit(folder, "site").sites
    if pages is None:
        pages = pages_port > 0 or (
            has_extra("web") and read_policy(folder / POLICY).approval == "ask"
        )
    with ExitStack() as stack:
        if pages:
            require_extra("web", "A site's pages")
            from fedmerit.web.site import serving

            address = stack.enter_context(serving(folder, name, pages_port))
            say(f"Decide on studies in a browser on this machine: {address}")
        parties.serve_site(folder, Path(file), _dialect(reading), say, earlier, fresh)


def _dialect(reading: dict[str, Any]) -> Dialect:
    if not reading:
        return Dialect()
    from fedmerit.runs.study.build import make_study

    return make_study(reading).reading.dialect(None)
