"""A linear predictor as a table of points in the columns' own units, for a spreadsheet."""

from collections.abc import Iterator

import numpy as np

from fedmerit.core.files import csv_bytes
from fedmerit.models.export.portable import Affine, Layers, Portable, level_names

_Line = tuple[str, str, str, np.ndarray | None]


def scorecard_bytes(portable: Portable) -> bytes:
    assert isinstance(portable.body, Layers) and not portable.body.later
    several = portable.schema.target.task == "multiclass"
    points = [f"points_{name}" for name in portable.class_names] if several else ["points"]
    lines = (
        (*text, *([""] * len(points) if own is None else (own + 0.0).tolist()))
        for *text, own in (*_terms(portable, portable.body.first), *_closing(portable))
    )
    return csv_bytes(("kind", "column", "value", *points), lines)


def _terms(portable: Portable, first: Affine) -> Iterator[_Line]:
    schema, target = portable.schema, portable.schema.target
    in_units = not target.classes and portable.largest_log is None
    origin, unit = (target.mean, target.scale) if in_units else (0, 1)
    count = len(schema.numbers)
    means, scales = np.array([(n.mean, n.scale) for n in schema.numbers]).reshape(-1, 2).T
    slopes, indicators = unit * first.numbers[:count] / scales[:, None], iter(first.numbers[count:])
    yield "intercept", "", "", origin + unit * first.intercept - means @ slopes
    for site, own in first.sites.items():
        yield "level", portable.site_column, site, unit * own
    for number, slope in zip(schema.numbers, slopes, strict=True):
        if number.in_words:
            yield from (("yes", number.name, "", slope), ("no", number.name, "", 0 * slope))
        else:
            yield "per day since 1970" if number.is_date else "per unit", number.name, "", slope
        if number.limit:
            for rule, sign in (("count as at least", -1), ("count as at most", 1)):
                limit = number.mean + sign * number.limit * number.scale
                yield rule, number.name, repr(limit), None
        missing = number.mean * slope + (unit * next(indicators) if number.has_missing else 0)
        for word in ("", *sorted(portable.missing_words(number))):
            yield "missing", number.name, word, missing
    for category, table in zip(schema.categories, first.categories, strict=True):
        for name, own in zip(level_names(category), unit * table, strict=False):
            yield "level", category.name, name, own
        for word in ("", *sorted(portable.missing_words(category))):
            yield "missing", category.name, word, unit * table[-2]
        yield "other", category.name, "", unit * table[-1]


def _closing(portable: Portable) -> Iterator[_Line]:
    """How the total becomes the score, written as a spreadsheet would."""
    target, formula = portable.schema.target, "total"
    for time, hazard in portable.hazards.items():
        yield "baseline hazard", "", f"{time:.15g}", np.array([hazard])
    if portable.hazards:
        hazard_text = repr(portable.hazards[portable.horizon]) if portable.horizon else "baseline"
        formula = f"1-EXP(-{hazard_text}*EXP(total))"
    elif target.task == "multiclass":
        formula = "EXP(total)/SUMPRODUCT(EXP(totals))"
    elif target.classes:
        formula = "1/(1+EXP(-total))"
    elif portable.largest_log is not None:
        formula = "EXP(total)"
    yield "score", target.name, formula, None
    if len(target.classes) == 2:
        yield "predict above", target.name, target.classes[1].name, np.array([portable.threshold])
