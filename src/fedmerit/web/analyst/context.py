"""What every page of a study needs: the study that its address names."""

from typing import Any

from flask import Blueprint, abort, current_app, g, redirect, render_template, url_for
from werkzeug import Response

from fedmerit.web.analyst.studies import StudyFolder, Workspace


def workspace() -> Workspace:
    return current_app.config["WORKSPACE"]


def study_pages(name: str) -> Blueprint:
    """Its views find the study in `g.study`, and links to them need not name it."""
    pages = Blueprint(name, __name__, url_prefix="/studies/<key>")

    @pages.url_value_preprocessor
    def take_key(endpoint: str | None, values: dict[str, Any] | None) -> None:
        g.key = (values or {}).pop("key")

    # Unlike the above, this comes after the guard.
    @pages.before_request
    def find_study() -> None:
        g.study = workspace().find(g.key) or abort(404)

    @pages.url_defaults
    def add_key(endpoint: str, values: dict[str, Any]) -> None:
        values.setdefault("key", g.get("key"))

    return pages


def finished_pages(name: str) -> Blueprint:
    """The same, for pages that need the study's results."""
    pages = study_pages(name)
    pages.before_request(lambda: None if g.study.state() == "finished" else go("run.current"))
    return pages


def revised_by() -> StudyFolder | None:
    """The later study whose payment counts in the place of this one's."""
    return None if (standing := workspace().standing(g.study)) == g.study else standing


def page(template: str, **values: Any) -> str:
    study = g.study
    return render_template(
        f"analyst/{template}",
        study=study,
        draft=study.draft(),
        state=study.state(),
        fixed=study.is_fixed(),
        **values,
    )


def go(endpoint: str, **values: Any) -> Response:
    return redirect(url_for(endpoint, **values), 303)
