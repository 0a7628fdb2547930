"""The controls that are more than a field: the model, the columns' uses, the groups and the terms."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from flask import abort

from fedmerit.models.registry import AUTO
from fedmerit.payouts.terms import BY_SITE
from fedmerit.runs.study.titles import labels, title
from fedmerit.web.analyst import fields
from fedmerit.web.analyst.drafts import EARLIER, EARLIER_RUNS, amount_key, nested
from fedmerit.web.analyst.fields import COLUMN_USES, Form, lines

# fmt: off
MODELS = {
    AUTO: "Tries regression, trees and a network, and keeps the simplest that does as well as the best.",
    "glm": "Easy to explain and to publish: an effect for each column, with its 95% CI.",
    "cox": "The same for the time to an event: hazard ratios. It needs a follow-up time.",
    "trees": "Usually the most accurate on tables.",
    "mlp": "A small one, trained in rounds.",
}
USUAL_RULE, OWN_MIX = "merit=100", "own"
RULES = {
    USUAL_RULE: ("By merit", "Each site is paid for how much its rows improve the model."),
    "base=10,rows=30,merit=60": (
        "A blend", "10% equally, 30% by rows, 60% by merit. Steadier for small sites."),
    "rows=100": ("By rows", "In proportion to each site's number of rows."),
    "base=100": ("Equally", "The same for every site."),
}
# fmt: on
_PARTS = {"base": "Equally", "rows": "By rows", "merit": "By merit"}
USES = {"": "Automatic", **{use: title(use) for use in COLUMN_USES}}
AMOUNTS = {name: title(name) for name in BY_SITE}
# Each has a control here, in the place of a field.
COMPOSED = ("model", "sensitive", "split", *BY_SITE, *COLUMN_USES)


def read_model(form: Form) -> dict[str, str]:
    # Any other name would be imported, as a model of the user's own.
    model = form.get("model", AUTO)
    return {"model": "" if model == AUTO else model} if model in labels("model") else abort(400)


def read_uses(form: Form) -> dict[str, list[str]]:
    if "column" not in form and "typed_drop" not in form:
        return {}
    typed = dict.fromkeys(lines(form.get("typed_drop", "")), "drop")
    chosen = _pairs(form, "column", "use") | typed
    return {use: [name for name in chosen if chosen[name] == use] for use in COLUMN_USES}


def read_sensitive(form: Form) -> dict[str, list[str]]:
    cuts = {
        name: text.removeprefix(f"{name}:") for name, text in _pairs(form, "banded", "cuts").items()
    }
    # A comma between digits may be a decimal mark, so it is left for the study to refuse.
    ticked = [
        ":".join([name, *filter(None, re.split(r",\s+|[\s;:]+", cuts.get(name, "")))])
        for name in form.getlist("sensitive")
    ]
    return {"sensitive": ticked + lines(form.get("typed_sensitive", ""))}


def shown_sensitive(entries: Iterable[str], columns: Iterable[str]) -> dict[str, str]:
    """The cuts of each chosen column.

    >>> shown_sensitive(["age:25:60", "a:b", "gone"], ["age", "a", "a:b"])
    {'age': '25, 60', 'a:b': '', 'gone': ''}
    """
    names, shown = sorted(columns, key=len, reverse=True), {}
    for entry in entries:
        name = next((name for name in names if f"{entry}:".startswith(f"{name}:")), entry)
        shown[name] = entry[len(name) + 1 :].replace(":", ", ")
    return shown


def read_terms(form: Form) -> dict[str, Any]:
    if any(form.get(name) and not EARLIER.fullmatch(form[name]) for name in EARLIER_RUNS):
        abort(400)
    found = fields.read(form, fields.of_topics("Rewards", but=COMPOSED))
    if (rule := form.get("rule")) == OWN_MIX:
        sizes = _pairs(form, "part", "percent").items()
        found["split"] = [f"{part}={size.strip()}" for part, size in sizes if size.strip("0 ")]
    elif rule:
        found["split"] = [] if rule == USUAL_RULE else rule.split(",")
    return found | {
        amount_key(name, site): text.strip()
        for name in BY_SITE
        for site, text in _pairs(form, "site", name).items()
    }


def shown_rule(split: Iterable[str]) -> tuple[str, Mapping[str, str]]:
    """Which rule is ticked, and the percentage of each part.

    >>> shown_rule(["base=0", "rows=100"])[0], shown_rule([])[0], shown_rule(["base=5", "rows=95"])[0]
    ('rows=100', 'merit=100', 'own')
    """
    given = dict(entry.rpartition("=")[::2] for entry in split) or {"merit": "100"}
    percents = dict.fromkeys(_PARTS, "0") | given
    rule = ",".join(f"{part}={size}" for part, size in percents.items() if size != "0")
    return rule if rule in RULES else OWN_MIX, percents


def amounts_in(values: Mapping[str, Any]) -> list[str]:
    """The sites that have one."""
    return list(dict.fromkeys(site for name in BY_SITE for site in nested(values).get(name, ())))


def part_title(part: str) -> str:
    return _PARTS.get(part, f"For {part}")


def _pairs(form: Form, keys: str, values: str) -> dict[str, str]:
    """Names of sites and columns travel as values, so that none can collide with a field's name."""
    return dict(zip(form.getlist(keys), form.getlist(values), strict=False))
