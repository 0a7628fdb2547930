"""Pooling the sites' summaries into the schema's features."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from fedmerit.core import limits
from fedmerit.core.errors import InputError, Notice, quoted
from fedmerit.data.codes import matched_codes
from fedmerit.data.kinds import Kind, left_out
from fedmerit.data.schema import CategoryFeature, NumberFeature
from fedmerit.data.summaries import Categories, Moments, Summary

_LEAST_NAMED_SHARE = 0.1
_DROWNED = "at this --epsilon, the sites have too few rows to summarise it"


def pool_moments(parts: Iterable[Moments]) -> tuple[float, float] | None:
    """The mean and standard deviation of all rows behind the moments that were not withheld."""
    known = [(p.count, p.mean, p.variance or 0.0) for p in parts if p.mean is not None and p.count]
    if not known:
        return None
    total, origin = sum(count for count, _, _ in known), known[0][1]
    mean = origin + sum(count * (centre - origin) for count, centre, _ in known) / total
    spread = sum(count * (variance + (centre - mean) ** 2) for count, centre, variance in known)
    return mean, math.sqrt(spread / total)


def pool_features(
    kinds: Mapping[str, Kind],
    names: Mapping[str, str],
    moments: Mapping[str, Moments],
    summaries: Iterable[Summary],
    rows: int,
    noised: bool = False,
) -> tuple[tuple[NumberFeature, ...], tuple[CategoryFeature, ...], list[Notice]]:
    summaries = list(summaries)
    features: list[NumberFeature | CategoryFeature | Notice] = []
    for key, kind in kinds.items():
        if kind == "category":
            held = {
                str(i): s.categories[key] for i, s in enumerate(summaries) if key in s.categories
            }
            counts = [*matched_codes(held).values()]
            features.append(_category_feature(key, names[key], counts, rows))
        else:
            features.append(_number_feature(key, names[key], kind == "date", moments[key], rows))
        if noised and isinstance(features[-1], Notice):
            # Noise can hide any column, so no other cause can be named.
            features[-1] = left_out(names[key], _DROWNED)
    return (
        tuple(feature for feature in features if isinstance(feature, NumberFeature)),
        tuple(feature for feature in features if isinstance(feature, CategoryFeature)),
        [feature for feature in features if isinstance(feature, Notice)],
    )


def common_spellings(parts: Iterable[Categories]) -> dict[str, str]:
    """How most rows write each category."""
    votes: Counter[tuple[str, str]] = Counter()
    for part in parts:
        votes.update({pair: part.counts.get(pair[0], 0) for pair in part.spellings.items()})
    return dict(sorted(votes, key=lambda pair: (votes[pair], pair)))


def _number_feature(
    key: str, name: str, is_date: bool, moments: Moments, rows: int
) -> NumberFeature | Notice:
    pooled = pool_moments([moments])
    if pooled is None:
        return left_out(name, "fewer than --min-count people have a value in it")
    mean, scale = pooled
    has_missing = moments.count < rows
    if scale == 0 and not has_missing:
        return left_out(name, "it has the same value in every row")
    return NumberFeature(
        key=key, name=name, is_date=is_date, mean=mean, scale=scale or 1.0, has_missing=has_missing
    )


def _category_feature(
    key: str, name: str, parts: list[Categories], rows: int
) -> CategoryFeature | Notice:
    named = sorted({category for part in parts for category in part.counts})
    rare = sum(part.rare for part in parts)
    counts = [
        sum(part.counts.get(name, 0) for part in parts) for name in named[: limits.CATEGORIES]
    ]
    if not named or rare > (1 - _LEAST_NAMED_SHARE) * (rare + sum(counts)):
        return left_out(name, "its values rarely repeat, as in identifiers or free text")
    if len(named) > limits.CATEGORIES:
        raise InputError(
            f"Column {quoted(name)} has {len(named):,} categories over all sites, and the limit "
            f"is {limits.CATEGORIES:,}. Leave it out with --drop, or raise --min-count."
        )
    spellings = common_spellings(parts)
    feature = CategoryFeature(
        key=key,
        name=name,
        categories=tuple(named),
        spellings=tuple(spellings.get(c, c) for c in named),
        commonest=counts.index(max(counts)),
        has_missing=sum(part.present for part in parts) < rows,
        has_rare=rare > 0,
    )
    return (
        feature if feature.codes_seen > 1 else left_out(name, "it has the same value in every row")
    )
