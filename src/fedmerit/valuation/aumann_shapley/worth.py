"""From measured values to merit: what each site's row is worth, where a typical row is worth 1.

A measured value rises with how well the model predicts the site's own rows, which a spreadsheet can
improve. So the other sites set the standard, a row earns more only for inputs that they confirm, and
a difference within noise is not paid.

`relative` is a site's value a row over the standard. Its `standing` says which rule applied:

- `typical`: the difference is within noise. The errors are a typical row's, so no site can inflate its
  own.
- `below`: `relative` is also multiplied by the square of its relative calibration slope, or by itself if
  that is more. Labels that follow the inputs k times as closely hold k² of the information.
- `above`, `capped`: it earns at most the root of its agreement, its gradient along the other sites', over
  its relative slope. A leak into a column that truly predicts raises agreement too, hence the root.
- `unconfirmed`: the others bear out under half of its worth, and it gets what they bear out.
- `with-group`: it was judged with other small sites of its size.
- `needed`: a validation file wants at least twice the share of its kind of rows that it has.

Leaving each site's own rows out of its judges would be simpler. But a site would then gain by splitting,
two sites would get no signal of quality, and the values would not add up to a total that can be checked.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

Standing = Literal[
    "typical", "above", "capped", "below", "needed", "with-group", "unconfirmed", "idle"
]
# In standard errors: a difference counts from the first, and in full from the second.
_DOUBTFUL, _CLEAR = 1.9, 2.7
# With three players or more, none weighs more than this share of the others in the median.
_MOST_WEIGHT, _MARGIN = 0.6, 0.05
# Between two halves, the other's labels must go with the inputs this much more, and bend less than this.
_GROSS, _MOST_BEND = 1.3, 0.25
# A slope within this share of the validation file's is like it.
_LIKE_FILE, _NEEDED = 0.1, 2
# Sites are of one size unless the next is this much larger. So many of one size are also judged together.
_SIZE_GAP, _FEWEST_IN_GROUP = 1.5, 3
# A player that has no like is its own standard.
_OWN_VOICE = 1e-6
_DRAWS = 400


@dataclass(frozen=True)
class Measured:
    """By player. A pair of rows holds figures and their errors, with NaN where there is none.

    Attributes:
        values: For each row, with `errors` as a typical row's noise gives them, and `own_errors`.
        agreements, demands: `Fit.agreement`, without and with a validation file.
        strengths, needs: As in `ValuedSite`.
        file_slope: That of the validation file.
    """

    rows: np.ndarray
    values: np.ndarray
    errors: np.ndarray
    own_errors: np.ndarray
    slopes: np.ndarray
    bends: np.ndarray
    agreements: np.ndarray
    demands: np.ndarray
    strengths: np.ndarray
    needs: np.ndarray
    file_slope: tuple[float, float] | None = None


def credence(evidence: np.ndarray) -> np.ndarray:
    """How much of a difference of so many standard errors is paid: firm thresholding.

    >>> credence(np.array([1.0, 2.3, 3.0])).round(2).tolist()
    [0.0, 0.5, 1.0]
    """
    return np.nan_to_num((evidence - _DOUBTFUL) / (_CLEAR - _DOUBTFUL)).clip(0, 1)


def at_share(values: np.ndarray, weights: np.ndarray, share: float) -> int:
    """The place of that weighted quantile."""
    order = np.argsort(values, stable=True)
    return int(order[weights[order].cumsum().searchsorted(share * weights.sum())])


@dataclass(frozen=True)
class Worth:
    """Every player has rows. Those that sent only zeros are `idle`."""

    measured: Measured

    @cached_property
    def paid(self) -> np.ndarray:
        worth = self._grouped + self._credence * (self._in_full(self.relative) - self._grouped)
        confirmed = np.minimum(worth, np.nan_to_num(self._confirmed[0], nan=np.inf).clip(0))
        return self._as_needed(worth + self._doubt(worth) * (confirmed - worth)) * ~self._is_idle

    @cached_property
    def standings(self) -> list[Standing]:
        is_moved, is_above = self._credence > 0, self.relative > 1
        cases: dict[Standing, np.ndarray] = {
            "idle": self._is_idle,
            "unconfirmed": self._doubt(self._in_full(self.relative)) * (self.paid < 1) > 0,
            "needed": self.is_needed & (self.paid > 1),
            "capped": is_moved & (self.relative > self.caps),
            "above": is_moved & is_above,
            "below": is_moved,
            "with-group": self._grouped < 1,
        }
        return np.select(list(cases.values()), list(cases), "typical").tolist()

    @cached_property
    def relative(self) -> np.ndarray:
        """The measured value of a row, where a typical row of the other players has 1."""
        return self._relative(self.measured.values)

    @cached_property
    def errors(self) -> np.ndarray:
        """Of `relative`."""
        weights, errors = self._weights, self.measured.errors
        of_others = _without_own(np.square(weights * errors)) / self._other_weights**2
        return np.sqrt(errors**2 + of_others) / self._scale(self.measured.values)

    @cached_property
    def caps(self) -> np.ndarray:
        """More than 1 only for inputs that the validation file needs, or the other sites confirm."""
        own = self.measured
        # Only the root, since a leak into a column that truly predicts raises the agreement too.
        agreement = np.sqrt((self._agreement[0] - 2 * self._agreement[1]).clip(0))
        confirmed = np.nan_to_num(agreement / self.slopes.clip(1))
        # However much the file needs them, a small site's rows weigh at most as half of all.
        needed = np.minimum(own.needs, own.rows.sum() / own.rows / 2)
        return np.maximum(confirmed, needed).clip(1)

    @cached_property
    def slopes(self) -> np.ndarray:
        """Over the typical players'."""
        slopes = self.measured.slopes[0]
        weights = self._weights * np.isfinite(slopes)
        usual = _without_own(weights * np.nan_to_num(slopes)) / _without_own(weights).clip(1e-9)
        return slopes / np.where(usual > 0, usual, np.nan)

    def draws(self, random: np.random.Generator) -> np.ndarray:
        """`[draws, players]` of what the worth may truly be, with every difference taken in full."""
        own = self.measured
        noise = random.standard_t(19, (_DRAWS, len(own.rows))) * np.maximum(
            own.errors, own.own_errors
        )
        found = self._as_needed(self._in_full(self._relative(own.values + noise)))
        bound = np.where(self._doubt(self._in_full(self.relative)) < 1, np.inf, self.paid)
        return np.minimum(found, bound + np.nan_to_num(2 * self._confirmed[1])) * ~self._is_idle

    @cached_property
    def _is_idle(self) -> np.ndarray:
        return (self.measured.values == 0) & (self.measured.own_errors == 0)

    @cached_property
    def _voices(self) -> np.ndarray:
        """Each player's weight in the median. A validation file says whose labels may set the standard."""
        own, voices = self.measured, self.measured.rows * ~self._is_idle
        if own.file_slope is not None:
            slope, error = own.file_slope
            margin = np.maximum(_LIKE_FILE * abs(slope), _CLEAR * np.hypot(error, own.slopes[1]))
            lead = np.nan_to_num((own.slopes[0] - slope) / margin, nan=np.inf)
            # A site that the file needs for its own kind of rows is no standard for the rest.
            usual = voices * ~self.is_needed
            trusted = usual * (np.abs(lead) <= 1), usual * (lead > 1), usual
            voices = next((some for some in trusted if some.any()), voices)
        if (count := np.count_nonzero(voices)) < 2:
            return voices if count else own.rows
        return np.minimum(voices, _without_own(voices) * (_MOST_WEIGHT if count > 2 else 1))

    @cached_property
    def _middle(self) -> list[int]:
        """One player twice, unless the rows fall in two halves."""
        return [at_share(self.measured.values, self._voices, 0.5 + s * _MARGIN) for s in (-1, 1)]

    @cached_property
    def _median(self) -> int:
        """Either of two halves may be the odd one. So the lower is the standard, unless its labels are
        far flatter in the way that wrong ones are, and the other's look untouched.
        """
        own, (low, high) = self.measured, self._middle
        (flat, sharp), error = own.slopes[0, [low, high]], np.hypot(*own.slopes[1, [low, high]])
        # A leak or a selection of rows raises the slope far more than the agreement.
        least = max(_GROSS, np.abs(sharp / flat) ** 0.45) if flat > _CLEAR * error else _GROSS
        agreement = own.agreements[0, high] - own.agreements[1, high]
        is_gross = (
            sharp - flat > _CLEAR * error and not 0 < agreement < least and sharp > _GROSS * flat
        )
        is_plain = abs(own.bends[0, high]) < max(_MOST_BEND, 2.2 * own.bends[1, high])
        return high if is_gross and is_plain else low

    @property
    def is_undecided(self) -> bool:
        """Whether two halves clearly differ, and nothing says which of them is the odd one."""
        low, high = self._middle
        return bool(self._median == low != high and self.standings[high] == "capped")

    @cached_property
    def _weights(self) -> np.ndarray:
        """The rows of those who cannot be told from the median player. Their mean is the standard."""
        own, median = self.measured, self._median
        # A small player's noise at the median must not make everyone like it.
        error = min(own.errors[median], 2 * np.linalg.norm(own.rows * own.errors) / own.rows.sum())
        apart = np.abs(own.values - own.values[median]) / np.hypot(own.errors, error).clip(1e-300)
        return own.rows * (1 - credence(apart - 0.5)) * (self._voices > 0)

    @cached_property
    def _other_weights(self) -> np.ndarray:
        return _without_own(self._weights) + _OWN_VOICE * self._weights

    def _standard(self, values: np.ndarray) -> np.ndarray:
        weighted = self._weights * values
        return (_without_own(weighted) + _OWN_VOICE * weighted) / self._other_weights

    def _scale(self, values: np.ndarray) -> np.ndarray:
        """Where a few sites pull the model their way, the typical row's own value may be near zero."""
        mean = values @ self.measured.rows / self.measured.rows.sum()
        return np.maximum(self._standard(values), max(mean / 2, 1e-12))

    def _relative(self, values: np.ndarray) -> np.ndarray:
        return 1 + (values - self._standard(values)) / self._scale(self.measured.values)

    def _in_full(self, relative: np.ndarray) -> np.ndarray:
        """Labels that follow the inputs k times as much hold k² of the information."""
        reliability = np.nan_to_num(self.slopes, nan=1).clip(0, 1) ** 2
        lower = relative * np.where(relative > 0, np.maximum(relative, reliability), 1)
        return np.where(relative < 1, lower, np.minimum(relative, self.caps))

    @cached_property
    def is_needed(self) -> np.ndarray:
        """Whether the validation file has far more of the player's kind of rows than the sites do."""
        return self.measured.needs >= _NEEDED

    def _as_needed(self, worth: np.ndarray) -> np.ndarray:
        """Such rows can be worth little to a model too plain for their own rule. If more of them would
        still help on the file, they earn midway between a typical row and what the file needs.
        """
        wanted = credence(np.divide(*self.measured.demands)) * self.is_needed
        return np.asarray(worth + wanted * (np.sqrt(self.caps) - worth).clip(0))

    @cached_property
    def _credence(self) -> np.ndarray:
        """Whoever is no lower than the median player is never marked down."""
        values = self.measured.values
        counts = (self.relative > 1) | (values < values[self._median])
        return credence(np.abs(self.relative - 1) / self.errors.clip(1e-300)) * counts

    @cached_property
    def _grouped(self) -> np.ndarray:
        """The worth of a player that cannot be judged alone: 1, or less if those of its size together
        clearly earn less. Otherwise wrong labels would gain by entering as many small sites.
        """
        own, found = self.measured, np.ones(len(self.measured.rows))
        order = np.argsort(own.rows, stable=True)
        gaps = np.flatnonzero(own.rows[order][1:] > _SIZE_GAP * own.rows[order][:-1])
        for group in np.split(order, gaps + 1)[:-1]:
            group = group[(self._credence[group] < 1) & ~self._is_idle[group]]
            if len(group) >= _FEWEST_IN_GROUP and own.rows[group].sum() < own.rows.sum() / 2:
                places = np.arange(len(found))
                places[group] = group[0]
                joined = Worth(pooled(own, which := np.unique(places, return_inverse=True)[1]))
                whole = 1 + joined._credence * (joined._in_full(joined.relative) - 1)
                found[group] = min(1, whole[which[group[0]]])
        return found

    def _beside_typical(self, both: np.ndarray, least: float) -> np.ndarray:
        """A figure and its error over the typical player's figure, or over `least` if that is more."""
        if not (voices := self._voices * np.isfinite(both[0])).any():
            return both
        usual = max(least, both[0, at_share(both[0], voices, 0.5 - _MARGIN)])
        return both / (usual if usual > 0 else np.nan)

    @cached_property
    def _agreement(self) -> np.ndarray:
        return self._beside_typical(self.measured.agreements, 1)

    @cached_property
    def _confirmed(self) -> np.ndarray:
        """The better of two readings. An odd site among the others lowers the agreement, or else the
        product that it comes from, and never both.
        """
        product = self._beside_typical(self.measured.agreements * self.measured.strengths, 0)
        return np.where(self._agreement[0] > product[0], self._agreement, product)

    def _doubt(self, worth: np.ndarray) -> np.ndarray:
        """That the other sites' rows bear out under half of the worth."""
        return credence((np.minimum(worth, 1) / 2 - self._confirmed[0]) / self._confirmed[1])


def _without_own(values: np.ndarray) -> np.ndarray:
    return values.sum(axis=-1, keepdims=True) - values


def pooled(own: Measured, players: np.ndarray) -> Measured:
    """With each as a part of the player of that number."""
    rows = np.bincount(players, own.rows)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.bincount(players, own.rows * values) / rows

    def error(errors: np.ndarray) -> np.ndarray:
        return np.sqrt(np.bincount(players, np.square(own.rows * errors))) / rows

    def pair(both: np.ndarray) -> np.ndarray:
        """A part without a figure leaves the whole without one only if it is most of it."""
        known = mean(np.isfinite(both[0]))
        figures, errors = np.nan_to_num(both)
        return np.array([mean(figures), error(errors)]) / np.where(known > 0.5, known, np.nan)

    return replace(
        own,
        rows=rows,
        values=mean(own.values),
        errors=error(own.errors),
        own_errors=error(own.own_errors),
        slopes=pair(own.slopes),
        bends=pair(own.bends),
        agreements=pair(own.agreements),
        demands=pair(own.demands),
        strengths=mean(own.strengths),
        needs=mean(own.needs),
    )
