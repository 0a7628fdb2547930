"""A measure's meaning, and what further rows would add, in plain words."""

from datetime import date, timedelta

from fedmerit.core.errors import quoted
from fedmerit.core.text import Data
from fedmerit.data.schema import MISSING, RARE
from fedmerit.valuation.measures import AUMANN_SHAPLEY, MEASURES

STANDINGS = {
    "typical": "Within noise of a typical row",
    "above": "More, and the others bear it out",
    "needed": "The validation file needs its kind of rows",
    "capped": "More, but the others do not bear out the rest",
    "below": "Clearly less",
    "with-group": "The sites of its size are together clearly less",
    "unconfirmed": "It hardly holds at the other sites",
    "idle": "It sent only zeros",
    "left-out": "It harms the model for the others",
}


def standing(results: Data, site: str) -> str:
    """Why its rows earn what they do. That is another question than whether they harm the model."""
    said = STANDINGS[own := results["valuation"]["sites"][site]["standing"]]
    is_flagged = any(f["site"] == site and f["kind"] == "harmful" for f in results["flags"])
    if is_flagged and own in ("typical", "above", "capped", "needed"):
        return "This measure does not see the harm that training without it shows"
    return said


def meaning(results: Data, measure: str) -> str:
    if measure == AUMANN_SHAPLEY and results["valuation"]["standard"] is None:
        return (
            "How far the site's rows lower the held-out loss, with every row a player of its own."
        )
    return MEASURES[measure].meaning


def kind_of_row(kind: Data) -> str:
    """
    >>> kind_of_row({"column": "age", "above": 52.31}), kind_of_row({"column": "ward", "level": MISSING})
    ("'age' is above 52.3", "'ward' is missing")
    """
    column = quoted(kind["column"])
    if (level := kind.get("level")) is not None:
        return f"{column} is { {MISSING: 'missing', RARE: 'a rare level'}.get(level) or quoted(level) }"
    side = "above" if "above" in kind else "below"
    if kind.get("is_date"):
        day = date(1970, 1, 1) + timedelta(round(kind[side]))
        return f"{column} is {'after' if side == 'above' else 'before'} {day}"
    bound = f"{kind[side]:,.0f}" if abs(kind[side]) >= 100 else f"{kind[side]:.3g}"
    return f"{column} is {side} {bound}"
