"""`fedmerit check` of a vertical study."""

from typing import Any

from fedmerit.core.errors import InputError, Notice
from fedmerit.federation.coordinator.server import Federation
from fedmerit.runs.commands.check import feature_summary
from fedmerit.runs.study.settings import Study
from fedmerit.vertical import columns, setup

_LEAKS_UNSEEN = Notice(
    kind="unchecked",
    detail="Only the label holder's columns were checked for leaks of the label. A run shows each "
    "party's score alone.",
    caution=False,
)


def check_parties(
    federation: Federation, study: Study, profiles: columns.Profiles
) -> dict[str, Any]:
    if study.data.label is None:
        raise InputError("Name the column to predict with --label.")
    matched = setup.match_ids(federation, study, profiles)
    stored_schema, notices = setup.agree_schema(matched, study, profiles)
    aligned, target = setup.align(matched, study, stored_schema, profiles), stored_schema.target
    return {
        "label": target.name,
        "task": target.task,
        "classes": {group.name: group.rows for group in target.classes},
        "people": aligned.ready.rows_train + aligned.ready.rows_validation,
        "columns": {
            f"{party}={f.name}": feature_summary(f)
            for party, own in stored_schema.parties.items()
            for f in own.features
        },
        "warnings": [notice.model_dump() for notice in (*aligned.notices, *notices, _LEAKS_UNSEEN)],
    }
