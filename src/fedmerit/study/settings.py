"""The study: one validated settings object a topic, whether from flags, TOML or Python."""

from collections.abc import Mapping
from typing import Any, Self, cast

from pydantic.fields import FieldInfo

from fedmerit.contribution.settings import ContributionSettings
from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import flag, validated
from fedmerit.core.registry import Method, Settings, read_settings, setting_name
from fedmerit.data.settings import DataSettings, ReadingSettings
from fedmerit.engines.settings import EngineSettings
from fedmerit.fairness.registry import MITIGATIONS
from fedmerit.fairness.settings import FairnessSettings
from fedmerit.federation.settings import PrivacySettings
from fedmerit.models.interface import ModelSpec
from fedmerit.models.registry import BUILT_IN
from fedmerit.models.settings import ModelSettings
from fedmerit.payments.schemes import OFFERS
from fedmerit.payments.terms import Terms
from fedmerit.rewards.registry import MONEY, REWARDS
from fedmerit.rewards.settings import RewardSettings
from fedmerit.study.simulation import SimulationSettings
from fedmerit.training.settings import TrainingSettings
from fedmerit.training.vertical.registry import PROTOCOLS
from fedmerit.training.vertical.settings import VerticalSettings
from fedmerit.validation.settings import ValidationSettings

# These change how a run is carried out, never what it asks.
MECHANICS = frozenset({"engine", "address", "workers", "resume", "kit", "timeout", "absent"})
MECHANICS |= {"analyst", "purpose", "approval_timeout", "keep_replies"}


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
        return {name: own[name] for own in topics for name in own if name not in MECHANICS}

    @property
    def model_spec(self) -> ModelSpec:
        return self.model.spec(self.training.seed)

    @property
    def method_settings(self) -> Settings:
        """What `--set` and the defaults give the chosen methods."""
        chosen: dict[str, Method] = {self.training.algorithm: self.training.algorithm_entry}
        if self.model.name in BUILT_IN and BUILT_IN[self.model.name].settings:
            chosen = {self.model.name: BUILT_IN[self.model.name]} | chosen
        if self.vertical.enabled:
            chosen[self.vertical.protocol] = PROTOCOLS[self.vertical.protocol]
        if reward := self.rewards.reward:
            chosen[reward] = REWARDS[reward]
        if mitigation := self.fairness.mitigation_name:
            chosen[mitigation] = MITIGATIONS[mitigation]
        return read_settings(self.training.set, chosen)

    @property
    def money_terms(self) -> Terms:
        rewards = self.rewards
        reward = str(rewards.reward) if rewards.reward in MONEY else "proportional"
        own = set(MONEY[reward].settings)
        if reward in OFFERS:
            # Their defaults follow from the costs, so only what the user set is a term.
            own &= {setting_name(entry) for entry in self.training.set}
        terms = Terms(
            reward=reward,
            pool=rewards.pool,
            budgets=rewards.budgets,
            periods=rewards.periods,
            cost=tuple(sorted(rewards.cost)),
            pay_anyway=tuple(sorted(rewards.pay_anyway)),
            set=tuple(
                f"{name}={value!r}" for name, value in self.method_settings.items() if name in own
            ),
            measure=next(iter(self.contribution.measure), None),
            split=rewards.split,
            costs_first=rewards.costs_first,
            floor=tuple(sorted(rewards.floor)),
            cap=tuple(sorted(rewards.cap)),
            currency=rewards.currency,
            payment_date=rewards.payment_date,
        )
        terms.require_consistent()
        return terms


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
