"""What horizontal and vertical runs share: reading the sites, resuming, training, and sealing.

The results that are sealed come from the ledger's records alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any, TypeVar

from fedmerit.analysis import Tensors
from fedmerit.core.errors import InputError, Notice, RunError, listed
from fedmerit.core.files import json_bytes
from fedmerit.data.agreeing.summaries import Profile
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import COORDINATOR
from fedmerit.models.flow import flow_of
from fedmerit.models.registry import family_of
from fedmerit.models.stored import MODEL, SCHEMA
from fedmerit.models.training.records import (
    Alone,
    Plan,
    Record,
    Round,
    RoundRecord,
    left_out_of,
    of_kind,
    own_rounds,
)
from fedmerit.models.training.trainer import Trainer, TrainingContext
from fedmerit.payouts.analysis import Payment, earlier_of, make_payment, payment_files, with_payment
from fedmerit.payouts.revising import Revised, revised_in
from fedmerit.payouts.terms import Terms
from fedmerit.runs import migrations
from fedmerit.runs.documents import Results
from fedmerit.runs.harmful.results import delivered_rounds
from fedmerit.runs.inputs import Inputs
from fedmerit.runs.ledger.journal import FolderJournal, Journal, sha256
from fedmerit.runs.ledger.manifest import (
    HASHES,
    MANIFEST,
    Manifest,
    make_manifest,
    own_hashes,
    require_same,
    require_same_hashes,
)
from fedmerit.runs.ledger.sealed import REPORT, RESULTS, ModelFiles, Usage, open_sealed
from fedmerit.runs.loop import ProgressListener, RoundLoop, run_side_by_side
from fedmerit.runs.migrations import FORMAT
from fedmerit.runs.performance import pooled_results, site_performance
from fedmerit.runs.registry import ANALYSES, analyses
from fedmerit.validation.results import last_refit
from fedmerit.valuation.flags import attendance
from fedmerit.valuation.measuring import Measuring
from fedmerit.valuation.values import margin

Kind = TypeVar("Kind", bound=Trainer)


def compute_results(records: Sequence[Record]) -> dict[str, Any]:
    """The content of `results.json`. A part that does not apply is absent, and an undefined number is null.

    `low` and `high` always bound a 95% confidence interval.

    - `format`, `task`, `label`, `classes`, `columns`, `labels`, `settings`, `added_analyses`: what was
      run.
    - `utility`, `validation`: the score's name, and whose rows gave it.
    - `model`, `chance`: `utility`, `loss`, and `accuracy` and `auroc`, or `r2`, or `concordance`, for the
      model and for guessing. `model` also has its `name` and any `threshold`.
    - `model_choice`: the model `chosen` by `auto`, the `reason`, each one's `scores` over the inner
      `splits`, and why any was `ruled_out`.
    - `sites`: by site, `rows_train`, `rows_validation`, `utility`, `utility_alone`, `gain_margin` (the
      95% half-width of their difference) and `rounds_attended`.
    - `performance`, `pooled`: `worst_site`, `worst`, `best`, `spread`, `gains` and `gap_to_pooled`; in
      simulation, the scores of pooled training.
    - `coefficients`: by term, `estimate`, `se`, `low`, `high` and `p`, in the column's own units.
      `coefficients.csv` adds the `status`, and a ratio such as `odds_ratio`, `odds_ratio_low` and
      `odds_ratio_high`.
    - `fit`: `family`, `ratio` (what exp(estimate) is), `rows`, `people`, `penalty`, `freedom`,
      `dispersion`, `errors`, `imputation`, `references`, `folds`, `unscored` (columns that the folds
      lack), `firth`, `ridge`, and in `terms` each one's `column`, `level`, `outcome` and `status`.
    - `tests`, `splines`, `random_effects`, `subgroups`, `competing`: joint Wald tests; each spline's
      `knots` and curve; the `sd` between sites and each one's intercept; the fits of `--by` and of
      competing events.
    - `flow`, `baseline`, `missing`: by site, the rows `read`, left out and `used`; the baseline
      characteristics; the `handling` of missing values, and each site's rows that have one, with
      `at_most` for counts that may have been raised.
    - `trees`, `importance`: the trees kept of those `grown`, why it `stopped`, `depth`, `min_leaf`,
      `rows_fitted` and `rows_stopping`; by column, its `share` of the gain and its `splits`.
    - `left_out`: the harmful `sites`, the delivered model's `lead` and `margin`, and `with_all_sites`.
    - `measure`, `contributions`: the first measure; by measure and site, `value`, `low`, `high`, `share`,
      `share_low` and `share_high`. `contributions.csv` has the same columns.
    - `valuation`: the total `gain` with `gain_low` and `gain_high`, the model's `folds`, `penalty`,
      `inputs` and `random_features`, whether it is `measurable`, and whether it `adds_up`; in `sites`,
      the rows `counted`, `copies`, `near_copies`, `design_effect`, those `shared`, the `measured` value,
      `relative`, `worth`, `standing`, `calibration_slope` and `typical_slope`; in `outlook`, the gain
      from `doubling` each site, and the best `kinds` of rows.
    - `estimators`, `ties`, `agreement`, `owners`: each measure's `name`, `evaluations` and
      `interval_covers`; the sites that cannot be told apart; each measure's rank correlation with the
      paid one; each owner's `sites`, `value` and `share`.
    - `history`, `normalised`: every round's scores and values; their sums, normalised across sites.
    - `payouts`, `payment`: each site's amount, as text; the terms, `pool`, `paid`, `unspent`,
      `merit_by_rows`, `notes`, `properties`, `since`, and in `sites` each one's `amount`, `low`, `high`,
      `parts`, `row_share`, `share`, `share_range`, `presence` and any `limit`. `payouts.csv` has `site`,
      `payout`, `low`, `high`, `contribution`, `share`, `cost`, `status`, parts such as `part_base`, and
      `currency`.
    - `model_rewards`: the scheme, its Pearson `fairness`, and each site's scores and standing. `sites`
      then has `utility_shared`.
    - `fairness`: by sensitive column or intersection, `statistical_parity`, `equal_opportunity`,
      `equalized_odds`, `predictive_parity`, `disparate_impact`, their `intervals`, `groups` and `sites`;
      where they apply, `rounding`, `outcomes`, `errors`, `contributions` and `stages`.
    - `audit`: `favourable`, `tolerance`, the sensitive `inputs`, each site's `consistency`, `notes`, and
      what was `rounded`, `rounded_by_site` or `comparisons_withheld`.
    - `mitigation`: `method`, `criterion`, `verdict`, `met` (of the estimate alone), `halved`, `before`,
      `after` and `tried`. `model`, `sites` and `fairness` then describe the mitigated model.
    - `vertical`: `protocol`, `label_holder`, `people`, and each party's `rows`, `shared` and `columns`.
    - `privacy`, `protection`: each site's `epsilon`, `delta` and `noise`; what was used, a secure sum's
      `threshold`, which files are `neighbours`, and what is `not_covered`.
    - `graph`, `collaborators`, `roc`, `peers`, `advice`: by site, among peers or with `--advice`, which
      gives `helpers` and `items`.
    - `attested`: the real sites that signed that their rows are real and their own.
    - `flags`, `warnings`: findings on sites (`site`, `kind`, `detail`), and on the data (also `column`,
      `caution` and `stops`). A warning's `kind` is a stable name, such as `merged-inputs`,
      `merged-classes`, `extreme-values`, `coarser-coalitions`, `unvalued-inputs`, `misreported-value`,
      `two-halves`, `validation-differs`, `harmful-kept`, `no-calibration`, `lone-total`, `cut-residuals`
      or `before-noise`.
    """
    first_plan, alone = of_kind(records, Plan)[0], of_kind(records, Alone)[0]
    measured, (start, *rounds) = own_rounds(records)[1:], delivered_rounds(records)
    plan = first_plan.without(rounds[-1].lost)
    # Labels that the model is better without are no judge of it either.
    judges = plan.without(left_out_of(records))
    curve = [judges.pooled(record.model) for record in (start, *rounds)]
    chance, attended = judges.pooled(judges.chance), attendance(plan, measured)
    results: dict[str, Any] = {
        "format": FORMAT,
        "task": plan.task,
        "label": plan.label,
        "classes": list(plan.classes),
        "columns": list(plan.columns),
        "utility": plan.utility,
        "model": curve[-1],
        "chance": chance,
        "validation": "coordinator" if COORDINATOR in plan.chance else "sites",
        "sites": {
            site: {
                **rows.model_dump(),
                "utility": plan.site_utility(rounds[-1].model, site),
                "utility_alone": alone.utilities.get(site),
                "gain_margin": _gain_margin(plan, alone, site),
                "rounds_attended": attended[site],
            }
            for site, rows in plan.sites.items()
        },
        "flags": [],
        "warnings": [notice.model_dump() for notice in plan.notices],
        "settings": {**plan.settings, "epochs": plan.epochs, "measure": list(plan.measures)},
        "history": {
            "model": {metric: [point[metric] for point in curve] for metric in curve[0]},
            "sites": {
                site: [plan.site_utility(record.model, site) for record in (start, *rounds)]
                for site in plan.scorers
                if site != COORDINATOR
            },
        },
    }
    if plan.labels:
        results["labels"] = plan.labels
    if plan.attested:
        results["attested"] = list(plan.attested)
    if plan.choice is not None:
        results["model_choice"] = plan.choice.model_dump()
    if plan.vertical is not None:
        results |= {"validation": "label holder", "vertical": plan.vertical.model_dump(mode="json")}
    if any(plan.incomplete.values()):
        usual = family_of(results).missing_inputs
        handling = "complete-cases" if plan.settings["complete_cases"] else usual
        results["missing"] = {"handling": handling, "sites": plan.incomplete}
        if raised := [
            s for s, count in plan.incomplete.items() if count == plan.smallest_count > 1
        ]:
            results["missing"]["at_most"] = raised
    if judged := rounds[-1].summary:
        delivered = (last_refit(records) or rounds[-1]).summary or judged
        family_of(results).add_results(results, delivered, judged, len(measured))
    if plan.excluded:
        lost = dict.fromkeys((last_refit(records) or rounds[-1]).lost, "which left the study")
        results["flow"] = flow_of(plan, lost | dict.fromkeys(left_out_of(records), "as harmful"))
    if added := [name for name in ANALYSES if name not in ANALYSES.built_in]:
        results["added_analyses"] = added
    for analysis in analyses():
        analysis.add_results(results, first_plan, records)
    if alone.pooled:
        results["pooled"] = pooled_results(alone.pooled, judges.scorers)
    results["performance"] = site_performance(results)
    return results


def _gain_margin(plan: Plan, alone: Alone, site: str) -> float | None:
    """The half-width of the interval of a site's gain from joining."""
    if site not in alone.gain_errors:
        return None
    return float(margin(alone.gain_errors[site], plan.groups[plan.scorer_of(site)] - 1))


class Run(ABC):
    def __init__(self, inputs: Inputs, federation: Federation, progress: ProgressListener) -> None:
        self._inputs, self._study = inputs, inputs.study
        self.federation, self._progress = federation, progress
        self.profiles: Mapping[str, Profile] = {}
        self._schema_file = b""
        self.model_files: ModelFiles | None = None

    def describe(self, stored: Manifest | None, has_begun: bool = True) -> None:
        self.profiles = self._read_profiles()
        # A data officer may run a study on their own file, to see what would leave.
        may_be_alone = self._study.engine.keep_replies and not self._study.vertical.enabled
        if len(self.federation.sites) < 2 and not may_be_alone:
            raise InputError(
                f"There is only one site, {listed(self.federation.sites)}, and a federation needs "
                "at least two. Give one file for each site, or split one file with --site-column. "
                "To see what would leave this one, add --keep-replies DIR."
            )
        if stored is None or self._inputs.out is None:
            return
        declined = (self._inputs.approval or {}).get("out", ())
        # Until it has begun, a run may still need an answer to what stopped it.
        open_options = ("accept",) if has_begun else ("accept", "positive")
        require_same(stored, self._manifest(), {*self.federation.lost, *declined}, open_options)
        if self.federation.budget:
            current = own_hashes(self._study, self._inputs.files)
            require_same_hashes(stored, self._inputs.out, current)

    @abstractmethod
    def start(self, open_journal: Callable[[], Journal]) -> Results: ...

    def resume(self, journal: FolderJournal, stored: Manifest) -> Results:
        """Go on with the stored schema and plan."""
        plan, rounds = of_kind(journal.records, Plan)[0], of_kind(journal.records, RoundRecord)
        self.federation.go_on_without({site for record in rounds for site in record.lost})
        loop = self._loop(plan, journal)
        loop.attempt(partial(self.describe, stored))
        if journal.is_sealed:
            journal.tidy()
            return Results(open_sealed(journal.folder).results(), journal.folder, journal.head)
        path = journal.folder / SCHEMA
        if not path.exists() or sha256(path.read_bytes()) != plan.schema_sha256:
            raise RunError(f"Cannot resume: {SCHEMA} was changed. Restore it, or use a new --out.")
        self._schema_file = path.read_bytes()
        return self._continue(loop, self._schema_file)

    @abstractmethod
    def _read_profiles(self) -> dict[str, Profile]: ...

    @abstractmethod
    def _continue(self, loop: RoundLoop, schema_file: bytes) -> Results: ...

    def _begin(self, plan: Plan, schema_file: bytes, journal: Journal) -> RoundLoop:
        self._schema_file, inputs = schema_file, self._inputs
        manifest = self._manifest().model_copy(update={"approval": inputs.approval})
        files = {MANIFEST: json_bytes(manifest.model_dump()), SCHEMA: schema_file}
        if self.federation.budget and inputs.out and inputs.files:
            files[HASHES] = json_bytes(own_hashes(self._study, inputs.files))
        journal.begin(files)
        plan = plan.model_copy(update={"choice": inputs.choice})
        journal.commit(plan)
        return self._loop(plan, journal)

    def _loop(self, plan: Plan, journal: Journal) -> RoundLoop:
        goes_on = self._study.engine.absent == "continue"
        return RoundLoop(self.federation, plan, journal, self._progress, goes_on)

    def _context(self, plan: Plan, repeat: int = 0) -> TrainingContext:
        study = self._study
        return TrainingContext(
            self.federation, plan, study.training, study, study.method_settings, Measuring, repeat
        )

    def _train(
        self, loop: RoundLoop, trainer_of: Callable[[TrainingContext], Kind], at_once: int = 1
    ) -> Kind:
        """The run's own seed comes last, so that the final state holds the model that is saved."""
        training = self._study.training
        self._progress.planned(loop.plan)
        waiting: list[Callable[[RoundLoop], object]] = []
        for repeat in reversed(range(training.repeats)):
            trainer = trainer_of(self._context(loop.plan, repeat))
            title = f"Repeat {training.repeats - repeat}" if training.repeats > 1 else "Rounds"
            run = methodcaller(
                "run", trainer, title, training.participation, training.seed_of(repeat)
            )
            past = list(filter(trainer.owns, of_kind(loop.records, Round)))
            if not trainer.is_done(loop.state, past):
                waiting.append(run)
            if waiting and (len(waiting) == at_once or not repeat):
                run_side_by_side(loop, waiting)
                waiting = []
        return trainer

    def _seal(
        self, journal: Journal, tensors: Tensors, others: Mapping[str, Tensors] | None = None
    ) -> Results:
        terms = self._study.money_terms if self._study.rewards.pays else None
        usage = Usage.of(self._manifest(), of_kind(journal.records, Plan)[0].sites)
        self.model_files = ModelFiles(self._schema_file, tensors, usage)
        files = {MODEL: self.model_files.model_file()}
        for folder, own in (others or {}).items():
            files[f"{folder}/{MODEL}"] = replace(self.model_files, tensors=own).model_file()
            files[f"{folder}/{SCHEMA}"] = self._schema_file
        return close_run(journal, files, terms)

    def _manifest(self) -> Manifest:
        inputs = self._inputs
        own = {} if inputs.validation is None else {COORDINATOR: inputs.validation}
        return make_manifest(self._study, self.profiles, inputs.files | own, inputs.out)


def close_run(
    journal: Journal, model_files: Mapping[str, bytes], terms: Terms | None = None
) -> Results:
    results, payments = compute_results(journal.records), of_kind(journal.records, Payment)
    if isinstance(journal, FolderJournal):
        results = migrations.finished(results, journal.folder)
    payment = payments[-1] if payments else None
    if payment and payment.covers_other_than(results):
        # It was stopped just before its seal, and this machine rounds the results differently.
        payment = None
    if terms is not None and payment is None:
        try:
            payment = make_payment(
                results, journal.records, terms.dated(), earlier_of(journal.records)
            )
            payment = payment.covering(results)
            journal.commit(payment)
        except InputError as error:
            # Some terms can be judged only now, and must not cost the run.
            detail = (
                f"The run itself paid nothing, and left the pool unspent. {error} Pay on other terms, "
                "which needs no further training (`fedmerit pay`)."
            )
            results["warnings"].insert(0, Notice(kind="unpaid", detail=detail).model_dump())
    results = with_payment(results, payment)
    if not isinstance(journal, FolderJournal):
        return Results(results)
    parts = family_of(results), *analyses()
    tables = {name: content for part in parts for name, content in part.files(results).items()}
    # A payment is the last entry before the seal.
    revised = revised_in(of_kind(journal.records, Plan)[0])
    journal.finish({**model_files, **tables, **result_files(results, journal.head, revised)})
    return Results(migrations.results(results), journal.folder, journal.head)


def result_files(
    stored: Mapping[str, Any], reference: str, revised: Revised | None
) -> dict[str, bytes]:
    """The files that a payment changes."""
    from fedmerit.runs.report.page import render

    results = migrations.for_pages(migrations.results(stored))
    paid = payment_files(results, reference, revised) if "payment" in results else {}
    return {**paid, REPORT: render(results), RESULTS: json_bytes(stored)}
