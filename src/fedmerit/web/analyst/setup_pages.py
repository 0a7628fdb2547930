"""The steps before a run: the files, the choices and a last look."""

from flask import abort, flash, g, request
from werkzeug import Response

from fedmerit.core.errors import quoted
from fedmerit.web.analyst import forms, inspection, real_sites
from fedmerit.web.analyst.context import go, page, study_pages
from fedmerit.web.analyst.forms import (
    ANALYSIS,
    ASKING,
    FAIRNESS,
    FURTHER,
    MODELS,
    OF_ALL_FILES,
    OF_ONE_FILE,
    QUESTION,
    named_in,
)
from fedmerit.web.analyst.studies import Draft, StudyFolder, Upload, one_line
from fedmerit.web.serving import document

pages = study_pages("setup")


@pages.get("/files")
def files() -> str:
    draft = g.study.draft()
    seen = inspection.inspect(g.study, draft)
    if draft.kit is None:
        return page("files.html", seen=seen)
    members = sorted({*real_sites.members(draft.kit), *draft.sites})
    checked = real_sites.checked(g.study.path, draft)
    return page("sites.html", seen=seen, members=members, checked=checked)


@pages.post("/sites")
def invite() -> Response:
    form = request.form
    if len(invited := form.getlist("sites")) < 2:
        flash("Invite two sites or more.", "careful")
    with g.study.editing() as draft:
        if draft.kit is None:
            abort(404)
        draft.title = one_line(form.get("title", ""))
        draft.choose(forms.read_fields(form, ASKING) | forms.read_uses(form))
        if len(invited) < 2:
            return go(".files")
        for site in set(draft.sites) - set(invited):
            draft.rename_site(site, None)
        draft.choose({"sites": invited})
    if "check" in form:
        g.study.start("check")
        return go("run.progress")
    return go(".choices")


@pages.post("/files")
def add() -> Response:
    add_uploads(g.study)
    return go(".files")


def add_uploads(study: StudyFolder) -> None:
    uploads = list(filter(None, request.files.getlist("files")))
    with study.editing() as draft:
        if draft.kit:
            abort(404)
        for upload in uploads:
            study.add(draft, upload.stream, upload.filename or "")


@pages.post("/files/<stored>/replace")
def replace(stored: str) -> Response:
    given = request.files.get("file") or abort(400)
    with g.study.editing() as draft:
        old = _upload(draft, stored)
        # The old file's reading options are left behind: they could misread the new one.
        new = g.study.store(given.stream, given.filename or "", old.site)
        draft.uploads[draft.uploads.index(old)] = new
    return go(".files")


@pages.post("/files/<stored>/remove")
def remove(stored: str) -> Response:
    with g.study.editing() as draft:
        draft.uploads.remove(upload := _upload(draft, stored))
        draft.rename_site(upload.site, None)
    return go(".files")


@pages.post("/files/<stored>")
def adjust(stored: str) -> Response:
    with g.study.editing() as draft:
        upload = _upload(draft, stored)
        site = one_line(request.form.get("site", "")) or upload.site
        if site != upload.site and site in draft.sites:
            flash(f"There is already a site {quoted(site)}. Choose another name.", "careful")
        else:
            draft.rename_site(upload.site, site)
            upload.site = site
        chosen = forms.read_fields(request.form, OF_ONE_FILE)
        upload.reading = {name: value for name, value in chosen.items() if value}
    return go(".files")


def _upload(draft: Draft, stored: str) -> Upload:
    return next((own for own in draft.uploads if own.stored == stored), None) or abort(404)


@pages.post("/columns")
def columns() -> Response:
    with g.study.editing() as draft:
        draft.choose(forms.read_fields(request.form, OF_ALL_FILES))
        if "column" in request.form:
            draft.choose(forms.read_uses(request.form))
    seen = inspection.inspect(g.study, draft)
    if "next" in request.form and seen.check.found:
        return go(".choices")
    return go(".files", _anchor=None if seen.unreadable else "agreement")


@pages.get("/choices")
def choices() -> str | Response:
    if g.study.is_fixed():
        return go(".review")
    draft = g.study.draft()
    problem = inspection.review(g.study, draft).problem if "refused" in request.args else None
    seen, named = inspection.inspect(g.study, draft), named_in(problem or "")
    return page("choices.html", seen=seen, problem=problem, named=named)


@pages.post("/choices")
def choose() -> Response:
    form = request.form
    chosen = forms.read_fields(form, QUESTION | ANALYSIS | FAIRNESS | FURTHER)
    # Any other name would be imported, as a model of the user's own.
    model = form["model"] if form.get("model") in MODELS else abort(400)
    terms = forms.read_terms(form)
    if not terms["pool"]:
        # Nothing is paid now. The payment page offers it all again after the run.
        terms = dict.fromkeys(terms)
    with g.study.editing() as draft:
        draft.title = one_line(form.get("title", ""))
        draft.choose(chosen | {"model": model, "sensitive": forms.read_sensitive(form)} | terms)
    if inspection.review(g.study, draft).problem:
        return go(".choices", refused=1)
    return go(".review")


@pages.get("/review")
def review() -> str | Response:
    draft = g.study.draft()
    if "model" not in draft.options:
        return go(".choices")
    check = inspection.Check() if g.study.is_fixed() else inspection.review(g.study, draft)
    asks = draft.kit and not check.problem
    return page(
        "review.html", check=check, plan=asks and real_sites.plan_words(g.study.path, draft)
    )


@pages.get("/study.toml")
def toml() -> Response:
    return document(g.study.toml().encode(), "study.toml", download=True)
