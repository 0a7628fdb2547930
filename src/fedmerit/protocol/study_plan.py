"""What a real site is asked to approve: the limits within which every later request must stay."""

import hashlib
import json
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from fedmerit.core.frozen import Frozen
from fedmerit.data.dialect import Dialect
from fedmerit.models.interface import ModelSpec
from fedmerit.protocol.payment_terms import PaymentTerms
from fedmerit.protocol.vertical import Protocol

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
ID_LENGTH = 12
LONGEST_NAME, LONGEST_PURPOSE = 200, 2000


class Columns(Frozen):
    """By the names that the study gives them.

    Attributes:
        keep, drop: The inputs are those in `keep` or, if it is empty, all that have no other part.
        sensitive: As --sensitive takes them, with any cuts.
        ids: By party, the column on which a vertical study matches people.
        prediction: The decisions that an audit counts.
    """

    label: str | None = None
    time: str | None = None
    person: str | None = None
    keep: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    sensitive: tuple[str, ...] = ()
    ids: dict[str, str] = Field(default_factory=dict)
    prediction: str | None = None


class Recipe(Frozen):
    """A model and its local training. Without a `batch_size` it is not trained by SGD.

    Attributes:
        model: Its seed is among the plan's; its `sites`, `folds` and `trees` are upper limits.
        rounds, epochs: The most. A round's number may not exceed the first.
        learning_rate: None for a step that the analyst varies by round, with clipped gradients.
    """

    model: ModelSpec
    rounds: PositiveInt = 1
    epochs: PositiveInt = 1
    batch_size: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None


class Privacy(Frozen):
    epsilon: PositiveFloat
    delta: float = Field(gt=0, lt=1)


class StudyPlan(Frozen):
    """It holds no sentence for the officer: each site writes those from these fields.

    Attributes:
        nonce: Tells two studies with the same settings apart.
        name, analyst, purpose: The analyst's own words, which no site can check.
        requests: The permissions that it uses.
        seeds: The first splits the rows; the others are those of repeats and trials.
        trials: Whether the training rows are split again, to compare candidates.
        every_row: Whether a model is also fitted on the held-out rows.
        subsets: Whether a model may be trained on a part of the training rows.
        counts_epsilon: Of each `Tabulate` reply.
        threshold: The score from which an audit counts a decision as positive.
        is_recorded: Whether it ends in a run folder, and so with a digest to sign.
        amends: A finished study that this plan only pays anew. It then has no requests.
    """

    nonce: str = Field(max_length=LONGEST_NAME)
    name: str = Field(max_length=LONGEST_NAME)
    analyst: str = Field(default="", max_length=LONGEST_NAME)
    purpose: str = Field(default="", max_length=LONGEST_PURPOSE)
    sites: tuple[str, ...]
    requests: tuple[str, ...] = ()
    columns: Columns = Columns()
    reading: dict[str, Dialect] = Field(default_factory=dict)
    min_count: PositiveInt = 1
    recipes: tuple[Recipe, ...] = ()
    seeds: tuple[int, ...] = ()
    repeats: PositiveInt = 1
    holdout: float = Field(default=0, ge=0, lt=1)
    complete_cases: bool = False
    trials: bool = False
    every_row: bool = False
    subsets: bool = False
    topology: Literal["star", "peers"] = "star"
    vertical: Protocol | None = None
    label_epsilon: PositiveFloat | None = None
    secure_aggregation: bool = False
    privacy: Privacy | None = None
    counts_epsilon: PositiveFloat | None = None
    threshold: float | None = None
    payment: PaymentTerms | None = None
    model_reward: str | None = Field(default=None, max_length=LONGEST_NAME)
    is_recorded: bool = False
    amends: Digest | None = None

    @property
    def traits(self) -> set[str]:
        """What kind of study it is, in the words by which a query says where it is used."""
        models = {recipe.model.name for recipe in self.recipes}
        holds = {
            "epsilon": self.privacy is not None,
            "exact": self.privacy is None,
            "open": not self.secure_aggregation,
            "horizontal": self.vertical is None,
            "regression": bool(models & {"glm", "cox"}),
            "cox": "cox" in models,
            "sgd": any(recipe.batch_size for recipe in self.recipes),
            "person": self.columns.person is not None,
            "table": not self.recipes,
        }
        return {trait for trait, applies in holds.items() if applies}

    @property
    def digest(self) -> str:
        """Defaults are left out, so that a later release's new fields do not change it."""
        fields = self.model_dump(mode="json", exclude_defaults=True)
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()

    @property
    def id(self) -> str:
        """How people, commands and the log name it."""
        return self.digest[:ID_LENGTH]
