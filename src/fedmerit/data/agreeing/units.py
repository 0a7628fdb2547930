"""Whether a number is in the same unit at every site, judged from each site's mean and deviation."""

import math
from collections.abc import Iterator, Mapping

from fedmerit.core.errors import Notice, listed, quoted
from fedmerit.data.agreeing.features import about
from fedmerit.data.agreeing.summaries import ColumnProfile, Moments
from fedmerit.data.harmonising import name_words
from fedmerit.data.stops import stopping
from fedmerit.data.words import COORDINATES

ENOUGH_ROWS = 20
# A mean and a standard deviation.
Spread = tuple[float, float]


def unit_notices(
    name: str, by_site: Mapping[str, Moments], held: Mapping[str, ColumnProfile]
) -> Iterator[Notice]:
    """Each site is compared with the middle one of those that have enough rows."""
    spreads = {
        site: (own.mean, math.sqrt(own.variance))
        for site, own in by_site.items()
        if own.mean is not None and own.variance
    }
    large = [site for site in spreads if by_site[site].count >= ENOUGH_ROWS]
    if not (ordered := sorted(large or spreads, key=lambda site: spreads[site][0])):
        return
    usual = spreads[typical := ordered[(len(ordered) - 1) // 2]]
    # A column that is mostly zero has whatever deviation its few other cells give it.
    varied = {site for site, own in held.items() if own.distinct >= ENOUGH_ROWS}
    for site, own in spreads.items():
        if not in_other_units(own, usual):
            continue
        error = math.hypot(*(spreads[s][1] / by_site[s].count ** 0.5 for s in (site, typical)))
        stretch, shift = max(own[1] / usual[1], usual[1] / own[1]), abs(own[0] - usual[0])
        is_centred = all(abs(mean) < deviation for mean, deviation in (own, usual))
        is_grave = (
            shift > 4 * error
            and _is_converted(own, usual)
            and COORDINATES.isdisjoint(name_words(name))
        )
        is_grave |= is_centred and stretch > 30 and varied >= {site, typical}
        # Sites whose people differ lie all along the way. A unit leaves a gap.
        is_grave = is_grave and not any(_is_between(spreads[s][1], own[1], usual[1]) for s in large)
        if site in large or (is_grave and stretch > 8):
            text = (
                f"may be in different units: its mean is {own[0]:.4g} at {quoted(site)} and "
                f"{usual[0]:.4g} at {quoted(typical)} (standard deviations {own[1]:.3g} and "
                f"{usual[1]:.3g}).{_of_percents(held)} If so, give --scale."
            )
            yield stopping(about(name, "units", text, [site]), is_grave)


def unseen_unit_notices(name: str, held: Mapping[str, ColumnProfile]) -> Iterator[Notice]:
    """Where masks hide each site's mean, a plain 49 beside 49% cannot be told from 0.49."""
    if _of_percents(held):
        text = f"is a percentage at some sites only.{_of_percents(held)} If others write 49, give --scale."
        yield stopping(about(name, "units", text))


def in_other_units(one: Spread, other: Spread) -> bool:
    (small_mean, small), (large_mean, large) = sorted([one, other], key=lambda pair: pair[1])
    shift, stretch = abs(large_mean - small_mean), large / small
    # A rare yes/no column can differ this much, but no standard deviation of one exceeds a half.
    if large <= 0.5 and stretch < 8 and 0 < small_mean < 1 and 0 < large_mean < 1:
        return False
    is_scaled = stretch > 1.7 and _in_proportion(one, other) and shift > 1.5 * small
    return shift > 4 * large or stretch > 30 or is_scaled


def _is_converted(one: Spread, other: Spread) -> bool:
    """Whether a change of unit explains the two far better than different people would.

    >>> pairs = [((78, 15), (172, 33)), ((37, 0.7), (98.6, 1.2)), ((8, 5), (20, 14)), ((9, 4), (70, 12))]
    >>> [_is_converted(*own) for own in pairs]
    [True, True, False, False]
    """
    (small_mean, small), (large_mean, large) = sorted([one, other], key=lambda pair: pair[1])
    shift, stretch = abs(large_mean - small_mean), large / small
    times = large_mean / small_mean if small_mean else 0
    if min(times, stretch) > 6 and 1 / 3 < times / stretch < 3:
        return True
    # A ledger with the other sign, or a year of birth for an age.
    is_turned = 0.5 < -times / stretch < 2 and abs(large_mean) > large
    if is_turned or (shift > 10 * large and not 1 / 5 < times < 5):
        return True
    is_fahrenheit = abs(1.8 * small_mean + 32 - large_mean) < large < shift / 10
    # Pounds for kilograms are the least of the usual factors.
    return is_fahrenheit or (_in_proportion(one, other) and times > 2 and shift > 1.5 * large)


def _is_between(deviation: float, one: float, other: float) -> bool:
    """In the middle third of a logarithmic scale that is long enough to tell."""
    span = math.log(other / one)
    return abs(span) > math.log(4) and 1 / 3 < math.log(deviation / one) / span < 2 / 3


def _in_proportion(one: Spread, other: Spread) -> bool:
    (small_mean, small), (large_mean, large) = sorted([one, other], key=lambda pair: pair[1])
    return small_mean != 0 and 0.7 < large_mean / small_mean * small / large < 1.4


def _of_percents(held: Mapping[str, ColumnProfile]) -> str:
    signed = [site for site, own in held.items() if own.unit == "%"]
    is_mixed = signed and any(own.filled and not own.unit for own in held.values())
    return f" At {listed(signed, 4)}, a cell such as 49% is read as 0.49." if is_mixed else ""
