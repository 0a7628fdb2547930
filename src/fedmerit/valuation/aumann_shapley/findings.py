"""What the valued rows say about the sites and the run: flags, and cautions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
from scipy.special import chdtr, ndtri

from fedmerit.core.errors import Notice, listed, quoted
from fedmerit.core.text import Data
from fedmerit.data.copies.exact import NOTABLE_COPIES
from fedmerit.models.training.records import Plan
from fedmerit.valuation.aumann_shapley.merit import Merit
from fedmerit.valuation.aumann_shapley.records import RowValues
from fedmerit.valuation.flags import Evidence, Flag, duplicates
from fedmerit.valuation.measures import AUMANN_SHAPLEY

# The chance that a run of like sites flags any, and the least difference in slope that matters.
_LEVEL, _LEAST_DIFFERENCE = 0.005, 0.2
# The least part of the model's gain in log loss that the values must account for.
_LEAST_COVERED, _NOTABLE_GAIN = 0.4, 0.02
# Rows fit too well at this multiple of what they may earn, and earn little at this worth.
_TOO_WELL, _LITTLE, _CLEAR = 1.4, 0.3, 3.5
# The sums of real sites scatter somewhat more than chance. A trimmed mean has fewer degrees of freedom.
_MOST_SCATTER, _LEAST_SCATTER, _EFFICIENCY = 2.0, 0.4, 0.7
# A squared distance of 0.1 is what a third of a standard deviation in one column gives.
_NOTABLE_DISTANCE = 0.1


@dataclass(frozen=True)
class Findings:
    plan: Plan
    record: RowValues
    merit: Merit
    is_measurable: bool

    def evidence(self) -> Evidence:
        unchecked = (
            ["rows that two sites share"] if self.plan.settings.get("secure_aggregation") else []
        )
        if self.record.is_noised:
            unchecked = ["rows that two sites share", "near-copies", "invented rows"]
        compared = self.typical_slopes.keys()
        return Evidence(
            flags=[*self._of_labels(), *self._of_copies(), *self._of_scatter()],
            sound_labels=compared - self._differing(0.1).keys() if compared else None,
            earning=set(compress(self.record.sites, self.merit.paid >= 0.5))
            - {*self.fitting_too_well},
            overlapping={frozenset(overlap.sites) for overlap in self.record.overlaps},
            unchecked=unchecked,
        )

    @cached_property
    def earning_little(self) -> list[str]:
        is_little = self.is_measurable & (self.merit.worth.paid <= _LITTLE)
        return list(compress(self.record.sites, is_little[self.merit.players]))

    @cached_property
    def fitting_too_well(self) -> list[str]:
        worth = self.merit.worth
        is_sharper = ~(worth.slopes < 1 + _LEAST_DIFFERENCE / 2) & ~worth.is_needed
        beyond = np.maximum(_TOO_WELL * worth.caps, worth.caps + _CLEAR * worth.errors)
        is_found = self.is_measurable & is_sharper & (worth.relative > beyond)
        return list(compress(self.record.sites, is_found[self.merit.players]))

    @cached_property
    def doubted(self) -> set[str]:
        """Those whose labels are clearly unlike the others'."""
        return {*self.earning_little, *(site for site, _, _ in self._of_labels())}

    @cached_property
    def typical_slopes(self) -> dict[str, tuple[float, float]]:
        return typical_slopes(self.record)

    def _is_needed(self, site: str) -> bool:
        """For rows of a kind of their own, which may well follow another rule."""
        player = self.merit.players[self.merit.places[site]]
        return bool(self.merit.worth.standings[player] == "needed")

    def _differing(self, level: float) -> dict[str, float]:
        """The sites whose labels follow the shared model clearly less than others do, with their slope."""
        least, found = -ndtri(level / max(1, len(self.typical_slopes))), {}
        for site, (usual, error) in self.typical_slopes.items():
            own, own_error = self.record.sites[site].slope or (usual, 0)
            noise = least * math.hypot(error, own_error)
            if usual - own > max(_LEAST_DIFFERENCE * abs(usual), noise) and not self._is_needed(
                site
            ):
                found[site] = own
        return found

    def _of_labels(self) -> Iterator[Flag]:
        for site, own in sorted(self._differing(_LEVEL).items()):
            detail = (
                f"It differs from the others: its labels {following(own, self.typical_slopes[site][0])}. "
                "Some labels may be wrong, or its people or practice may really differ. This alone does not "
                "make it harmful."
            )
            yield site, "differs", detail
        for site in self.fitting_too_well:
            detail = (
                "Its labels are far easier to predict than a typical site's, which alone earns nothing "
                "extra. A column may leak the label, or rows may have been selected or relabelled. Its "
                "labels may also just be cleaner: a --validation file can show that."
            )
            yield site, "fits-too-well", detail

    def _of_copies(self) -> Iterator[Flag]:
        for site, own in self.record.sites.items():
            repeats = own.copies + own.near_copies + own.units * (1 - 1 / own.design_effect)
            if repeats > NOTABLE_COPIES * (own.units + own.copies + own.near_copies):
                yield site, "copied-rows", self._copies_detail(site)
        for overlap in self.record.overlaps:
            detail = (
                f"About {overlap.rows:,.0f} rows are at both {{pair}}. They are paid for once, in equal "
                "parts for each, whoever had them first. They still weigh twice in training and flatter "
                "the scores: remove one copy."
            )
            yield from duplicates(self.plan, overlap.sites, detail)

    def _copies_detail(self, site: str) -> str:
        own, found = self.record.sites[site], []
        if own.copies or own.near_copies:
            how = "exactly or nearly" if own.near_copies else "more often than chance would have it"
            found.append(
                f"{'About ' * self.record.is_noised}{own.copies + own.near_copies:,} of its rows repeat "
                f"others, {how}. They earn nothing and are held out together, but still weigh in training. "
                "At the site, `fedmerit check` with --copies lists them."
            )
        if own.design_effect > 1:
            found.append(
                f"{'Other' if found else 'Some of its'} rows seem to be copies with much noise, and cannot "
                f"be picked out. So every {own.design_effect:.1f} rows count as one. They flatter the scores."
            )
        return " ".join(found)

    def _of_scatter(self) -> Iterator[Flag]:
        """Held against the other sites' too, since real differences raise everyone's."""
        found = {site: own.scatter for site, own in self.record.sites.items() if own.scatter}
        ratios, level = np.sort([ratio for ratio, _ in found.values()]), _LEVEL / max(1, len(found))
        # Odd labels anywhere pull the model away from every site's rows.
        if self.doubted or any(map(self._is_needed, self.record.sites)):
            return
        copying = {site for site, _, _ in self._of_copies()}
        for site, (ratio, directions) in (own for own in found.items() if own[0] not in copying):
            others = np.delete(ratios, ratios.searchsorted(ratio))
            usual, freedom = (
                max(1, np.median(others)) if len(others) else 1,
                _EFFICIENCY * directions,
            )
            if (
                ratio > _MOST_SCATTER * usual
                and chdtr(freedom, freedom * ratio / usual) > 1 - level
            ):
                detail = (
                    f"Its sums vary {ratio:.1f} times as much as its number of rows allows, in most "
                    "directions at once. Rows that were drawn from a model do that, and so may a leaking "
                    "column or a real difference. They are paid as real ones: ask the site before paying."
                )
                yield site, "row-count", detail
            elif ratio < _LEAST_SCATTER and chdtr(freedom, freedom * ratio) < level:
                detail = (
                    f"Its sums are more like the other sites' than chance allows: they vary {ratio:.0%} as "
                    "much as its number of rows should give. Its rows may have been made from theirs. They "
                    "are paid as real ones: ask the site before paying."
                )
                yield site, "row-count", detail

    def cautions(self, results: Data) -> Iterator[Notice]:
        record, valuation = self.record, results["valuation"]
        if valuation["adds_up"] is False:
            yield Notice(
                kind="reports-disagree",
                detail=f"The sites' own aumann-shapley values miss their total by {record.unexplained:.1%}. "
                "At least one site misreported, so nothing can be paid on them.",
            )
        for site in record.corrected:
            detail = (
                f"Site {quoted(site)} misreported its aumann-shapley value. The one shown follows from the "
                "masked sums that it had sent before. Its interval is still by its own account."
            )
            yield Notice(kind="misreported-value", site=site, detail=detail)
        if record.inputs and (merged := [*record.inputs.merged, *record.inputs.rare_classes]):
            detail = (
                f"The aumann-shapley values do not see {listed(merged, 6)}: in some fold, too few people "
                "(--min-count) would stand behind the sums. Such a level or class counts as its "
                "column's commonest."
            )
            yield Notice(kind="unvalued-inputs", detail=detail, caution=not record.inputs.linear)
        if self.is_measurable and self.merit.worth.is_undecided and self.fitting_too_well:
            detail = (
                "The rows fall in two halves whose labels clearly differ, and nothing says which half is the "
                "odd one. So neither is paid less for it. A --validation file would decide."
            )
            yield Notice(kind="two-halves", detail=detail)
        yield from self._of_file()
        trained = results["chance"]["loss"] - results["model"]["loss"] if results["classes"] else 0
        is_comparable = not (record.is_noised or self.merit.is_left_out.any())
        if (
            is_comparable
            and trained > _NOTABLE_GAIN
            and valuation["gain"] < _LEAST_COVERED * trained
        ):
            rates = "the sites' different base rates, which earn nothing, or in "
            yield Notice(
                kind="partly-valued",
                detail=f"The aumann-shapley values account for {max(0, valuation['gain']) / trained:.0%} of "
                f"what the model gains over guessing. The rest lies in {rates if record.folds > 1 else ''}"
                "patterns that the values' fixed inputs miss.",
            )

    def _of_file(self) -> Iterator[Notice]:
        if (file := self.record.file) is None:
            return
        if file.distance > max(_NOTABLE_DISTANCE, 5 * file.distance_error):
            where = f", most of all in {listed(file.columns)}" if file.columns else ""
            needs = {site: own.need for site, own in self.record.sites.items()}
            like = [
                s
                for s in sorted(needs, key=lambda s: -needs[s])
                if needs[s] > 1 + _LEAST_DIFFERENCE
            ]
            whose = (
                f" They are most like those of {listed(like, 3)}, which can earn more for it."
                if like
                else ""
            )
            detail = (
                f"The validation file's rows differ from the sites'{where}.{whose} Scores and shares are "
                "for people like those in the file, so agree on it before paying."
            )
            yield Notice(kind="validation-differs", detail=detail)
        elif file.slope and self.typical_slopes:
            (own, error), (usual, usual_error) = (
                file.slope,
                np.median([*self.typical_slopes.values()], 0),
            )
            if abs(own - usual) > max(
                _LEAST_DIFFERENCE * abs(usual), _CLEAR * math.hypot(error, usual_error)
            ):
                detail = (
                    f"The validation file's labels {following(own, usual)}. Scores and shares take the file "
                    "to be right, so check its labels before paying."
                )
                yield Notice(kind="validation-differs", detail=detail)


def typical_slopes(record: RowValues) -> dict[str, tuple[float, float]]:
    """For each site, the others' median calibration slope, weighted by precision, and its error."""
    slopes = {site: own.slope for site, own in record.sites.items() if own.slope and own.slope[1]}
    sites = sorted(slopes, key=lambda site: (slopes[site], site))
    if len(sites) < 2:
        return {}
    values, errors = np.array([slopes[site] for site in sites]).T
    weights, places = errors**-2, np.arange(len(sites))
    reach = np.cumsum(weights)
    before, after = (np.append(0, np.cumsum(own)[:-1]) for own in (weights, weights[::-1]))
    half = (before + after[::-1]) / 2
    # The others' median lies before the site, or else past the site's own weight.
    later = np.maximum(reach.searchsorted(half + weights), places + 1).clip(max=len(sites) - 1)
    medians = values[np.where(before >= half, reach.searchsorted(half), later)].tolist()
    return {site: (medians[i], math.sqrt(math.pi / 4 / half[i])) for i, site in enumerate(sites)}


def is_clearly_negative(results: Data, site: str) -> bool:
    values = results.get("contributions", {}).get(AUMANN_SHAPLEY)
    return bool(values and values[site]["high"] < 0)


def following(slope: float, typical: float) -> str:
    """Relative to a typical site's, since these are not the delivered model's calibration slopes.

    >>> following(0.32, 1.6)
    "follow the common pattern 20% as strongly as a typical site's"
    """
    if min(slope, typical) <= 0:
        return (
            "run against the common pattern"
            if slope < typical
            else "show a pattern that others' lack"
        )
    return f"follow the common pattern {slope / typical:.0%} as strongly as a typical site's"


def slope_sentence(results: Data, site: str) -> str:
    """The evidence of a `differs` flag, in brief."""
    own = results["valuation"]["sites"][site]
    return f"Its labels {following(own['calibration_slope'], own['typical_slope'])}."
