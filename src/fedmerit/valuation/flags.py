"""What a finished run's figures say against trusting its values: flags on sites, cautions on the run.

Flags are set to be rare among honest sites. A cheat who knows the tests can pass them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean, median

import numpy as np

from fedmerit.core.errors import Notice, listed, quoted
from fedmerit.core.text import Data
from fedmerit.federation.messages import COORDINATOR
from fedmerit.models.training.records import Alone, Plan, Round, Signals
from fedmerit.valuation.measures import MEASURES
from fedmerit.valuation.observed import SKETCH_WIDTH
from fedmerit.valuation.values import Valuation

# The site, the kind of finding, and its evidence.
Flag = tuple[str, str, str]
_MARGINS = 1.6  # Of a 95% interval: a little over three standard errors.
_LEAST_HARM, _LEAST_SHORTFALL = 0.0005, 0.06
_FEWEST_ROUNDS, FEWEST_PARAMETERS = 5, 100
_AIMLESS = 2.0  # The mean squared cosine, in units of what unrelated directions give.
_MOST_RANKED = 60
_NEAR_PERFECT, _VAGUE_ERROR = 0.98, 0.1
_FEWEST_CASES, _FEWEST_ROWS = 5, 25
_NOTABLE_LOSS = 0.1  # Of all positive values.


@dataclass(frozen=True)
class Evidence:
    """What a measure that values the rows themselves knows of the sites.

    Attributes:
        sound_labels: The sites whose labels it compared, and found like the others'. None if it could not.
        earning: The sites whose rows it cannot call nearly worthless.
        overlapping: The pairs of sites that it found to share rows.
        unchecked: What it could not look for.
    """

    flags: Sequence[Flag] = ()
    sound_labels: Collection[str] | None = None
    earning: Collection[str] = ()
    overlapping: Collection[frozenset[str]] = ()
    unchecked: Sequence[str] = ()


def attendance(plan: Plan, rounds: Sequence[Round]) -> dict[str, int]:
    counts = Counter(site for record in rounds for site in record.attended)
    return {site: counts[site] for site in plan.sites}


def duplicates(plan: Plan, pair: Sequence[str], detail: str) -> list[Flag]:
    """A flag for each of the pair, unless they have one owner. The detail names them at `{pair}`."""
    detail = detail.format(pair=" and ".join(map(quoted, pair)))
    owners = {plan.owners.get(site, site) for site in pair}
    return [(site, "near-duplicate", detail) for site in pair if len(owners) > 1]


def clear_harms(
    plan: Plan, loo: Valuation | None, evidence: Evidence
) -> dict[str, tuple[float, float]]:
    """How much higher the model scores without each harmful site, and the margin of that."""
    if loo is None or loo.uncertainty is None:
        return {}
    return {
        site: (harm, margin)
        for site, harm, margin in zip(
            plan.sites, -loo.values, loo.uncertainty.margins(), strict=True
        )
        # One retraining can come out better by luck, above all with a heavy-tailed label.
        if harm > max(_LEAST_HARM, _MARGINS * margin) and site not in evidence.earning
    }


def free_riders(plan: Plan, rounds: Sequence[Round]) -> Iterator[Flag]:
    idle = Counter(site for r in rounds for site in r.unchanged if site not in plan.small_sites)
    signals: dict[str, list[Signals]] = defaultdict(list)
    for record in rounds:
        for site in record.signals.keys() - set(record.unchanged):
            signals[site].append(record.signals[site])
    signals = {site: seen for site, seen in signals.items() if len(seen) >= _FEWEST_ROUNDS}
    novelty = {site: median(signal.novelty for signal in seen) for site, seen in signals.items()}
    liveliest, width = max(novelty.values(), default=0), min(plan.parameters, SKETCH_WIDTH)
    did = "returned the model unchanged"
    if plan.vertical:
        did = "sent the same embedding for everyone"
    for site, attended in attendance(plan, rounds).items():
        if idle[site] > attended / 2:
            yield site, "free-rider", f"It {did} in {idle[site]} of its {attended} rounds."
        # Honest full-batch updates also settle, but then everyone's do.
        elif site in signals and novelty[site] < min(0.002, liveliest / 100):
            detail = (
                f"It replays updates: a typical one differs from an earlier one by {novelty[site]:.2%}, "
                f"against up to {liveliest:.0%} at other sites."
            )
            yield site, "free-rider", detail
        elif site in signals and width >= FEWEST_PARAMETERS:
            others = width * fmean(signal.with_others**2 for signal in signals[site])
            own = width * fmean(signal.with_own_last**2 for signal in signals[site][1:])
            if max(others, own) < _AIMLESS:
                detail = (
                    f"Its updates look random: they line up with the other sites' {others:.1f} times as "
                    f"much as noise would, and with its own earlier ones {own:.1f} times."
                )
                yield site, "free-rider", detail


@dataclass(frozen=True)
class Review:
    """Of the saved model's `rounds`, from round 1. The first of the `valuations` is paid on."""

    plan: Plan
    rounds: Sequence[Round]
    alone: Alone
    valuations: Mapping[str, Valuation]
    evidence: Evidence

    def flags(self) -> list[dict[str, str]]:
        found = [
            *self._absent(),
            *free_riders(self.plan, self.rounds),
            *self._harmful(),
            *self._noisy_labels(),
            *self.evidence.flags,
            *self._near_duplicates(),
            *self._deciding_rows(),
        ]
        return [{"site": site, "kind": kind, "detail": detail} for site, kind, detail in found]

    def cautions(self, results: Data) -> Iterator[Notice]:
        plan, model = self.plan, results["model"]
        name, paid = next(iter(self.valuations.items()), ("", None))
        ranking = model.get("auroc", model.get("concordance", 1))
        if model["utility"] <= results["chance"]["utility"] or ranking < 0.55:
            yield Notice(
                kind="no-signal",
                detail="The model is little or no better than chance, so the contributions are mostly "
                "noise. Check the label and the columns, or train for more rounds.",
            )
        if paid and np.isnan(paid.shares).all():
            detail = f"No site has a positive {name} value, so there are no shares."
            if paid.is_noise:
                detail = (
                    "Merit cannot be measured: all the rows together improve predictions by no more than "
                    "noise would. So there are no shares. Add rows or more informative columns."
                )
            yield Notice(kind="no-shares", detail=detail)
        if plan.vertical is not None:
            yield from self._party_doubts(plan.vertical.label_holder)
        elif vague := [site for site in plan.scorers if self._is_vague(site)]:
            yield Notice(
                kind="vague-score",
                detail=f"The scores at {listed(vague)} are uncertain by 0.2 or more: too few rows of one "
                "class are held out there. Do not read much into them, or into who is served worst.",
            )
        if paid and not paid.is_noise:
            yield from self._negative_values(paid.values)
        if paid and MEASURES[name].per_round:
            yield from self._luck_of_the_draw(np.nan_to_num(paid.history).clip(0).sum(axis=1))

    def omissions(self) -> Iterator[Notice]:
        if late := listed(site for site in self.alone.lost if site not in self.rounds[-1].lost):
            detail = (
                f"{late} left after the last round, so a score alone or a model may be missing."
            )
            yield Notice(kind="left-late", detail=detail)
        if self.valuations and (checks := "; ".join(self._unchecked())):
            detail = f"This run did not check for: {checks}."
            yield Notice(kind="unchecked", detail=detail, caution=False)

    def _unchecked(self) -> Iterator[str]:
        """What this run could not look for, so that silence is not taken for a clean bill."""
        loo = self.valuations.get("loo")
        if self.plan.vertical is not None:
            yield from ("wrong labels", "columns that leak the label at other parties")
            if loo is None:
                yield "harmful parties (by loo)"
            return
        if loo is None or loo.uncertainty is None:
            yield "harmful sites (by loo, on one shared model)"
        if sum(bool(record.signals) for record in self.rounds) < _FEWEST_ROUNDS:
            yield "random or replayed updates"
        elif self.plan.parameters < FEWEST_PARAMETERS:
            yield "random updates (the model is too small)"
        if not self._scores_show_noise and self.evidence.sound_labels is None:
            yield "wrong labels"
        yield from self.evidence.unchecked

    @property
    def _scores_show_noise(self) -> bool:
        """A loss and an accuracy also move with a site's label rate."""
        is_fit = self.plan.utility not in ("loss", "accuracy") and not self.plan.noises
        return is_fit and len(self.rounds[-1].score_errors) > 1

    def _absent(self) -> Iterator[Flag]:
        for site, attended in attendance(self.plan, self.rounds).items():
            if site in self.rounds[-1].lost:
                detail = (
                    f"It stopped answering, and trained in {attended} of {len(self.rounds)} rounds. Its "
                    "value covers only those, and its validation rows count in no score."
                )
                yield site, "absent", detail
            elif not attended:
                detail = "It trained in no round of the saved model, so its value says little about its data."
                yield site, "absent", detail

    def _harmful(self) -> Iterator[Flag]:
        plan, harms = self.plan, clear_harms(self.plan, self.valuations.get("loo"), self.evidence)
        typical_rows = fmean(rows.rows_train for rows in plan.sites.values())
        for site, (harm, margin) in harms.items():
            detail = f"The model scores {harm:.4f} (± {margin:.4f}) higher when trained without it."
            if site in plan.owners:
                detail += " This is its part, by rows, of its owner's figure."
            if plan.epochs and plan.sites[site].rows_train < typical_rows / 2:
                detail += (
                    " A small site can do this just by slowing the average: try more --rounds."
                )
            yield site, "harmful", detail

    def _noisy_labels(self) -> Iterator[Flag]:
        """No model predicts its labels: not the shared one, and not its own."""
        plan, last, errors = self.plan, self.rounds[-1], self.rounds[-1].score_errors
        if COORDINATOR in errors or not self._scores_show_noise:
            return
        scores = {site: plan.sign * last.model[site][plan.utility] for site in errors}
        for site, score in scores.items():
            others = sorted((other for other in scores if other != site), key=scores.__getitem__)
            typical = others[(len(others) - 1) // 2]
            shortfall = scores[typical] - max(score, self.alone.utilities.get(site, score))
            least = max(_LEAST_SHORTFALL, 3.3 * math.hypot(errors[site], errors[typical]))
            # A low score alone can come from a few wild labels, or from people harder to tell apart.
            if shortfall > least and site not in (self.evidence.sound_labels or ()):
                detail = (
                    f"The model of all sites scores {score:.3f} on its rows, against {scores[typical]:.3f} "
                    "at a typical other site, and its own model does not make up for that. Its labels may be "
                    "wrong, or its columns less informative."
                )
                yield site, "label-noise", detail

    def _near_duplicates(self) -> Iterator[Flag]:
        for twins in self.plan.twins:
            if frozenset(twins.sites) not in self.evidence.overlapping:
                detail = (
                    f"The {twins.statistics} means and shares of {{pair}} differ by {twins.closeness:.0%} of "
                    "what separate samples would. They probably share rows; --owner values them as one."
                )
                yield from duplicates(self.plan, twins.sites, detail)
        for one, other, correlation in self.rounds[-1].alike:
            detail = (
                f"The columns of {{pair}} alone predict nearly alike (correlation {correlation:.3f}). "
                "A copy earns a share of its own."
            )
            yield from duplicates(self.plan, (one, other), detail)

    def _deciding_rows(self) -> Iterator[Flag]:
        """A clear lead that turns into a deficit once one site's validation rows are set aside."""
        sites, scorers = list(self.plan.sites), self.plan.scorers
        name, paid = next(iter(self.valuations.items()), ("", None))
        if not paid or not MEASURES[name].game or not paid.uncertainty or paid.by_scorer is None:
            return
        if len(scorers) < 2 or len(sites) > _MOST_RANKED:
            return
        leads = paid.values[:, None] - paid.values
        clear = leads > 1e-9 + _MARGINS * paid.uncertainty.lead_margins(len(sites))
        for (scorer, weight), own in zip(scorers.items(), paid.by_scorer.T, strict=True):
            rest = (paid.values - weight * own) / (1 - weight)
            turned = np.where(clear, rest - rest[:, None], 0)
            ahead, behind = np.unravel_index(turned.argmax(), turned.shape)
            if turned[ahead, behind] > 0:
                detail = (
                    f"With its validation rows {quoted(sites[ahead])} leads {quoted(sites[behind])} by "
                    f"{leads[ahead, behind]:.4f}; without them it trails by {turned[ahead, behind]:.4f}."
                )
                yield scorer, "decides-ranking", detail

    def _is_vague(self, site: str) -> bool:
        plan, is_rank = self.plan, self.plan.utility in ("auroc", "concordance")
        if not is_rank or plan.noises or site not in plan.sites or site not in plan.groups:
            return False
        # A few cases that happen to rank well have a small error, and none if they rank perfectly. There
        # are no more groups than cases, unless it is a high --min-count that limits them.
        rows = plan.sites[site].rows_validation
        most = min(_FEWEST_CASES, rows // plan.settings.get("min_count", 1))
        is_scant = plan.groups[site] < most or rows < _FEWEST_ROWS
        return is_scant or self.rounds[-1].score_errors.get(site, 0) > _VAGUE_ERROR

    def _party_doubts(self, holder: str) -> Iterator[Notice]:
        for party, score in self.alone.utilities.items():
            if score >= _NEAR_PERFECT:
                detail = (
                    f"The columns of {quoted(party)} alone score {score:.3f}, so one may leak the label. If "
                    "it is not known when predicting, give it to --drop and run again before paying."
                )
                yield Notice(kind="leak", site=party, detail=detail)
        if self.plan.measures:
            yield Notice(
                kind="labels-unpaid",
                detail=f"Credit is for columns alone. The labels come from {quoted(holder)}, and no party "
                "could train without them: agree separately what they are worth.",
            )

    def _negative_values(self, values: np.ndarray) -> Iterator[Notice]:
        added = values.clip(0).sum()
        below = listed(compress(self.plan.sites, values < -_NOTABLE_LOSS * added))
        if below and added > 0:
            yield Notice(
                kind="negative-value",
                detail=f"On this measure {below} set the model back, by up to {-values.min():.4g} against "
                f"{added:.4g} added by the rest. A share of zero does not show that.",
            )

    def _luck_of_the_draw(self, gains: np.ndarray) -> Iterator[Notice]:
        drawn, sites = len(self.rounds[0].attended), len(self.plan.sites)
        if drawn + len(self.rounds[0].lost) < sites and gains[0] > 0.2 * gains.sum():
            yield Notice(
                kind="luck-of-the-draw",
                detail=f"Round 1 earned {gains[0] / gains.sum():.0%} of all credit, and only {drawn:,} of "
                f"{sites:,} sites were drawn for it. So the shares largely reflect the draw: train "
                "every site in every round before paying.",
            )
