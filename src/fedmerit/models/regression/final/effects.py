"""What several coefficients say together: joint tests of a term, and a spline's curve with its band."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from fedmerit.data.products import of_number
from fedmerit.models.regression.coefficients import reach_of
from fedmerit.models.regression.estimate import Estimate
from fedmerit.models.regression.inference import References, named_terms, unit_of
from fedmerit.models.regression.model import Regression
from fedmerit.models.regression.records import Fit, JointTest, SplineCurve, Term

_POINTS = 41
# Each term that has an interval, with its weights on the fit.
Weighed = list[tuple[Term, np.ndarray]]


def weighed_terms(model: Regression, found: Estimate, fit: Fit, asked: References) -> Weighed:
    width = model.design.width
    each = named_terms(model, found.null[:width, :width], found.bases, asked)
    return [
        (term, own)
        for term, (*_, own) in zip(fit.terms, each, strict=True)
        if term.se and term.group
    ]


def joint_tests(model: Regression, found: Estimate, terms: Weighed) -> dict[str, JointTest]:
    """Of each term with several coefficients, and of each spline's bend."""
    groups, numbers = defaultdict(list), {own.name: own for own in model.design.schema.numbers}
    for term, weights in terms:
        groups[term.group].append(weights)
        factors = numbers[term.column].factors if term.column in numbers else ()
        if len(factors) == 1 and factors[0].knot is not None:
            groups[f"{term.group}, non-linear part"].append(weights)
    several = {
        name: own for name, own in groups.items() if len(own) > 1 or name.endswith("linear part")
    }
    tests = {name: found.test(np.array(own)) for name, own in several.items()}
    return {name: test for name, test in tests.items() if test}


def spline_curves(
    model: Regression, found: Estimate, terms: Weighed
) -> Iterator[tuple[str, SplineCurve]]:
    numbers, unit = {own.key: own for own in model.design.schema.numbers}, unit_of(model)
    factors = {own.name: own.factors for own in numbers.values()}
    splines: dict[tuple[str, str], Weighed] = defaultdict(list)
    for term, weights in terms:
        if len(own := factors.get(term.column, ())) == 1 and own[0].knots:
            splines[term.outcome, term.group].append((term, weights))
    for (outcome, group), parts in splines.items():
        (first,) = factors[parts[0][0].column]
        # A part without an estimate may run to infinity.
        if len(parts) < sum(own.group == group for own in numbers.values()):
            continue
        values, reference = (
            np.linspace(first.knots[0], first.knots[-1], _POINTS),
            _middle(first.knots),
        )
        columns = np.array(
            [of_number(factors[term.column][0], np.append(values, reference)) for term, _ in parts]
        )
        each = unit * (columns[:, :-1] - columns[:, -1:]).T @ np.array([own for _, own in parts])
        reaches = np.array(
            [reach_of(variance**0.5, freedom) for variance, freedom, _ in map(found.variance, each)]
        )
        yield (
            f"{outcome}:{group}" if outcome else group,
            SplineCurve(
                column=numbers[first.key].name,
                outcome=outcome,
                knots=first.knots,
                reference=reference,
                is_date=numbers[first.key].is_date,
                interacts=any(
                    len(own) > 1 and first.key in (f.key for f in own) for own in factors.values()
                ),
                values=values.tolist(),
                estimate=(each @ found.fit).tolist(),
                low=(each @ found.fit - reaches).tolist(),
                high=(each @ found.fit + reaches).tolist(),
            ),
        )


def _middle(knots: Sequence[float]) -> float:
    return knots[(len(knots) - 1) // 2]
