"""What an exact fit found, as the ledger holds it.

From a converged fit to coefficients and standard errors in each column's own units.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fedmerit.core.frozen import Frozen
from fedmerit.data.design import Block, DesignMatrix
from fedmerit.models.likelihood import Gaussian, PersonScores, Poisson, solve
from fedmerit.models.regression.identification import References, partners
from fedmerit.models.regression.model import Regression
from fedmerit.models.regression.solver import NewtonSolver
from fedmerit.models.training.records import State


class Term(Frozen):
    """A coefficient in its column's own units. Only the first two statuses have numbers.

    Attributes:
        outcome: The class whose equation it belongs to, if there are several.
        partners: The columns that determine an aliased term.
        people: With `--person`, the fewest on either side of its comparison.
    """

    name: str
    column: str
    level: str = ""
    outcome: str = ""
    status: Literal[
        "estimated", "penalty-dependent", "aliased", "separated", "no-rows", "not-converged",
        "too-noisy", "unsettled",
    ]  # fmt: skip
    estimate: float | None = None
    se: float | None = None
    partners: tuple[str, ...] = ()
    people: int | None = None


class Curve(Frozen):
    """At these `places` of the grid: Kaplan and Meier's estimate, and the cumulative baseline hazard.

    The baseline is that of a row with every input at its pooled mean. `at_risk` is rounded.
    """

    places: tuple[int, ...]
    at_risk: tuple[int | None, ...]
    survival: tuple[float, ...]
    hazard: tuple[float, ...]


class Trend(Frozen):
    """A test of proportional hazards. `change` is that of the coefficient, from first event to last."""

    chi_square: float
    freedom: int
    change: float | None = None


class Survival(Frozen):
    """What a Cox model adds. `events_in_curves` are those in cells large enough to report."""

    time: str
    horizon: float | None
    threshold: float
    grid: tuple[float, ...]
    events: int
    events_in_curves: int
    pooled: Curve
    sites: dict[str, Curve]
    trends: dict[str, Trend]
    overall_trend: Trend | None


class FitNoise(Frozen):
    """Of a fit under `--epsilon`. `cut` is the share of residuals cut off, where that clears the noise."""

    unit: Literal["rows", "people"]
    cut: float


class Fit(Frozen):
    """
    Attributes:
        ratio: What the exponential of a coefficient is, if anything.
        freedom: The degrees of freedom of Student's t, where the variance was estimated.
        dispersion: Pearson's statistic over the residual degrees of freedom.
        references: By column, the level that its coefficients compare with.
        folds: Of the cross-validation that gave the scores; 0 if rows were held out.
        people: With `--person`, the clusters behind the standard errors.
    """

    family: str
    ratio: str
    rows: int
    penalty: float
    freedom: float | None
    dispersion: float | None
    references: dict[str, str]
    folds: int
    terms: tuple[Term, ...]
    people: int | None = None
    survival: Survival | None = None
    noise: FitNoise | None = None


# Both are relative to the fit without inputs. A finite coefficient has stopped moving, and keeps
# most of its information; one that runs to infinity does neither.
_STILL_MOVING, _VARIANCE_LOST = 1e-3, 1e7
# An estimate rests on the penalty if that gives this share of its precision, as under aliasing, or
# if doubling the penalty moves it by this many standard errors, as under separation.
_PENALTY_SHARE, _PENALTY_SHIFT = 0.5, 0.25


@dataclass(frozen=True)
class Contrast:
    """A reported coefficient, as `weights` times the fit's."""

    block: Block
    column: int
    weights: np.ndarray


def describe_fit(
    solver: NewtonSolver, state: State, asked: References, scores: PersonScores | None = None
) -> Fit:
    """With `scores`, the standard errors are cluster-robust by person."""
    model, design, family = solver.model, solver.model.design, solver.model.family
    equations, width = model.shape
    gram, columns = state["newton.null"][:width, :width], state["newton.free"]
    free, penalties = np.tile(columns, equations), np.diag(solver.penalties(True))

    def inverse(hessian: np.ndarray) -> np.ndarray:
        whole, kept = np.zeros_like(hessian), np.ix_(free, free)
        whole[kept] = solve((hessian + penalties)[kept], np.eye(free.sum()))
        return whole

    covariance, null = inverse(state["newton.hessian"]), inverse(state["newton.null"])
    next_step, (rows, pearson) = covariance @ state["newton.gradient"], state["newton.totals"]
    fitted = np.sum(covariance * state["newton.hessian"]) if solver.penalty else free.sum()
    freedom = float(rows - fitted)
    dispersion = float(pearson / freedom) if freedom >= 1 else None
    is_linear, target = isinstance(family, Gaussian), design.schema.target
    unit, origin = (target.scale, target.mean) if is_linear else (1.0, 0.0)
    variance, sampling = dispersion if is_linear else 1.0, covariance
    if scores is not None:
        # The sandwich, with the small-sample factor of Stata and statsmodels.
        sampling, variance = covariance @ scores.products @ covariance, None
        if scores.people > 1 and freedom >= 1:
            # By custom a Cox model has no such factor (Lin and Wei 1989).
            factor = scores.people / (scores.people - 1) * (rows - 1) / freedom
            variance = 1.0 if target.time else factor
        freedom = scores.people - 1

    fit, shrinkage = state["newton.accepted"][0], covariance @ penalties

    def figures(contrast: Contrast, equation: np.ndarray) -> dict[str, Any]:
        if not gram[0, contrast.column] > 0 and contrast.block.kind != "number":
            return {"status": "no-rows"}
        if not columns[contrast.column]:
            is_constant = not gram[contrast.column, contrast.column] > 0
            found = (
                ()
                if is_constant
                else partners(design, gram, columns, contrast.column, asked.site_term)
            )
            return {"status": "aliased", "partners": found}
        if not solver.has_converged(state):
            return {"status": "not-converged"}
        weights = np.kron(equation, contrast.weights)
        spread, usual = weights @ covariance @ weights, weights @ null @ weights
        moving = abs(weights @ next_step) > _STILL_MOVING * np.sqrt(usual)
        if moving or not 0 < spread < _VARIANCE_LOST * usual:
            return {"status": "separated"}
        estimate = unit * weights @ fit + origin * (contrast.column == 0)
        se = (
            None
            if variance is None
            else unit * float(np.sqrt(variance * max(0, weights @ sampling @ weights)))
        )
        share = weights @ shrinkage @ covariance @ weights / spread
        shift = np.log(2) * abs(weights @ shrinkage @ fit) / np.sqrt(usual)
        status = (
            "penalty-dependent" if share > _PENALTY_SHARE or shift > _PENALTY_SHIFT else "estimated"
        )
        known = {"status": status, "estimate": float(estimate), "se": se}
        if scores is None or not contrast.column:
            return known
        # Of the level and its reference, or on either side of a number's mean.
        has_levels = contrast.block.kind in ("site", "category")
        involved = contrast.weights != 0 if has_levels else [contrast.column]
        return known | {"people": round(scores.sides[:, involved].min())}

    terms, levels = named_terms(model, gram, state["newton.references"], asked, figures)
    return Fit(
        family=family.name,
        ratio=family.ratio,
        rows=round(rows),
        penalty=solver.penalty,
        freedom=freedom if is_linear else None,
        dispersion=dispersion if isinstance(family, Poisson) else None,
        references=levels,
        folds=model.fits - 1,
        people=scores.people if scores else None,
        terms=terms,
    )


def named_terms(
    model: Regression,
    gram: np.ndarray,
    columns: np.ndarray,
    asked: References,
    figures: Callable[[Contrast, np.ndarray], dict[str, Any]],
) -> tuple[tuple[Term, ...], dict[str, str]]:
    """Each term with its `figures`, and each column's reference level, which lies in `columns`."""

    def column_name(block: Block) -> str:
        return asked.site_term if block.kind == "site" else block.name

    references, target = _references(model.design, columns), model.family.target
    levels = {column_name(b): b.levels[column - b.start] for b, column in references.items()}
    outcomes = {"": np.ones(1)}
    if model.family.name == "multinomial":
        # The fit compares each class with the first. Any other comparison is a difference of two.
        rows_of = np.eye(1 + model.shape[0])[:, 1:]
        names = [group.name for group in target.classes]
        levels[target.name] = names[asked.outcome]
        outcomes = dict(zip(names, rows_of - rows_of[asked.outcome], strict=True))
        del outcomes[levels[target.name]]
    terms, used = [], Counter[str]()
    for outcome, equation in outcomes.items():
        for contrast in _contrasts(model, gram, references):
            column, level = (
                column_name(contrast.block),
                contrast.block.levels[contrast.column - contrast.block.start],
            )
            name = f"{outcome}:" * bool(outcome) + column + f"[{level}]" * bool(level)
            used[name] += 1  # A column may itself be called "intercept".
            name += f" ({used[name]})" * (used[name] > 1)
            terms.append(
                Term(
                    name=name,
                    column=column,
                    level=level,
                    outcome=outcome,
                    **figures(contrast, equation),
                )
            )
    return tuple(terms), levels


def term_columns(model: Regression, state: State) -> list[int]:
    """The design's column behind each of one equation's terms."""
    references = _references(model.design, state["newton.references"])
    return [contrast.column for contrast in _contrasts(model, state["newton.null"], references)]


def _references(design: DesignMatrix, columns: np.ndarray) -> dict[Block, int]:
    blocks = [block for block in design.blocks if block.kind in ("site", "category")]
    return dict(zip(blocks, columns.tolist(), strict=True))


def _contrasts(
    model: Regression, gram: np.ndarray, references: dict[Block, int]
) -> Iterator[Contrast]:
    """The intercept, then the table's columns by name, and last the sites."""
    design = model.design
    each, features = np.eye(design.width), {number.key: number for number in design.schema.numbers}
    numbers = {block.key: block.start for block in design.blocks if block.kind == "number"}
    intercept = each[0] + each[list(references.values())].sum(axis=0)
    for key, column in numbers.items():
        intercept[column] = -features[key].mean / features[key].scale
    if model.has_intercept:
        yield Contrast(design.blocks[0], 0, intercept)
    for block in sorted(design.blocks[1:], key=lambda block: (block.kind == "site", block.key)):
        if block.kind == "number":
            yield Contrast(block, block.start, each[block.start] / features[block.key].scale)
        elif block.kind == "indicator":
            # The schema's mean leaves out sites too small to report one. This is the exact mean of
            # the rows fitted, so that the coefficient does not depend on how they are divided.
            known = gram[0, 0] - gram[0, block.start]
            mean = gram[0, numbers[block.key]] / known if known > 1e-9 * gram[0, 0] else 0
            yield Contrast(block, block.start, each[block.start] - mean * each[numbers[block.key]])
        else:
            for column in (column for column in block.columns if column != references[block]):
                yield Contrast(block, column, each[column] - each[references[block]])
