"""From a converged fit to named coefficients and standard errors, in each column's own units."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import Options
from fedmerit.data.design import MISSING, SITE, SITE_IF_TAKEN, Block, DesignMatrix
from fedmerit.data.harmonising import category_key, name_key
from fedmerit.data.schema import Target
from fedmerit.models.likelihood import PersonScores, solve
from fedmerit.models.regression.model import Regression
from fedmerit.models.regression.solver import NewtonSolver, level_blocks
from fedmerit.models.settings import ModelSettings
from fedmerit.models.training.records import State

# Both are relative to the fit without inputs. A finite coefficient has stopped moving, and keeps
# most of its information; one that runs to infinity does neither.
_STILL_MOVING, _VARIANCE_LOST = 1e-3, 1e7
# An estimate rests on the penalty if that gives this share of its precision, as under aliasing, or
# if doubling the penalty moves it by this many standard errors, as under separation.
PENALTY_SHARE, _PENALTY_SHIFT = 0.5, 0.25


class Term(Frozen):
    """A coefficient in its column's own units.

    Attributes:
        outcome: The class whose equation it belongs to, if there are several.
        status: "estimated" or "penalty-dependent", or else why it has no numbers.
        partners: The columns that determine an aliased term.
        people: With `--person`, the fewest on either side of its comparison.
    """

    name: str
    column: str
    level: str = ""
    outcome: str = ""
    status: str
    estimate: float | None = None
    se: float | None = None
    partners: tuple[str, ...] = ()
    people: int | None = None


class Fit(Frozen):
    """What a fit found, as the ledger holds it.

    Attributes:
        freedom: The degrees of freedom of Student's t, where the variance was estimated.
        dispersion: Pearson's statistic over the residual degrees of freedom.
        references: By column, the level that its coefficients compare with.
        folds: Of the cross-validation that gave the scores; 0 if rows were held out.
        people: With `--person`, the clusters behind the standard errors.
        survival, noise: Records that a family adds, and that only it reads.
    """

    family: str
    ratio: str
    rows: int
    penalty: float
    freedom: float | None = None
    dispersion: float | None = None
    references: dict[str, str]
    folds: int
    terms: tuple[Term, ...]
    people: int | None = None
    survival: Any = None
    noise: Any = None


@dataclass(frozen=True)
class References:
    """What the user asked the coefficients to compare with.

    Attributes:
        columns: By a block's first column, the column of its reference level.
        outcome: The place of the reference among several classes of the label.
        site_term: The name of the sites' intercepts.
    """

    columns: Mapping[int, int]
    outcome: int
    site_term: str

    def name_of(self, block: Block) -> str:
        return self.site_term if block.kind == "site" else block.name


def asked_references(design: DesignMatrix, options: Options) -> References:
    target, is_taken = design.schema.target, any(b.key == name_key(SITE) for b in design.blocks)
    site_term = options.option("site_column") or (SITE_IF_TAKEN if is_taken else SITE)
    blocks = {b.key: b for b in design.blocks if b.kind == "category"}
    blocks |= {name_key(site_term): b for b in design.blocks if b.kind == "site"}
    columns, outcome = {}, 0
    for column, level in options.topic(ModelSettings).references.items():
        if name_key(column) == target.key:
            outcome = _reference_class(target, level)
        elif (block := blocks.get(name_key(column))) is None:
            raise InputError(
                f"--reference: {quoted(column)} is not among the model's categorical columns. Remove it, "
                "or keep that column in the model."
            )
        else:
            absent = (
                f"there is no site {quoted(level)}"
                if block.kind == "site"
                else f"column {quoted(block.name)} has no level {quoted(level)} with --min-count "
                "rows at one site"
            )
            columns[block.start] = block.start + _place(level, block.levels, absent)
    return References(columns, outcome, site_term)


def _reference_class(target: Target, level: str) -> int:
    if target.task != "multiclass":
        remedy = "Name the event with --positive instead." if target.classes else "Remove it."
        raise InputError(
            f"--reference can name the label, {quoted(target.name)}, only in a multinomial model. {remedy}"
        )
    absent = f"the label {quoted(target.name)} has no class {quoted(level)}"
    return _place(level, [group.name for group in target.classes], absent)


def _place(level: str, levels: Sequence[str], absent: str) -> int:
    # Two sites' names may differ in case alone.
    if level in levels:
        return levels.index(level)
    keys = [category_key(name) for name in levels]
    if category_key(level) not in keys:
        raise InputError(f"--reference: {absent}. {suggestion(level, levels)}")
    return keys.index(category_key(level))


@dataclass(frozen=True)
class Contrast:
    """A reported coefficient, as `weights` times those of one equation."""

    block: Block
    column: int
    weights: np.ndarray


def contrasts(model: Regression, gram: np.ndarray, bases: np.ndarray) -> Iterator[Contrast]:
    """The intercept, then the table's columns by name, and last the sites.

    `bases` holds the column of each block's reference level.
    """
    design, base_of = model.design, dict(zip(level_blocks(model.design), bases, strict=True))
    each, features = np.eye(design.width), {number.key: number for number in design.schema.numbers}
    numbers = dict(zip(features, design.number_columns, strict=True))
    intercept = each[0] + each[bases].sum(axis=0)
    intercept[design.number_columns] = [-own.mean / own.scale for own in features.values()]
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
            for column in (column for column in block.columns if column != base_of[block]):
                yield Contrast(block, column, each[column] - each[base_of[block]])


def named_fit(
    model: Regression,
    fit: np.ndarray,
    gram: np.ndarray,
    bases: np.ndarray,
    asked: References,
    judge: Callable[[Contrast, np.ndarray], dict[str, Any]],
    **found: Any,
) -> Fit:
    """`judge` gives a term's status from its weights and, if it has numbers, its standardised `se`."""
    target, outcomes = model.target, {"": np.ones(1)}
    unit, origin = (target.scale, target.mean) if model.is_linear else (1.0, 0.0)
    pairs = zip(level_blocks(model.design), bases, strict=True)
    levels = {asked.name_of(block): block.levels[base - block.start] for block, base in pairs}
    if target.task == "multiclass":
        # The fit compares each class with the first. Any other comparison is a difference of two.
        rows_of = np.eye(1 + model.equations)[:, 1:]
        names = [group.name for group in target.classes]
        levels[target.name] = names[asked.outcome]
        outcomes = dict(zip(names, rows_of - rows_of[asked.outcome], strict=True))
        del outcomes[levels[target.name]]
    terms, used = [], Counter[str]()
    for outcome, equation in outcomes.items():
        for contrast in contrasts(model, gram, bases):
            block, weights = contrast.block, np.kron(equation, contrast.weights)
            column, level = asked.name_of(block), block.levels[contrast.column - block.start]
            name = f"{column}[{level}]" if level else column
            name = f"{outcome}:{name}" if outcome else name
            used[name] += 1  # A column may itself be called "intercept".
            name = f"{name} ({used[name]})" if used[name] > 1 else name
            if "se" in (own := judge(contrast, weights)):
                own["estimate"] = float(unit * weights @ fit + (0 if contrast.column else origin))
                own["se"] = own["se"] and unit * own["se"]
            terms.append(Term(name=name, column=column, level=level, outcome=outcome, **own))
    found |= {"references": levels, "folds": model.fits - 1, "terms": terms}
    return Fit(family=model.name, ratio=model.ratio, **found)


def describe_fit(
    solver: NewtonSolver, state: State, asked: References, scores: PersonScores | None
) -> Fit:
    """With `scores`, the standard errors are cluster-robust by person."""
    model, width = solver.model, solver.model.design.width
    gram, columns = state["newton.null"][:width, :width], state["newton.free"]
    free, penalties = np.tile(columns, model.equations), np.diag(model.penalties(solver.penalty))

    def inverse(hessian: np.ndarray) -> np.ndarray:
        whole, kept = np.zeros_like(hessian), np.ix_(free, free)
        whole[kept] = solve((hessian + penalties)[kept], np.eye(free.sum()))
        return whole

    covariance, null = inverse(state["newton.hessian"]), inverse(state["newton.null"])
    next_step, (rows, pearson) = covariance @ state["newton.gradient"], state["newton.totals"]
    fitted = np.sum(covariance * state["newton.hessian"]) if solver.penalty else free.sum()
    freedom = float(rows - fitted)
    dispersion = float(pearson / freedom) if freedom >= 1 else None
    variance, sampling = dispersion if model.is_linear else 1.0, covariance
    if scores is not None:
        # The sandwich, with the small-sample factor of Stata and statsmodels.
        sampling, variance = covariance @ scores.products @ covariance, None
        if scores.people > 1 and freedom >= 1:
            factor = scores.people / (scores.people - 1) * (rows - 1) / freedom
            variance = factor if model.corrects_clusters else 1.0
        freedom = scores.people - 1
    fit, shrinkage = state["newton.accepted"][0], covariance @ penalties

    def judge(contrast: Contrast, weights: np.ndarray) -> dict[str, Any]:
        column, kind = contrast.column, contrast.block.kind
        if not gram[0, column] > 0 and kind != "number":
            return {"status": "no-rows"}
        if not columns[column]:
            partners = _partners(model.design, gram, columns, column, asked)
            return {"status": "aliased", "partners": partners}
        if not solver.has_converged(state):
            return {"status": "not-converged"}
        spread, usual = weights @ covariance @ weights, weights @ null @ weights
        moving = abs(weights @ next_step) > _STILL_MOVING * np.sqrt(usual)
        if moving or not 0 < spread < _VARIANCE_LOST * usual:
            return {"status": "separated"}
        share = weights @ shrinkage @ covariance @ weights / spread
        shift = np.log(2) * abs(weights @ shrinkage @ fit) / np.sqrt(usual)
        rests = share > PENALTY_SHARE or shift > _PENALTY_SHIFT
        se = variance and float(np.sqrt(variance * max(0, weights @ sampling @ weights)))
        known = {"status": "penalty-dependent" if rests else "estimated", "se": se}
        if scores is None or not column:
            return known
        # Of the level and its reference, or on either side of a number's mean.
        involved = contrast.weights != 0 if kind in ("site", "category") else [column]
        return known | {"people": round(scores.sides[:, involved].min())}

    found = {
        "rows": round(rows),
        "penalty": solver.penalty,
        "freedom": freedom if model.is_linear else None,
        "dispersion": dispersion if model.shows_dispersion else None,
        "people": scores.people if scores else None,
    }
    return named_fit(model, fit, gram, state["newton.references"], asked, judge, **found)


def _partners(
    design: DesignMatrix, gram: np.ndarray, free: np.ndarray, column: int, asked: References
) -> tuple[str, ...]:
    """The table's columns that together determine an aliased column. A constant has none."""
    if not gram[column, column] > 0:
        return ()
    parts, names = np.zeros(len(gram)), []
    parts[free] = np.linalg.solve(gram[np.ix_(free, free)], gram[free, column])
    matters = np.abs(parts) * np.sqrt(gram.diagonal() / gram[column, column]) > 1e-6
    for block in design.blocks[1:]:
        if levels := {block.levels[place] for place in np.flatnonzero(matters[block.columns])}:
            name = asked.name_of(block)
            names.append(f"{name}[{MISSING}]" if levels == {MISSING} else name)
    return tuple(dict.fromkeys(names))
