"""The list of studies, and beginning, running, stopping, copying and deleting one."""

import io

from flask import Blueprint, abort, flash, g, render_template, request
from werkzeug import Response

from fedmerit import demo
from fedmerit.core.errors import quoted
from fedmerit.web.analyst import copies, jobs, real_sites, review
from fedmerit.web.analyst.context import go, page, study_pages, workspace
from fedmerit.web.analyst.setup_pages import add_uploads
from fedmerit.web.analyst.studies import StudyFolder

home = Blueprint("home", __name__)


@home.get("/")
def index() -> str:
    revised = [study for period in workspace().paid() for study, _ in period[:-1]]
    return render_template("analyst/home.html", studies=workspace().studies(), revised=revised)


@home.post("/studies")
def create() -> Response:
    if not any(request.files.getlist("files")):
        flash("Choose at least one file.", "careful")
        return go("home.index")
    study = workspace().create()
    with study.editing() as draft:
        add_uploads(study, draft)
    return go("setup.files", key=study.key)


@home.post("/consortium")
def create_on_real_sites() -> Response:
    kit = workspace().kit or abort(404)
    sites, study = real_sites.members(kit), workspace().create()
    with study.editing() as draft:
        draft.choose({"engine": "flare", "kit": str(kit), "sites": sites})
        draft.choose({"approval_timeout": real_sites.PATIENCE_SECONDS})
    return go("setup.files", key=study.key)


@home.post("/example")
def example() -> Response:
    study = workspace().create()
    with study.editing() as draft:
        for site, table in demo.site_tables().items():
            study.add(draft, io.BytesIO(table.gather_every(4).write_csv().encode()), f"{site}.csv")
        draft.title = "Example: census incomes"
        draft.choose({"label": "income", "sensitive": ["sex"], "pool": "10000.00"})
    flash(
        "These are a quarter of the Adult census data (Becker and Kohavi 1996, CC BY 4.0), dealt at "
        "random to four made-up sites."
    )
    return go("setup.files", key=study.key)


pages = study_pages("run")


@pages.get("/")
def current() -> Response:
    places = {"draft": "setup.files", "finished": "results.summary"}
    return go(places.get(g.study.state(), ".progress"))


@pages.post("/start")
def start() -> Response:
    draft = g.study.draft()
    if not g.study.is_fixed() and request.form.get("reviewed") not in (
        None,
        review.fingerprint(draft),
    ):
        flash(
            "The study was changed in another tab, so it has not started. This is how it stands.",
            "careful",
        )
        return go("setup.last_look")
    return _start(g.study)


def _start(study: StudyFolder) -> Response:
    if not study.is_fixed() and review.review(workspace(), study, study.draft()).problem:
        return go("setup.choices", key=study.key, refused=1)
    study.start()
    return go("run.progress", key=study.key)


@pages.post("/deliver")
def deliver() -> Response:
    g.study.start("deliver")
    return go(".progress")


@pages.post("/stop")
def stop() -> Response:
    jobs.stop(g.study.path)
    return go(".progress")


@pages.get("/progress")
def progress() -> str | Response:
    if g.study.state() in ("draft", "finished"):
        return go(".current")
    latest = jobs.progress(g.study.path) or jobs.Progress()
    invitation = real_sites.invitation(g.study.path, g.study.draft())
    stopping = jobs.is_stopping(g.study.path)
    return page("progress.html", progress=latest, stopping=stopping, invitation=invitation)


@pages.post("/copy")
def copy() -> Response:
    study = copies.copy_of(workspace(), g.study)
    flash("This is a copy, with the same files, choices and terms.")
    return go("setup.choices" if "choices" in request.form else "setup.files", key=study.key)


@pages.post("/next")
def next_period() -> Response:
    study = copies.next_period(workspace(), g.study)
    files = "" if study.draft().kit else "Replace each file with the site's present one. "
    flash(
        f"This is the next period. {files}Only rows that are new are paid for, on the same terms."
    )
    return go("setup.files", key=study.key)


@pages.post("/correct")
def correct() -> Response:
    """Run a copy without a site, or with its corrected file."""
    site, given = request.form["site"], request.files.get("file")
    study = copies.copy_of(workspace(), g.study)
    with study.editing() as draft:
        if given and site in draft.sites and draft.uploads:
            study.replace(draft, draft.sites.index(site), given.stream, given.filename or "")
        else:
            copies.leave_out(draft, site)
    how = "with a new file for" if given else "without"
    flash(
        f"This is a copy of the study {how} {quoted(site)}. Any payment revises that of the earlier one."
    )
    return _start(study)


@pages.get("/delete")
def confirm_deletion() -> str:
    return page("delete.html")


@pages.post("/delete")
def delete() -> Response:
    g.study.delete()
    flash("The study and its files were deleted.")
    return go("home.index")
