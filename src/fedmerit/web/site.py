"""The pages on which a site's officer decides on studies and reads the site's records.

They work on the kit's folder, as the commands do, and never open its data file.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import flask
from flask import Blueprint, Flask, flash, redirect, render_template, request, url_for
from werkzeug import Response

from fedmerit.core.errors import RunError, quoted
from fedmerit.deploy.messages import every_query
from fedmerit.deploy.site import approval
from fedmerit.deploy.site.studies import RECEIPT
from fedmerit.web.serving import Guard, bind, document, in_background, new_app

pages = Blueprint("site", __name__)


def make_app(kit: Path, name: str, guard: Guard) -> Flask:
    app = new_app(guard)
    app.config["KIT"] = kit
    app.register_blueprint(pages)
    leaves = {query.name: query.leaves for query in every_query().values()}
    app.jinja_env.globals.update(site=name, leaves=leaves)
    return app


@contextmanager
def serving(kit: Path, name: str, port: int) -> Iterator[str]:
    """Serve the pages beside the site's own work, and yield their address."""
    with bind(port, "--pages-port") as listening:
        guard = Guard(listening.getsockname()[1])
        with in_background(make_app(kit.resolve(), name, guard), listening):
            yield guard.address


def _kit() -> Path:
    return flask.current_app.config["KIT"]


@pages.get("/")
def plans() -> str:
    return render_template("site/plans.html", plans=approval.plans(_kit()))


@pages.get("/plans/<study>")
def plan(study: str) -> str:
    found = approval.plan(_kit(), study)
    return render_template("site/plan.html", plan=found, seen=_as_shown(found))


@pages.post("/plans/<study>/approve")
def approve(study: str) -> Response:
    if request.form.get("seen") != _as_shown(approval.plan(_kit(), study)):
        flash("The file or the policy changed while you read. Read the plan again.", "careful")
        return redirect(url_for(".plan", study=study), 303)
    found = approval.approve(_kit(), study, by=request.form.get("by", "").strip())
    flash(f"You approved {quoted(found.name)}. You can withdraw until it has finished.", "good")
    return redirect(url_for(".plans"), 303)


@pages.post("/plans/<study>/decline")
def decline(study: str) -> Response:
    by, reason = (request.form.get(name, "").strip() for name in ("by", "reason"))
    found = approval.decline(_kit(), study, by=by, reason=reason)
    flash(f"You declined {quoted(found.name)}. This site answers none of its requests.")
    return redirect(url_for(".plans"), 303)


def _as_shown(found: approval.SitePlan) -> str:
    return hashlib.sha256(found.model_dump_json(include={"words"}).encode()).hexdigest()


@pages.get("/log")
def log() -> str:
    studies, budget = approval.log_summary(_kit()), approval.privacy_budget(_kit())
    return render_template("site/log.html", studies=studies[::-1], budget=budget)


@pages.get("/received")
def received() -> str:
    return render_template("site/received.html", receipts=approval.received(_kit()))


@pages.get("/received/<study>/<number>/<name>")
def download(study: str, number: str, name: str) -> Response:
    """Only a file that a receipt lists, and only as it arrived."""
    receipts = approval.received(_kit())
    own = next((r for r in receipts if (r.study, r.folder.name) == (study, number)), None)
    if own is None or name not in (*own.files, RECEIPT):
        flask.abort(404)
    path = own.folder / name
    content = path.read_bytes() if path.is_file() else b""
    if name in own.files and hashlib.sha256(content).hexdigest() != own.files[name]:
        raise RunError(f"{quoted(name)} was changed after it arrived. Restore it from a copy.")
    return document(content, name, download=True)
