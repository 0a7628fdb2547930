"""From a converged fit to named coefficients and standard errors, in each column's own units."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.core.options import Options
from fedmerit.data.design import SITE, SITE_IF_TAKEN, Block, DesignMatrix
from fedmerit.data.harmonising import category_key, name_key
from fedmerit.data.schema import MISSING, Target
from fedmerit.models.regression.estimate import Estimate, inverse_of, quadratic
from fedmerit.models.regression.model import Regression
from fedmerit.models.regression.records import Fit, Term
from fedmerit.models.regression.solver import level_blocks
from fedmerit.models.settings import ModelSettings

# Both are relative to the fit without inputs. A finite coefficient has stopped moving, and keeps
# most of its information; one that runs to infinity does neither.
_STILL_MOVING, _VARIANCE_LOST = 1e-3, 1e7
# An estimate rests on the penalty if that gives this share of its precision, as under aliasing, or
# if doubling the penalty moves it by this many standard errors, as under separation.
PENALTY_SHARE, _PENALTY_SHIFT = 0.5, 0.25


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
    asked = options.topic(ModelSettings)
    for column, level in asked.references.items():
        option = (
            "--formula" if asked.terms and asked.terms.categories.get(column) else "--reference"
        )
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
            columns[block.start] = block.start + _place(level, block.levels, f"{option}: {absent}")
    return References(columns, outcome, site_term)


def _reference_class(target: Target, level: str) -> int:
    if target.task != "multiclass":
        remedy = "Name the event with --positive instead." if target.classes else "Remove it."
        raise InputError(
            f"--reference can name the label, {quoted(target.name)}, only in a multinomial model. {remedy}"
        )
    absent = f"--reference: the label {quoted(target.name)} has no class {quoted(level)}"
    return _place(level, [group.name for group in target.classes], absent)


def _place(level: str, levels: Sequence[str], absent: str) -> int:
    # Two sites' names may differ in case alone.
    if level in levels:
        return levels.index(level)
    keys = [category_key(name) for name in levels]
    if category_key(level) not in keys:
        raise InputError(f"{absent}. {suggestion(level, levels)}")
    return keys.index(category_key(level))


@dataclass(frozen=True)
class Contrast:
    """A reported coefficient, as `weights` times those of one equation."""

    block: Block
    column: int
    weights: np.ndarray


def contrasts(model: Regression, gram: np.ndarray, bases: np.ndarray) -> Iterator[Contrast]:
    """The intercept, the table's columns by name, a formula's products, and last the sites.

    `bases` holds the column of each block's reference level.
    """
    design, base_of = model.design, dict(zip(level_blocks(model.design), bases, strict=True))
    each, features = np.eye(design.width), {number.key: number for number in design.schema.numbers}
    numbers = dict(zip(features, design.number_columns, strict=True))
    intercept = each[0] + each[bases].sum(axis=0)
    intercept[design.number_columns] = [-own.mean / own.scale for own in features.values()]
    if model.has_intercept:
        yield Contrast(design.blocks[0], 0, intercept)
    products = {key: place for place, key in enumerate(features) if features[key].factors}
    fitted = (block for block in design.blocks[1:] if block.is_fitted)
    for block in sorted(fitted, key=lambda b: (b.kind == "site", products.get(b.key, -1), b.key)):
        if block.kind == "number":
            yield Contrast(block, block.start, each[block.start] / features[block.key].scale)
        elif block.kind == "indicator":
            # The schema's mean leaves out sites too small to report one. This is the exact mean of
            # the rows fitted, so that the coefficient does not depend on how they are divided.
            known = gram[0, 0] - gram[0, block.start]
            mean = gram[0, numbers[block.key]] / known if known > 1e-9 * gram[0, 0] else 0
            yield Contrast(block, block.start, each[block.start] - mean * each[numbers[block.key]])
        else:
            base = base_of[block]
            for column in (column for column in block.columns if column != base):
                yield Contrast(block, column, each[column] - each[base])


Judge = Callable[[Contrast, np.ndarray], dict[str, Any]]


def named_terms(
    model: Regression, gram: np.ndarray, bases: np.ndarray, asked: References
) -> Iterator[tuple[dict[str, str], Contrast, np.ndarray]]:
    """Each term's names, and its weights on the whole fit."""
    target, outcomes, used = model.target, {"": np.ones(1)}, Counter[str]()
    groups = {number.key: number.group for number in model.design.schema.numbers}
    if target.task == "multiclass":
        # The fit compares each class with the first. Any other comparison is a difference of two.
        rows_of = np.eye(1 + model.equations)[:, 1:]
        names = [group.name for group in target.classes]
        outcomes = dict(zip(names, rows_of - rows_of[asked.outcome], strict=True))
        del outcomes[names[asked.outcome]]
    for outcome, equation in outcomes.items():
        for contrast in contrasts(model, gram, bases):
            block = contrast.block
            column, level = asked.name_of(block), block.levels[contrast.column - block.start]
            name = f"{column}[{level}]" if level else column
            name = f"{outcome}:{name}" if outcome else name
            used[name] += 1  # A column may itself be called "intercept".
            name = f"{name} ({used[name]})" if used[name] > 1 else name
            group = groups.get(block.key) or column if contrast.column and level != MISSING else ""
            own = {
                "name": name,
                "column": column,
                "level": level,
                "outcome": outcome,
                "group": group,
            }
            yield own, contrast, np.outer(equation, contrast.weights).ravel()


def unit_of(model: Regression) -> float:
    """Of the linear predictor, in the units of its coefficients."""
    return model.target.scale if model.is_linear else 1.0


def named_fit(
    model: Regression,
    fit: np.ndarray,
    gram: np.ndarray,
    bases: np.ndarray,
    asked: References,
    judge: Judge,
    **found: Any,
) -> Fit:
    """`judge` gives a term's status from its weights and, if it has numbers, its standardised `se`."""
    target, unit, terms = model.target, unit_of(model), []
    origin = (target.mean if model.is_linear else 0) - model.offset_mean
    pairs = zip(level_blocks(model.design), bases, strict=True)
    levels = {asked.name_of(block): block.levels[base - block.start] for block, base in pairs}
    if target.task == "multiclass":
        levels[target.name] = target.classes[asked.outcome].name
    for names, contrast, weights in named_terms(model, gram, bases, asked):
        if "se" in (own := judge(contrast, weights)):
            own["estimate"] = float(unit * weights @ fit + (0 if contrast.column else origin))
            own["se"] = own["se"] and unit * own["se"]
        terms.append(Term(**names, **own))
    offsets = [model.design.schema.numbers[place].name for place in model.offset_places]
    found |= {"references": levels, "folds": model.fits - 1, "terms": terms, "offsets": offsets}
    found["interacts"] = any(len(own.factors) > 1 for own in model.design.schema.numbers)
    return Fit(family=model.name, ratio=model.ratio, **found)


def describe_fit(
    model: Regression, found: Estimate, asked: References, merged: Collection[int] = ()
) -> Fit:
    """The columns that are `merged` were taken for their commonest level, or for zero."""
    gram, covariance = found.null[: model.design.width, : model.design.width], found.covariance
    penalties, is_finite = model.penalties(found.penalty), np.isfinite(covariance).all()
    null = inverse_of(found.null + np.diag(penalties), np.tile(found.free, model.equations))
    next_step, pull = covariance @ found.gradient, covariance @ (penalties * found.fit)

    def judge(contrast: Contrast, weights: np.ndarray) -> dict[str, Any]:
        column, kind = contrast.column, contrast.block.kind
        if column in merged:
            return {"status": "merged"}
        if not gram[0, column] > 0 and kind != "number":
            return {"status": "no-rows"}
        if not found.free[column]:
            partners = _partners(model.design, gram, found.free, column, asked)
            return {"status": "aliased", "partners": partners}
        if not found.has_converged:
            return {"status": "not-converged"}
        spread, usual = quadratic(weights, covariance), quadratic(weights, null)
        moving = abs(weights @ next_step) > _STILL_MOVING * np.sqrt(usual)
        if moving or not (is_finite and 0 < spread < _VARIANCE_LOST * usual):
            return {"status": "separated"}
        (used,) = weights.nonzero()
        share = penalties @ np.square(weights[used] @ covariance[used]) / spread
        shift = np.log(2) * abs(weights @ pull) / np.sqrt(usual)
        rests = share > PENALTY_SHARE or shift > _PENALTY_SHIFT
        known: dict[str, Any] = {
            "status": "penalty-dependent" if rests else "estimated",
            "se": None,
        }
        # A site's own intercept leaves its residuals nothing to vary by.
        is_own = found.errors == "site" and model.design.sites and kind in ("site", "intercept")
        if found.sampling is not None and not is_own:
            variance, freedom, lost = found.variance(weights)
            known["se"] = variance**0.5
            known |= {} if lost is None else {"freedom": freedom, "lost": lost}
        if found.sides is None or not column:
            return known
        # Of the level and its reference, or on either side of a number's mean.
        involved = contrast.weights != 0 if kind in ("site", "category") else [column]
        return known | {"people": round(found.sides[:, involved].min())}

    figures = {
        name: getattr(found, name) for name in ("rows", "penalty", "freedom", "errors", "is_scaled")
    }
    figures["dispersion"] = found.dispersion if model.shows_dispersion else None
    figures["people" if found.errors == "person" else "sites"] = found.clusters
    return named_fit(model, found.fit, gram, found.bases, asked, judge, **figures)


def is_separated(
    model: Regression, found: Estimate, asked: References, merged: Collection[int] = ()
) -> bool:
    """Whether the fit runs to infinity, as no penalty holds it. The rounds may have ended on the way."""
    if found.penalty or model.is_linear:
        return False
    if found.has_converged:
        return any(t.status == "separated" for t in describe_fit(model, found, asked, merged).terms)
    free = np.tile(found.free, model.equations)
    spread, usual = found.covariance.diagonal()[free], inverse_of(found.null, free).diagonal()[free]
    return not ((spread > 0) & (spread < _VARIANCE_LOST * usual)).all()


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
