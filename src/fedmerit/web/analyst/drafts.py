"""What the user has given and chosen so far, and the TOML study that says the same."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from fedmerit.data.harmonising import name_key

FILES, DRAFT = "files", "draft.json"
COLUMN_USES = ("numeric", "categorical", "drop")
BY_SITE = ("cost", "floor", "cap")


@dataclass(frozen=True)
class NamedPath:
    """A stored file, which messages and the report call by the name that it came with."""

    path: Path
    name: str

    def __fspath__(self) -> str:
        return str(self.path)


class Upload(BaseModel):
    """
    Attributes:
        stored: The file's name on disk, which is ours.
        name: The name that it came with. It is only ever shown.
        reading: Its own reading options.
    """

    stored: str
    name: str
    site: str
    reading: dict[str, str] = Field(default_factory=dict)


class Draft(BaseModel):
    """`options` are those of a TOML study. They are kept even while invalid, to be corrected."""

    title: str = ""
    created: datetime
    uploads: list[Upload] = Field(default_factory=list)
    options: dict[str, Any] = Field(default_factory=dict)

    @property
    def name(self) -> str:
        label = self.options.get("label")
        return self.title or (f"Predicting {label}" if label else "New study")

    @property
    def kit(self) -> Path | None:
        """The analyst's, if the study is on real sites. It then has no uploads."""
        return Path(self.options["kit"]) if "kit" in self.options else None

    @property
    def sites(self) -> list[str]:
        return self.options.get("sites") or [upload.site for upload in self.uploads]

    def sources(self, folder: Path) -> dict[str, NamedPath]:
        return {own.site: NamedPath(folder / FILES / own.stored, own.name) for own in self.uploads}

    def choose(self, chosen: dict[str, Any]) -> None:
        """An empty value returns an option to its default."""
        merged = self.options | chosen
        self.options = {
            name: value
            for name, value in merged.items()
            if value not in (None, "", [], {}) and value is not False
        }

    def rename_site(self, old: str, new: str | None) -> None:
        """Amounts follow their site, and leave with it."""
        for name in BY_SITE:
            amounts = dict(self.options.get(name, {}))
            if (amount := amounts.pop(old, None)) and new:
                amounts[new] = amount
            self.choose({name: amounts})

    def document(self, only: tuple[str, ...] | None = None) -> dict[str, Any]:
        """The study, or `only` some of its options, with paths from the study's folder."""
        options = {name: v for name, v in self.options.items() if only is None or name in only}
        if len(self.uploads) > 1:
            options.pop("site_column", None)
        # Columns are settled before the label is chosen, and a column with a role is no input.
        roles = {name_key(options.get(role, "")) for role in ("label", "time", "person")}
        for use in COLUMN_USES:
            options[use] = [name for name in options.get(use, ()) if name_key(name) not in roles]
        for upload in self.uploads:
            for name, value in upload.reading.items():
                entry = value if "site_column" in options else f"{upload.site}={value}"
                options[name] = [*options.get(name, ()), entry]
        options["files"] = {upload.site: f"{FILES}/{upload.stored}" for upload in self.uploads}
        return {
            name.replace("_", "-"): value
            for name, value in options.items()
            if value not in ([], {})
        }
