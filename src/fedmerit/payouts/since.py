"""`--since`: paying for the rows that an earlier run did not have, at what those rows are worth.

A site's new rows bring its measured value now, less that of the earlier rows that it still has.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedmerit.core.errors import InputError, listed, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.core.text import Data
from fedmerit.data.harmonising import name_key
from fedmerit.models.training.records import Plan, Record, left_out_of, of_kind
from fedmerit.valuation.analysis import contributions_of
from fedmerit.valuation.aumann_shapley import results as by_rows
from fedmerit.valuation.aumann_shapley.merit import Merit, measured_of
from fedmerit.valuation.aumann_shapley.periods import rows_in_both
from fedmerit.valuation.aumann_shapley.worth import Measured
from fedmerit.valuation.measures import AUMANN_SHAPLEY
from fedmerit.valuation.values import Draws, Valuation

# The earlier rows' noise cancels between the runs, but for this share, as the model moves. So does how
# far they were from typical.
_DRIFT = 0.15
_MOSTLY = 0.9


class Held(Frozen):
    """A site's rows in one run. The value of one, its error and the slope are relative to typical ones."""

    counted: float
    value: float = 1
    error: float = 0
    slope: float = 1
    cells: tuple[int, ...] = ()


class Holdings(Frozen):
    """What a run's sites held. `name` is its folder's, and `sketched` is as in `RowValues`."""

    name: str = ""
    title: str = ""
    digest: str = ""
    label: str
    sketched: int = 0
    is_noised: bool = False
    sites: dict[str, Held]

    @property
    def called(self) -> str:
        return self.title or self.name

    def rows_in_both(self, other: "Holdings", site: str, expects_all: bool) -> float | None:
        """None if the runs cannot tell."""
        own, others = self.sites[site].cells, other.sites[site].cells
        is_comparable = own and others and self.sketched == other.sketched
        return rows_in_both(own, others, expects_all) if is_comparable else None


def holdings(records: Sequence[Record], **names: str) -> Holdings:
    plan = of_kind(records, Plan)[0]
    if (valued := by_rows.read(plan, records)) is None:
        # Cross-validation scores the rows that it trains on.
        sides = 1 if plan.folds or plan.settings.get("holdout") == 0 else 2
        rows = {
            s: sum((own.rows_train, own.rows_validation)[:sides]) for s, own in plan.sites.items()
        }
        return Holdings(
            label=plan.label, sites={s: Held(counted=n) for s, n in rows.items()}, **names
        )
    record = valued.record
    worth = Merit.of(list(record.sites), measured_of(record), {}).worth
    figures = np.array([worth.relative, worth.errors, np.nan_to_num(worth.slopes, nan=1)]).T.round(
        6
    )
    order = {site: place for place, site in enumerate(sorted(record.sites))}
    sites = {
        site: Held(counted=own.counted, cells=own.cells).model_copy(
            update=dict(
                zip(("value", "error", "slope"), figures[order[site]].tolist(), strict=True)
            )
            if valued.is_measurable
            else {}
        )
        for site, own in record.sites.items()
    }
    return Holdings(
        label=plan.label, sketched=record.sketched, is_noised=record.is_noised, sites=sites, **names
    )


def require_comparable(
    earlier: Holdings, label: str, sites: Sequence[str], measure: str | None
) -> None:
    since = f"--since {quoted(earlier.called)}"
    if measure != AUMANN_SHAPLEY:
        raise InputError(
            f"{since} needs {AUMANN_SHAPLEY}, which alone values rows. Pay on that --measure."
        )
    if name_key(label) != name_key(earlier.label):
        raise InputError(
            f"{since} predicted {quoted(earlier.label)}, and this study predicts {quoted(label)}. Name a run "
            "with the same label."
        )
    gone, joined = earlier.sites.keys() - {*sites}, {*sites} - earlier.sites.keys()
    if gone and joined:
        raise InputError(
            f"{since} has {listed(sorted(gone))}, and this study has {listed(sorted(joined))} instead. A "
            "site that was only renamed would be paid again. Give each the name that it had, or keep the "
            "site that left in the study with its last file."
        )


def _most_new(then: Held, now: Held, both: float) -> float:
    """Earlier inputs under another label are not new, beyond what chance gave in the earlier file."""
    repeats = max(0, 1 - then.cells[0] / then.counted) * (1 + now.counted / then.counted)
    # People, or rows less their near-copies, can be fewer than the distinct inputs.
    unseen = (now.cells[0] - both) * min(1, now.counted / now.cells[0])
    by_chance = unseen * (1 / max(0.5, 1 - repeats) - 1)
    return float(unseen + by_chance + 3 * by_chance**0.5)


@dataclass(frozen=True)
class NewRows:
    """By site: how many rows or people are `new`, and what share of its earlier rows is `found` again."""

    earlier: Holdings
    now: Holdings
    new: dict[str, float]
    found: dict[str, float | None]

    @classmethod
    def of(cls, earlier: Holdings, now: Holdings) -> "NewRows":
        new, found = (
            {site: own.counted for site, own in now.sites.items()},
            dict[str, float | None](),
        )
        for site in (site for site in new if site in earlier.sites):
            then, own = earlier.sites[site], now.sites[site]
            if (both := now.rows_in_both(earlier, site, expects_all=True)) is None:
                new[site], found[site] = own.counted - then.counted, None
            else:
                found[site] = share = round(both / then.cells[0], 4)
                new[site] = min(own.counted - share * then.counted, _most_new(then, own, both))
        return cls(earlier, now, {site: float(max(0, round(n))) for site, n in new.items()}, found)

    def measured(self, whole: Measured) -> tuple[list[str], Measured]:
        """The sites with new rows. Two further players stand for the earlier rows, and set the standard."""
        places = [place for place, site in enumerate(self.now.sites) if self.new[site]]
        sites, table = [site for site in self.now.sites if self.new[site]], []
        for site in sites:
            own, new = self.now.sites[site], self.new[site]
            then, kept = self.earlier.sites.get(site, own), own.counted - new
            variance = own.error**2 * own.counted * (new + _DRIFT * kept)
            if self.now.is_noised or self.earlier.is_noised or not then.error:
                variance = (own.error * own.counted) ** 2 + (then.error * kept) ** 2
            error = (variance + (_DRIFT * kept * (then.value - 1)) ** 2) ** 0.5 / new
            value = (own.counted * own.value - kept * then.value) / new
            table.append((new, value, error, (own.counted * own.slope - kept * then.slope) / new))
        kept = sum(own.counted for own in self.now.sites.values()) - sum(self.new.values())
        rows, values, errors, slopes = np.array([*table, *[(max(1, kept / 2), 1, 1e-6, 1)] * 2]).T

        def of_whole(figures: np.ndarray, usual: float = np.nan) -> np.ndarray:
            return np.concatenate(
                [figures[..., places], np.full((*figures.shape[:-1], 2), usual)], -1
            )

        return sites, Measured(
            rows=rows,
            values=values,
            errors=errors,
            own_errors=errors,
            slopes=np.array([slopes, errors / 2]),
            bends=of_whole(whole.bends, 0),
            agreements=of_whole(whole.agreements),
            demands=of_whole(whole.demands),
            strengths=of_whole(whole.strengths, 1),
            needs=of_whole(whole.needs, 1),
        )

    def notes(self) -> list[str]:
        name, found = quoted(self.earlier.called), self.found
        notes = [
            f"Only rows that are new since {name} are paid for, so payouts differ from shares of all rows."
        ]
        if unknown := [site for site, share in found.items() if share is None]:
            notes.append(
                f"The runs cannot tell which rows they share at {listed(unknown)}. Those files are taken to "
                "hold all their earlier rows."
            )
        if other := [
            site for site, share in found.items() if share is not None and share < _MOSTLY
        ]:
            notes.append(
                f"Many of the earlier rows of {listed(other)} were not found again, and all other rows there "
                "are paid as new. If the same records were only edited or exported differently, do not pay "
                "this."
            )
        return notes


class NewValues(Frozen):
    """What the rows that are new since `earlier` merit. A payment stores it, so that it verifies as
    it is, whatever the machine or a later release would measure.
    """

    earlier: Holdings
    contributions: dict[str, dict[str, float | None]]
    sites: dict[str, dict[str, Any]]
    notes: tuple[str, ...]

    def seen_in(self, results: Data) -> Data:
        """The results as if the sites held only their new rows."""
        return {
            **results,
            "contributions": {AUMANN_SHAPLEY: self.contributions},
            "valuation": {**results["valuation"], "sites": self.sites},
        }


def value_new_rows(
    results: Data, records: Sequence[Record], earlier: Holdings, measure: str | None
) -> NewValues:
    plan = of_kind(records, Plan)[0]
    require_comparable(earlier, plan.label, list(plan.sites), measure)
    if (valued := by_rows.read(plan, records)) is None:
        raise InputError(
            f"--since needs {AUMANN_SHAPLEY}, which this run did not measure. Run it again."
        )
    rows = NewRows.of(earlier, holdings(records))
    if not any(rows.new.values()):
        raise InputError(
            f"No site has rows that are new since {quoted(earlier.called)}, so nothing is due."
        )
    sites, measured = rows.measured(measured_of(valued.record))
    # No site's name is empty or a space.
    merit = Merit.of([*sites, "", " "], measured, plan.owners, left_out_of(records))
    merit = replace(merit, rows=np.append(merit.rows[:-2], [0, 0]))
    if valued.is_measurable and not (merit.paid[:-2] > 0).any():
        raise InputError(
            f"The rows that are new since {quoted(earlier.called)} do not help, so nothing is due."
        )
    gain = (
        results["valuation"]["gain"]
        * sum(rows.new.values())
        / sum(s.counted for s in rows.now.sites.values())
    )
    places, table = (
        plan.places(sites),
        np.vstack([merit.values(gain), merit.draws(gain, 0)]),
    )
    values = np.zeros((len(table), len(plan.sites)))
    values[:, places] = table[:, :-2]
    found = Valuation(
        values[:1], values[0], "", draws=Draws("", values[1:]), is_noise=not valued.is_measurable
    )
    of_sites = {
        site: {"counted": rows.new.get(site, 0), "found_again": rows.found.get(site)}
        | (merit.figures(site) if site in sites and valued.is_measurable else {})
        for site in plan.sites
    }
    return NewValues(
        earlier=earlier,
        contributions=contributions_of(plan, found),
        sites=of_sites,
        notes=tuple(rows.notes()),
    )
