"""`fedmerit pay`: payouts for a finished run, or for a table of contributions.

`fedmerit pay --compare`: one pool under four plain rules, beside the chosen terms.
"""

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedmerit.core.errors import InputError, listed, quoted
from fedmerit.core.files import json_bytes, require_new_folder, write_files
from fedmerit.core.options import flag, validated
from fedmerit.data.settings import READING_OPTIONS
from fedmerit.payouts.analysis import payment_files
from fedmerit.payouts.claims import Claims
from fedmerit.payouts.money import RULES
from fedmerit.payouts.notes import BY_ROWS
from fedmerit.payouts.payments import claims_of, make_payment, with_payment
from fedmerit.payouts.settings import MODELS
from fedmerit.payouts.settlement import settle
from fedmerit.payouts.tables import file_claims
from fedmerit.payouts.terms import Terms
from fedmerit.payouts.wording import terms_phrase
from fedmerit.runs.base import result_files
from fedmerit.runs.commands.verify import check_against_ledger
from fedmerit.runs.documents import PayoutComparison, Payouts
from fedmerit.runs.ledger import records
from fedmerit.runs.ledger.journal import locked
from fedmerit.runs.ledger.records import line_for
from fedmerit.runs.ledger.sealed import REPORT, SealedRun, finish_staged, open_sealed, reseal
from fedmerit.runs.study.build import make_study
from fedmerit.valuation.measures import AUMANN_SHAPLEY
from fedmerit.valuation.settings import ContributionSettings

_OPTIONS = (*Terms.model_fields, *READING_OPTIONS)


def pay(
    source: Any, out: Path | None, dry_run: bool, reset: bool, options: Mapping[str, Any]
) -> Payouts:
    given = given_options(options)
    if is_run(source):
        if out is not None:
            raise InputError(
                "A run's payouts go into its own folder. Remove --out; --dry-run writes nothing."
            )
        return _pay_run(Path(source), dry_run, reset, given)
    settled = settle(*table_claims(source, given))
    if out is None or dry_run:
        return Payouts(settled)
    from fedmerit.payouts.statements import render_payment

    require_new_folder(out)
    content = json_bytes(settled)
    files = {"payouts.json": content, REPORT: render_payment(settled)}
    write_files(out, payment_files(settled, records.sha256(content)) | files)
    return Payouts(settled, out)


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name.replace("-", "_"): value for name, value in options.items() if value is not None}
    for name in sorted(given.keys() - set(_OPTIONS)):
        raise InputError(f"pay has no option {quoted(name)}. Choose from {listed(_OPTIONS, 30)}.")
    if given.get("reward") in MODELS:
        raise InputError(
            f"{given['reward']} trains models. Give it to `fedmerit run`, as --reward."
        )
    return given


def is_run(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).is_dir()


def table_claims(source: Any, given: Mapping[str, Any]) -> tuple[Claims, Terms]:
    if "measure" in given:
        raise InputError("A file has one column of contributions. Remove --measure.")
    study = make_study({"reward": "proportional", **given})
    terms = study.money_terms.dated()
    return file_claims(source, study.reading.dialect(None), terms), terms


def last_terms(run: SealedRun) -> Terms:
    """Those of the last payment or, if there was none, those that the run was started with."""
    if run.payment:
        return Terms(**dict(run.payment.terms))
    names = Terms.model_fields.keys() - {"reward", "set", "measure"}
    agreed = {name: value for name, value in run.manifest.settings.items() if name in names}
    return Terms(reward="proportional", **agreed)


def next_terms(run: SealedRun, reset: bool, given: Mapping[str, Any]) -> Terms:
    # The money, costs, rules and measure are facts of the consortium. A scheme and its settings are not.
    last = last_terms(run)
    kept: dict[str, Any] = {"reward": "proportional", "cost": last.cost, "currency": last.currency}
    if "budgets" not in given and "pool" not in given:
        kept["pool"] = last.pool_amount
    if given.get("reward") == "contract":
        del kept["cost"]
    rules = {name: value for name in RULES if (value := getattr(last, name)) and not reset}
    if given.get("reward", "proportional") == "proportional":
        kept |= rules
    elif rules:
        warnings.warn(
            f"The last payment's {', '.join(map(flag, rules))} cannot apply under "
            f"{given['reward']}, so this one goes without.",
            stacklevel=2,
        )
    # The run already has its measures, whatever protection or kind of study they needed.
    study = make_study({**kept, **given, "measure": None})
    chosen = {"measure": given.get("measure", last.measure) or ()}
    study = study.with_options(measure=validated(ContributionSettings, chosen).measure)
    if len(study.contribution.measure) > 1:
        raise InputError("A payment follows one measure. Give one --measure.")
    return study.money_terms.dated()


def _pay_run(folder: Path, dry_run: bool, reset: bool, given: dict[str, Any]) -> Payouts:
    if dry_run:
        return _settle_run(folder, reset, given, record=False)
    open_sealed(folder)  # So that no lock is left in a folder that is no run.
    with locked(folder):
        return _settle_run(folder, reset, given, record=True)


def _settle_run(folder: Path, reset: bool, given: dict[str, Any], record: bool) -> Payouts:
    run = open_sealed(folder)
    check_against_ledger(run)
    results = run.results()
    payment = make_payment(results, run.records, next_terms(run, reset, given))
    if not record:
        return Payouts(payment.settled)
    finish_staged(run)
    _, entry = line_for(run.digest, payment)
    digest = reseal(run, payment, result_files(with_payment(results, payment), entry))
    if run.manifest.approval:
        warnings.warn(
            "The sites have not agreed to this payment. `fedmerit deliver` puts it to them, and gives "
            "those that approve their new statements.",
            stacklevel=2,
        )
    return Payouts(payment.settled, folder, digest)


_PLAIN: dict[str, dict[str, Any]] = {
    "equal": {"split": ("base=100",)},
    "rows": {"split": ("rows=100",)},
    "shapley": {"measure": "shapley"},
    AUMANN_SHAPLEY: {"measure": AUMANN_SHAPLEY},
}
# Why a rule's column cannot be had, where that is known before trying.
Missing = dict[str, str]
Source = tuple[Terms, Callable[[Terms], Claims], Missing]


def compare_payouts(source: Any, reset: bool, options: Mapping[str, Any]) -> PayoutComparison:
    given = given_options(options)
    terms, claims_for, missing = (
        _of_run(Path(source), reset, given) if is_run(source) else _of_table(source, given)
    )
    payments: dict[str, Any] = {}
    if "chosen" not in missing:
        payments["chosen"] = settle(claims_for(terms), terms)["payment"]
    chosen = payments.get("chosen")
    pool = chosen["pool"] if chosen else terms.pool_amount
    for rule in (rule for rule in _PLAIN if rule not in missing):
        plain = Terms(reward="proportional", pool=pool, pay_anyway=terms.pay_anyway, **_PLAIN[rule])
        payments[rule] = settle(claims_for(plain), plain)["payment"]
    notes = list((chosen or payments["equal"])["notes"])
    if payments.get(AUMANN_SHAPLEY, {}).get("merit_by_rows") and BY_ROWS not in notes:
        notes.append(f"Under {AUMANN_SHAPLEY}: {BY_ROWS}")
    payouts = {
        rule: {site: own["amount"] for site, own in payment["sites"].items()}
        for rule, payment in payments.items()
    }
    return PayoutComparison(
        {
            "pool": pool,
            "currency": terms.currency,
            "sites": list(payouts["equal"]),
            "payouts": {rule: payouts.get(rule) for rule in (*_PLAIN, "chosen")},
            "chosen": terms_phrase(chosen) if chosen else "nothing that can be paid",
            "missing": missing,
            "notes": notes,
        }
    )


def _of_run(folder: Path, reset: bool, given: Mapping[str, Any]) -> Source:
    run = open_sealed(folder)
    check_against_ledger(run)
    results, terms = run.results(), next_terms(run, reset, given)
    if terms.pool_cents is None and terms.reward != "flexible":
        raise InputError("--compare needs the amount to share. Give --pool; 100 shows percentages.")
    terms = terms.model_copy(update={"measure": terms.measure or results.get("measure", "shapley")})
    measured = results.get("contributions", {})
    unfit = {
        name: f"This run did not measure {name}."
        for name in ("shapley", AUMANN_SHAPLEY)
        if name not in measured
    }
    if results.get("valuation", {}).get("adds_up") is False:
        unfit[AUMANN_SHAPLEY] = (
            "The sites' own values do not add up, so nothing can be paid on them."
        )
    follows_merit = terms.percents["merit"] and not terms.is_offer
    if terms.measure in unfit and (follows_merit or terms.measure not in measured):
        unfit["chosen"] = unfit[terms.measure]
    return terms, lambda own: claims_of(results, run.records, own), unfit


def _of_table(source: Any, given: Mapping[str, Any]) -> Source:
    claims, terms = table_claims(source, given)
    missing = {} if claims.rows else {"rows": "The table has no column 'rows'."}
    unnamed = "A table does not say how its contributions were measured."
    return terms, lambda _: claims, missing | dict.fromkeys(("shapley", AUMANN_SHAPLEY), unnamed)
