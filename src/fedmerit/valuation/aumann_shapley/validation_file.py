"""How the rows of a --validation file differ from the sites', and which sites hold more of their kind.

One linear score of the inputs tells the file's rows from the sites'. Reweighting the sites' rows along
it until they match the file gives each site the share of the rows that the file needs from it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedmerit.data.design import DesignMatrix
from fedmerit.federation.messages import COORDINATOR
from fedmerit.federation.query import registered
from fedmerit.federation.site.site_data import SiteData
from fedmerit.valuation.aumann_shapley.own_fit import Fit
from fedmerit.valuation.aumann_shapley.path import Path
from fedmerit.valuation.aumann_shapley.queries import AtPoint, PathSums
from fedmerit.valuation.aumann_shapley.records import FileRows

_RIDGE, _MOST_COLUMNS, _NOTABLE_PART = 0.003, 3, 0.15


@registered
class InputSums(AtPoint):
    name = "input-sums"
    is_total = True
    leaves = "To compare a validation file with the sites, the sum of each input."
    behind = PathSums.behind

    def sums(self, site: SiteData) -> np.ndarray:
        return self.rows(site).input_sums(self.point)


@dataclass(frozen=True)
class Likeness:
    """The score's `weights`, and the file's mean inputs less the sites', over so many `rows` of it."""

    weights: np.ndarray
    shift: np.ndarray
    rows: float
    freedom: float

    @classmethod
    def of(cls, path: Path) -> "Likeness":
        first, federation = path.nodes[0], path.federation
        query = InputSums(shape=(1 + first.point.basis.width,), point=first.point)
        sites = federation.total(path.to_sites(query))
        file = federation.sums({COORDINATOR: query})[COORDINATOR]
        shift, moments = file[1:] / file[0] - sites[1:] / max(sites[0], 1e-9), first.hessian[0]
        ridge = _RIDGE * max(moments.trace(), 1e-9) / max(1, len(shift))
        inverse = np.linalg.inv(moments + ridge * np.eye(len(shift)))
        weights = inverse @ shift
        weights /= max(np.linalg.norm(weights), 1e-300)
        return cls(weights, shift, file[0], float(np.sum(inverse * moments)))

    def compared(
        self, path: Path, fits: Mapping[str, Fit], own: Fit, design: DesignMatrix
    ) -> tuple[FileRows, dict[str, float]]:
        """With each site's share of what the file needs, over its share of the rows."""
        scored = {site: fit for site, fit in fits.items() if fit.likeness_square > 0}
        rows = np.array([path.rows[site] for site in scored])
        moments = [(fit.likeness, fit.likeness_square) for fit in scored.values()]
        mean, square = rows @ np.reshape(moments, (-1, 2)) / max(rows.sum(), 1e-9)
        slope = (own.slope, own.slope_error) if own.slope_error else None
        if (variance := square - mean**2) < 1e-12:
            return FileRows(slope=slope), {}
        lead, by_chance = self.weights @ self.shift, 1 / self.rows + 1 / rows.sum()
        found = FileRows(
            slope=slope,
            distance=round(lead**2 / variance - self.freedom * by_chance, 4),
            distance_error=round((2 * self.freedom) ** 0.5 * by_chance, 4),
            columns=self._columns(path, design),
        )
        return found, {s: 1 + lead * (fit.likeness - mean) / variance for s, fit in scored.items()}

    def _columns(self, path: Path, design: DesignMatrix) -> tuple[str, ...]:
        """Those whose means differ most, for their spread."""
        first = path.nodes[0]
        names = [block.name for block in design.blocks for _ in block.levels]
        names = np.delete(names, [0, *first.point.basis.withheld]).tolist()
        if len(names) != first.point.basis.linear:
            return ()
        spreads = first.hessian[0].diagonal()[: len(names)]
        parts = self.shift[: len(names)] ** 2 / (spreads + _RIDGE * spreads.mean())
        order = np.argsort(-parts, stable=True)[
            : np.count_nonzero(parts > _NOTABLE_PART * parts.max())
        ]
        return tuple(dict.fromkeys(names[place] for place in order))[:_MOST_COLUMNS]
