"""The steps before a run: the files, the choices and a last look."""

from flask import flash, g, request
from werkzeug import Response

from fedmerit.core.errors import flags_in, quoted
from fedmerit.web.analyst import fields, forms, inspection, real_sites, review
from fedmerit.web.analyst.context import go, page, study_pages, workspace
from fedmerit.web.analyst.drafts import Draft
from fedmerit.web.analyst.editing import save
from fedmerit.web.analyst.fields import COLUMN_USES, FIELDS, OF_A_SITE, ON_FILES, THE_QUESTION
from fedmerit.web.analyst.matching import matches
from fedmerit.web.analyst.studies import StudyFolder
from fedmerit.web.serving import document

pages = study_pages("setup")


@pages.get("/files")
def files() -> str:
    draft = g.study.draft()
    seen = inspection.inspect(g.study, draft)
    if draft.kit is None:
        everyone = [reading for _, reading in seen.readings]
        unmatched = [matches(own, everyone) for own in everyone]
        outcome = inspection.outcome(g.study, draft) if seen.check.found else inspection.Check()
        return page("files.html", seen=seen, matches=unmatched, outcome=outcome)
    members = sorted({*real_sites.members(draft.kit), *draft.sites})
    checked = real_sites.checked(g.study.path, draft)
    return page("sites.html", seen=seen, members=members, checked=checked)


@pages.post("/files")
def change_files() -> Response:
    """The whole page is one form, so that no button of it loses what was typed elsewhere."""
    form, draft = request.form, g.study.draft()
    names = [
        name
        for name in (*ON_FILES, *THE_QUESTION, "title", "person")
        if name not in (*COLUMN_USES, "sites")
    ]
    given = fields.read(form, names) | forms.read_uses(form)
    if given.get("label", "") != draft.options.get("label", "") and "positive" in form:
        given["positive"] = []  # It was a class of the other label.
    for prefix, _, _ in draft.readings():
        given |= fields.read(form, (*OF_A_SITE, "site"), prefix)
    if draft.kit:
        given["sites"] = form.getlist("sites")
    return save(given, _act_on_files).answer(_after_files)


def _act_on_files(draft: Draft) -> None:
    for place, old in enumerate(draft.uploads):
        if new := request.files.get(f"{old.stored}.file"):
            g.study.replace(draft, place, new.stream, new.filename or "")
            if old.reading:
                flash(
                    f"The new file of {quoted(old.site)} is read with that site's earlier settings."
                )
    draft.uploads = [own for own in draft.uploads if own.stored != request.form.get("remove")]
    add_uploads(g.study, draft)
    _apply_entry(draft)


def _apply_entry(draft: Draft) -> None:
    """That of the button beside a proposal or a stop."""
    option, _, entry = request.form.get("apply", "").partition(" ")
    if option in (*OF_A_SITE, "accept"):
        key = option
        for prefix, site, _ in draft.readings() if option in OF_A_SITE else ():
            if entry.startswith(f"{site}:"):
                key, entry = prefix + option, entry.removeprefix(f"{site}:")
                break
        draft.apply({key: list(dict.fromkeys([*draft.values().get(key, ()), entry]))})


def add_uploads(study: StudyFolder, draft: Draft) -> None:
    for upload in () if draft.kit else filter(None, request.files.getlist("files")):
        study.add(draft, upload.stream, upload.filename or "")


def _after_files() -> Response:
    draft, form = g.study.draft(), request.form
    if draft.kit and len(draft.sites) < 2:
        flash("Invite two sites or more.", "careful")
        return go(".files")
    if draft.kit and "check" in form:
        g.study.start("check")
        return go("run.progress")
    if "ask" in form:
        return go(".files", _anchor="question")
    if "next" not in form:
        return go(".files", _anchor="agreement" if "apply" in form or "again" in form else None)
    seen = inspection.inspect(g.study, draft)
    if seen.check.found and inspection.outcome(g.study, draft).classes:
        return go(".files", _anchor="question")
    if draft.kit or seen.check.found:
        return go(".choices")
    return go(".files", _anchor=None if seen.unreadable else "agreement")


@pages.get("/choices")
def choices() -> str:
    draft, check = g.study.draft(), inspection.Check()
    if "refused" in request.args and not g.study.is_fixed():
        check = review.review(workspace(), g.study, draft)
    named = {name for name, _, _ in flags_in(check.problem or "")}
    return page("choices.html", seen=inspection.inspect(g.study, draft), check=check, named=named)


@pages.post("/choices")
def choose() -> Response:
    form = request.form
    given = fields.read(form, FIELDS.keys() - {*ON_FILES, *forms.COMPOSED})
    given |= forms.read_model(form) | forms.read_sensitive(form) | forms.read_terms(form)

    def next_page() -> Response:
        if "back" in form:
            return go(".files")
        is_refused = review.review(workspace(), g.study, g.study.draft()).problem
        return go(".choices", refused=1) if is_refused else go(".last_look")

    return save(given, _apply_entry).answer(next_page)


@pages.get("/review")
def last_look() -> str | Response:
    study, draft = g.study, g.study.draft()
    if "label" not in draft.options:
        return go(".choices")
    check = inspection.Check() if study.is_fixed() else review.review(workspace(), study, draft)
    sites = list(check.found["sites"]) if check.found else draft.sites
    return page(
        "review.html",
        check=check,
        sites=sites,
        chosen=list(review.choices(workspace(), study, draft)),
        plan=() if check.problem else real_sites.plan_words(review.inputs_of(study, draft), sites),
        leaving=review.leaving,
        fingerprint=review.fingerprint(draft),
    )


@pages.get("/study.toml")
def toml() -> Response:
    return document(g.study.toml().encode(), "study.toml", download=True)
