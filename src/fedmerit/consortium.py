"""Setting up and running real parties. Each function mirrors a command, and needs the flare extra."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fedmerit.core.runtime import has_extra, require_extra
from fedmerit.data.settings import Dialect
from fedmerit.deploy.kits import installing
from fedmerit.deploy.kits.authority import add, provision, remove, renew, request
from fedmerit.deploy.kits.kit import Kit, Member, Members, PathLike, named, read_file
from fedmerit.deploy.site.policy import POLICY, read_policy

require_extra("flare", "Working with real sites")

from fedmerit.deploy.flare.doctor import Check, examine  # noqa: E402
from fedmerit.deploy.flare.parties import coordinator, serve_site  # noqa: E402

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


def install(kit: PathLike, file: PathLike, *, fingerprint: str | None = None) -> Member:
    """Put the authority's members.json into a kit. `fingerprint` is the authority's."""
    return installing.install(Kit(kit), read_file(Path(file)), named(Path(file)), fingerprint)


def members(kit: PathLike) -> Members:
    """The list of members that this kit, or the authority's folder, holds."""
    return Kit(kit).members()


def doctor(kit: PathLike, file: PathLike | None = None, **reading: Any) -> list[Check]:
    """Check a kit, its connection and a site's file. Each `state` is ok, warning or failed."""
    return examine(Kit(kit), None if file is None else Path(file), _dialect(reading))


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
    own = Kit(Path(kit).resolve(), "site")
    own.contacts()  # It refuses a kit that has no certificate yet.
    if pages is None:
        pages = pages_port > 0 or (has_extra("web") and read_policy(own.folder / POLICY).asks)
    with ExitStack() as stack:
        if pages:
            require_extra("web", "A site's pages")
            from fedmerit.web.site import serving

            address = stack.enter_context(serving(own.folder, own.name, pages_port))
            say(f"Decide on studies in a browser on this machine: {address}")
        earlier = None if replaces is None else Kit(Path(replaces).resolve(), "site")
        serve_site(own, Path(file), _dialect(reading), say, earlier, fresh)


def _dialect(reading: dict[str, Any]) -> Dialect:
    if not reading:
        return Dialect()
    from fedmerit.runs.study.build import make_study

    return make_study(reading).reading.dialect(None)
