"""What a regression found, as the ledger holds it."""

from typing import Any, Literal

from pydantic import Field

from fedmerit.core.frozen import Frozen

# What standard errors rest on: the model's own variance, or a sandwich over rows, people or sites.
Errors = Literal["model", "row", "person", "site"]


class Term(Frozen):
    """A coefficient in its column's own units.

    Attributes:
        group: The term of the formula, or else the column, that it belongs to.
        outcome: The class whose equation it belongs to, if there are several.
        status: "estimated" or "penalty-dependent", or else why it has no numbers.
        partners: The columns that determine an aliased term.
        people: With `--person`, the fewest on either side of its comparison.
        freedom, lost: After imputation, the degrees of freedom, and the share of its variance that comes
            from the missing values.
    """

    name: str
    column: str
    level: str = ""
    group: str = ""
    outcome: str = ""
    status: str
    estimate: float | None = None
    se: float | None = None
    partners: tuple[str, ...] = ()
    people: int | None = None
    freedom: float | None = None
    lost: float | None = None


class JointTest(Frozen):
    """Wald's, of `freedom` coefficients. With a `denominator`, `chi_square / freedom` is an F statistic."""

    chi_square: float
    freedom: int
    denominator: float | None = None
    p: float


class SplineCurve(Frozen):
    """The linear predictor at each of `values`, less that at the `reference`."""

    column: str
    outcome: str = ""
    knots: tuple[float, ...]
    reference: float
    is_date: bool
    interacts: bool
    values: tuple[float, ...]
    estimate: tuple[float, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]


class Imputation(Frozen):
    """By column, the rows whose value was `imputed`, and those whose missing value was `kept` as such."""

    count: int = 0
    cycles: int = 0
    imputed: dict[str, int]
    kept: dict[str, int]


class Interval(Frozen):
    estimate: float
    low: float
    high: float


class RandomEffects(Frozen):
    """On the scale of the linear predictor. A site of too few people has no intercept of its own."""

    sd: float
    residual_sd: float | None = None
    sites: dict[str, Interval]


class Characteristic(Frozen):
    """A line of the baseline table. Each has a value for all rows, and then for each class of the label.

    A number has `means` and `deviations`, and anything else only `counts`. None is withheld.
    """

    column: str
    kind: Literal["rows", "number", "date", "level", "missing"]
    level: str = ""
    counts: tuple[int | None, ...]
    means: tuple[float | None, ...] = ()
    deviations: tuple[float | None, ...] = ()


class Fit(Frozen):
    """
    Attributes:
        freedom: The degrees of freedom of Student's t, where intervals use that.
        dispersion: Pearson's statistic over the residual degrees of freedom.
        is_scaled: Whether the variances were multiplied by it.
        references: By column, the level that its coefficients compare with.
        folds: Of the cross-validation that gave the scores; 0 if rows were held out.
        people, sites: The clusters behind the standard errors, if those are such.
        held_out: The rows of its sites that it is not fitted on.
        competing: The same fit for the competing events.
        firth: Whether the model that predicts is not the table's, but has Firth's penalty.
        ridge: Any further penalty of that model.
        unscored: The columns that the folds' fits lack.
        survival, noise: Records that a family adds, and that only it reads.
    """

    family: str
    ratio: str
    rows: int
    penalty: float
    freedom: float | None = None
    dispersion: float | None = None
    is_scaled: bool = False
    references: dict[str, str]
    folds: int
    terms: tuple[Term, ...]
    errors: Errors = "model"
    people: int | None = None
    sites: int | None = None
    held_out: int = 0
    offsets: tuple[str, ...] = ()
    interacts: bool = False
    tests: dict[str, JointTest] = Field(default_factory=dict)
    splines: dict[str, SplineCurve] = Field(default_factory=dict)
    imputation: Imputation | None = None
    random_effects: RandomEffects | None = None
    subgroups: "Subgroups | None" = None
    baseline: tuple[Characteristic, ...] = ()
    competing: "Fit | None" = None
    firth: bool = False
    ridge: float = 0
    unscored: tuple[str, ...] = ()
    survival: Any = None
    noise: Any = None


class Subgroups(Frozen):
    """
    Attributes:
        unfitted: The levels with too few people, or that would show those by subtraction.
        tests: By term, whether its effects are the same in every subgroup.
        overall: The same for all terms together.
    """

    column: str
    fits: dict[str, Fit]
    unfitted: tuple[str, ...] = ()
    tests: dict[str, JointTest] = Field(default_factory=dict)
    overall: JointTest | None = None
