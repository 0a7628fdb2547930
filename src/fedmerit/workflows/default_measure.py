"""Whether a study can be valued by `aumann-shapley`, the default to pay on, and on which inputs."""

from collections.abc import Mapping

from fedmerit.contribution.aumann_shapley import TOO_FEW
from fedmerit.contribution.basis_size import choose_basis
from fedmerit.contribution.measures import AUMANN_SHAPLEY, MEASURES
from fedmerit.contribution.safe_basis import choose_folds
from fedmerit.core.errors import InputError, listed
from fedmerit.core.needs import Need
from fedmerit.core.notices import Notice
from fedmerit.data.schema import Schema
from fedmerit.data.summaries import Profile
from fedmerit.federation.server import Federation
from fedmerit.ledger.records import SiteRows
from fedmerit.ledger.valuation_records import BasisSize
from fedmerit.models.basis import linear_width
from fedmerit.queries import PathSums
from fedmerit.queries.valuation import OwnValue
from fedmerit.study.choices import choices, offers
from fedmerit.study.settings import Study

_UNREWARDED = (
    "The measure in its place treats a site as one player, whatever it holds. It rewards neither more "
    "rows nor better labels in proportion, and a site gains by entering as several. --split can pay "
    "for rows beside it."
)


def plan_basis(
    federation: Federation,
    study: Study,
    schema: Schema,
    sites: Mapping[str, SiteRows],
    profiles: Mapping[str, Profile],
) -> tuple[BasisSize | None, list[Notice]]:
    """None where the measure is not wanted, or cannot be had."""
    asked = study.contribution.measure
    if asked and AUMANN_SHAPLEY not in asked:
        return None, []
    obstacle = _obstacle(study, schema, sites, profiles)
    if obstacle := obstacle or (None if choose_folds(federation, schema) else TOO_FEW):
        if asked:
            raise InputError(f"{AUMANN_SHAPLEY} {obstacle}. Choose another --measure.")
        detail = f"The usual measure, {AUMANN_SHAPLEY}, {obstacle}. {_UNREWARDED}"
        return None, [Notice(kind="other-measure", detail=detail)]
    basis = choose_basis(
        linear_width(schema),
        sum(rows.rows_train + rows.rows_validation for rows in sites.values()),
        len(sites),
        schema.target.outputs,
        offers(study, Need.LINEAR_MODEL),
        study.privacy.secure_aggregation,
    )
    allowed = _allowed_parameters(sites, profiles)
    if not (strict := [s for s, most in allowed.items() if most < basis.linear + basis.features]):
        return basis, []
    features = min(allowed.values()) - basis.linear
    detail = (
        f"`max_parameter_ratio` in the policy of {listed(strict)} leaves room for {features} of "
        f"{basis.features} random features, so the values see less of what is not linear. They "
        "differ from those of a simulation, which has no such limit."
    )
    notice = Notice(kind="smaller-basis", detail=detail)
    return BasisSize(linear=basis.linear, features=features), [notice]


def _obstacle(
    study: Study, schema: Schema, sites: Mapping[str, SiteRows], profiles: Mapping[str, Profile]
) -> str | None:
    for need in (need for need in Need if need in MEASURES[AUMANN_SHAPLEY].needs):
        for choice in (choice for choice in choices(study) if need in choice.withholds):
            return f"needs {need.value}, but {choice.name} {choice.withholds[need]}"
    if not schema.features:
        return "values the rows of tables, and a dataset has no columns"
    for kind in (PathSums.permission, OwnValue.permission):
        if refusing := [site for site in sites if kind in profiles[site].refuses]:
            return f"needs {kind} requests, which the policy of {listed(refusing)} refuses"
    inputs = linear_width(schema)
    if small := [s for s, most in _allowed_parameters(sites, profiles).items() if most < inputs]:
        return (
            f"fits {inputs:,} parameters, too many for the rows of {listed(small)} by "
            "`max_parameter_ratio` in their policy"
        )
    return None


def _allowed_parameters(
    sites: Mapping[str, SiteRows], profiles: Mapping[str, Profile]
) -> dict[str, int]:
    ratios = {site: profiles[site].max_parameter_ratio for site in sites}
    return {site: int(ratio * sites[site].rows_train) for site, ratio in ratios.items() if ratio}
