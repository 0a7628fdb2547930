"""The study: one validated settings object a topic, whether from flags, TOML or Python."""

from collections.abc import Mapping
from typing import Any, Literal, Self, cast

from pydantic import Field, ValidationError, field_validator
from pydantic.fields import FieldInfo

from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import Several, Topic, by_site, declared, flag, option, validated
from fedmerit.core.registry import Method, Settings, read_settings
from fedmerit.data.settings import DataSettings, ReadingSettings
from fedmerit.fairness.settings import MITIGATIONS, FairnessSettings
from fedmerit.federation.model import ModelSpec
from fedmerit.federation.settings import EngineSettings, PrivacySettings
from fedmerit.models.family import Family
from fedmerit.models.registry import FAMILIES, family_named
from fedmerit.models.settings import ModelSettings
from fedmerit.models.training.settings import TrainingSettings
from fedmerit.payouts.settings import REWARDS, RewardSettings, terms_of
from fedmerit.payouts.terms import Terms
from fedmerit.runs.study.vertical import PROTOCOLS, VerticalSettings
from fedmerit.validation.settings import ValidationSettings
from fedmerit.valuation.settings import ContributionSettings


class Fault(Frozen):
    kind: Literal[
        "free-rider",
        "free-rider:random",
        "free-rider:replay",
        "sign-flip",
        "lying-scorer",
        "label-noise",
        "feature-noise",
        "category-noise",
    ]
    level: float = Field(default=0.0, ge=0)
    column: str | None = None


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


class Study(Frozen):
    """Each topic's settings belong to the layer that uses them, which is given only those."""

    data: DataSettings
    reading: ReadingSettings
    model: ModelSettings
    training: TrainingSettings
    evidence: ValidationSettings
    contribution: ContributionSettings
    rewards: RewardSettings
    fairness: FairnessSettings
    vertical: VerticalSettings
    privacy: PrivacySettings
    simulation: SimulationSettings
    engine: EngineSettings

    def option(self, name: str) -> Any:
        """The value of an option, by the name that users know."""
        topic, field = _PLACES[name]
        return getattr(getattr(self, topic), field)

    def is_changed(self, name: str) -> bool:
        return bool(self.option(name) != OPTIONS[name].default)

    def with_options(self, **changes: Any) -> Self:
        """A copy with these options changed, unchecked."""
        study = self
        for name, value in changes.items():
            topic, field = _PLACES[name]
            own = getattr(study, topic).model_copy(update={field: value})
            study = study.model_copy(update={topic: own})
        return study

    @property
    def settings(self) -> dict[str, Any]:
        """Every option that can change the result, as a run stores them."""
        topics = self.model_dump(mode="json", by_alias=True).values()
        return {
            name: own[name] for own in topics for name in own if declared(OPTIONS[name]).is_stored
        }

    @property
    def model_spec(self) -> ModelSpec:
        return self.model.spec(self.training.seed)

    @property
    def method_settings(self) -> Settings:
        """What `--set` and the defaults give the chosen methods."""
        chosen: dict[str, Method] = {self.training.algorithm: self.training.algorithm_entry}
        if self.model.name in FAMILIES and FAMILIES[self.model.name].settings:
            chosen = {self.model.name: FAMILIES[self.model.name]} | chosen
        if self.vertical.enabled:
            chosen[self.vertical.protocol] = PROTOCOLS[self.vertical.protocol]
        if reward := self.rewards.reward:
            chosen[reward] = REWARDS[reward]
        if mitigation := self.fairness.mitigation_name:
            chosen[mitigation] = MITIGATIONS[mitigation]
        return read_settings(self.training.set, chosen)

    @property
    def money_terms(self) -> Terms:
        return terms_of(self)

    @property
    def family(self) -> Family:
        return family_named(self.model.name)

    def topic(self, kind: type[Topic]) -> Topic:
        return next(own for _, own in self if isinstance(own, kind))


_TOPICS = {name: cast(type[Frozen], f.annotation) for name, f in Study.model_fields.items()}
_PLACES = {
    field.alias or name: (topic, name)
    for topic, settings in _TOPICS.items()
    for name, field in settings.model_fields.items()
}
# Every flag, TOML key and keyword.
OPTIONS: dict[str, FieldInfo] = {
    option: _TOPICS[topic].model_fields[name] for option, (topic, name) in _PLACES.items()
}


def parse_options(given: Mapping[str, Any]) -> Study:
    """Validate each option by itself."""
    for name in given.keys() - OPTIONS.keys():
        known = [flag(option)[2:] for option in OPTIONS]
        raise InputError(f"There is no option {quoted(name)}. {suggestion(name, known)}")
    by_topic = {
        topic: {name: value for name, value in given.items() if _PLACES[name][0] == topic}
        for topic in _TOPICS
    }
    return Study(**{topic: validated(_TOPICS[topic], own) for topic, own in by_topic.items()})
