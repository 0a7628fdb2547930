"""The commands that set up and run real parties, and the one that opens the browser app."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedmerit.cli.deferred import given, study_flags, switch, valued
from fedmerit.core.runtime import require_extra
from fedmerit.core.text import say, show_table

if TYPE_CHECKING:
    from fedmerit.deploy.kits.kit import Member

Kit = Annotated[Path, typer.Argument(help="This party's kit.")]
Authority = Annotated[
    Path, typer.Argument(help="The authority's folder from `fedmerit provision`.")
]
Days = Annotated[int, typer.Option(metavar="N", help="How many days a certificate lasts.")]
Fingerprint = Annotated[
    str | None,
    typer.Option(
        metavar="HEX", help="The sender's fingerprint, learnt by another way than the file."
    ),
]
_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


def provision(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to create for the kits.")],
    sites: Annotated[
        list[str] | None, typer.Argument(help="Sites whose keys to make here, as for a trial.")
    ] = None,
    host: Annotated[
        str, typer.Option(help="The name at which all reach the coordinator.")
    ] = "localhost",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The coordinator's port.")] = 8002,
    days: Days = 360,
) -> None:
    """Found a consortium: its authority, and kits for the coordinator and the analyst."""
    from fedmerit import consortium

    folders = consortium.provision(sites or (), out=out, host=host, port=port, days=days)
    for owner, folder in folders.items():
        say(f"Kit for {owner}: {folder}")
    say(
        "Each kit holds a private key. Hand it to its owner alone, then delete your copy. Keep the "
        f"authority's offline. Its fingerprint is {consortium.members(out / 'authority').fingerprint}."
    )


def request(
    name: Annotated[str, typer.Argument(help="This site's name.")],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The kit to create, or to give a new key.")
    ],
) -> None:
    """Make a site's private keys, and a request for the authority to sign."""
    from fedmerit import consortium

    made = consortium.request(name, out=out)
    say(f"Send {made.file} to the authority. It holds no secret.")
    say(f"Tell it the fingerprint by another way, such as by telephone: {made.fingerprint}")


def add(
    authority: Authority,
    request: Annotated[Path, typer.Argument(help="The site's request.csr.")],
    fingerprint: Fingerprint = None,
    days: Days = 360,
) -> None:
    """Admit the site that sent a request."""
    from fedmerit import consortium

    _certified(consortium.add(authority, request, fingerprint=fingerprint, days=days))
    _deliver(authority, "The coordinator and the new site each")


def remove(
    authority: Authority, site: Annotated[str, typer.Argument(help="The site's name.")]
) -> None:
    """Take a site off the list of members."""
    from fedmerit import consortium

    say(f"Removed {consortium.remove(authority, site).title}. It can connect until this is done:")
    _deliver(authority, "The coordinator")


def renew(
    authority: Authority,
    site: Annotated[str | None, typer.Argument(help="One site. Default: every party.")] = None,
    request: Path | None = valued("FILE", "The site's request, to replace its key."),
    fingerprint: Fingerprint = None,
    days: Days = 360,
) -> None:
    """Issue new certificates."""
    from fedmerit import consortium

    renewed = consortium.renew(authority, site, request=request, fingerprint=fingerprint, days=days)
    for member in renewed:
        _certified(member)
    _deliver(authority, "The coordinator and the site each" if request else "The coordinator")
    if site is None:
        say("The coordinator then restarts, to use its own new certificate.")
    if request is None:
        say("Others fetch the list from it. One whose certificate has expired installs it too.")


def install(
    kit: Kit,
    file: Annotated[Path, typer.Argument(help="The authority's members.json.")],
    fingerprint: Fingerprint = None,
) -> None:
    """Put the authority's list of members into a kit, with the kit's own certificate."""
    from fedmerit import consortium

    _certified(consortium.install(kit, file, fingerprint=fingerprint))
    found = consortium.members(kit)
    say(
        f"The coordinator is at {found.host}:{found.port}. The authority's key is {found.fingerprint}."
    )


def members(
    kit: Annotated[Path, typer.Argument(help="Any kit, or the authority's folder.")],
) -> None:
    """List the members, their keys and when their certificates expire."""
    from fedmerit import consortium
    from fedmerit.deploy.kits.kit import expiry

    found = consortium.members(kit)
    rows = ((m.title, m.fingerprint, expiry(m.expires)) for m in found.members)
    show_table(("Member", "Key", "Certificate"), rows, text_columns=3)
    say(f"Signed on {found.issued:%Y-%m-%d %H:%M} UTC by the authority's key {found.fingerprint}.")


@study_flags(["Reading"])
def doctor(
    kit: Kit,
    file: Annotated[
        Path | None, typer.Argument(help="A site's table. Default: the one last served.")
    ] = None,
    **options: Any,
) -> None:
    """Check a kit, its connection to the coordinator, and a site's file."""
    from fedmerit import consortium

    checks = consortium.doctor(kit, file, **given(options))
    for check in checks:
        say(f"{check.state:<8}{check.topic:<12}{check.detail}", _COLOURS[check.state])
    raise typer.Exit(any(check.state == "failed" for check in checks))


def coordinator(kit: Kit) -> None:
    """Run the coordinator's server, through which the analyst reaches the sites."""
    from fedmerit import consortium

    consortium.coordinator(kit, say=say)


@study_flags(["Reading"])
def site(
    kit: Kit,
    file: Annotated[Path, typer.Argument(help="This site's table.")],
    replaces: Path | None = valued(
        "DIR", "The earlier kit, whose policy, privacy account and logs to keep."
    ),
    fresh: bool = switch("--fresh", "Serve the file without those of an earlier kit."),
    pages: Annotated[
        bool | None,
        typer.Option(help="Serve the pages for approvals. Default: if the policy asks for them."),
    ] = None,
    pages_port: Annotated[
        int, typer.Option(min=0, max=65535, help="Their port on this machine. 0 takes a free one.")
    ] = 0,
    **options: Any,
) -> None:
    """Run one site on its own file. Reading options given here override a study's."""
    from fedmerit import consortium

    consortium.site(
        kit,
        file,
        replaces=replaces,
        fresh=fresh,
        pages=pages,
        pages_port=pages_port,
        say=say,
        **given(options),
    )


def _certified(member: "Member") -> None:
    say(
        f"The key {member.fingerprint} of {member.title} is certified until {member.expires:%Y-%m-%d}."
    )


def _deliver(authority: Path, who: str) -> None:
    say(f"{who} must run: fedmerit install KIT {shlex.quote(str(authority / 'members.json'))}")


def register(app: typer.Typer) -> None:
    for command in (coordinator, site, doctor):
        app.command(rich_help_panel="Real sites")(command)
    for step in (provision, request, add, remove, renew, install, members):
        app.command(rich_help_panel="Members")(step)


def ui(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="Where the app keeps its files and runs.")
    ] = Path("fedmerit-studies"),
    kit: Path | None = valued("DIR", "The analyst's kit, for studies on real sites."),
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port on this machine. 0 takes a free one.")
    ] = 0,
    max_upload: Annotated[
        int, typer.Option(min=1, metavar="MB", help="The most that one upload may hold.")
    ] = 500,
    browser: Annotated[bool, typer.Option(help="Open the app in the default browser.")] = True,
) -> None:
    """Run studies in a browser: drop in files, choose, and download the statements."""
    require_extra("web", "fedmerit ui")
    from fedmerit.web.analyst.app import serve

    serve(folder, kit, port, max_upload, browser, say)
