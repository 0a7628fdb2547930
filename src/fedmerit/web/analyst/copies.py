"""A new study from an earlier one: the same again, for the next period, or without a site."""

from typing import Any

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.options import by_site
from fedmerit.data.expressions.syntax import name_written
from fedmerit.payouts.analysis import earlier_of
from fedmerit.payouts.terms import BY_SITE, NAMES
from fedmerit.runs.commands.pay import last_terms
from fedmerit.runs.ledger.sealed import SealedRun, open_sealed
from fedmerit.web.analyst.drafts import EARLIER, ELSEWHERE, TERMS, Draft, flat, nested
from fedmerit.web.analyst.forms import USUAL_RULE
from fedmerit.web.analyst.studies import StudyFolder, Workspace


def standing_terms(run: SealedRun, draft: Draft) -> dict[str, Any]:
    """By field: those of the last payment or, if there is none, those that were typed before the run."""
    if run.payment is None:
        typed = {name: own for name, own in draft.options.items() if name in (*TERMS, *NAMES)}
        for name in BY_SITE:
            typed[name] = {s: own for s, own in typed.get(name, {}).items() if s in run.plan.sites}
        return flat(typed) | {"title": draft.title}
    last = last_terms(run)
    # A new payment has a date of its own.
    terms = last.model_dump(mode="json", include={*TERMS, *NAMES} - {"payment_date"})
    terms |= {"pool": last.pool_amount, "since": since_of(run), "title": last.title or draft.title}
    terms["split"] = [] if terms["split"] == [USUAL_RULE] else terms["split"]
    for name in BY_SITE:
        given = dict(by_site(terms[name]))
        terms[name] = {site: given.get(site, given.get(None)) for site in run.plan.sites}
    return flat(nested(flat(terms)))


def since_of(run: SealedRun) -> str | None:
    if (earlier := earlier_of(run.records)) is None:
        return None
    # The command can name a folder that is none of the app's.
    return path if EARLIER.fullmatch(path := f"../{earlier.name}") else ELSEWHERE


def copy_of(workspace: Workspace, study: StudyFolder) -> StudyFolder:
    """With the terms on which it was last paid. It then revises that payment, so that none is paid twice."""
    copy = workspace.create(like=study)
    if study.state() == "finished":
        with copy.editing() as draft:
            terms = standing_terms(open_sealed(study.run), draft)
            draft.choose(dict.fromkeys((*TERMS, *NAMES)))
            draft.apply(terms)
            if standing := workspace.standing(study):
                draft.choose({"revises": standing.path_as_earlier})
    return copy


def next_period(workspace: Workspace, study: StudyFolder) -> StudyFolder:
    copy = copy_of(workspace, study)
    with copy.editing() as draft:
        draft.choose(dict.fromkeys(("revises", "period_name", "pay_anyway")))
        draft.choose({"since": study.path_as_earlier})
    return copy


def leave_out(draft: Draft, site: str) -> None:
    if draft.is_split:
        mark = "'" if '"' in site else '"'
        rest = f"{name_written(draft.options['site_column'])} != {mark}{site}{mark}"
        draft.choose(
            {"where": f"({own}) and {rest}" if (own := draft.options.get("where")) else rest}
        )
        draft.choose(
            {n: {s: a for s, a in draft.options.get(n, {}).items() if s != site} for n in BY_SITE}
        )
    elif site not in draft.sites:
        raise InputError(f"The study has no site {quoted(site)}.")
    draft.uploads = [own for own in draft.uploads if draft.is_split or own.site != site]
    for name in ("sites", "pay_anyway", "advice"):
        draft.choose({name: [own for own in draft.options.get(name, ()) if own != site]})
