"""The last look at a study: whether it can start, every choice in it, and what will leave a site."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from fedmerit.core.errors import InputError, quoted
from fedmerit.deploy.messages import every_query
from fedmerit.deploy.site.plan_wording import LEAVES, Section
from fedmerit.fairness.settings import MITIGATIONS
from fedmerit.payouts.analysis import require_payable
from fedmerit.payouts.terms import BY_SITE
from fedmerit.runs.commands.check import check_study
from fedmerit.runs.commands.train import plan_study
from fedmerit.runs.inputs import Inputs, gather
from fedmerit.runs.ledger.earlier import earlier_run, revised_payment
from fedmerit.runs.ledger.journal import sha256
from fedmerit.runs.study.settings import OPTIONS
from fedmerit.runs.study.titles import shown
from fedmerit.web.analyst import forms
from fedmerit.web.analyst.drafts import EARLIER_RUNS, Draft
from fedmerit.web.analyst.inspection import Check, or_problem
from fedmerit.web.analyst.studies import NamedPath, StudyFolder, Workspace

# The page has these in its own words, or they change no result.
_APART = ("label", "engine", "kit", "sites", "approval_timeout")
_ALWAYS = (
    "model",
    "holdout",
    "complete_cases",
    "sensitive",
    "harmful",
    "epsilon",
    "min_count",
    "pool",
)
_IMPLIED = {"mitigation": "fair", "split": "pool", "favourable": "sensitive"}
_UNSET = {
    "complete_cases": "No: rows with a missing input stay in",
    "sensitive": "None",
    "favourable": "The one that is predicted, unless that is an event in time or its word is a harm. Is "
    "it good for a person?",
    "epsilon": "None",
    "pool": "To be decided after the run",
}


def review(workspace: Workspace, study: StudyFolder, draft: Draft) -> Check:
    """The whole study, as the run will see it."""
    return or_problem(lambda: _review(workspace, study, draft), lambda why: Check(problem=why))


def fingerprint(draft: Draft) -> str:
    return sha256(json.dumps(draft.document(), sort_keys=True).encode())


def keywords(study: StudyFolder, draft: Draft) -> dict[str, Any]:
    given = draft.keywords()
    return given | {name: str(study.path / given[name]) for name in EARLIER_RUNS if name in given}


def inputs_of(study: StudyFolder, draft: Draft) -> Inputs:
    return replace(gather(study.sources(draft) or None, keywords(study, draft)), out=study.run)


def _review(workspace: Workspace, study: StudyFolder, draft: Draft) -> Check:
    if "label" not in draft.options:
        raise InputError("Choose the --label.")
    if len(draft.sites) < 2 and not draft.is_split:
        remedy = "Invite more." if draft.kit else "Add a file, or choose the --site-column."
        raise InputError(f"A study needs two sites or more. {remedy}")
    given = keywords(study, draft)
    if earlier := earlier_run(given.get("since")):
        _require_new_files(workspace.earlier(draft.options["since"]), draft)
    if revised_payment(given.get("revises")):
        _require_same_period(workspace.earlier(draft.options["revises"]), draft)
    if not draft.kit:
        return _checked(
            tuple(study.sources(draft).items()), json.dumps(given), earlier and earlier.digest
        )
    # Real sites' files are seen only under a plan, so this judges the options alone.
    if (asked := inputs_of(study, draft).study).rewards.pays:
        require_payable(asked.money_terms, asked, draft.sites)
    return Check()


def _require_same_period(revised: StudyFolder | None, draft: Draft) -> None:
    name = revised.draft().period_name if revised else ""
    if name and draft.period_name not in ("", name):
        raise InputError(
            f"This study is for {quoted(draft.period_name)}, but would take the place of the payment for "
            f"{quoted(name)}. Set --revises to none, or keep the --period-name."
        )


def _require_new_files(earlier: StudyFolder | None, draft: Draft) -> None:
    stored = {own.stored for own in earlier.draft().uploads} if earlier else set()
    if draft.uploads and all(own.stored in stored for own in draft.uploads):
        raise InputError(
            "These are the very files of the earlier period, so no row is new. Replace them with the "
            "present ones, or set --since to none."
        )


@lru_cache(maxsize=32)
def _checked(files: tuple[tuple[str, NamedPath], ...], given: str, earlier: str | None) -> Check:
    def check() -> dict[str, Any]:
        inputs = gather(dict(files), json.loads(given))
        found = check_study(inputs)
        plan_study(inputs)
        return found

    return Check.of(check)


def choices(workspace: Workspace, study: StudyFolder, draft: Draft) -> Iterator[tuple[str, str]]:
    """Each option that was given, and each default that a reader should know, with its value in words."""
    given = draft.keywords()
    implied = [name for name, owner in _IMPLIED.items() if owner in given]
    for name, option in OPTIONS.items():
        is_shown = name in (*given, *_ALWAYS, *implied) and name not in _APART
        if not is_shown or (name == "holdout" and "holdout_after" in given):
            continue
        value = given.get(name, option.default)
        if name == "split":
            parts = forms.shown_rule(value)[1].items()
            text = ", ".join(
                f"{n}% {forms.part_title(part).lower()}" for part, n in parts if n != "0"
            )
        elif name in BY_SITE:
            text = ", ".join(f"{site} {amount}" for site, amount in value.items())
        elif name in EARLIER_RUNS:
            text = workspace.finished(study).get(value, "A study that is not here")
        elif name == "mitigation":
            text = or_problem(lambda: _methods(inputs_of(study, draft)), lambda _: "Not settled")
        else:
            text = shown(name, value) if name in given or name not in _UNSET else _UNSET[name]
        yield name, text


def leaving(plan: Sequence[Section]) -> tuple[list[str], list[str]]:
    """How a site is protected, and each kind of reply that it gives."""
    lines = next(section.lines for section in plan if section.title == LEAVES)
    replies = {query.sentence() for query in every_query().values()}
    return [own for own in lines if own not in replies], [own for own in lines if own in replies]


def _methods(inputs: Inputs) -> str:
    """Of closing a gap. Under `auto` it depends on the model that is chosen."""
    models: dict[str, list[str]] = {}
    for study in inputs.studies:
        models.setdefault(str(study.fairness.mitigation_name), []).append(study.model.name)
    return " ".join(
        f"{MITIGATIONS[name].title}, for {shown('model', own).lower()}. {MITIGATIONS[name].meaning}"
        for name, own in models.items()
    )
