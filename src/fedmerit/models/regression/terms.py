"""From a formula to the schema's products, with knots that the sites agree from rounded totals."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise, product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedmerit.core import limits
from fedmerit.core.errors import InputError, Notice, quoted
from fedmerit.data.design import level_codes
from fedmerit.data.encoding import missing_numbers
from fedmerit.data.expressions.formula import Formula, Term, Variable
from fedmerit.data.harmonising import category_key, name_key
from fedmerit.data.schema import RARE, CategoryFeature, Factor, Input, NumberFeature, Role
from fedmerit.federation.disclosure import in_runs
from fedmerit.federation.messages import Sums
from fedmerit.federation.query import Statistic, are_counts, registered
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.family import Setup
from fedmerit.models.regression.narrowing import narrow, prepare_anew
from fedmerit.models.settings import ModelSettings

# Standardised values, a fiftieth of a deviation apart near the mean.
_VALUES = np.sinh(np.arange(-150, 151) / 50)
# By the number of knots, the share of rows beyond each outer one (Harrell 2015).
_OUTER = {3: 0.1, 4: 0.05, 5: 0.05, 6: 0.05}
# One factor of a product: its name, itself, and its usual size.
Piece = tuple[str, Factor, float]


@registered
class KnotCounts(Statistic):
    """`[numbers, values]`: the people whose standardised value lies nearest to each of a fixed grid."""

    name = "knot-counts"
    permission = "summarise"
    only_in = ("exact", "regression", "formula")
    is_total = True
    leaves = "To place a spline's knots, the people in narrow bands of its column."
    behind = "Neighbouring values are first joined until they are of enough people."
    numbers: tuple[int, ...]

    def sums(self, site: SiteData) -> np.ndarray:
        rows = site.learner.fitted_rows(every_row=True)
        found = np.zeros((len(self.numbers), len(_VALUES)))
        if rows.persons is not None:
            rows = rows.take(np.unique(rows.persons, return_index=True)[1])
        missing = missing_numbers(rows, site.learner.schema)
        for own, place in zip(found, self.numbers, strict=True):
            values = np.sort(rows.numbers[~missing[:, place], place])
            values, below = in_runs(values, np.arange(len(values) + 1.0), site.rule)
            np.add.at(own, ((_VALUES[1:] + _VALUES[:-1]) / 2).searchsorted(values), np.diff(below))
        return found

    def people(self, reply: Sums, site: SiteData) -> ArrayLike:
        return reply.sums

    def is_plausible(self, sums: np.ndarray) -> bool:
        return are_counts(sums)


def add_terms(setup: Setup, build: Callable[..., Any]) -> None:
    """Give the schema's inputs their roles and their products, and narrow those too."""
    asked, schema = setup.options.topic(ModelSettings), setup.stored.table
    formula, inputs = asked.terms, {feature.key: feature for feature in schema.features}
    offsets = formula.offsets if formula else []
    for name in filter(None, (asked.by, asked.weight_column, *(own.column for own in offsets))):
        if name_key(name) not in inputs:
            raise InputError(
                f"The study cannot do without {quoted(name)}. {_why_absent(name, setup.notices)} Change "
                "the option that names it."
            )
    if offsets and schema.target.task == "multiclass" and formula:
        formula.source.refuse(
            offsets[0].node,
            "needs one equation, and this label has several classes. For counts, give "
            "--set family=poisson.",
        )
    logged = [own for own in offsets if "log" in own.column]
    is_unsaid = schema.target.task == "regression" and not setup.options.method_settings.get(
        "family"
    )
    if logged and formula and is_unsaid:
        formula.source.refuse(
            logged[0].node,
            "is usual for counts, but this would be a linear regression. Give --set family=poisson, or "
            "family=gaussian if that is meant.",
        )
    roles, products = _roles(asked, setup.options.option("keep"), inputs), []
    if formula:
        for own in formula.variables:
            _require_usable(formula, own, inputs.get(own.key), setup.notices)
        knots = _agreed_knots(setup, formula, inputs)
        products = list(_products(formula, inputs, knots, asked.references))
    changed = [own.model_copy(update={"role": roles[key]}) for key, own in inputs.items()]
    numbers = [own for own in (*changed, *products) if isinstance(own, NumberFeature)]
    table = schema.model_copy(
        update={"numbers": tuple(numbers), "categories": tuple(changed[len(schema.numbers) :])}
    )
    if table != schema:
        prepare_anew(setup, setup.stored.model_copy(update={"table": table}), build)
        narrow(setup, build)


def _roles(
    asked: ModelSettings, keep: Sequence[str], inputs: Mapping[str, Input]
) -> dict[str, Role]:
    formula = asked.terms
    roles: dict[str, Role] = dict.fromkeys(inputs, "term")
    if formula and formula.has_rest:
        # A spline holds the column's own line.
        gone = [
            *formula.removed,
            *(own for own in formula.variables if own.spline or own.is_derived),
        ]
        roles |= dict.fromkeys((own.key for own in gone), "part")
    elif formula:
        roles = dict.fromkeys(inputs, "part")
    elif keep and asked.by and name_key(asked.by) not in map(name_key, keep):
        roles[name_key(asked.by)] = "part"
    if formula:
        roles |= {term[0].key: "term" for term in formula.terms if _is_main(term)}
        roles |= {own.key: "offset" for own in formula.offsets}
    if asked.weight_column:
        roles[name_key(asked.weight_column)] = "weight"
    return roles


def _is_main(term: Term) -> bool:
    return len(term) == 1 and term[0].is_plain


def _why_absent(column: str, notices: Sequence[Notice]) -> str:
    about = (own for own in notices if own.kind in ("left-out", "merged-inputs"))
    return " ".join(own.detail for own in about if name_key(own.column or "") == name_key(column))


def _require_usable(
    formula: Formula, own: Variable, found: Input | None, notices: Sequence[Notice]
) -> None:
    if found is None:
        formula.source.refuse(own.node, f"cannot be used. {_why_absent(own.column, notices)}")
    if isinstance(found, CategoryFeature) and not own.is_plain:
        formula.source.refuse(own.node, f"holds categories, and {own.label} needs numbers.")


def _agreed_knots(
    setup: Setup, formula: Formula, inputs: Mapping[str, Input]
) -> dict[Variable, tuple[float, ...]]:
    splines = {own: own.spline.knots for own in formula.variables if own.spline}
    if unplaced := [own for own, knots in splines.items() if None in knots]:
        places = tuple(list(inputs).index(own.key) for own in unplaced)
        counts = setup.federation.total(
            KnotCounts(numbers=places, shape=(len(places), len(_VALUES)))
        )
        for own, found in zip(unplaced, counts, strict=True):
            number, given = inputs[own.key], splines[own]
            assert isinstance(number, NumberFeature)
            outer = _OUTER.get(len(given), 0.025)
            ranks = np.linspace(outer, 1 - outer, len(given)) * found.sum()
            values = _VALUES[found.cumsum().searchsorted(ranks)] * number.scale + number.mean
            usual = values.round(1 - math.floor(math.log10(number.scale))).tolist()
            splines[own] = tuple(u if g is None else g for g, u in zip(given, usual, strict=True))
    knots = {own: tuple(knot or 0.0 for knot in found) for own, found in splines.items()}
    for own, found in knots.items():
        if any(one >= other for one, other in pairwise(found)):
            formula.source.refuse(
                own.node,
                f"would get the knots {', '.join(f'{knot:g}' for knot in found)}, which do not rise. "
                "Lower df, or give knots, lower_bound and upper_bound.",
            )
    return knots


def _products(
    formula: Formula,
    inputs: Mapping[str, Input],
    knots: Mapping[Variable, tuple[float, ...]],
    references: Mapping[str, str],
) -> Iterator[NumberFeature]:
    """As in R, a category loses its reference level only in a term whose rest is a term too."""
    present, count = {frozenset(term) for term in formula.terms}, 0
    for term in (term for term in formula.terms if not _is_main(term)):
        sides = []
        for own in term:
            rest = frozenset(term) - {own}
            in_rest = formula.has_rest and _is_main(tuple(rest))
            if isinstance(feature := inputs[own.key], CategoryFeature):
                sides.append(_levels(feature, references, rest in present or in_rest))
            else:
                sides.append(_powers(own, feature, knots.get(own, ())))
        if (count := count + math.prod(map(len, sides))) > limits.NEWTON_PARAMETERS:
            problem = f"brings the model past {limits.NEWTON_PARAMETERS:,} parameters. Cross fewer levels."
            formula.source.refuse(term[-1].node, problem)
        group = ":".join(_label(own, inputs[own.key]) for own in term)
        for pieces in product(*reversed(sides)):
            names, factors, sizes = zip(*reversed(pieces), strict=True)
            name, plain = ":".join(names), {"is_date": False, "has_missing": False, "mean": 0.0}
            yield NumberFeature(
                key=f"*{name}",
                name=name,
                scale=math.prod(sizes),
                factors=factors,
                group=group,
                **plain,
            )


def _label(own: Variable, feature: Input) -> str:
    return feature.name if own.is_plain else own.label


def _levels(
    feature: CategoryFeature, references: Mapping[str, str], has_reference: bool
) -> list[Piece]:
    keys, names = (
        (*feature.categories, "", RARE),
        (*(feature.spellings or feature.categories), "", RARE),
    )
    codes = [code for code in level_codes(feature) if keys[code]]
    asked = [
        category_key(level) for name, level in references.items() if name_key(name) == feature.key
    ]
    base = next((code for code in codes if category_key(names[code]) in asked), codes[0])
    kept = (code for code in codes if code != base or not has_reference)
    return [
        (f"{feature.name}[{names[c]}]", Factor(key=feature.key, level=keys[c]), 1.0) for c in kept
    ]


def _powers(own: Variable, feature: NumberFeature, knots: tuple[float, ...]) -> list[Piece]:
    size = math.hypot(feature.mean, feature.scale) ** own.power
    if not knots:
        return [(_label(own, feature), Factor(key=own.key, power=own.power), size)]
    return [
        (
            f"{own.label}[{place}]",
            Factor(key=own.key, knots=knots, knot=knot),
            size if place == 1 else feature.scale,
        )
        for place, knot in enumerate([None, *range(len(knots) - 2)], start=1)
    ]
