"""The commands with which a site decides on studies and reads its records, and `deliver`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedmerit.cli.deferred import given, study_flags, valued
from fedmerit.core.errors import RunError, listed, quoted
from fedmerit.core.text import say, show_table

if TYPE_CHECKING:
    from fedmerit.deploy.site.approval import SitePlan

Kit = Annotated[Path, typer.Argument(help="This site's folder from `fedmerit provision`.")]
Study = Annotated[str, typer.Argument(metavar="ID", help="The plan's id, from `fedmerit plans`.")]
By = Annotated[
    str, typer.Option(metavar="NAME", help="Who decides. It stays in the site's own records.")
]


def plans(
    kit: Kit,
    study: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Show this plan, whatever its state.")
    ] = None,
) -> None:
    """List the plans that this site was sent, and show those that wait in plain words."""
    from fedmerit.deploy.site import approval

    if study is not None:
        _show_plan(approval.plan(kit, study))
        return
    if not (found := approval.plans(kit)):
        say("No study has been put to this site.")
        return
    rows = ([one.id, _state(one), one.arrived, one.name] for one in found)
    show_table(["Id", "State", "Arrived", "Name"], rows, text_columns=4)
    for one in (one for one in found if one.state == "waiting"):
        _show_plan(one)
        say(f"Decide with `fedmerit approve KIT {one.id}` or `fedmerit decline KIT {one.id}`.")
        say()


def approve(kit: Kit, study: Study, by: By = "") -> None:
    """Let a study run at this site, exactly as its plan says."""
    from fedmerit.deploy.site import approval

    found = approval.approve(kit, study, by=by)
    say(
        f"Approved {found.id}, {quoted(found.name)}. `fedmerit decline` withdraws this at any time."
    )


def decline(
    kit: Kit,
    study: Study,
    reason: str = valued("TEXT", "The analyst is told this.", ""),
    by: By = "",
) -> None:
    """Refuse a study, or withdraw from one that is running."""
    from fedmerit.deploy.site import approval

    found = approval.decline(kit, study, reason=reason, by=by)
    say(f"Declined {found.id}, {quoted(found.name)}. This site answers none of its requests.")


def log(kit: Kit) -> None:
    """Sum up what has left this site, study by study, and the privacy that it has spent."""
    from fedmerit.deploy.site import approval

    if not (studies := approval.log_summary(kit)):
        say("Nothing has left this site.")
    for own in studies:
        say(f"Study {own.study}, {quoted(own.name)}" if own.study else "Outside any plan", "bold")
        if own.first:
            say(f"  From {own.first} to {own.last}: {own.bytes:,} bytes.")
        if own.replies:
            say(f"  Replies: {', '.join(f'{n:,} {kind}' for kind, n in own.replies.items())}.")
        for message, count in own.refusals.items():
            say(f"  Refused {'once' if count == 1 else f'{count:,} times'}: {message}")
        if own.unreadable:
            say(f"  Damaged lines in the log: {own.unreadable:,}.", "yellow")
    if (budget := approval.privacy_budget(kit)).limit is not None:
        say(
            f"Privacy: epsilon {budget.spent:.3g} of {budget.limit:g} is spent, at delta {budget.delta:g}."
        )


def received(kit: Kit) -> None:
    """List the statements, models and digests that this site was given."""
    from fedmerit.deploy.site import approval

    if not (found := approval.received(kit)):
        say("This site has received nothing yet.")
    for own in found:
        replaced = " (replaced by a later payment)" if own.is_replaced else ""
        say(f"Study {own.study[:12]}, {quoted(own.name)}, {own.time}{replaced}", "bold")
        due = " ".join(filter(None, (own.amount, own.currency)))
        say(
            f"  Payout: {due}, as recomputed here by the approved rule." if due else "  No payment."
        )
        say(f"  Digest: {own.digest}")
        say(f"  In {own.folder.resolve()}: {', '.join(sorted([*own.files, 'receipt.json']))}")


@study_flags(["kit", "purpose", "timeout", "approval_timeout"], common="--kit")
def deliver(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run on real sites.")],
    **options: Any,
) -> None:
    """Bring a later payment, or a run's end that a site missed, to the sites for signing."""
    from fedmerit.deploy.analyst import delivery

    found = delivery.deliver(folder, given(options), lambda message: say(message, stderr=True))
    say(f"Digest: {found.digest}")
    say(f"Signed by: {listed(found.signed, 1000) or 'no site'}.")
    if found.unsigned:
        why = " ".join(dict.fromkeys(found.unsigned.values()))
        raise RunError(f"{why} Repeat the command when that has changed.")


def show_signers(folder: Path, is_proved: bool) -> None:
    """For `verify`, once it has checked them."""
    from fedmerit.deploy.analyst.signatures import read_signatures
    from fedmerit.runs.ledger.sealed import open_sealed

    if signers := read_signatures(folder).signers(open_sealed(folder).digest):
        whose = (
            "with certificates of your consortium"
            if is_proved
            else "by the certificates in the folder itself; --root proves that they are genuine"
        )
        say(f"The plan and this digest are signed by {listed(sorted(signers), 1000)}, {whose}.")


def _state(one: "SitePlan") -> str:
    return "approved automatically" if one.is_automatic and one.state == "approved" else one.state


def _show_plan(one: "SitePlan") -> None:
    say(f"Plan {one.id}: {_state(one)}", "bold")
    if one.decided:
        by = f" by {quoted(one.by, 2000)}" if one.by else ""
        reason = f" with the reason {quoted(one.reason, 2000)}" if one.reason else ""
        say(f"Decided {one.decided}{by}{reason}.")
    for section in one.words:
        say()
        say(section.title, "bold")
        for line in section.lines:
            say(f"  - {line}")
    say()


def register(app: typer.Typer) -> None:
    for command in (plans, approve, decline, log, received, deliver):
        app.command(rich_help_panel="Real sites")(command)
