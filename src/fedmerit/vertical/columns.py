"""Agreeing each party's own columns, the label and the sensitive groups."""

from collections.abc import Iterable, Mapping

from fedmerit.core.errors import InputError, Notice, listed, quoted, suggestion
from fedmerit.data.disagreements import oddity_notices
from fedmerit.data.kinds import agree_kinds, column_names
from fedmerit.data.schema import Grouping, Schema, Target
from fedmerit.data.spelling import category_key, name_key
from fedmerit.data.summaries import Profile
from fedmerit.fairness.outcomes import outcomes_compared
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.queries.reading import Describe
from fedmerit.runs.agreement.columns import extreme_notices, summarise
from fedmerit.runs.agreement.groupings import agree_groupings
from fedmerit.runs.agreement.schema import agree_target
from fedmerit.runs.study.settings import Study

Profiles = Mapping[str, Profile]


def describe(federation: Federation, study: Study, label: str | None = None) -> dict[str, Profile]:
    requests = {
        party: Describe(
            label=label, dialect=study.reading.dialect(party), min_count=study.data.min_count
        )
        for party in federation.sites
    }
    return federation.described(requests)


def label_holders(study: Study, profiles: Profiles) -> list[str]:
    """The one with the most labels first."""
    key = name_key(study.data.label or "")
    holders = [
        party
        for party, found in profiles.items()
        if key in found.columns and found.columns[key].filled
    ]
    if not holders or any(key == name_key(study.vertical.id_column(party)) for party in holders):
        raise InputError(
            f"No party has labels in a column {quoted(study.data.label or '')}, apart from --id. "
            + suggestion(study.data.label or "", column_names(profiles).values())
        )
    return sorted(holders, key=lambda party: -profiles[party].columns[key].filled)


def agree_label(
    federation: Federation, study: Study, holders: list[str], notices: list[Notice]
) -> Target:
    holding = federation.among(holders)
    labelled = describe(holding, study, study.data.label)
    target, _ = agree_target(holding, study, labelled, notices)
    # A row without a label here may have one elsewhere, so it must come back.
    describe(federation.among([party for party in holders if labelled[party].unlabelled]), study)
    return target


def agree_columns(
    federation: Federation,
    study: Study,
    profiles: Profiles,
    target: Target,
    people: int,
    notices: list[Notice],
) -> dict[str, Schema]:
    """From the `people` whom all parties have, since the rest may be quite unlike them."""
    named = {
        option: by_party(study.option(option), f"--{option}", profiles)
        for option in ("drop", "numeric", "categorical")
    }
    kinds, schemas = {}, {}
    for party, profile in profiles.items():
        drop, numeric, categorical = (own[party] for own in named.values())
        kinds[party], left_out = agree_kinds(
            {party: profile},
            study.data.label,
            [*drop, study.vertical.id_column(party)],
            numeric,
            categorical,
        )
        notices += _of(
            party, [*left_out, *(Notice(kind="reading", detail=d) for d in profile.doubts)]
        )
    for party, profile in profiles.items():
        found = summarise(federation.among([party]), kinds[party], tames=True)
        numbers, categories, unusable = found.features(
            kinds[party], column_names({party: profile}), people, "wild"
        )
        odd = oddity_notices((*numbers, *categories), found.named)
        notices += _of(party, [*unusable, *odd, *extreme_notices(numbers, found)])
        numbers = tuple(f.model_copy(update={"unit": profile.columns[f.key].unit}) for f in numbers)
        schemas[party] = Schema(numbers=numbers, categories=categories, target=target)
        if (
            not schemas[party].features
            and target.key not in profile.columns
            and not _sensitive(study, profiles)[party]
        ):
            reasons = " ".join(notice.detail for notice in notices if notice.site == party)
            raise InputError(
                f"Site {quoted(party)} has no column to learn from. Leave it out. {reasons}".strip()
            )
    if not any(schema.features for schema in schemas.values()):
        raise InputError("No column is left to learn from. Add one, or --drop less.")
    return schemas


def agree_groups(
    federation: Federation, study: Study, profiles: Profiles, target: Target
) -> tuple[tuple[str, Grouping], ...]:
    if study.fairness.sensitive:
        outcomes_compared(target, study.fairness.favourable)
    if study.fairness.fair and target.task != "binary":
        raise InputError(
            f"--fair needs two classes to predict, but the label makes a {target.task} task. "
            "Remove --fair, or name its positive values with --positive."
        )
    held = {party: tuple(own) for party, own in _sensitive(study, profiles).items() if own}
    found, unmatched = [], {category_key(name): name for name in study.fairness.groups}
    for party, entries in held.items():
        own = study.with_options(sensitive=entries, groups=())
        for grouping in agree_groupings(
            federation.among([party]), own, {party: profiles[party]}, []
        ):
            chosen = tuple(
                v
                for v in grouping.values
                if category_key(v) in map(category_key, study.fairness.groups)
            )
            unmatched = {
                k: name for k, name in unmatched.items() if k not in map(category_key, chosen)
            }
            # A name that several parties use stays tied to its party.
            shared = sum(grouping.key in profile.columns for profile in profiles.values()) > 1
            name = f"{party}={grouping.name}" if shared else grouping.name
            found.append((party, grouping.model_copy(update={"name": name, "chosen": chosen})))
    if unmatched or any(len(grouping.chosen) == 1 for _, grouping in found):
        raise InputError(
            f"--groups must name two or more groups of a sensitive column, not "
            f"{listed(study.fairness.groups)}."
        )
    return tuple(found)


def by_party(entries: Iterable[str], option: str, profiles: Profiles) -> dict[str, list[str]]:
    """A column that several parties have is written PARTY=COLUMN."""
    found: dict[str, list[str]] = {party: [] for party in profiles}
    for entry in entries:
        party, _, rest = entry.partition("=")
        among, column = ([party], rest) if party in profiles and rest else (list(profiles), entry)
        keys = {name_key(column), name_key(column.partition(":")[0])}
        holders = [party for party in among if keys & profiles[party].columns.keys()]
        if not holders:
            known = column_names({party: profiles[party] for party in among}).values()
            raise InputError(
                f"No party has the column {quoted(entry)} given to {option}. "
                + suggestion(column, known)
            )
        if len(holders) > 1:
            raise InputError(
                f"{option}: {listed(holders)} each have a column {quoted(column)}. Say whose, such as "
                f"{quoted(f'{holders[0]}={column}')}."
            )
        found[holders[0]].append(column)
    return found


def _sensitive(study: Study, profiles: Profiles) -> dict[str, list[str]]:
    return by_party(study.fairness.sensitive, "--sensitive", profiles)


def _of(party: str, notices: Iterable[Notice]) -> list[Notice]:
    return [
        n.model_copy(update={"site": party, "detail": f"At {quoted(party)}: {n.detail}"})
        for n in notices
    ]
