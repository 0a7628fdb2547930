"""Each site's merit: its counted rows, times what a row of its owner's is worth."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedmerit.core.randomness import stream
from fedmerit.valuation.aumann_shapley.records import RowValues
from fedmerit.valuation.aumann_shapley.worth import Measured, Worth, at_share, pooled


def measured_of(record: RowValues) -> Measured:
    sites = list(record.sites.values())
    rows, errors = np.array([own.counted for own in sites]), np.array([own.errors for own in sites])
    own_errors = usual = np.linalg.norm(errors, axis=1) / rows
    if not record.is_noised and len(sites) > 1:
        # What moves all sites alike moves no share. And a site could overstate its own noise.
        shares = rows / rows.sum()
        apart = np.square(errors - np.outer(shares, errors.sum(axis=0))).sum(axis=1)
        variances, is_active = apart / (rows * (1 - shares)), own_errors > 0
        middle = variances[at_share(variances, rows * is_active, 0.5)]
        weights = np.minimum(rows, 100) * is_active * (variances <= 2.5 * middle)
        usual = np.sqrt(weights @ variances / max(weights.sum(), 1e-9) / rows)
        own_errors = np.sqrt(variances / rows) * is_active

    def pairs(name: str) -> np.ndarray:
        return np.array([getattr(own, name) or (np.nan, np.nan) for own in sites]).T

    agreements, demands = pairs("agreement"), np.full((2, len(sites)), np.nan)
    if record.file:
        agreements, demands = demands, agreements
    # Blurred copies of a rare class make a site look better informed than it is.
    agreements[0] = np.minimum(
        agreements[0], [1 if own.design_effect > 1 else np.inf for own in sites]
    )
    return Measured(
        rows=rows,
        values=np.array([own.value for own in sites]) / rows,
        errors=usual,
        own_errors=own_errors,
        slopes=pairs("slope"),
        bends=pairs("bend"),
        agreements=agreements,
        demands=demands,
        strengths=np.array([own.strength for own in sites]),
        needs=np.array([own.need for own in sites]),
        file_slope=record.file.slope if record.file else None,
    )


@dataclass(frozen=True)
class Merit:
    """By site.

    Attributes:
        players: The place of each one's owner in `worth`.
        is_left_out: Of the delivered model, as harmful.
    """

    places: dict[str, int]
    rows: np.ndarray
    players: np.ndarray
    worth: Worth
    is_left_out: np.ndarray

    @classmethod
    def of(
        cls,
        sites: Sequence[str],
        measured: Measured,
        owners: Mapping[str, str],
        left_out: Collection[str] = (),
    ) -> "Merit":
        players = np.unique([owners.get(site, site) for site in sites], return_inverse=True)[1]
        places = {site: place for place, site in enumerate(sites)}
        is_left_out = np.array([site in left_out for site in sites])
        return cls(places, measured.rows, players, Worth(pooled(measured, players)), is_left_out)

    @cached_property
    def paid(self) -> np.ndarray:
        """For each row."""
        return self.worth.paid[self.players] * ~self._is_void

    def values(self, gain: float) -> np.ndarray:
        """The positive ones add up to the gain."""
        return self._scaled(self.paid, gain)

    def draws(self, gain: float, error: float) -> np.ndarray:
        random = stream(0, "merit")
        worth = self.worth.draws(random)[:, self.players] * ~self._is_void
        return self._scaled(worth, gain + error * random.normal(size=(len(worth), 1)))

    def figures(self, site: str) -> dict[str, Any]:
        place = self.places[site]
        player = self.players[place]
        return {
            "relative": round(float(self.worth.relative[player]), 4),
            "worth": round(float(self.paid[place]), 4),
            "standing": "left-out" if self._is_void[place] else self.worth.standings[player],
        }

    @cached_property
    def _is_void(self) -> np.ndarray:
        """Rows that only seemed good, and that the model is better without."""
        return self.is_left_out & (self.worth.relative[self.players] > 1)

    def _scaled(self, worth: np.ndarray, gain: float | np.ndarray) -> np.ndarray:
        merits = self.rows * worth
        return gain * merits / merits.clip(0).sum(axis=-1, keepdims=True).clip(1e-9)
