"""A study as the user has typed it so far, and the options that a run gets from that."""

import re
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from fedmerit.core.errors import InputError, quoted
from fedmerit.data.harmonising import name_key
from fedmerit.data.settings import SITE_BY_SITE, time_columns
from fedmerit.models.registry import WITH_TIME
from fedmerit.payouts.terms import BY_SITE, LONGEST_TITLE, NAMES
from fedmerit.web.analyst import fields, jobs
from fedmerit.web.analyst.fields import COLUMN_USES, OF_A_SITE

FILES, ELSEWHERE = "files", "elsewhere"
KEY = re.compile(r"\d{8}-[0-9a-f]{6}")
# Another study's run, from a study's own folder, or one that the command named.
EARLIER = re.compile(rf"\.\./{KEY.pattern}/{jobs.RUN}|{ELSEWHERE}")
EARLIER_RUNS = ("since", "revises")
TERMS = fields.of_topics("Rewards", but=(*NAMES, "revises"))
_ROLES = ("label", "time", "person", "start", "entry")


class Upload(BaseModel):
    """
    Attributes:
        stored: The file's name on disk, which is ours.
        name: The name that it came with. It is only ever shown.
        reading: Its own options for reading and harmonising.
    """

    stored: str
    name: str
    site: str
    reading: dict[str, Any] = Field(default_factory=dict)


class Draft(BaseModel):
    """
    Attributes:
        options: Those of a TOML study. They are kept even while invalid or idle, to be corrected.
        reading: By real site, as an upload has it.
        period: What its last payment calls the period, if that was named after the run.
        terms: What was typed on the payment page, and is not yet recorded.
        scored, scoring: The file that the model is applied to, and the settings for that.
    """

    title: str = ""
    created: datetime
    uploads: list[Upload] = Field(default_factory=list)
    options: dict[str, Any] = Field(default_factory=dict)
    reading: dict[str, dict[str, Any]] = Field(default_factory=dict)
    period: str | None = None
    terms: dict[str, Any] = Field(default_factory=dict)
    scored: Upload | None = None
    scoring: dict[str, Any] = Field(default_factory=dict)

    @property
    def name(self) -> str:
        label = self.options.get("label")
        name = self.title or (f"Predicting {label}" if label else "New study")
        return ", ".join(filter(None, (name, self.period_name)))

    @property
    def period_name(self) -> str:
        return self.options.get("period_name", "") if self.period is None else self.period

    @property
    def kit(self) -> Path | None:
        """The analyst's, if the study is on real sites. It then has no uploads."""
        return Path(self.options["kit"]) if "kit" in self.options else None

    @property
    def sites(self) -> list[str]:
        return self.options.get("sites") or [upload.site for upload in self.uploads]

    @property
    def is_split(self) -> bool:
        """Whether one file holds every site."""
        return len(self.uploads) == 1 and "site_column" in self.options

    def readings(self) -> Iterator[tuple[str, str, dict[str, Any]]]:
        """The prefix of each site's fields, its name and its own options."""
        for upload in self.uploads:
            yield f"{upload.stored}.", upload.site, upload.reading
        for site in self.options.get("sites", ()):
            yield f"{site}.", site, self.reading.setdefault(site, {})

    def values(self) -> dict[str, Any]:
        """By the name of the field that shows each."""
        found = flat(self.options) | {"title": self.title}
        for prefix, site, reading in self.readings():
            found |= {prefix + name: own for name, own in (reading | {"site": site}).items()}
        return found

    def apply(self, changes: Mapping[str, Any]) -> None:
        """A site's name that is taken is refused, once all else is changed."""
        rest, names = dict(changes), {}
        self.title = one_line(rest.pop("title", self.title))
        for prefix, site, reading in self.readings():
            names[site] = one_line(rest.pop(f"{prefix}site", "")) or site
            reading |= {
                name: rest.pop(prefix + name) for name in OF_A_SITE if prefix + name in rest
            }
            for name in [name for name, own in reading.items() if is_empty(own)]:
                del reading[name]
        known = {key: own for key, own in rest.items() if key.partition("/")[0] in fields.FIELDS}
        self.options = nested(flat(self.options) | known)
        for old, new in names.items():
            if old != new and self.uploads:
                self._rename_site(old, new)

    def choose(self, chosen: Mapping[str, Any]) -> None:
        """An empty value returns an option to its default."""
        self.options = nested(flat(self.options | dict(chosen)))

    def _rename_site(self, old: str, new: str) -> None:
        """All that names it follows."""
        if new in self.sites:
            raise InputError(f"There is already a site {quoted(new)}. Choose another name.")
        next(own for own in self.uploads if own.site == old).site = new
        for name, own in self.options.items():
            if name in BY_SITE:
                self.options[name] = {new if site == old else site: own[site] for site in own}
            elif name in (*OF_A_SITE, "owner", "advice", "pay_anyway") and isinstance(own, list):
                named = re.compile(rf"^{re.escape(old)}(?={':' if name in OF_A_SITE else '=|$'})")
                self.options[name] = [named.sub(lambda _: new, entry) for entry in own]

    def reading_options(self) -> dict[str, list[str]]:
        """Those for all sites, and then each site's own."""
        found = {name: _listed(self.options[name]) for name in OF_A_SITE if name in self.options}
        for _, site, reading in self.readings():
            for name, own in reading.items():
                whose = "" if self.is_split else f"{site}{'=' if name in SITE_BY_SITE else ':'}"
                found.setdefault(name, []).extend(whose + entry for entry in _listed(own))
        return found

    def document(self, only: Collection[str] | None = None) -> dict[str, Any]:
        """The study, or `only` some of its options, with paths from the study's folder."""
        options: dict[str, Any] = self.options | self.reading_options()
        options["title"] = self.title or (self.name if self.kit else "")
        if not self.is_split:
            options.pop("site_column", None)
            # An amount waits for its site, which may come back with another file.
            for name in BY_SITE:
                options[name] = {
                    s: own for s, own in options.get(name, {}).items() if s in self.sites
                }
        if "pool" not in options:
            options = {name: own for name, own in options.items() if name not in TERMS}
        if "time" in options and options.get("model") == "glm":
            options["model"] = WITH_TIME
        options = {name: own for name, own in options.items() if only is None or name in only}
        # Columns are settled before the label is chosen, and a column with a role is no input.
        roles = {name_key(options.get(role, "")) for role in _ROLES}
        roles |= set(map(name_key, time_columns(options.get("time"))))
        for use in COLUMN_USES:
            options[use] = [name for name in options.get(use, ()) if name_key(name) not in roles]
        options["files"] = {upload.site: f"{FILES}/{upload.stored}" for upload in self.uploads}
        return {name.replace("_", "-"): own for name, own in options.items() if not is_empty(own)}

    def keywords(self, only: Collection[str] | None = None) -> dict[str, Any]:
        """The same for Python, without the files."""
        found = {name.replace("-", "_"): own for name, own in self.document(only).items()}
        found.pop("files", None)
        return found


def is_empty(value: Any) -> bool:
    return value in (None, "", [], {}) or value is False


def amount_key(name: str, site: str) -> str:
    return f"{name}/{site}"


def flat(options: Mapping[str, Any]) -> dict[str, Any]:
    """With a key for each site's amount."""
    amounts = {amount_key(n, s): own for n in BY_SITE for s, own in (options.get(n) or {}).items()}
    return {name: own for name, own in options.items() if name not in BY_SITE} | amounts


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse, without what is empty."""
    found: dict[str, Any] = {}
    for key, own in values.items():
        name, _, site = key.partition("/")
        if not is_empty(own):
            found[name] = found.get(name, {}) | {site: own} if site else own
    return found


def _listed(value: Any) -> list[str]:
    return list(value) if isinstance(value, list) else [value]


def one_line(text: str) -> str:
    """
    >>> one_line(" St\\nMary\\u202e ")
    'St Mary'
    """
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return " ".join(printable.split())[:LONGEST_TITLE].strip()
