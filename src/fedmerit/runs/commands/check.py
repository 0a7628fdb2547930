"""How each file was read and where the sites disagree, before any training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fedmerit.core.errors import InputError, Notice
from fedmerit.core.registry import load
from fedmerit.data import stops
from fedmerit.data.agreeing.features import column_labels
from fedmerit.data.schema import CategoryFeature, NumberFeature, Target
from fedmerit.federation.coordinator.server import Federation
from fedmerit.runs.agreement import schema, selecting
from fedmerit.runs.agreement.notices import copy_notices, leak_notices
from fedmerit.runs.agreement.proposals import proposals
from fedmerit.runs.agreement.target import agree_target
from fedmerit.runs.connect import Scope, connect, to_stderr
from fedmerit.runs.inputs import Inputs, with_approval
from fedmerit.runs.registry import VERTICAL_CHECK
from fedmerit.runs.study.columns import uses_of
from fedmerit.runs.study.settings import Study


def check_study(
    inputs: Inputs,
    on_read: Callable[[dict[str, Any]], None] | None = None,
    status: Callable[[str], None] = to_stderr,
) -> dict[str, Any]:
    """`on_read` gets the files' part early, since it helps most when agreement then fails."""
    with connect(inputs, status, Scope("check")) as federation:
        study = with_approval(inputs, federation.approval).study
        if inputs.files:
            federation.budget = None  # Whoever holds the files may see their exact counts.
        vertical = load(VERTICAL_CHECK) if study.vertical.enabled else None
        with _proposing(federation, study):
            profiles = (vertical or schema).describe(federation, study)
        files = {
            site or "(validation)": {
                "file": profile.file,
                "rows": profile.rows or None,
                "rows_unlabelled": profile.unlabelled,
                "columns": len(profile.columns),
                "reading": profile.reading,
            }
            | ({"people": profile.people} if profile.people else {})
            for site, profile in profiles.items()
        }
        if on_read is not None:
            on_read(files)
        if vertical:
            return {"sites": files, **vertical.check_parties(federation, study, profiles)}
        with _proposing(federation, study):
            agreed = schema.agree(federation, study, profiles)
        proposed = proposals(federation, profiles, _may_summarise(federation, study))
        found: dict[str, Any] = {
            "sites": files,
            "proposals": [own.model_dump() for own in proposed],
        }
        notices = [*agreed.notices, *(own.notice() for own in proposed)]
        if agreed.target is not None:
            prepared = schema.prepare(
                federation, study, schema.stored_schema(federation, study, agreed.schema)
            )
            notices = [*leak_notices(agreed.schema, prepared), *copy_notices(prepared), *notices]
            if inputs.files and not study.engine.keep_replies and study.privacy.epsilon is None:
                found["copies"] = {
                    s: [*map(list, p.copies)] for s, p in prepared.items() if p.copies
                }
            found |= _target_summary(agreed.target)
    notices = [*federation.absences, *notices]
    described = {f.name: feature_summary(f) for f in agreed.features}
    if labels := column_labels(profiles):
        found["labels"] = labels
    return found | {"columns": described, "warnings": [notice.model_dump() for notice in notices]}


def check_outcome(inputs: Inputs) -> dict[str, Any]:
    """Only what is predicted, and the doubts about that."""
    with connect(inputs, to_stderr, Scope("check")) as federation:
        profiles = schema.describe(federation, inputs.study)
        study, notices = inputs.study, list[Notice]()
        target = agree_target(federation, study, profiles, notices)[0]
    notices += selecting.untimed_notices(study, profiles, target)
    notices += selecting.time_column_notices(study, profiles)
    warnings = [own.model_dump() for own in stops.accepted(notices, study.data.accept)]
    return _target_summary(target) | {"warnings": warnings}


def _target_summary(target: Target) -> dict[str, Any]:
    classes = {group.name: group.rows for group in target.classes}
    return {"label": target.name, "task": target.task, "classes": classes}


@contextmanager
def _proposing(federation: Federation, study: Study) -> Iterator[None]:
    """Columns that do not match are often why the sites cannot agree, so the error says what might."""
    try:
        yield
    except InputError as error:
        if study.vertical.enabled or federation.budget or "--rename" not in str(error):
            raise
        proposed = []
        with suppress(InputError):
            profiles = schema.describe(federation, study.with_options(label=None))
            proposed = proposals(federation, profiles, _may_summarise(federation, study))
        if not proposed:
            raise
        raise InputError(
            " ".join([str(error), *(own.notice().detail for own in proposed)])
        ) from None


def _may_summarise(federation: Federation, study: Study) -> bool:
    """A real site's plan covers only the inputs."""
    is_limited = federation.approval is not None and (study.data.drop or uses_of(study).keep)
    return not (federation.budget or federation.totals or is_limited)


def feature_summary(feature: NumberFeature | CategoryFeature) -> dict[str, Any]:
    if isinstance(feature, CategoryFeature):
        return {
            "kind": "category",
            "categories": list(feature.categories),
            "gaps": feature.has_missing,
        }
    return {
        "kind": "date" if feature.is_date else "number",
        "mean": feature.mean,
        "deviation": feature.scale,
        "gaps": feature.has_missing,
    }
