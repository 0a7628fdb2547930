"""Agreeing the outcome of a study with `--time`: the event, and the grid on which curves are reported."""

from collections.abc import Mapping

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.notices import Notice
from fedmerit.data import disagreements, follow_up, labels
from fedmerit.data.kinds import column_names, require_one_unit
from fedmerit.data.pooling import pool_moments
from fedmerit.data.schema import FollowUp, Target
from fedmerit.data.spelling import name_key
from fedmerit.data.summaries import Profile, Summary
from fedmerit.federation.server import Federation
from fedmerit.study.settings import Study
from fedmerit.workflows.column_summaries import as_summaries, count_classes, summarise


def agree_survival(
    federation: Federation, study: Study, profiles: Mapping[str, Profile], notices: list[Notice]
) -> tuple[Target, dict[str, Summary]]:
    key = name_key(study.data.label or "")
    name, columns = column_names(profiles)[key], [p.columns[key] for p in profiles.values()]
    if not study.data.positive:
        follow_up.require_event_column(name, columns)
    numeric = labels.is_numeric(columns)
    classes, totals = count_classes(federation, numeric)
    target = labels.with_rows(
        follow_up.agree_event(key, name, numeric, classes, study.data.positive), totals
    )
    notices += follow_up.eventless_notices(target, classes, federation.rule.least)
    time = _agree_time(federation, study, profiles, notices)
    return target.model_copy(update={"time": time}), as_summaries(classes)


def _agree_time(
    federation: Federation, study: Study, profiles: Mapping[str, Profile], notices: list[Notice]
) -> FollowUp:
    key = name_key(study.data.time or "")
    name = column_names(profiles)[key]
    require_one_unit(name, {site: profile.columns[key] for site, profile in profiles.items()})
    found = summarise(federation, {key: "number"})
    moments = {site: own.moments[key] for site, own in found.own.items() if key in own.moments}
    mean, deviation = pool_moments([found.moments[key]]) or (0.0, 0.0)
    if deviation == 0:
        raise InputError(
            f"Column {quoted(name)} has one time for all but fewer than --min-count people, so events "
            "cannot be put in order. Check --time, or leave it out and use --model glm."
        )
    spreads = {s: (m.mean, m.variance**0.5) for s, m in moments.items() if m.mean and m.variance}
    notices += disagreements.unit_notices(name, spreads)
    return FollowUp(
        key=key,
        name=name,
        grid=follow_up.time_grid(mean, deviation, study.model.horizon),
        strata=federation.sites,
        horizon=study.model.horizon,
        threshold=study.evidence.threshold or 0.5,
    )
