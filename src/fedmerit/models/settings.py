"""Which model a study trains."""

from typing import Annotated, Literal

from pydantic import PositiveInt, field_validator

from fedmerit.core.errors import quoted
from fedmerit.core.frozen import Frozen
from fedmerit.core.options import CommaSeparated, Need, Several, option
from fedmerit.data.expressions.formula import Formula, parse_formula
from fedmerit.data.expressions.syntax import name_written
from fedmerit.data.harmonising import name_key
from fedmerit.federation.model import ModelSpec
from fedmerit.models.registry import AUTO, CANDIDATES, FAMILIES, family_named

_EXACT = (Need.EXACT_STATISTICS,)
_LABELS = {
    AUTO: "Choose for me",
    "glm": "Regression",
    "cox": "Survival regression",
    "trees": "Boosted trees",
    "mlp": "Neural network",
    "linear": "Linear, by SGD",
}


class ModelSettings(Frozen):
    # fmt: off
    name: str = option(
        AUTO, "Model", "NAME",
        f"{', '.join(FAMILIES.built_in)}, auto (the best of {', '.join(CANDIDATES[:-1])} and "
        f"{CANDIDATES[-1]} on the training rows), or module:factory, where factory(inputs, outputs) "
        "returns a PyTorch module.", alias="model", labels=_LABELS)
    reference: Several = option(
        (), "Model", "COLUMN=LEVEL",
        "The category, site or multinomial class to compare with. Default: the first in order.",
        title="Reference levels")
    formula: str | None = option(
        None, "Model", "TERMS",
        'The right side of an R formula, such as "AGE * SEX + cr(RSBP, df=4) + offset(log(YEARS))".',
        needs=_EXACT, title="Terms")
    by: str | None = option(
        None, "Model", "COLUMN", "Also fit each subgroup of this column, and test if effects differ.",
        needs=_EXACT, title="Subgroups")
    weights: str | None = option(
        None, "Model", "COLUMN", "Weigh each row by this column, with sandwich errors.", needs=_EXACT)
    impute: int | None = option(
        None, "Model", "N",
        "How often to impute missing inputs. 0 gives each the mean and an indicator. Default: 5 to 20, by "
        "how many are missing.", ge=0, le=200, title="Imputations")
    site_effects: Literal["none", "fixed", "random"] = option(
        "none", "Model", "NAME", "fixed gives each site an intercept of its own in a glm, and random draws "
        "those from one normal distribution.",
        needs=(Need.SITE_STATISTICS, Need.SITE_SCORES),
        rules_out={Need.NEW_SITES: "has an intercept only for the sites that it was fitted on"},
        with_value=True, title="Differences between sites", hint="",
        labels={"none": "None", "fixed": "An intercept for each site", "random": "A random intercept"})
    cluster: Literal["site"] | None = option(
        None, "Model", "site", "Standard errors that allow for rows of one site being alike.", needs=_EXACT,
        title="Standard errors", labels={"": "Usual", "site": "Clustered by site"})
    horizon: float | None = option(
        None, "Model", "TIME",
        "For survival, the time by which risks are predicted and audited, in the units of --time.", gt=0)
    hidden: Annotated[tuple[PositiveInt, ...], CommaSeparated] = option(
        (32,), "Network", "N,N", "Widths of the MLP's hidden layers.", min_length=1, max_length=32,
        title="Hidden layers")
    activation: Literal["relu", "tanh"] = option("relu", "Network", "NAME", "relu or tanh.")
    dropout: float = option(
        0.0, "Network", "SHARE", "Dropout after each hidden layer.", ge=0, lt=1, needs=(Need.HORIZONTAL,))
    init: Literal["base-rate", "kaiming"] = option(
        "base-rate", "Network", "NAME",
        "base-rate starts the model at the chance level; kaiming makes every layer random.",
        needs=(Need.HORIZONTAL,), title="Starting weights")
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

    @field_validator("formula")
    @classmethod
    def _sound_formula(cls, text: str | None) -> str | None:
        return None if text is None else parse_formula(text).source.text

    @field_validator("impute")
    @classmethod
    def _several_imputations(cls, count: int | None) -> int | None:
        if count == 1:
            raise ValueError(
                "one imputation shows nothing of its own uncertainty. Give 2 or more, such as 20."
            )
        return count

    @property
    def terms(self) -> Formula | None:
        return None if self.formula is None else parse_formula(self.formula)

    @property
    def references(self) -> dict[str, str]:
        in_formula = self.terms.categories.items() if self.terms else ()
        own = {column: level for column, level in in_formula if level is not None}
        return own | dict(entry.split("=", 1) for entry in self.reference)

    @property
    def weight_column(self) -> str | None:
        """As the sites derive it."""
        return self.weights and f"weight({name_written(self.weights)})"

    @property
    def derived(self) -> tuple[str, ...]:
        variables = self.terms.variables if self.terms else ()
        found = (*(own.column for own in variables if own.is_derived), self.weight_column)
        return tuple(dict.fromkeys(filter(None, found)))

    def spec(self, seed: int) -> ModelSpec:
        return ModelSpec(
            name=self.name,
            seed=seed,
            hidden=self.hidden if "hidden" in family_named(self.name).options else (),
            activation=self.activation,
            dropout=self.dropout,
            init=self.init,
        )
