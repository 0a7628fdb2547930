"""Which model a study trains."""

from typing import Annotated, Literal

from pydantic import PositiveInt, field_validator

from fedmerit.core.errors import quoted
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import CommaSeparated, Need, Several, option
from fedmerit.data.harmonising import name_key
from fedmerit.federation.model import ModelSpec
from fedmerit.models.registry import CANDIDATES, DEFAULT, FAMILIES, family_named


class ModelSettings(Frozen):
    # fmt: off
    name: str = option(
        DEFAULT, "Model", "NAME",
        f"{', '.join(FAMILIES.built_in)}, auto (the best of {', '.join(CANDIDATES[:-1])} and "
        f"{CANDIDATES[-1]} on the training rows), or module:factory, where factory(inputs, outputs) "
        "returns a PyTorch module.", alias="model")
    hidden: Annotated[tuple[PositiveInt, ...], CommaSeparated] = option(
        (32,), "Model", "N,N", "Widths of the MLP's hidden layers.", min_length=1, max_length=32)
    activation: Literal["relu", "tanh"] = option("relu", "Model", "NAME", "relu or tanh.")
    dropout: float = option(
        0.0, "Model", "SHARE", "Dropout after each hidden layer.", ge=0, lt=1, needs=(Need.HORIZONTAL,))
    init: Literal["base-rate", "kaiming"] = option(
        "base-rate", "Model", "NAME",
        "base-rate starts the model at the chance level; kaiming makes every layer random.",
        needs=(Need.HORIZONTAL,))
    reference: Several = option(
        (), "Model", "COLUMN=LEVEL",
        "The category, site or multinomial class to compare with. Default: the first in order.")
    site_effects: Literal["none", "fixed"] = option(
        "none", "Model", "NAME", "fixed gives each site an intercept of its own in a glm.",
        needs=(Need.SITE_STATISTICS, Need.SITE_SCORES),
        rules_out={Need.NEW_SITES: "has an intercept only for the sites that it was fitted on"},
        with_value=True)
    horizon: float | None = option(
        None, "Model", "TIME",
        "For cox, the time by which risks are predicted and audited, in the units of --time.", gt=0)
    # fmt: on

    @field_validator("name")
    @classmethod
    def _known_model(cls, name: str) -> str:
        if name not in FAMILIES and not all(name.partition(":")):
            known = ", ".join(FAMILIES)
            raise ValueError(f"{quoted(name)} is not {known}, auto or module:factory.")
        return name

    @field_validator("reference")
    @classmethod
    def _known_references(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        parts = [entry.partition("=") for entry in entries]
        if not all(map(all, parts)) or len({name_key(own[0]) for own in parts}) < len(parts):
            raise ValueError("write it as COLUMN=LEVEL, such as sex=F, once for each column.")
        return entries

    @property
    def references(self) -> dict[str, str]:
        return dict(entry.split("=", 1) for entry in self.reference)

    def spec(self, seed: int) -> ModelSpec:
        return ModelSpec(
            name=self.name,
            seed=seed,
            hidden=self.hidden if "hidden" in family_named(self.name).options else (),
            activation=self.activation,
            dropout=self.dropout,
            init=self.init,
        )
