"""`fedmerit pay`: payouts for a finished run or a table of contributions, and `--compare`."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from fedmerit.core.errors import InputError, listed, quoted
from fedmerit.core.files import json_bytes, require_new_folder, write_files
from fedmerit.core.options import flag, validated
from fedmerit.core.pages import fill
from fedmerit.core.text import Data
from fedmerit.data.settings import READING_OPTIONS
from fedmerit.models.training.records import Record
from fedmerit.payouts.analysis import (
    claims_of,
    earlier_of,
    is_repeat,
    make_payment,
    payment_files,
    with_measure,
    with_payment,
)
from fedmerit.payouts.claims import Claims
from fedmerit.payouts.revising import Revised, revised_in
from fedmerit.payouts.settings import MODELS
from fedmerit.payouts.settlement import settle
from fedmerit.payouts.since import Holdings, value_new_rows
from fedmerit.payouts.tables import file_claims
from fedmerit.payouts.terms import NAMES, RULES, Terms
from fedmerit.payouts.wording import BY_ROWS, terms_phrase
from fedmerit.runs.base import result_files
from fedmerit.runs.commands.verify import check_against_ledger
from fedmerit.runs.documents import PayoutComparison, Payouts
from fedmerit.runs.ledger.earlier import earlier_run
from fedmerit.runs.ledger.journal import line_for, locked, sha256
from fedmerit.runs.ledger.sealed import REPORT, SealedRun, finish_staged, open_sealed, reseal
from fedmerit.runs.study.build import make_study
from fedmerit.valuation.measures import AUMANN_SHAPLEY
from fedmerit.valuation.settings import ContributionSettings

_OPTIONS = (*Terms.model_fields, *READING_OPTIONS)
_MEASURES = ("shapley", AUMANN_SHAPLEY)
# The plain rules that `--compare` sets beside the chosen terms.
_PLAIN: dict[str, dict[str, Any]] = {
    "equal": {"split": ("base=100",)},
    "rows": {"split": ("rows=100",)},
    **{name: {"measure": name} for name in _MEASURES},
}
# The chosen terms, the claims under any terms, and why a rule's column cannot be had.
_Source = tuple[Terms, Callable[[Terms], Claims], dict[str, str]]


def pay(
    source: Any, out: Path | None, dry_run: bool, reset: bool, options: Mapping[str, Any]
) -> Payouts:
    given = _given(options)
    if _is_run(source):
        if out is not None:
            raise InputError(
                "A run's payouts go into its own folder. Remove --out; --dry-run writes nothing."
            )
        return _pay_run(Path(source), dry_run, reset, given)
    settled = settle(*_table_claims(source, given))
    if out is None or dry_run:
        return Payouts(settled)
    require_new_folder(out)
    content = json_bytes(settled)
    page = fill("fedmerit/payouts/payment_page.html", payment=settled["payment"])
    files = payment_files(settled, sha256(content))
    write_files(out, files | {"payouts.json": content, REPORT: page})
    return Payouts(settled, out)


def _pay_run(folder: Path, dry_run: bool, reset: bool, given: Mapping[str, Any]) -> Payouts:
    open_sealed(folder)  # So that no lock is left in a folder that is no run.
    with nullcontext() if dry_run else locked(folder):
        run = open_sealed(folder)
        check_against_ledger(run)
        terms, earlier = _next_terms(run, reset, given), _earlier(run, reset, given)
        payment = make_payment(run.results(), run.records, terms, earlier)
        if dry_run:
            return Payouts(payment.settled)
        finish_staged(run)
        last, day = run.payment, terms.payment_date if "payment_date" in given else None
        if last and is_repeat(payment.settled["payment"], last, day):
            warnings.warn("These are the terms of the last payment, so it stands.", stacklevel=2)
            return Payouts(last.settled, folder, run.digest)
        payment = payment.covering(run.stored_results())
        _, entry = line_for(run.digest, payment)
        stored = with_payment(run.stored_results(), payment)
        before = run.results().get("payment")
        files = result_files(stored, entry, Revised.of(before) if before else revised_in(run.plan))
        digest = reseal(run, payment, files)
    if run.manifest.approval:
        warnings.warn(
            "The sites have not agreed to this payment. `fedmerit deliver` puts it to them, and gives "
            "those that approve their new statements.",
            stacklevel=2,
        )
    return Payouts(payment.settled, folder, digest)


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name.replace("-", "_"): value for name, value in options.items() if value is not None}
    for name in sorted(given.keys() - set(_OPTIONS)):
        raise InputError(f"pay has no option {quoted(name)}. Choose from {listed(_OPTIONS, 30)}.")
    if given.get("reward") in MODELS:
        raise InputError(
            f"{given['reward']} trains models. Give it to `fedmerit run`, as --reward."
        )
    return {"reward": "proportional"} | given


def _is_run(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).is_dir()


def _table_claims(source: Any, given: Mapping[str, Any]) -> tuple[Claims, Terms]:
    if "measure" in given:
        raise InputError("A file has one column of contributions. Remove --measure.")
    if "since" in given:
        raise InputError("A file of contributions has no rows to compare. Remove --since.")
    study = make_study(given)
    terms = study.money_terms.dated()
    return file_claims(source, study.reading.dialect(None), terms), terms


def last_terms(run: SealedRun) -> Terms:
    """Those of the last payment or, if there was none, those that the run was started with."""
    if run.payment:
        return Terms(**dict(run.payment.terms))  # Without the keys that only a signature needs.
    names = Terms.model_fields.keys() - {"reward", "set", "measure"}
    agreed = {name: value for name, value in run.manifest.settings.items() if name in names}
    return Terms(reward="proportional", **agreed)


def _earlier(run: SealedRun, reset: bool, given: Mapping[str, Any]) -> Holdings | None:
    if "since" in given:
        return earlier_run(str(given["since"]))
    return None if reset else earlier_of(run.records)


def _next_terms(run: SealedRun, reset: bool, given: Mapping[str, Any]) -> Terms:
    # The money, costs, rules and measure are facts of the consortium. A scheme and its settings are not.
    last, reward = last_terms(run), given["reward"]
    kept: dict[str, Any] = {"cost": None if reward == "contract" else last.cost}
    kept |= {name: getattr(last, name) for name in ("currency", *NAMES)}
    if "budgets" not in given:
        kept["pool"] = last.pool_amount
    rules = {name: value for name in RULES if (value := getattr(last, name)) and not reset}
    if reward == "proportional":
        kept |= rules
    elif rules:
        warnings.warn(
            f"The last payment's {', '.join(map(flag, rules))} cannot apply under {reward}, so this "
            "one goes without.",
            stacklevel=2,
        )
    # The run already has its measures, whatever protection or kind of study they needed.
    study = make_study({**kept, **given, "measure": None})
    chosen = {"measure": given.get("measure", last.measure) or ()}
    study = study.with_options(measure=validated(ContributionSettings, chosen).measure)
    if len(study.contribution.measure) > 1:
        raise InputError("A payment follows one measure. Give one --measure.")
    return study.money_terms.dated()


def compare_payouts(source: Any, reset: bool, options: Mapping[str, Any]) -> PayoutComparison:
    given = _given(options)
    terms, claims_for, missing = (
        _of_run(Path(source), reset, given) if _is_run(source) else _of_table(source, given)
    )
    chosen = None if "chosen" in missing else settle(claims_for(terms), terms)
    pool = chosen["payment"]["pool"] if chosen else terms.pool_amount
    settled: dict[str, Any] = {**dict.fromkeys(_PLAIN), "chosen": chosen}
    for rule in (rule for rule in _PLAIN if rule not in missing):
        plain = Terms(reward="proportional", pool=pool, pay_anyway=terms.pay_anyway, **_PLAIN[rule])
        settled[rule] = settle(claims_for(plain), plain)
    notes, valued = list((chosen or settled["equal"])["payment"]["notes"]), settled[AUMANN_SHAPLEY]
    if valued and valued["payment"]["merit_by_rows"] and BY_ROWS not in notes:
        notes.append(f"Under {AUMANN_SHAPLEY}: {BY_ROWS}")
    return PayoutComparison(
        {
            "pool": pool,
            "currency": terms.currency,
            "sites": list(settled["equal"]["payouts"]),
            "payouts": {rule: own and own["payouts"] for rule, own in settled.items()},
            "chosen": terms_phrase(chosen["payment"]) if chosen else "nothing that can be paid",
            "missing": missing,
            "notes": notes,
        }
    )


def _of_run(folder: Path, reset: bool, given: Mapping[str, Any]) -> _Source:
    run = open_sealed(folder)
    check_against_ledger(run)
    results = run.results()
    terms = with_measure(_next_terms(run, reset, given), results)
    if terms.pool_cents is None and terms.reward != "flexible":
        raise InputError("--compare needs the amount to share. Give --pool; 100 shows percentages.")
    measured = results.get("contributions", {})
    unfit = {own: f"This run did not measure {own}." for own in _MEASURES if own not in measured}
    if results.get("valuation", {}).get("adds_up") is False:
        unfit[AUMANN_SHAPLEY] = (
            "The sites' own values do not add up, so nothing can be paid on them."
        )
    if earlier := _earlier(run, reset, given):
        unfit["shapley"] = "It cannot value only the rows that are new."
    if terms.measure in unfit and (terms.follows_merit or terms.measure not in measured):
        unfit["chosen"] = unfit[terms.measure]
    return terms, partial(_claims_under, results, run.records, earlier), unfit


def _claims_under(
    results: Data, records: Sequence[Record], earlier: Holdings | None, terms: Terms
) -> Claims:
    # The plain rules name no measure, and new rows are counted by this one.
    terms = with_measure(terms, results) if earlier else terms
    new_rows = value_new_rows(results, records, earlier, terms.measure) if earlier else None
    return claims_of(results, records, terms, new_rows)


def _of_table(source: Any, given: Mapping[str, Any]) -> _Source:
    claims, terms = _table_claims(source, given)
    missing = {} if claims.rows else {"rows": "The table has no column 'rows'."}
    unnamed = "A table does not say how its contributions were measured."
    return terms, lambda _: claims, missing | dict.fromkeys(_MEASURES, unnamed)
