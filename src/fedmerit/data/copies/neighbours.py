"""Each row's nearest others in a block of one table, by a distance that favours a changed copy."""

from typing import NamedTuple

import numpy as np

from fedmerit.data.copies import distances

_FIRST_SLOPE, _FIRST_JUMP, _STEEPEST, _LONGEST_JUMP = 4.0, 1.8, 30.0, 7.0


class Metric(NamedTuple):
    """By column, a difference costs a `jump`, and a `slope` for each standard deviation.

    Where `ties` count, it also costs the surprise that an equal value would have been. Neighbours
    are sought in one `part` of the rows.
    """

    jumps: np.ndarray
    slopes: np.ndarray
    ties: np.ndarray
    part: int = 1

    @staticmethod
    def first(is_number: np.ndarray, by_ties: bool) -> "Metric":
        return Metric(_FIRST_JUMP * ~is_number, _FIRST_SLOPE * is_number, by_ties | ~is_number)

    def learnt(self, is_number: np.ndarray, apart: np.ndarray) -> "Metric":
        """From the `[columns, pairs]` differences between likely copies (Fellegi and Sunter 1969)."""
        changed = np.count_nonzero(apart, axis=1)
        odds = np.log((apart.shape[1] - changed + 0.5) / (changed + 0.5))
        slopes = np.minimum(_STEEPEST, (changed + 1) / (apart.sum(axis=1) + 1 / _FIRST_SLOPE))
        jumps, ties = odds.clip(0, _LONGEST_JUMP), (odds > 0) | ~is_number
        return Metric(jumps, slopes * is_number, ties, self.part)


class Block:
    """Of up to 2**16 rows."""

    def __init__(self, columns: list[np.ndarray], is_number: np.ndarray) -> None:
        self.size, self._is_number = len(columns[0]), is_number
        self._values, self._surprises = np.empty((2, len(columns), self.size), np.float32)
        for place, column in enumerate(columns):
            values, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
            self._values[place], self._surprises[place] = codes, -np.log(counts / self.size)[codes]
            if is_number[place] and len(counts) > 1:
                self._values[place] = (
                    2 * np.arcsinh((values - column.mean()) / column.std() / 2)[codes]
                )

    def nearest(self, probes: int, metric: Metric, rank: int) -> tuple[np.ndarray, np.ndarray]:
        """`[probes, rank]`, for the first rows: their nearest others, and how close those are.

        That is in thousandths of the way from the last of them to the row itself.
        """
        jumps = self._surprises * np.c_[metric.ties] + np.c_[metric.jumps].astype(np.float32)
        among, slopes = max(self.size // metric.part, rank + 1), metric.slopes.astype(np.float32)
        found = []
        for start in range(0, probes, step := 2**18 // among):
            keys = distances.keys(
                self._values, jumps, slopes, start, min(start + step, probes), among
            )
            keys.partition(rank)
            found.append(np.sort(keys[:, :rank]))
        apart, others = np.divmod(np.concatenate(found).astype(np.int64), 2**16)
        last = apart[:, -1:]
        return others, (1000 * (last - apart) // (last + 1)).astype(np.int16)

    def differences(self, ones: np.ndarray, others: np.ndarray) -> np.ndarray:
        return np.abs(self._values[:, ones] - self._values[:, others])

    def residuals(self, labels: np.ndarray) -> np.ndarray:
        """`[2, rows, K]`: the labels' standardised ranks, and what an additive model leaves of them."""
        binned = np.where(
            self._is_number[:, None], 2 * self._values.clip(-2, 2) + 4.5, self._values
        )
        # Small groups are drawn toward zero, or they would fit their own noise.
        groups, left = [(own, np.bincount(own) + 20) for own in binned.astype(int)], []
        for column in labels.T:
            ranks = np.sort(column).searchsorted(column)
            own = (standard := (ranks - ranks.mean()) / max(ranks.std(), 1e-9)).copy()
            for places, sizes in 2 * groups:
                own -= (np.bincount(places, own) / sizes)[places]
            left.append([standard, own])
        return np.ascontiguousarray(np.moveaxis(np.array(left), 0, 2), np.float32)
