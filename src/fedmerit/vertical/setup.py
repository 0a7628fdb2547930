"""The exchanges before vertical training: agree the columns, match the people, and join."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from fedmerit.core.errors import InputError, Notice, listed, quoted, suggestion
from fedmerit.core.options import by_site
from fedmerit.core.runtime import require_extra
from fedmerit.data.disagreements import missing_notices
from fedmerit.data.spelling import name_key
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import Among, Prepared
from fedmerit.models.stored import Roles, VerticalSchema
from fedmerit.runs.agreement.notices import leak_notices
from fedmerit.runs.agreement.schema import model_spec
from fedmerit.runs.study.settings import Study
from fedmerit.runs.study.vertical import ENCRYPTED
from fedmerit.vertical import columns
from fedmerit.vertical.protocols import Router
from fedmerit.vertical.queries import Align, Join

_FEWEST_PEOPLE, _FEWEST_A_SIDE = 20, 5


@dataclass(frozen=True)
class Matched:
    """`shared` counts the people whom each party has in common with the label holder."""

    router: Router
    request: Align
    shared: dict[str, int]
    people: int


@dataclass(frozen=True)
class Aligned:
    router: Router
    ready: Prepared
    shared: dict[str, int]
    notices: list[Notice]


def match_ids(
    federation: Federation, study: Study, profiles: columns.Profiles, holder: str | None = None
) -> Matched:
    """`holder` is given to predict with a finished model, where no file need have a label."""
    if len(profiles) < 2:
        raise InputError("A vertical study needs at least two parties. Give one file for each.")
    if study.vertical.protocol in ("paillier", "secureboost") and not holder:
        require_extra("paillier", f"--protocol {study.vertical.protocol}")
    ids = _id_columns(study, profiles)
    fewest = 1 if holder else _FEWEST_PEOPLE
    holder = holder or columns.label_holders(study, profiles)[0]
    roles = Roles(parties=federation.sites, lead=holder, protocol=study.vertical.protocol)
    router = Router(federation, roles)
    base = Align(
        operation="id_style",
        roles=roles,
        ids=ids,
        as_numbers=study.vertical.id_match == "number",
        label=study.data.label or "",
        holdout=study.data.holdout,
        seed=study.training.seed,
        label_epsilon=study.vertical.label_epsilon,
    )

    def operation(name: str) -> Align:
        return base.model_copy(update={"operation": name})

    styles = {
        p: clear.numbers("style", 3)
        for p, clear in router.broadcast(roles.parties, operation("id_style")).items()
    }
    if study.vertical.id_match is None:
        require_one_style(ids[holder], styles)
    router.broadcast([roles.label_holder], operation("psi_request"))
    router.broadcast(roles.passive, operation("psi_response"), "psi request")
    clear = router.broadcast(
        [roles.label_holder], operation("intersect"), "psi key", "psi response"
    )[roles.label_holder]
    *pairs, everywhere = map(int, clear.numbers("shared", len(roles.parties)))
    shared = dict(zip(roles.passive, pairs, strict=True))
    if everywhere < fewest:
        counts = ", ".join(f"{count:,} with {quoted(party)}" for party, count in shared.items())
        raise InputError(
            f"The parties have {everywhere or 'no'} ids in common in column {quoted(ids[holder])} "
            f"({quoted(roles.label_holder)} shares {counts}), and a study needs {fewest}. Ids must be "
            "written alike, including case, prefixes and leading zeros. Check that they name the same "
            "people."
        )
    federation.matched = {
        party: Among(
            id=ids[party],
            as_numbers=base.as_numbers,
            lead=holder,
            envelope=router.mail(party, "common")["common"][holder],
        )
        for party in roles.parties
    }
    return Matched(router, base, shared, everywhere)


def agree_schema(
    matched: Matched, study: Study, profiles: columns.Profiles
) -> tuple[VerticalSchema, list[Notice]]:
    federation, holders, notices = (
        matched.router.federation,
        columns.label_holders(study, profiles),
        list(missing_notices(study.reading.missing, profiles)),
    )
    target = columns.agree_label(federation, study, holders, notices)
    if study.vertical.protocol in ENCRYPTED and target.task == "multiclass":
        raise InputError(
            f"{study.vertical.protocol} is for two classes or a number. Give --positive, or --protocol split."
        )
    if study.vertical.label_epsilon and target.task != "binary":
        raise InputError(
            f"--label-epsilon randomises two classes, and {quoted(target.name)} makes a {target.task} "
            "task. Name the positive values with --positive, or leave it out."
        )
    for party in study.simulation.plant and profiles.keys() - {holders[0]}:
        if any(fault.kind == "label-noise" for fault in study.simulation.faults.get(party, ())):
            raise InputError(f"Plant label-noise at the label holder, {quoted(holders[0])}.")
    schemas = columns.agree_columns(federation, study, profiles, target, matched.people, notices)
    groupings = columns.agree_groups(federation, study, profiles, target)
    holder, ids = holders[0], matched.request.ids
    schemas[holder] = schemas[holder].model_copy(
        update={"groupings": tuple(g for _, g in groupings)}
    )
    if senders := sorted({*holders, *(party for party, _ in groupings)} - {holder}):
        detail = (
            f"The labels or sensitive groups at {listed(senders)} are sent to {quoted(holder)}."
        )
        notices.append(Notice(kind="sent-to-lead", detail=detail, caution=False))
    stored_schema = VerticalSchema(
        roles=matched.router.roles,
        id=ids[holder],
        other_ids={party: name for party, name in ids.items() if name != ids[holder]},
        as_numbers=study.vertical.id_match == "number",
        parties=schemas,
        groupings=groupings,
        model=model_spec(study, list(profiles), False),
    )
    return stored_schema, notices


def align(
    matched: Matched, study: Study, stored_schema: VerticalSchema, profiles: columns.Profiles
) -> Aligned:
    router, roles, everywhere = matched.router, stored_schema.roles, matched.people
    common = {"roles": roles, "as_numbers": stored_schema.as_numbers}
    target = stored_schema.target
    if study.vertical.label_epsilon:
        # The classes' exact sizes are no business of the other parties.
        blank = tuple(found.model_copy(update={"rows": 0}) for found in target.classes)
        target = target.model_copy(update={"classes": blank})

    def operation(name: str) -> Align:
        return matched.request.model_copy(
            update={
                "operation": name,
                "target": target,
                "groupings": stored_schema.groupings,
            }
        )

    router.broadcast(roles.parties, operation("send_labels"), "common")
    clear = router.broadcast([roles.label_holder], operation("hold_out"), "common", "outcomes")[
        roles.label_holder
    ]
    people, values = map(int, clear.numbers("labelled", 2))
    if people < _FEWEST_PEOPLE or values < 2:
        raise InputError(
            f"Of the {everywhere:,} people whom all parties have, {people:,} have a label, in {values} "
            "different values. That is too few to learn from. Check --label."
        )
    requests = {
        party: Join.model_validate(
            {
                **common,
                "id": stored_schema.id_column(party),
                "agreed": schema
                if party == roles.label_holder
                else schema.model_copy(update={"target": target}),
                "model": stored_schema.model,
                "all_inputs": sum(
                    s.numeric_inputs + len(s.categories) for s in stored_schema.parties.values()
                ),
                "optimizer": "adam" if study.training.learning_rate is None else "sgd",
                "label_epsilon": study.vertical.label_epsilon,
                "mail": router.mail(party, "samples", "labels"),
            }
        )
        for party, schema in stored_schema.parties.items()
    }
    ready = router.federation.ask(requests, Prepared)[roles.label_holder]
    if min(ready.rows_train, ready.rows_validation) < _FEWEST_A_SIDE:
        raise InputError(
            f"Of {people:,} people, {ready.rows_validation:,} would be held out, and each side needs "
            f"{_FEWEST_A_SIDE}. Change --holdout."
        )
    notices = [
        *leak_notices(stored_schema.parties[roles.label_holder], {roles.label_holder: ready}),
        *_overlap_notices(profiles, everywhere, people),
    ]
    return Aligned(router, ready, matched.shared, notices)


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


def _id_columns(study: Study, profiles: columns.Profiles) -> dict[str, str]:
    for party, _ in by_site(study.vertical.id):
        if party is not None and party not in profiles:
            raise InputError(f"--id names no site: {quoted(party)}. {suggestion(party, profiles)}")
    ids = {party: study.vertical.id_column(party) for party in profiles}
    for party, profile in profiles.items():
        if name_key(ids[party]) not in profile.columns:
            raise InputError(
                f"Site {quoted(party)}, file {quoted(profile.file)}: there is no column "
                f"{quoted(ids[party])} for --id. "
                + suggestion(ids[party], (c.name for c in profile.columns.values()))
                + f" If it has another name there, add --id {quoted(f'{party}=COLUMN')}."
            )
    return ids


def _overlap_notices(profiles: columns.Profiles, common: int, labelled: int) -> Iterator[Notice]:
    smallest = min(profiles, key=lambda party: profiles[party].rows)
    if common < 0.8 * profiles[smallest].rows:
        detail = (
            f"Only {common:,} people are in every file, of {profiles[smallest].rows:,} at "
            f"{quoted(smallest)}. The results describe those people alone. If you expected more, check "
            "how the ids are written."
        )
        yield Notice(kind="little-overlap", detail=detail)
    if labelled < common:
        yield Notice(
            kind="unlabelled-rows",
            detail=f"People without a label are left out: {common - labelled:,}.",
        )
