"""Faults to plant in simulated sites."""

from pydantic import ValidationError, field_validator

from fedmerit.core.errors import quoted
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import Several, by_site, option
from fedmerit.engines.faults import Fault

_WITHOUT_LEVEL = ("free-rider:random", "free-rider:replay", "sign-flip", "lying-scorer")


class SimulationSettings(Frozen):
    # fmt: off
    plant: Several = option(
        (), "What-if", "SITE=FAULT",
        "free-rider, free-rider:random, free-rider:replay, sign-flip, lying-scorer, "
        "label-noise:SHARE, feature-noise:DEVIATION[:COLUMN] or category-noise:SHARE[:COLUMN].")
    # fmt: on

    @field_validator("plant")
    @classmethod
    def _known_faults(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        for site, fault in by_site(entries):
            if site is None:
                raise ValueError("write it as SITE=FAULT, such as north=label-noise:0.3.")
            _parse_fault(fault)
        return tuple(sorted(entries))

    @property
    def faults(self) -> dict[str, tuple[Fault, ...]]:
        found: dict[str, tuple[Fault, ...]] = {}
        for site, fault in by_site(self.plant):
            found[site or ""] = (*found.get(site or "", ()), _parse_fault(fault))
        return found


def _parse_fault(text: str) -> Fault:
    if text in _WITHOUT_LEVEL:
        return Fault.model_validate({"kind": text})
    kind, colon, level = text.partition(":")
    level, _, column = level.partition(":")
    try:
        fault = Fault.model_validate({"kind": kind, "level": level or 0, "column": column or None})
        if (
            kind not in _WITHOUT_LEVEL
            and bool(level or colon) != (kind == "free-rider")
            and (kind == "feature-noise" or fault.level <= 1)
            and (not column or kind in ("feature-noise", "category-noise"))
        ):
            return fault
    except ValidationError:
        pass
    raise ValueError(
        f"{quoted(text)} is not a fault. Use free-rider (or free-rider:random, free-rider:replay), "
        "sign-flip, lying-scorer, label-noise:0.3 (a share of the labels, "
        "up to 1), feature-noise:0.3 (a standard deviation) or category-noise:0.3 (a share). The last "
        "two may name one column, as in feature-noise:0.3:age."
    )
