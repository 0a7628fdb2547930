"""Saving a form. Only what its user changed is stored, so an older tab undoes nothing of a newer one's.

A page holds the values that it was given, as `base`. Its script sends the form after each change.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from flask import abort, flash, g, jsonify, request
from werkzeug import Response

from fedmerit.core.errors import InputError
from fedmerit.web.analyst.context import workspace
from fedmerit.web.analyst.copies import copy_of
from fedmerit.web.analyst.drafts import Draft, is_empty
from fedmerit.web.analyst.studies import StartedError

_REPLACED = "Another tab had changed the same field. What you typed here stands."
_COPIED = (
    "The study had started meanwhile, and stays as it was. Your changes are in this copy of it."
)


@dataclass
class Edit:
    """`submitted` has the form's values. `notes` are for its user."""

    submitted: Mapping[str, Any]
    notes: list[str] = field(default_factory=list)

    @property
    def is_automatic(self) -> bool:
        return "autosave" in request.form

    def changes(self, current: Mapping[str, Any]) -> dict[str, Any]:
        base = self._base if "base" in request.form else current
        changed = {key: own for key, own in self.submitted.items() if _differ(own, base.get(key))}
        theirs = (key for key in changed if _differ(current.get(key), base.get(key)))
        if any(_differ(current.get(key), changed[key]) for key in theirs):
            self.notes.append(_REPLACED)
        return changed

    def answer(self, next_page: Callable[[], Response]) -> Response:
        if self.is_automatic:
            return jsonify(
                base=json.dumps(self._base | dict(self.submitted)), note=" ".join(self.notes)
            )
        for note in self.notes:
            flash(note, "careful")
        return next_page()

    @property
    def _base(self) -> dict[str, Any]:
        try:
            return dict(json.loads(request.form.get("base", "{}")))
        except (ValueError, TypeError):
            abort(400)


def _differ(one: Any, other: Any) -> bool:
    return len({"" if is_empty(own) else str(own) for own in (one, other)}) > 1


def save(submitted: Mapping[str, Any], more: Callable[[Draft], None] | None = None) -> Edit:
    """Into the study's draft or, if another tab has started that, into a copy. `more` changes the rest."""
    edit = Edit(submitted)
    if g.study.is_fixed():
        if edit.is_automatic:
            raise StartedError
        g.study = copy_of(workspace(), g.study)
        g.key = g.study.key
        edit.notes.append(_COPIED)
    with g.study.editing() as draft:
        try:
            draft.apply(edit.changes(draft.values()))
        except InputError as error:
            edit.notes.append(str(error))
        if more is not None:
            more(draft)
    return edit
