"""Validation as an analysis: calibration, and training again without each site or on every row."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from fedmerit.analysis import Analysis, Session, Tensors
from fedmerit.core import limits
from fedmerit.core.errors import InputError
from fedmerit.data.treatment import Treatment
from fedmerit.federation.messages import COORDINATOR
from fedmerit.federation.query import Statistic
from fedmerit.models.family import Setup
from fedmerit.models.stored import model_vector, peer_prefix
from fedmerit.models.survival import POOLED_BASELINE, checked_time
from fedmerit.models.training.records import Design, Plan, Record, as_text, first_of
from fedmerit.validation import statistics
from fedmerit.validation.further import finished, train_again
from fedmerit.validation.queries import CalibrationBins, CalibrationSums, SiteValidation
from fedmerit.validation.records import Calibration, External, Figures, FurtherRound
from fedmerit.validation.results import add_validation, last_refit
from fedmerit.validation.settings import ValidationSettings
from fedmerit.validation.statistics import BIN_WIDTH, ESTIMATE, WIDTH, edges

_MOST_LEFT_OUT = 200


class ValidationAnalysis(Analysis):
    records = (Calibration, External, FurtherRound)
    queries = ("fedmerit.validation.queries",)
    sections: ClassVar = {30: "fedmerit/validation/validation.html"}

    def plan(self, setup: Setup, plan: Plan) -> Plan:
        most = min(_MOST_LEFT_OUT, limits.COALITION_BYTES // (4 * max(1, plan.parameters)))
        if setup.options.topic(ValidationSettings).leave_site_out and len(plan.sites) > most:
            raise InputError(
                f"--leave-site-out trains a model for each site, and takes up to {most:,} sites, not "
                f"{len(plan.sites):,}. Group the sites by region with --site-column, or leave it out."
            )
        return plan

    def after_baselines(self, run: Session) -> None:
        asked, loop = run.options.topic(ValidationSettings), run.loop
        finishes = run.family.finishes(run.options) and not run.is_trial

        def calibrate() -> None:
            if not first_of(loop.records, Calibration):
                loop.commit(_calibration(run))

        # Where the last fit comes next, the two share their exchanges.
        if asked.leave_site_out or run.other_models or not finishes:
            loop.attempt(calibrate)
        if asked.leave_site_out and not first_of(loop.records, External):
            _leave_sites_out(run)
        if finishes:
            for folder, tensors in run.other_models.items():
                run.other_models[folder] = finished(run, "with-all-sites", tensors, ())
            left_out = run.trainer.context.plan.left_out
            run.tensors = finished(run, "refit", run.tensors, left_out, calibrate)
        elif asked.refit:
            run.tensors = _refitted(run)

    def add_results(self, results: dict[str, Any], plan: Plan, records: Sequence[Record]) -> None:
        add_validation(results, plan, records)


VALIDATION = ValidationAnalysis()


def _calibration(run: Session) -> Calibration:
    federation, plan, tensors = run.federation, run.plan, run.tensors
    # A secure sum is over all sites.
    holders = plan.sites if federation.totals and not federation.has_validator else plan.chance
    present = [holder for holder in holders if holder not in federation.lost]
    if federation.budget and not federation.has_validator:
        absent = "it needs exact sums, which --epsilon forbids. A --validation file would allow it"
        return Calibration(absent=absent)
    refuses = any("score" in run.profiles[h].refuses for h in present if h in run.profiles)
    if refuses and not federation.has_validator:
        return Calibration(absent="the policy of a site does not allow `score` requests")
    if plan.graph is not None or run.trainer.context.training.algorithm_entry.personal:
        stored = {name.split(".")[1] for name in tensors if name.startswith("peer.")}
        prefixes = {site: peer_prefix(plan, site) for site in present}
        if any(prefix.split(".")[1] not in stored for prefix in prefixes.values()):
            return Calibration(absent="a site's own model is not stored")
        models = {site: model_vector(run.model, tensors, own) for site, own in prefixes.items()}
    else:
        models = dict.fromkeys(present, model_vector(run.model, tensors))
    while True:
        lost = set(federation.lost)
        record = _measure(run, models)
        # A secure sum goes on without a site by itself, and the sums must all be of the same rows.
        if federation.lost == lost:
            return record


def _measure(run: Session, models: Mapping[str, np.ndarray]) -> Calibration:
    """`models` gives each holder of held-out rows the model that is delivered to it."""
    federation, target = run.federation, run.stored.table.target
    treatment, time = Treatment.from_tensors(run.tensors), target.time and checked_time(target.time)
    common: dict[str, Any] = {"treatment": treatment} if treatment.tensors else {}
    if target.time is not None:
        # A mitigation changes a survival model's decisions, and not its risks.
        hazard = float(run.tensors[POOLED_BASELINE][target.time.grid.index(time)])
        common = {"baseline": hazard if hazard > 0 else None}

    def queries(kind: Callable[..., Statistic], **fields: Any) -> dict[str, Statistic]:
        # Holders of one model share one request, which is then built once.
        distinct = {id(model): model for model in models.values()}
        built = {key: kind(model=m, **common, **fields) for key, m in distinct.items()}
        return {h: built[id(model)] for h, model in models.items() if h not in federation.lost}

    def total(kind: Callable[..., Statistic], **fields: Any) -> np.ndarray:
        left_out = run.trainer.context.plan.left_out
        return federation.total(
            {h: q for h, q in queries(kind, **fields).items() if h not in left_out}
        )

    def sums_at(lines: np.ndarray) -> np.ndarray:
        return total(CalibrationSums, lines=lines, shape=(len(lines), 2, WIDTH))

    def pooled() -> Calibration:
        bins = total(CalibrationBins, shape=(len(edges(target)) + 1, BIN_WIDTH))
        return statistics.calibration(sums_at, bins, target)

    def by_site() -> dict[str, Figures]:
        if federation.totals or COORDINATOR in models:
            return {}
        found = _own_figures(run, queries(SiteValidation)).items()
        return {
            s: {name: own[name] for name in ("rows", *ESTIMATE)} for s, own in found if own["rows"]
        }

    record, sites = federation.together(pooled, by_site)
    return record.model_copy(update={"time": time, "sites": sites})


def _own_figures(run: Session, requests: Mapping[str, Statistic]) -> dict[str, Figures]:
    target, names = run.stored.table.target, SiteValidation.FIELDS
    return {
        site: statistics.in_label_units(names, np.where(is_defined > 0, values, np.nan), target)
        for site, (values, is_defined) in run.federation.sums(requests).items()
    }


def _leave_sites_out(run: Session) -> None:
    loop, plan, stored, models = run.loop, run.plan, run.stored, {}
    names = np.array(list(plan.sites), object)
    if stored.model.folds:
        # Cross-validation fits each coalition only fold by fold.
        stored = stored.model_copy(update={"model": stored.model.model_copy(update={"folds": 0})})
        loop.attempt(partial(run.use_every_row, stored))
    elif (stack := run.trainer.coalition_models(loop.state)) is not None:
        trained = zip(plan.trained_masks, stack.shared, strict=True)
        models = {names[mask.argmin()]: model for mask, model in trained if (~mask).sum() == 1}
    if rest := [site for site in names if site not in models]:
        # No one, everyone, and then a coalition without each of these sites.
        everyone = np.ones(len(names), bool)
        masks = np.array([~everyone, everyone, *(names != site for site in rest)])
        design = Design(players=tuple(names), coalitions=as_text(masks), estimators={}, draws={})
        rounds = train_again(run, "leave-site-out", stored, designs={"retraining": design})
        stack = rounds.trainer.coalition_models(rounds.own_state(loop.state))
        assert stack is not None
        models |= dict(zip(rest, stack.shared[1:], strict=True))
    loop.status("Scoring each site under the model trained without it.")
    asked = {s: SiteValidation(model=models[s], every_row=True, metric=plan.utility) for s in names}
    state = {n: a for n, a in loop.state.items() if not n.startswith("leave-site-out.")}
    loop.commit(External(sites=loop.attempt(partial(_own_figures, run, asked))), state)


def _refitted(run: Session) -> Tensors:
    if not last_refit(run.loop.records):
        run.loop.attempt(partial(run.use_every_row, run.stored))
    sites = {
        site: rows.model_copy(update={"rows_train": rows.rows_train + rows.rows_validation})
        for site, rows in run.plan.sites.items()
    }
    rounds = train_again(
        run, "refit", run.stored, sites=sites, left_out=run.trainer.context.plan.left_out
    )
    return rounds.trainer.tensors(rounds.own_state(run.loop.state))
