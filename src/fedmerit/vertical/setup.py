"""The exchanges before vertical training: match the people, agree the columns, and join."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from fedmerit.core.errors import InputError, Notice, listed, quoted, suggestion
from fedmerit.core.options import by_site
from fedmerit.core.runtime import require_extra
from fedmerit.data import stops
from fedmerit.data.agreeing.disagreements import missing_notices, oddity_notices
from fedmerit.data.agreeing.features import agree_kinds, column_names
from fedmerit.data.agreeing.summaries import Profile
from fedmerit.data.harmonising import category_key, name_key
from fedmerit.data.schema import Grouping, Schema, Target
from fedmerit.fairness.outcomes import outcomes_compared
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import Among, Prepared
from fedmerit.federation.queries.reading import Describe
from fedmerit.models.stored import Roles, VerticalSchema
from fedmerit.runs.agreement.columns import extreme_notices, summarise
from fedmerit.runs.agreement.groupings import agree_groupings
from fedmerit.runs.agreement.notices import leak_notices
from fedmerit.runs.agreement.schema import model_spec
from fedmerit.runs.agreement.target import agree_target
from fedmerit.runs.commands.check import feature_summary
from fedmerit.runs.study.settings import Study
from fedmerit.runs.study.vertical import BY_PAILLIER, ENCRYPTED
from fedmerit.vertical.mail import Router
from fedmerit.vertical.queries import Align, Join

Profiles = Mapping[str, Profile]
_FEWEST_PEOPLE, _FEWEST_A_SIDE = 20, 5
_LEAKS_UNSEEN = (
    "Only the label holder's columns were checked for leaks of the label. A run shows each "
    "party's score alone."
)


def describe(federation: Federation, study: Study, label: str | None = None) -> dict[str, Profile]:
    request = partial(Describe, label=label, min_count=study.data.min_count)
    requests = {
        party: request(dialect=study.reading.dialect(party, federation.sites))
        for party in federation.sites
    }
    return federation.described(requests)


def check_parties(federation: Federation, study: Study, profiles: Profiles) -> dict[str, Any]:
    """For `fedmerit check`."""
    if study.data.label is None:
        raise InputError("Name the column to predict with --label.")
    parties = Parties(federation, study, profiles)
    stored = parties.agree_schema()
    ready, target = parties.join(stored), stored.target
    notices = *parties.notices, Notice(kind="unchecked", detail=_LEAKS_UNSEEN, caution=False)
    features = ((party, f) for party, own in stored.parties.items() for f in own.features)
    return {
        "label": target.name,
        "task": target.task,
        "classes": {group.name: group.rows for group in target.classes},
        "people": ready.rows_train + ready.rows_validation,
        "columns": {f"{party}={f.name}": feature_summary(f) for party, f in features},
        "warnings": [notice.model_dump() for notice in notices],
    }


class Parties:
    """The parties, once their ids are matched. To predict, `holder` is given, and no file needs a label.

    Attributes:
        shared: The people whom each other party has in common with the label holder.
        people: Those whom all have.
    """

    def __init__(
        self, federation: Federation, study: Study, profiles: Profiles, holder: str | None = None
    ) -> None:
        self._federation, self._study, self._profiles = federation, study, profiles
        self.notices: list[Notice] = []
        protocol, fewest = study.vertical.protocol, 1 if holder else _FEWEST_PEOPLE
        if len(profiles) < 2:
            raise InputError("A vertical study needs at least two parties. Give one file for each.")
        if protocol in BY_PAILLIER and not holder:
            require_extra("paillier", f"--protocol {protocol}")
        ids, as_numbers = self._id_columns(), study.vertical.id_match == "number"
        holder = holder or self._with_labels[0]
        self.roles = roles = Roles(parties=federation.sites, lead=holder, protocol=protocol)
        self.router = router = Router(federation, roles)
        self._request = request = Align(
            operation="id_style",
            roles=roles,
            ids=ids,
            as_numbers=as_numbers,
            label=study.data.label or "",
            holdout=study.data.holdout,
            seed=study.training.seed,
            label_epsilon=study.vertical.label_epsilon,
        )
        styles = {party: own.numbers("style", 3) for party, own in router.ask_all(request).items()}
        if study.vertical.id_match is None:
            require_one_style(ids[holder], styles)
        router.ask_holder(request.to("psi_request"))
        router.ask(roles.passive, request.to("psi_response"), "psi request")
        clear = router.ask_holder(request.to("intersect"), "psi key", "psi response")
        *pairs, self.people = map(int, clear.numbers("shared", len(roles.parties)))
        self.shared = dict(zip(roles.passive, pairs, strict=True))
        if self.people < fewest:
            counts = ", ".join(f"{n:,} with {quoted(party)}" for party, n in self.shared.items())
            raise InputError(
                f"The parties have {self.people or 'no'} ids in common in column {quoted(ids[holder])} "
                f"({quoted(holder)} shares {counts}), and a study needs {fewest}. Ids must be written "
                "alike, including case, prefixes and leading zeros. Check that they name the same people."
            )
        among = partial(Among, as_numbers=as_numbers, lead=holder)
        federation.matched = {
            party: among(id=ids[party], envelope=router.envelope("common", holder, party))
            for party in roles.parties
        }

    def agree_schema(self) -> VerticalSchema:
        study, holder, ids = self._study, self.roles.label_holder, self._request.ids
        self.notices += missing_notices(study.reading, self._profiles, are_seen=True)
        target = self._agree_label()
        schemas, groupings = self._agree_columns(target), self._agree_groups(target)
        groups = tuple(grouping for _, grouping in groupings)
        schemas[holder] = schemas[holder].model_copy(update={"groupings": groups})
        if senders := sorted({*self._with_labels, *dict(groupings)} - {holder}):
            detail = (
                f"The labels or sensitive groups at {listed(senders)} are sent to {quoted(holder)}."
            )
            self.notices.append(Notice(kind="sent-to-lead", detail=detail, caution=False))
        self.notices = stops.accepted(self.notices, study.data.accept)
        return VerticalSchema(
            roles=self.roles,
            id=ids[holder],
            other_ids={party: name for party, name in ids.items() if name != ids[holder]},
            as_numbers=self._request.as_numbers,
            parties=schemas,
            groupings=groupings,
            model=model_spec(study, list(self._profiles), False),
        )

    def join(self, stored: VerticalSchema) -> Prepared:
        """Gather the labels, hold people out, and have each party encode its rows."""
        router, holder, target = self.router, stored.roles.label_holder, stored.target
        if epsilon := self._study.vertical.label_epsilon:
            # The classes' exact sizes are no business of the other parties.
            blank = tuple(found.model_copy(update={"rows": 0}) for found in target.classes)
            target = target.model_copy(update={"classes": blank})
        request = self._request.to("send_labels", target=target, groupings=stored.groupings)
        router.ask_all(request, "common")
        clear = router.ask_holder(request.to("hold_out"), "common", "outcomes")
        labelled, values = map(int, clear.numbers("labelled", 2))
        if labelled < _FEWEST_PEOPLE or values < 2:
            raise InputError(
                f"Of the {self.people:,} people whom all parties have, {labelled:,} have a label, in "
                f"{values} different values. That is too few to learn from. Check --label."
            )
        requests = {}
        for party, schema in stored.parties.items():
            join = Join(
                roles=stored.roles,
                id=stored.id_column(party),
                as_numbers=stored.as_numbers,
                agreed=schema if party == holder else schema.model_copy(update={"target": target}),
                model=stored.model,
                all_inputs=sum(
                    s.numeric_inputs + len(s.categories) for s in stored.parties.values()
                ),
                optimizer="adam" if self._study.training.learning_rate is None else "sgd",
                label_epsilon=epsilon,
            )
            requests[party] = router.addressed(party, join, "samples", "labels")
        ready = self._federation.ask(requests, Prepared)[holder]
        if min(ready.rows_train, ready.rows_validation) < _FEWEST_A_SIDE:
            raise InputError(
                f"Of {labelled:,} people, {ready.rows_validation:,} would be held out, and each side "
                f"needs {_FEWEST_A_SIDE}. Change --holdout."
            )
        leaks = leak_notices(stored.parties[holder], {holder: ready})
        self.notices = [*leaks, *self._overlap_notices(labelled), *self.notices]
        return ready

    def _id_columns(self) -> dict[str, str]:
        settings, profiles = self._study.vertical, self._profiles
        for party, _ in by_site(settings.id):
            if party is not None and party not in profiles:
                hint = suggestion(party, profiles)
                raise InputError(f"--id names no site: {quoted(party)}. {hint}")
        ids = {party: settings.id_column(party) for party in profiles}
        for party, profile in profiles.items():
            if name_key(ids[party]) not in profile.columns:
                hint = suggestion(ids[party], (column.name for column in profile.columns.values()))
                raise InputError(
                    f"Site {quoted(party)}, file {quoted(profile.file)}: there is no column "
                    f"{quoted(ids[party])} for --id. {hint} If it has another name there, add --id "
                    f"{quoted(f'{party}=COLUMN')}."
                )
        return ids

    @cached_property
    def _with_labels(self) -> list[str]:
        """The one with the most labels first."""
        label, profiles = self._study.data.label or "", self._profiles
        key = name_key(label)
        counts = {p: own.columns[key].filled for p, own in profiles.items() if key in own.columns}
        holders = [party for party, count in counts.items() if count]
        if not holders or any(key == name_key(self._study.vertical.id_column(p)) for p in holders):
            raise InputError(
                f"No party has labels in a column {quoted(label)}, apart from --id. "
                + suggestion(label, column_names(profiles).values())
            )
        return sorted(holders, key=lambda party: -counts[party])

    def _agree_label(self) -> Target:
        study, protocol, holders = self._study, self.roles.protocol, self._with_labels
        holding = self._federation.among(holders)
        labelled = describe(holding, study, study.data.label)
        target, _ = agree_target(holding, study, labelled, self.notices)
        # A row without a label here may have one elsewhere, so it must come back.
        describe(self._federation.among([p for p in holders if labelled[p].unlabelled]), study)
        if protocol in ENCRYPTED and target.task == "multiclass":
            raise InputError(
                f"{protocol} is for two classes or a number. Give --positive, or --protocol split."
            )
        if study.vertical.label_epsilon and target.task != "binary":
            raise InputError(
                f"--label-epsilon randomises two classes, and {quoted(target.name)} makes a {target.task} "
                "task. Name the positive values with --positive, or leave it out."
            )
        faults = study.simulation.faults
        if any(f.kind == "label-noise" for p in self.roles.passive for f in faults.get(p, ())):
            raise InputError(f"Plant label-noise at the label holder, {quoted(holders[0])}.")
        return target

    def _agree_columns(self, target: Target) -> dict[str, Schema]:
        """From the people whom all parties have, since the rest may be quite unlike them."""
        drop, numeric, categorical = map(self._by_party, ("drop", "numeric", "categorical"))
        label, kinds, schemas = self._study.data.label, {}, {}
        for party, profile in self._profiles.items():
            unused = [*drop[party], self._request.ids[party]]
            kinds[party], left_out = agree_kinds(
                {party: profile}, label, unused, numeric[party], categorical[party]
            )
            doubts = (Notice(kind="reading", detail=doubt) for doubt in profile.doubts)
            self._note(party, *left_out, *doubts)
        for party, profile in self._profiles.items():
            found = summarise(self._federation.among([party]), kinds[party], tames=True)
            names = column_names({party: profile})
            numbers, categories, unusable = found.features(kinds[party], names, self.people, "wild")
            odd = oddity_notices((*numbers, *categories), found.named, found.distorted)
            self._note(party, *unusable, *odd, *extreme_notices(numbers, found))
            units = {own.key: profile.columns[own.key].unit for own in numbers}
            numbers = tuple(own.in_unit(units[own.key]) for own in numbers)
            schemas[party] = Schema(numbers=numbers, categories=categories, target=target)
            is_used = numbers or categories or target.key in profile.columns
            if not (is_used or self._by_party("sensitive")[party]):
                reasons = " ".join(notice.detail for notice in self.notices if notice.site == party)
                problem = (
                    f"Site {quoted(party)} has no column to learn from. Leave it out. {reasons}"
                )
                raise InputError(problem.strip())
        if not any(schema.features for schema in schemas.values()):
            raise InputError("No column is left to learn from. Add one, or give fewer to --drop.")
        return schemas

    def _agree_groups(self, target: Target) -> tuple[tuple[str, Grouping], ...]:
        fairness, profiles, found = self._study.fairness, self._profiles, []
        if fairness.sensitive:
            outcomes_compared(target, fairness.favourable)
        if fairness.fair and target.task != "binary":
            raise InputError(
                f"--fair needs two classes to predict, but the label makes a {target.task} task. "
                "Remove --fair, or name its positive values with --positive."
            )
        wanted = set(map(category_key, fairness.groups))
        for party, entries in self._by_party("sensitive").items():
            if not entries:
                continue
            own = self._study.with_options(sensitive=tuple(entries), groups=())
            alone = self._federation.among([party])
            for grouping in agree_groupings(alone, own, {party: profiles[party]}, []):
                chosen = tuple(value for value in grouping.values if category_key(value) in wanted)
                # A name that several parties use stays tied to its party.
                shared = sum(grouping.key in profile.columns for profile in profiles.values()) > 1
                name = f"{party}={grouping.name}" if shared else grouping.name
                found.append((party, grouping.model_copy(update={"name": name, "chosen": chosen})))
        matched = {category_key(value) for _, grouping in found for value in grouping.chosen}
        if wanted - matched or any(len(grouping.chosen) == 1 for _, grouping in found):
            raise InputError(
                f"--groups must name two or more groups of a sensitive column, not {listed(fairness.groups)}."
            )
        return tuple(found)

    def _by_party(self, option: str) -> dict[str, list[str]]:
        """The columns that an option names. One that several parties have is written PARTY=COLUMN."""
        profiles = self._profiles
        found: dict[str, list[str]] = {party: [] for party in profiles}
        for entry in self._study.option(option):
            party, _, column = entry.partition("=")
            is_named = party in profiles and column
            among, column = ({party: profiles[party]}, column) if is_named else (profiles, entry)
            keys = {name_key(column), name_key(column.partition(":")[0])}
            holders = [party for party, own in among.items() if keys & own.columns.keys()]
            if not holders:
                hint = suggestion(column, column_names(among).values())
                raise InputError(
                    f"No party has the column {quoted(entry)} given to --{option}. {hint}"
                )
            if len(holders) > 1:
                raise InputError(
                    f"--{option}: {listed(holders)} each have a column {quoted(column)}. Say whose, such "
                    f"as {quoted(f'{holders[0]}={column}')}."
                )
            found[holders[0]].append(column)
        return found

    def _note(self, party: str, *notices: Notice) -> None:
        for notice in notices:
            detail = f"At {quoted(party)}: {notice.detail}"
            self.notices.append(notice.model_copy(update={"site": party, "detail": detail}))

    def _overlap_notices(self, labelled: int) -> Iterator[Notice]:
        party, smallest = min(self._profiles.items(), key=lambda own: own[1].rows)
        if self.people < 0.8 * smallest.rows:
            detail = (
                f"Only {self.people:,} people are in every file, of {smallest.rows:,} at {quoted(party)}. "
                "The results describe those people alone. If you expected more, check how the ids are "
                "written."
            )
            yield Notice(kind="little-overlap", detail=detail)
        if labelled < self.people:
            detail = f"People without a label are left out: {self.people - labelled:,}."
            yield Notice(kind="unlabelled-rows", detail=detail)


def require_one_style(column: str, styles: Mapping[str, np.ndarray]) -> None:
    """Refuse to guess whether 007 is 7. Either guess could silently lose or confuse people."""
    for one, (padded, _, width) in styles.items():
        for other, (also_padded, shorter, own_width) in styles.items():
            if padded and own_width and (own_width != width or (shorter and not also_padded)):
                raise InputError(
                    f"Column {quoted(column)}: ids at {quoted(one)} have leading zeros, as in 007, and those "
                    f"at {quoted(other)} have fewer or none, as in 7. Give --id-match number if those are "
                    "the same person, or --id-match text if not."
                )
