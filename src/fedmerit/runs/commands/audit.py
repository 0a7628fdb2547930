"""Auditing decisions that were made elsewhere, and are held at several sites."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from fedmerit.core.errors import InputError, Notice, listed, quoted
from fedmerit.core.files import json_bytes, require_new_folder, write_files
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import Names, flag
from fedmerit.data.agreeing.disagreements import file_notices
from fedmerit.data.agreeing.summaries import Profile
from fedmerit.data.schema import LabelClass, Target, cell_count
from fedmerit.data.words import FLAGS
from fedmerit.fairness.audit_queries import Audit, AuditCensus, Audited, Auditing, AuditTotal
from fedmerit.fairness.findings import findings
from fedmerit.fairness.outcomes import favourable_class
from fedmerit.fairness.records import Fairness, Outcomes, flat
from fedmerit.fairness.small_cells import TableCensus
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import COORDINATOR
from fedmerit.runs.agreement import schema
from fedmerit.runs.agreement.groupings import agree_groupings
from fedmerit.runs.agreement.target import agree_target
from fedmerit.runs.connect import Scope, connect
from fedmerit.runs.documents import FairnessAudit
from fedmerit.runs.inputs import Inputs, gather, with_study_file
from fedmerit.runs.ledger.sealed import REPORT, RESULTS

_YES_OR_NO = Target(
    key="",
    name="",
    task="binary",
    numeric=False,
    classes=tuple(LabelClass(name=name, keys=(name,), rows=0) for name in ("negative", "positive")),
)


class _Decisions(Frozen):
    prediction: str
    predicted: Names = ()
    threshold: float | None = None


def audit(files: Any, options: Mapping[str, Any]) -> FairnessAudit:
    for name in ("fair", "mitigation", "stage_impact", "validation"):
        if options.get(name) is not None:
            raise InputError(f"An audit trains nothing. Remove {flag(name)}, or use run.")
    files, given = with_study_file(files, options)
    try:
        decisions = _Decisions(**{n: given.pop(n) for n in _Decisions.model_fields if n in given})
    except ValidationError:
        raise InputError(
            "Name the column of decisions or scores with --prediction; --threshold takes a number."
        ) from None
    if decisions.predicted and decisions.threshold is not None:
        raise InputError("Give either --predicted or --threshold.")
    inputs = gather(files, given | {"validation": None}, trains=False)
    if inputs.study.vertical.enabled:
        raise InputError(
            "An audit needs the prediction and the groups in one file. Remove --vertical."
        )
    if inputs.study.privacy.secure_aggregation or inputs.study.privacy.epsilon:
        raise InputError(
            "An audit compares each site's exact counts. Remove --secure-aggregation and --epsilon."
        )
    if not inputs.study.fairness.sensitive:
        raise InputError("Name the column whose groups to compare with --sensitive.")
    if inputs.out is not None:
        require_new_folder(inputs.out)
    found = _count(inputs, decisions)
    if inputs.out is not None:
        from fedmerit.fairness.report import render_audit

        write_files(inputs.out, {RESULTS: json_bytes(found), REPORT: render_audit(found)})
    return FairnessAudit(found, inputs.out)


def _count(inputs: Inputs, decisions: _Decisions) -> dict[str, Any]:
    study, target = inputs.study, None
    scope = Scope("audit", prediction=decisions.prediction, threshold=decisions.threshold)
    with connect(inputs, scope=scope) as federation:
        profiles = schema.describe(federation, study)
        if study.data.label is not None:
            target, _ = agree_target(federation, study, profiles, [])
            # Selection rates need no label, so rows without one count too.
            profiles = schema.describe(federation, study.with_options(label=None))
        notices = list(file_notices(profiles, one_file=study.data.site_column is not None))
        notices += federation.absences
        if target and target.task != "binary":
            raise InputError(
                f"An audit compares yes-or-no decisions, and {quoted(target.name)} makes a "
                f"{target.task} task. Name the positive values with --positive."
            )
        favourable = favourable_class(target or _YES_OR_NO, study.fairness.favourable)
        _require_known_positive(target, decisions, study.data.positive)
        groupings = agree_groupings(federation, study, profiles, notices)
        asked = Auditing(
            **dict(decisions), target=target, groupings=groupings, drop=study.data.drop
        )
        total, blurred, small = _total(federation, asked)
        request = Audit(**dict(asked), must_round=bool(total))
        replies = federation.ask(dict.fromkeys(federation.sites, request), Audited)
    for index, value in enumerate(decisions.predicted):
        if not any(reply.seen[index] for reply in replies.values()):
            raise InputError(
                f"No site has {quoted(value)}, given to --predicted, in column "
                f"{quoted(decisions.prediction)}. Check its spelling."
            )
    negative, positive = (found.name for found in (target or _YES_OR_NO).classes)
    record = Fairness(
        groupings=groupings,
        classes=(negative, positive),
        favourable=favourable,
        tolerance=study.fairness.tolerance,
        labelled=target is not None,
        outcomes={site: flat(reply.outcomes) for site, reply in replies.items()} | total,
        consistency={s: r.consistency[0] for s, r in replies.items() if r.consistency[1]},
        rounded={site: reply.rounded_to for site, reply in replies.items() if reply.rounded_to}
        | ({COORDINATOR: federation.rule.least} if blurred or small else {}),
        blurred=blurred,
        small=small,
    )
    return {
        "format": 1,
        "label": target and target.name,
        "positive": positive,
        **decisions.model_dump(mode="json"),
        "sites": {site: {"rows": own.rows, "sha256": own.sha256} for site, own in profiles.items()},
        **findings(record),
        "warnings": [n.model_dump() for n in (*notices, *_one_sided(replies, profiles, decisions))],
    }


def _total(
    federation: Federation, asked: Auditing
) -> tuple[dict[str, Outcomes], tuple[int, ...], tuple[int, ...]]:
    """Where the sites must round their own tables: the total, and the cells that it blurs and leaves out."""
    shape = 1, cell_count(asked.groupings), 3, 2
    tables = federation.to_all(AuditTotal(**dict(asked), shape=shape))
    census = None if federation.rule.is_off else TableCensus.of(federation, tables, AuditCensus)
    if census is None or not census.must_round:
        return {}, (), ()
    return {COORDINATOR: flat(census.total(tables))}, census.cover.blurred, census.cover.small


def _require_known_positive(
    target: Target | None, decisions: _Decisions, given: tuple[str, ...]
) -> None:
    """Guessing which class a high score stands for could name the wrong group as disadvantaged."""
    if target is None or given or (decisions.threshold is None and not decisions.predicted):
        return
    if [FLAGS.get(found.keys[0]) for found in target.classes] != ["0", "1"]:
        raise InputError(
            f"Which class of {quoted(target.name)} does "
            f"--{'predicted' if decisions.predicted else 'threshold'} "
            f"stand for: {listed(found.name for found in target.classes)}? Name it with --positive."
        )


def _one_sided(
    replies: Mapping[str, Audited], profiles: Mapping[str, Profile], decisions: _Decisions
) -> Iterator[Notice]:
    for site, reply in replies.items():
        negative, positive = reply.outcomes.sum(axis=(0, 1))
        # The other decision may lie in withheld cells.
        is_whole = negative + positive >= max(20, 0.9 * profiles[site].rows)
        if is_whole and not (negative and positive):
            detail = (
                f"At {quoted(site)}, {'nearly every' if reply.rounded_to else 'every'} value of "
                f"{quoted(decisions.prediction)} is read as {'positive' if positive else 'negative'}. "
                "Check its spelling or scale there."
            )
            yield Notice(kind="one-decision", site=site, detail=detail)
