"""`--by`: the same model in each subgroup, and Wald's test that its effects are the same in all."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from pydantic import NonNegativeInt

from fedmerit.core.errors import InputError, quoted
from fedmerit.data.design import level_codes
from fedmerit.data.encoding import Rows
from fedmerit.data.harmonising import name_key
from fedmerit.data.schema import Schema
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.census.queries import Census, Summed
from fedmerit.models.likelihood import solve
from fedmerit.models.regression.estimate import Estimate, joint_test
from fedmerit.models.regression.final.effects import weighed_terms
from fedmerit.models.regression.final.fitter import Fitter
from fedmerit.models.regression.narrowing import is_too_few, to_merge
from fedmerit.models.regression.records import Fit, JointTest, Subgroups

_MOST = 30


class BySubgroup(Summed):
    """The rows with each of these `codes` in one category, and then all the others."""

    rows: Literal["subgroups"] = "subgroups"  # type: ignore[assignment]
    every_row: bool = False
    column: NonNegativeInt = 0
    codes: tuple[NonNegativeInt, ...] = ()

    def row_sets(self, site: SiteData) -> list[Rows]:
        rows = site.learner.fitted_rows(self.every_row)
        own = rows.codes[:, self.column]
        return [
            *(rows.take(own == code) for code in self.codes),
            rows.take(~np.isin(own, self.codes)),
        ]


def subgroup_levels(schema: Schema, by: str) -> tuple[int, dict[int, str]]:
    """The place of that category, and the name of each of its codes."""
    place = [own.key for own in schema.categories].index(name_key(by))
    names = (category := schema.categories[place]).spellings or category.categories
    if len(names) > _MOST:
        raise InputError(
            f"--by takes up to {_MOST} subgroups, and {quoted(category.name)} has {len(names):,} values. "
            "Join some with --recode, or put a term such as I(age >= 70) in --formula."
        )
    return place, {code: names[code] for code in level_codes(category) if code < len(names)}


def subgroups_of(
    fitter: Fitter, by: str, sizes: Sequence[int], fitted: Callable[[Fitter], tuple[Estimate, Fit]]
) -> Subgroups:
    """`sizes` are the rows of each level, in the order of the table."""
    model = fitter.model
    column, names = subgroup_levels(model.design.schema, by)
    order = sorted(zip(sizes, names, strict=True), reverse=True)
    codes, merged = _safe(fitter, column, [code for size, code in order if size])
    found = {
        names[code]: fitted(fitter.on(subgroup=(column, code), merged=merged))
        for code in names
        if code in codes
    }
    name = model.design.schema.categories[column].name
    each = [
        {term.name: (term, own) for term, own in weighed_terms(model, *pair, fitter.references)}
        for pair in found.values()
    ]
    groups, fits = defaultdict(list), [fit for _, fit in found.values()]
    for term, _ in each[0].values() if len(each) > 1 else ():
        # A coefficient against another reference level is another quantity.
        is_alike = len({fit.references.get(term.column) for fit in fits}) == 1
        if is_alike and all(term.name in own for own in each):
            groups[term.group].append(term.name)

    def test(terms: Sequence[str]) -> JointTest:
        weights = [np.array([own[term][1] for term in terms]) for own in each]
        return _heterogeneity([estimate for estimate, _ in found.values()], weights)

    return Subgroups(
        column=name,
        fits={
            level: fit.model_copy(update={"terms": tuple(t for t in fit.terms if t.column != name)})
            for level, (_, fit) in found.items()
        },
        unfitted=tuple(level for code, level in names.items() if code not in codes),
        tests={group: test(terms) for group, terms in groups.items()},
        overall=test([term for terms in groups.values() for term in terms]) if groups else None,
    )


def _safe(fitter: Fitter, column: int, codes: list[int]) -> tuple[list[int], tuple[int, ...]]:
    """The largest subgroups whose sums, and those of all other rows, show nobody; and what to merge."""
    model, federation, merged = (
        fitter.model,
        fitter.federation.among(fitter.sites),
        fitter.sample["merged"],
    )
    while codes and not federation.rule.is_off:
        own = {"every_row": fitter.sample["every_row"], "within_site": fitter.is_within_site}
        summed = BySubgroup(column=column, codes=tuple(codes), **own)
        census = Census(
            federation, summed, len(codes) + 1, model.design.width, len(model.target.classes)
        )
        sites = census.few()[0][1 : 1 + len(model.design.sites)]
        if not (is_too_few(census, model) or sites.any()):
            further = to_merge(model.design, census.withheld(model.design)[0])
            return codes, tuple(sorted({*merged, *further}))
        codes = codes[:-1]
    return codes, merged


def _heterogeneity(estimates: Sequence[Estimate], weights: Sequence[np.ndarray]) -> JointTest:
    """The spread of independent estimates about their mean, each weighed by its precision."""
    values = [own @ found.fit for found, own in zip(estimates, weights, strict=True)]
    covariances = [
        found.joint_covariance(own)[0] for found, own in zip(estimates, weights, strict=True)
    ]
    precisions = [solve(own, np.eye(len(own))) for own in covariances]
    pairs = list(zip(precisions, values, strict=True))
    mean = solve(np.sum(precisions, axis=0), np.sum([p @ v for p, v in pairs], axis=0))
    spread = sum((v - mean) @ p @ (v - mean) for p, v in pairs)
    return joint_test(float(spread), len(mean) * (len(values) - 1))
