"""A run's plan and the records of its rounds: the ledger's entries that every family and analysis reads."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import Field

from fedmerit.core.errors import Notice
from fedmerit.core.frozen import Frozen
from fedmerit.data.agreeing.summaries import Statistics
from fedmerit.data.schema import TaskName
from fedmerit.data.scoring.tasks import Metric
from fedmerit.federation.accounting import Event, Noises
from fedmerit.federation.messages import COORDINATOR

GameName = Literal["retraining", "accumulated", "round", "additive"]
# What a run carries from round to round, and checkpoints.
State = dict[str, np.ndarray]


class Record(Frozen):
    """An entry of a run's ledger. A subclass names itself by the default of its `kind`."""

    kind: str


Kind = TypeVar("Kind", bound=Record)


def of_kind(records: Iterable[Record], kind: type[Kind]) -> list[Kind]:
    return [record for record in records if isinstance(record, kind)]


def first_of(records: Iterable[Record], kind: type[Kind]) -> Kind | None:
    return next((record for record in records if isinstance(record, kind)), None)


class RoundRecord(Record):
    """Sites in `lost` have left for good: from then on they neither train nor score."""

    number: int
    lost: tuple[str, ...] = ()


class Design(Frozen):
    """
    Attributes:
        coalitions: A digit for each player. The first is no one and the second everyone.
        estimators: For each measure, by name.
        draws: For each sampling estimator, its independent draws, as rows of `coalitions`.
    """

    players: tuple[str, ...]
    coalitions: tuple[str, ...]
    estimators: dict[str, str]
    draws: dict[str, list[list[int]]]

    @property
    def masks(self) -> np.ndarray:
        return from_text(self.coalitions)


def as_text(masks: np.ndarray) -> tuple[str, ...]:
    """
    >>> as_text(np.array([[True, False]]))
    ('10',)
    """
    return tuple((mask + np.uint8(ord("0"))).tobytes().decode() for mask in masks)


def from_text(coalitions: Iterable[str]) -> np.ndarray:
    return np.array([np.frombuffer(text.encode(), np.uint8) == ord("1") for text in coalitions])


class ModelChoice(Frozen):
    """`scores` are utilities on inner splits of the training rows, as means over `splits` of them."""

    chosen: str
    reason: str
    utility: str | None
    scores: dict[str, float]
    splits: int
    ruled_out: dict[str, str]


class SiteRows(Frozen):
    rows_train: int
    rows_validation: int


class Twins(Frozen):
    """Two sites whose `statistics` differ by `closeness` times what chance would give."""

    sites: tuple[str, str]
    statistics: int
    closeness: float


class Signals(Frozen):
    """An update's cosines, and its distance from the nearest earlier update over its own length."""

    with_others: float
    with_own_last: float
    novelty: float


class Vertical(Frozen):
    """By party: the `rows` of its file, how many it has `shared` with the label holder, its `columns`."""

    protocol: str
    label_holder: str
    people: int
    rows: dict[str, int]
    shared: dict[str, int]
    columns: dict[str, tuple[str, ...]]


class BasisSize(Frozen):
    """How many inputs come from the table's columns, and how many random features join them."""

    linear: int
    features: int


class Plan(Record):
    """
    Attributes:
        chance: Each holder of validation rows, with its metrics for a model that ignores inputs.
        scorers: Those whose rows define the utility, with their weights.
        evaluations: The most non-empty coalitions that each game scores in a round.
        designs: The coalitions of the games that keep the same ones in every round.
        groups: Into how many groups each holder splits its validation rows, for intervals.
        owners: The player that a site belongs to, where that is not the site itself.
        task: None where another framework did the training.
        graph: In a peer-to-peer study, the neighbours whose models each peer receives.
        statistics: Those of the sites that opted in to advice.
        decay: The L2 penalty of the default training.
        own_models: Whether each site has a model of its own beside the shared one.
        incomplete: By site, the rows with a missing input.
        smallest_count: The strictest in the study. A site's count of incomplete rows is raised to it.
        small_sites: Those with fewer people, which add to totals but send no model of their own.
        basis: The inputs on which `aumann-shapley` values the rows.
        threshold: The fewest sites in a secure sum. None without masks.
        earlier: What `--since` needs of that run.
        revised: The payment that `--revises` names.
        attested: The real sites that signed that their rows are real and their own.
        excluded: By site and reason, the rows of its file that it does not use. Empty under noise.
        elsewhere: The sites of a `--site-column` that take no part, and their rows.
        folds: Of the cross-validation that takes the place of held-out rows.
        left_out: In a further training, the sites that only score.
        labels: By name, what the files' own labels call the columns that are used.
        model: Its name. Empty where another framework did the training.
    """

    kind: Literal["plan"] = "plan"
    settings: dict[str, Any]
    schema_sha256: str
    label: str
    task: TaskName | None
    classes: tuple[str, ...]
    columns: tuple[str, ...]
    parameters: int
    epochs: int | None
    sites: dict[str, SiteRows]
    validation_rows: dict[str, int]
    chance: dict[str, dict[Metric, float]]
    utility: Metric
    scorers: dict[str, float]
    measures: tuple[str, ...]
    evaluations: dict[GameName, int]
    estimator: str = "auto"
    designs: dict[GameName, Design] = Field(default_factory=dict)
    groups: dict[str, int] = Field(default_factory=dict)
    owners: dict[str, str] = Field(default_factory=dict)
    variety: dict[str, float] = Field(default_factory=dict)
    twins: tuple[Twins, ...] = ()
    notices: tuple[Notice, ...]
    graph: dict[str, tuple[str, ...]] | None = None
    statistics: dict[str, Statistics] | None = None
    own_models: bool = False
    decay: float = 0
    vertical: Vertical | None = None
    noises: dict[str, Noises] = Field(default_factory=dict)
    incomplete: dict[str, int] = Field(default_factory=dict)
    basis: BasisSize | None = None
    choice: ModelChoice | None = None
    threshold: int | None = None
    model: str = ""
    smallest_count: int = 1
    small_sites: tuple[str, ...] = ()
    earlier: dict[str, Any] | None = None
    revised: dict[str, Any] | None = None
    attested: tuple[str, ...] = ()
    excluded: dict[str, dict[str, int]] = Field(default_factory=dict)
    elsewhere: tuple[int, int] = (0, 0)
    folds: int = 0
    labels: dict[str, str] = Field(default_factory=dict)
    left_out: tuple[str, ...] = Field(default=(), exclude=True)

    @property
    def sign(self) -> int:
        return -1 if self.utility == "loss" else 1

    @property
    def baseline(self) -> str:
        """Which model the empty coalition stands for."""
        return str(self.settings["baseline"])

    def utilities(self, metrics: Mapping[str, Mapping[Metric, float]]) -> list[float]:
        return [self.sign * metrics[scorer][self.utility] for scorer in self.scorers]

    def without(self, lost: Collection[str]) -> "Plan":
        """The plan with the lost sites' validation rows taken out of every score."""
        if not lost:
            return self
        kept = {
            name: {site: value for site, value in getattr(self, name).items() if site not in lost}
            for name in ("validation_rows", "chance", "scorers")
        }
        total = sum(kept["scorers"].values())
        kept["scorers"] = {site: weight / total for site, weight in kept["scorers"].items()}
        return self.model_copy(update=kept)

    def pooled(self, metrics: Mapping[str, Mapping[Metric, float]]) -> dict[str, float]:
        """Means weighted by validation rows: Algorithm 3 of Berdoz et al. 2021, corrected."""

        def mean(metric: Metric) -> float:
            rows = {s: count for s, count in self.validation_rows.items() if metric in metrics[s]}
            return math.fsum(n * metrics[s][metric] for s, n in rows.items()) / sum(rows.values())

        defined = sorted({metric for found in self.chance.values() for metric in found})
        return {"utility": self.sign * mean(self.utility)} | {m: mean(m) for m in defined}

    def places(self, sites: Iterable[str]) -> list[int]:
        """Among all the sites."""
        every = {site: place for place, site in enumerate(self.sites)}
        return [every[site] for site in sites]

    def scorer_of(self, site: str) -> str:
        return COORDINATOR if COORDINATOR in self.chance else site

    def site_utility(
        self, metrics: Mapping[str, Mapping[Metric, float]], site: str
    ) -> float | None:
        scorer = self.scorer_of(site)
        return self.sign * metrics[scorer][self.utility] if scorer in self.scorers else None

    def split(self, players: Sequence[str]) -> np.ndarray:
        """`[sites, players]`: each player's value goes to its sites by their training rows."""
        places, split = (
            {player: i for i, player in enumerate(players)},
            np.zeros((len(self.sites), len(players))),
        )
        for row, (site, found) in zip(split, self.sites.items(), strict=True):
            if (player := self.owners.get(site, site)) in places:
                row[places[player]] = max(1, found.rows_train)
        return split / split.sum(axis=0)

    @property
    def trained_masks(self) -> np.ndarray:
        """`[K, sites]`: the coalitions that train a model of their own, everyone first."""
        design = self.designs.get("retraining")
        if design is None:
            return np.array([[site not in self.left_out for site in self.sites]])
        return design.masks[1:, self.split(design.players).argmax(axis=1)]

    @property
    def freedom(self) -> float:
        """The degrees of freedom of an error estimated from the groups of validation rows."""
        grouped = {s: weight for s, weight in self.scorers.items() if self.groups.get(s)}
        spread = sum(weight**2 / (self.groups[s] - 1) for s, weight in grouped.items())
        return sum(grouped.values()) ** 2 / spread if grouped else 0.0


class GameScores(Design):
    """`scores` has a row for each coalition, with a utility for each scorer."""

    scores: list[list[float]]


class Round(RoundRecord):
    """Round 0 scores the initial model. `model` holds the shared model's metrics by scorer.

    Among peers, `model` holds each one's own model, and `peer_games` each one's own game.
    `observed` holds the measures that have no game. The last round also holds each measure's errors
    by site and group of validation rows, and the standard error of each scorer's score.
    `alike` holds the vertical parties whose models alone are highly correlated. `unexplained`
    is how far the sites' own path values miss the round's total, as a share of their size. A family that
    decides when to stop gives its `summary` of the model in the last round.
    """

    kind: Literal["round"] = "round"
    repeat: int = 0
    attended: tuple[str, ...] = ()
    unchanged: tuple[str, ...] = ()
    model: dict[str, dict[Metric, float]]
    games: dict[GameName, GameScores] = Field(default_factory=dict)
    peer_games: dict[str, GameScores] = Field(default_factory=dict)
    observed: dict[str, dict[str, float]] = Field(default_factory=dict)
    signals: dict[str, Signals] = Field(default_factory=dict)
    row_errors: dict[str, list[list[float]]] = Field(default_factory=dict)
    score_errors: dict[str, float] = Field(default_factory=dict)
    roc: dict[str, list[float]] = Field(default_factory=dict)
    alike: tuple[tuple[str, str, float], ...] = ()
    unexplained: float | None = None
    models_trained: dict[str, int] = Field(default_factory=dict)
    summary: dict[str, Any] | None = None


class Alone(Record):
    """The scores that close the training.

    Attributes:
        utilities, together: Each site's on its own rows, trained alone and with its final model.
        everywhere: The same two on all validation rows, under model rewards.
        pooled: By scorer, for the model trained on all rows at once.
        group_errors: Those of each site's model alone, by group of rows. They are not stored.
    """

    kind: Literal["alone"] = "alone"
    utilities: dict[str, float]
    lost: tuple[str, ...] = ()
    gain_errors: dict[str, float] = Field(default_factory=dict)
    together: dict[str, float] = Field(default_factory=dict)
    everywhere: dict[str, tuple[float, float]] = Field(default_factory=dict)
    pooled: dict[str, float] = Field(default_factory=dict)
    group_errors: dict[str, list[float]] = Field(default_factory=dict, exclude=True)


class LeftOut(Record):
    """Whether the delivered model is trained without the `suspects`. If so, they are the `sites`.

    Attributes:
        lead, margin: How much better the `metric` is on the others' held-out rows without them, and
            its 95% margin.
        obstacle: Why no model was trained without them.
    """

    kind: Literal["left-out"] = "left-out"
    suspects: tuple[str, ...]
    sites: tuple[str, ...] = ()
    metric: Metric = "loss"
    lead: float = 0
    margin: float = 0
    obstacle: str = ""


class Spend(Record):
    """Private releases that are about to be made, and each site's epsilon with them."""

    kind: Literal["spend"] = "spend"
    events: dict[str, list[Event]]
    epsilon: dict[str, float]


def own_rounds(records: Iterable[Record]) -> list[Round]:
    """Of the training whose model is saved, from round 0."""
    return [record for record in of_kind(records, Round) if not record.repeat]


def last_round(records: Iterable[Record]) -> Round:
    return own_rounds(records)[-1]


def left_out_of(records: Iterable[Record]) -> tuple[str, ...]:
    """The sites that the delivered model is trained without."""
    record = first_of(records, LeftOut)
    return record.sites if record else ()
