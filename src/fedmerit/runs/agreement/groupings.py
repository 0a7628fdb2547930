"""Agreeing which groups the sensitive columns hold."""

import math
from collections.abc import Mapping
from itertools import pairwise

from fedmerit.core import limits
from fedmerit.core.errors import InputError, Notice, listed, quoted, suggestion
from fedmerit.data.agreeing.features import column_names, require_column
from fedmerit.data.agreeing.summaries import Profiles, Summary, categories_of, holders
from fedmerit.data.harmonising import category_key, name_key
from fedmerit.data.schema import Grouping, cell_count
from fedmerit.data.stops import stopping
from fedmerit.data.words import FLAGS
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import COORDINATOR
from fedmerit.federation.queries.summaries import Summarise
from fedmerit.runs.agreement.columns import own_summaries
from fedmerit.runs.study.settings import Study

_MOST_NUMBERS = 20


def agree_groupings(
    federation: Federation, study: Study, profiles: Profiles, notices: list[Notice]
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
    worded = Summarise(kinds={key: "category" for key in cuts if not cuts[key]})
    summaries = own_summaries(federation, worded)
    values = {
        key: _bands(own) if own else _named_groups(key, names[key], summaries, notices)
        for key, own in cuts.items()
    }
    known = [value for own in values.values() for value in own]
    for name in study.fairness.groups:
        if category_key(name) not in map(category_key, known):
            raise InputError(
                f"--groups: there is no group {quoted(name)}. {suggestion(name, known)}"
            )
    asked, groupings = set(map(category_key, study.fairness.groups)), []
    for key, name in ((key, names[key]) for key in cuts):
        chosen = tuple(value for value in values[key] if category_key(value) in asked)
        if len(chosen or values[key]) < 2:
            raise InputError(
                f"The sensitive column {quoted(name)} has fewer than two groups to compare"
                f"{' among --groups' if chosen else ''}. A group needs --min-count rows at one site. "
                "Check the column."
            )
        grouping = Grouping(key=key, name=name, values=values[key], cuts=cuts[key], chosen=chosen)
        groupings.append(grouping)
        if absent := [site for site in federation.sites if key not in profiles[site].columns]:
            detail = (
                f"The sensitive column {quoted(name)} is absent at {listed(absent)}, so "
                "those rows are in no group, and the gaps say nothing about them."
            )
            notices.append(Notice(kind="fairness", column=name, detail=detail))
    if (cells := cell_count(groupings)) > limits.GROUP_CELLS:
        raise InputError(
            f"The sensitive columns make {cells:,} combinations, and the limit is "
            f"{limits.GROUP_CELLS:,}. Name fewer columns, or merge their categories."
        )
    return tuple(groupings)


def _parse(entry: str, names: Mapping[str, str]) -> tuple[str, tuple[float, ...]]:
    if name_key(entry) in names:
        return name_key(entry), ()
    name, *texts = entry.split(":")
    require_column(name, "--sensitive", names)
    try:
        cuts = tuple(map(float, texts))
    except ValueError:
        cuts = (math.nan,)
    if not all(map(math.isfinite, cuts)) or any(low >= high for low, high in pairwise(cuts)):
        raise InputError(
            f"--sensitive {quoted(entry)}: write rising numbers after the column, such as age:25:60."
        )
    return name_key(name), cuts


def _require_usable(key: str, name: str, cuts: tuple[float, ...], profiles: Profiles) -> None:
    if COORDINATOR in profiles and key not in profiles[COORDINATOR].columns:
        raise InputError(
            f"The validation file {quoted(profiles[COORDINATOR].file)} lacks the sensitive column "
            f"{quoted(name)}. Add it."
        )
    held = holders(key, profiles).values()
    if not cuts and any(column.distinct_numbers > _MOST_NUMBERS for column in held):
        raise InputError(
            f"The sensitive column {quoted(name)} holds many different numbers. Cut it into bands, "
            f"such as --sensitive {quoted(name + ':25:60')}."
        )


def _named_groups(
    key: str, name: str, summaries: Mapping[str, Summary], notices: list[Notice]
) -> tuple[str, ...]:
    held = {site: set(own.counts) for site, own in categories_of(key, summaries).items()}
    values = set().union(*held.values())
    if values <= FLAGS.keys() and len({FLAGS[value] for value in values}) < len(values):
        return ("no", "yes")
    several = [site for site in held if len(held[site]) > 1]
    for site in (site for site in several[1:] if held[site].isdisjoint(held[several[0]])):
        detail = (
            f"The sensitive column {quoted(name)} has {listed(sorted(held[several[0]]), 4)} at "
            f"{quoted(several[0])} and {listed(sorted(held[site]), 4)} at {quoted(site)}. If those are "
            "the same groups, the gaps are wrong: give --recode."
        )
        notice = Notice(kind="group-spelling", column=name, site=site, detail=detail)
        notices.append(stopping(notice, len(held[site]) == len(held[several[0]])))
    return tuple(sorted(values))


def _bands(cuts: tuple[float, ...]) -> tuple[str, ...]:
    """
    >>> _bands((25, 60))
    ('under 25', '25 to under 60', '60 and over')
    """
    middle = (f"{low:.12g} to under {high:.12g}" for low, high in pairwise(cuts))
    return (f"under {cuts[0]:.12g}", *middle, f"{cuts[-1]:.12g} and over")
