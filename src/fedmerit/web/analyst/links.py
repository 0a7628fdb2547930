"""A message on a page of the app, with a link to the field of each option that it concerns."""

from flask import g, url_for
from markupsafe import Markup

from fedmerit.core.errors import quoted
from fedmerit.runs.study import titles
from fedmerit.web.analyst.fields import COLUMN_USES, FIELDS, OF_A_SITE, ON_FILES


def worded(message: object, here: tuple[str, ...] = ()) -> Markup:
    """The fields `here` are on the same page."""

    def link(name: str, words: str) -> Markup:
        address = f"#{name}" if name in here else field_address(name, str(message))
        return (
            Markup('<a href="{}">{}</a>').format(address, words)
            if address
            else Markup.escape(words)
        )

    return titles.worded(message, link)


def field_address(name: str, message: str = "") -> str | None:
    """A message about one site leads to that site's own field."""
    if name not in FIELDS or "study" not in g:
        return None
    if FIELDS[name].topic == "Rewards" and name != "revises" and g.study.state() == "finished":
        return url_for("payment.terms", _anchor=name)
    if name not in ON_FILES:
        return url_for("setup.choices", _anchor=name)
    named = [prefix for prefix, site, _ in g.study.draft().readings() if quoted(site) in message]
    prefix = named[0] if len(named) == 1 and name in OF_A_SITE else ""
    return url_for("setup.files", _anchor="uses" if name in COLUMN_USES else prefix + name)
