"""Agreeing which groups the sensitive columns hold, and which outcome is the favourable one."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise

from fedmerit.core import limits
from fedmerit.core.errors import InputError, Notice, listed, quoted, suggestion
from fedmerit.data.kinds import column_names
from fedmerit.data.schema import Grouping, cell_count
from fedmerit.data.spelling import FLAGS, category_key, name_key
from fedmerit.data.summaries import Profile, Summary
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import COORDINATOR
from fedmerit.federation.queries.summaries import Summarise
from fedmerit.runs.agreement.columns import own_summaries
from fedmerit.runs.study.settings import Study

_MOST_NUMBERS = 20


def agree_groupings(
    federation: Federation, study: Study, profiles: Mapping[str, Profile], notices: list[Notice]
) -> tuple[Grouping, ...]:
    names = column_names({site: profiles[site] for site in federation.sites})
    cuts: dict[str, tuple[float, ...]] = {}
    for entry in study.fairness.sensitive:
        if study.data.site_column and name_key(entry) == name_key(study.data.site_column):
            raise InputError(
                f"--site-column takes {quoted(entry)} out of the sites' tables. To compare its groups too, "
                "copy it to a second column and give that to --sensitive."
            )
        key, own = _parse(entry, names)
        if key in cuts or key == name_key(study.data.label or ""):
            raise InputError(
                f"--sensitive names {quoted(names[key])} twice, or it is the label. Remove it."
            )
        cuts[key] = own
        _require_usable(key, names[key], own, profiles)
    summaries = own_summaries(
        federation, Summarise(kinds={key: "category" for key in cuts if not cuts[key]})
    )
    values = {
        key: _bands(own) if own else _named_groups(key, names[key], summaries, notices)
        for key, own in cuts.items()
    }
    chosen = _chosen(study.fairness.groups, values)
    groupings = tuple(
        Grouping(key=key, name=names[key], values=values[key], cuts=cuts[key], chosen=chosen[key])
        for key in cuts
    )
    for grouping in (g for g in groupings if len(g.chosen or g.values) < 2):
        raise InputError(
            f"The sensitive column {quoted(grouping.name)} has fewer than two groups to compare"
            f"{' among --groups' * bool(grouping.chosen)}. A group needs --min-count rows at one site. "
            "Check the column."
        )
    if (cells := cell_count(groupings)) > limits.GROUP_CELLS:
        raise InputError(
            f"The sensitive columns make {cells:,} combinations, and the limit is "
            f"{limits.GROUP_CELLS:,}. Name fewer columns, or merge their categories."
        )
    notices += _absence_notices(groupings, {site: profiles[site] for site in federation.sites})
    return groupings


def _absence_notices(
    groupings: tuple[Grouping, ...], profiles: Mapping[str, Profile]
) -> Iterator[Notice]:
    for grouping in groupings:
        if absent := [site for site, p in profiles.items() if grouping.key not in p.columns]:
            detail = (
                f"The sensitive column {quoted(grouping.name)} is absent at {listed(absent)}, so "
                "those rows are in no group, and the gaps say nothing about them."
            )
            yield Notice(kind="fairness", column=grouping.name, detail=detail)


def _parse(entry: str, names: Mapping[str, str]) -> tuple[str, tuple[float, ...]]:
    if name_key(entry) in names:
        return name_key(entry), ()
    name, *texts = entry.split(":")
    if name_key(name) not in names:
        raise InputError(
            f"No site has the column {quoted(name)} given to --sensitive. "
            + suggestion(name, names.values())
        )
    try:
        cuts = tuple(map(float, texts))
    except ValueError:
        cuts = (math.nan,)
    if not all(map(math.isfinite, cuts)) or any(low >= high for low, high in pairwise(cuts)):
        raise InputError(
            f"--sensitive {quoted(entry)}: write rising numbers after the column, such as age:25:60."
        )
    return name_key(name), cuts


def _require_usable(
    key: str, name: str, cuts: tuple[float, ...], profiles: Mapping[str, Profile]
) -> None:
    if COORDINATOR in profiles and key not in profiles[COORDINATOR].columns:
        raise InputError(
            f"The validation file {quoted(profiles[COORDINATOR].file)} lacks the sensitive column "
            f"{quoted(name)}. Add it."
        )
    held = (profile.columns[key] for profile in profiles.values() if key in profile.columns)
    if not cuts and any(column.distinct_numbers > _MOST_NUMBERS for column in held):
        raise InputError(
            f"The sensitive column {quoted(name)} holds many different numbers. Cut it into bands, "
            f"such as --sensitive {quoted(name + ':25:60')}."
        )


def _named_groups(
    key: str, name: str, summaries: Mapping[str, Summary], notices: list[Notice]
) -> tuple[str, ...]:
    held = {
        site: set(s.categories[key].counts) for site, s in summaries.items() if key in s.categories
    }
    values = set().union(*held.values())
    if values <= FLAGS.keys() and len({FLAGS[value] for value in values}) < len(values):
        return ("no", "yes")
    several = [site for site in held if len(held[site]) > 1]
    for site in (site for site in several[1:] if held[site].isdisjoint(held[several[0]])):
        detail = (
            f"The sensitive column {quoted(name)} has {listed(sorted(held[several[0]]), 4)} at "
            f"{quoted(several[0])} and {listed(sorted(held[site]), 4)} at {quoted(site)}. If those are "
            "the same groups, the gaps are wrong: recode one file."
        )
        notices.append(Notice(kind="group-spelling", column=name, site=site, detail=detail))
    return tuple(sorted(values))


def _bands(cuts: tuple[float, ...]) -> tuple[str, ...]:
    """
    >>> _bands((25, 60))
    ('under 25', '25 to under 60', '60 and over')
    """
    middle = (f"{low:.12g} to under {high:.12g}" for low, high in pairwise(cuts))
    return (f"under {cuts[0]:.12g}", *middle, f"{cuts[-1]:.12g} and over")


def _chosen(
    asked: tuple[str, ...], values: Mapping[str, tuple[str, ...]]
) -> dict[str, tuple[str, ...]]:
    known = [value for own in values.values() for value in own]
    for name in (name for name in asked if category_key(name) not in map(category_key, known)):
        raise InputError(f"--groups: there is no group {quoted(name)}. {suggestion(name, known)}")
    keys = set(map(category_key, asked))
    return {key: tuple(v for v in own if category_key(v) in keys) for key, own in values.items()}
