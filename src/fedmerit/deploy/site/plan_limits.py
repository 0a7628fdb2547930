"""Holding each request to the plan that the site approved."""

from collections.abc import Iterable, Iterator

from fedmerit.contrib.model_rewards.credibility import Tabulate
from fedmerit.contrib.peers.queries import Share
from fedmerit.core.errors import listed, quoted
from fedmerit.data.expressions.formula import parse_formula
from fedmerit.data.expressions.grammar import sources_of
from fedmerit.data.harmonising import name_key
from fedmerit.data.schema import Grouping, Schema, Target
from fedmerit.data.settings import READING_OPTIONS, Dialect
from fedmerit.deploy.plan import StudyPlan, Training
from fedmerit.deploy.site.policy import is_by_group
from fedmerit.fairness.audit_queries import Auditing
from fedmerit.federation.messages import Step
from fedmerit.federation.model import ModelSpec
from fedmerit.federation.queries.learning import Train
from fedmerit.federation.queries.masking import ExchangeKeys, Sum
from fedmerit.federation.queries.reading import Describe, Prepare
from fedmerit.federation.query import Query
from fedmerit.vertical.queries import Align, Join, PartyOperation, Predict

Excess = Iterator[str]
# No default schedule takes a longer step.
_LONGEST_VARYING_STEP = 0.5
_UPPER_LIMITS = {"seed", "sites", "folds", "trees"}


class PlanLimits:
    """Each method yields what its part of a request asks beyond the plan."""

    def __init__(self, plan: StudyPlan, site: str) -> None:
        self._sources = set(map(name_key, sources_of(plan.selection.derived)))
        self._plan, self._site, self._columns = plan, site, plan.columns
        # Those of the model that was last prepared.
        self._trainings: list[Training] = []
        self._categories: list[str] = []

    def note(self, answered: Query) -> None:
        if isinstance(answered, Prepare | Join):
            self._trainings = self._trainings_of(answered.model)
            self._categories = [own.key for own in answered.agreed.categories]

    def excess(self, request: Query, masked: bool = False) -> Excess:
        plan = self._plan
        if request.permission not in plan.requests:
            yield f"{request.permission} requests"
        if is_by_group(request) and "count" not in plan.requests:
            yield "counts or treatments by sensitive group"
        if plan.secure_aggregation and not (masked or request.hides_own_part):
            yield "a reply outside a secure sum"
        if plan.privacy and not request.is_private:
            yield "a reply without noise"
        if not plan.asks(request):
            yield f"{request.name} requests"
        if getattr(request, "min_count", plan.min_count) < plan.min_count:
            yield f"cells of under {plan.min_count} people"
        for key in request.columns_read:
            if not (self._columns.may_summarise(self._site, key) or key in self._sources):
                yield f"the column {quoted(key)}"
        if among := getattr(request, "among", None):
            yield from self._id(among.id)
        if split := getattr(request, "split", None):
            yield from self._seed(split.seed)
        if ring := getattr(request, "ring", None):
            yield from self._others([*ring.neighbours, ring.lead])
        if getattr(request, "label_epsilon", plan.label_epsilon) != plan.label_epsilon:
            yield "another epsilon for the labels"
        yield from self._sample(request)
        match request:
            case Describe():
                yield from self._describe(request)
            case ExchangeKeys():
                yield from self._others([*request.sites, *request.greetings])
            case Prepare():
                yield from self._prepare(request)
            case Train():
                yield from self._step(request.step)
            case Share():
                yield from self._step(request.step)
                yield from self._others(request.to)
            case Sum():
                yield from self._others(request.keys)
                for part in request.parts:
                    yield from self.excess(part, True)
            case Tabulate() if request.epsilon > (plan.counts_epsilon or 0):
                yield f"counts at an epsilon of {request.epsilon:g}"
            case Auditing():
                yield from self._audit(request)
            case PartyOperation():
                yield from self._step(request.step) if request.step else ()
                if request.seed or request.operation == "initialize":
                    yield from self._seed(request.seed)
            case Align() | Join() | Predict():
                yield from self._vertical(request)

    def _sample(self, request: Query) -> Excess:
        plan, asked = self._plan, self._plan.estimation
        if getattr(request, "every_row", False) and not plan.every_row:
            yield "a fit on the held-out rows"
        if getattr(request, "draw", None) and not asked.imputes:
            yield "imputation"
        if getattr(request, "unit", None) == "site" and not asked.clusters_sites:
            yield "this site as a cluster"
        subgroup, groups = getattr(request, "subgroup", None), getattr(request, "groups", None)
        place = subgroup[0] if subgroup else getattr(groups, "category", None)
        if place is not None and self._categories[place : place + 1] != [name_key(asked.by or "")]:
            yield "these subgroups"

    def _describe(self, request: Describe) -> Excess:
        columns = self._columns
        if request.label is not None:
            yield from _named("the label", request.label, columns.label)
        yield from _named("the time", request.time, columns.time)
        yield from _named("the person column", request.person, columns.person)
        agreed = self._plan.reading.get(self._site, Dialect())
        if request.dialect.changes != agreed.changes:
            yield "another --rename, --recode or --scale"
        if request.selection != self._plan.selection:
            yield "another filter, split in time or computed column"
        for name in READING_OPTIONS:
            if getattr(request.dialect, name) != getattr(agreed, name):
                yield f"another --{name} for reading the file"

    def _prepare(self, request: Prepare) -> Excess:
        plan, trial = self._plan, request.trial
        yield from self._schema(request.agreed)
        yield from self._model(request.model)
        yield from self._split(request.holdout, trial.split_seed if trial else request.seed)
        yield from self._seed(request.seed)
        if trial is not None and not plan.trials:
            yield "trials of candidates"
        if request.complete_cases != plan.complete_cases:
            yield "another --complete-cases"
        if request.as_peer != (plan.topology == "peers"):
            yield "another topology"

    def _split(self, holdout: float, seed: int) -> Excess:
        """The difference between two splits would single out rows."""
        if holdout != self._plan.holdout:
            yield f"a holdout of {holdout:g}"
        # Without a --validation file's rows to judge on, each trial has its seed's own split.
        if seed not in (self._plan.seeds if not holdout else self._plan.seeds[:1]):
            yield f"the seed {seed}"

    def _seed(self, seed: int) -> Excess:
        if seed not in self._plan.seeds:
            yield f"the seed {seed}"

    def _schema(self, schema: Schema) -> Excess:
        text = self._plan.estimation.formula
        terms = [
            sorted(own.key for own in term) for term in (parse_formula(text).terms if text else ())
        ]
        for feature in schema.features:
            if factors := getattr(feature, "factors", ()):
                if sorted(own.key for own in factors) not in terms:
                    yield f"the term {quoted(feature.name)}"
                continue
            for name in (feature.key, name_key(feature.name)):
                if not self._columns.is_input(self._site, name):
                    yield f"the input {quoted(name)}"
        yield from self._target(schema.target)
        yield from self._groups(schema.groupings)

    def _target(self, target: Target | None) -> Excess:
        if target is not None:
            for name in (target.key, target.name):
                yield from _named("the label", name, self._columns.label)
            for time in (target.time.key, target.time.name) if target.time else (None,):
                yield from _named("the time", time, self._columns.time)
            if target.time:
                yield from _named("the entry", target.time.entry, self._plan.selection.entry)
                if target.time.competing and not self._plan.estimation.competing:
                    yield "competing events"

    def _groups(self, groupings: Iterable[Grouping]) -> Excess:
        for own in groupings:
            for key in (own.key, name_key(own.name)):
                if self._columns.sensitive_cuts(key) != own.cuts:
                    yield f"these groups of {quoted(key)}"

    def _trainings_of(self, spec: ModelSpec) -> list[Training]:
        shape = spec.model_dump(exclude=_UPPER_LIMITS)
        return [
            own
            for own in self._plan.trainings
            if own.model.model_dump(exclude=_UPPER_LIMITS) == shape
            and set(spec.sites) <= set(own.model.sites)
            and spec.folds <= own.model.folds
            and spec.trees <= own.model.trees
        ]

    def _model(self, spec: ModelSpec) -> Excess:
        if not self._trainings_of(spec):
            model = f"the model {quoted(spec.name)}"
            yield f"another shape of {model}" if spec.name in self._plan.models else model
        yield from self._seed(spec.seed)

    def _step(self, step: Step) -> Excess:
        if step.repeat >= self._plan.repeats:
            yield f"repeat {step.repeat + 1}"
        if step.rows is not None and not self._plan.subsets:
            yield "training on a part of the rows"
        found = [list(_beyond(step, training)) for training in self._trainings]
        yield from min(found, key=len, default=["training without an approved model"])

    def _others(self, sites: Iterable[str]) -> Excess:
        if strangers := sorted(set(sites) - set(self._plan.sites)):
            yield f"an exchange with {listed(strangers)}"

    def _audit(self, request: Auditing) -> Excess:
        yield from _named("the decisions in", request.prediction, self._columns.prediction)
        yield from self._target(request.target)
        yield from self._groups(request.groupings)
        if request.threshold != self._plan.threshold:
            yield "another threshold"
        # It compares people on every column that is not dropped.
        dropped = set(map(name_key, request.drop))
        if self._columns.keep or not dropped.issuperset(map(name_key, self._columns.drop)):
            yield "a column that is not among the inputs"

    def _vertical(self, request: Align | Join | Predict) -> Excess:
        if request.roles.protocol != self._plan.vertical:
            yield f"the protocol {request.roles.protocol}"
        yield from self._others((*request.roles.parties, request.roles.lead))
        if isinstance(request, Align):
            yield from self._id(request.ids.get(self._site, ""))
            yield from _named("the label", request.label, self._columns.label)
            yield from self._target(request.target)
            yield from self._groups(grouping for _, grouping in request.groupings)
            yield from self._split(request.holdout, request.seed)
        else:
            yield from self._id(request.id)
            yield from self._schema(request.agreed)
            yield from self._model(request.model) if isinstance(request, Join) else ()

    def _id(self, column: str) -> Excess:
        yield from _named("matching people by", column, self._columns.ids.get(self._site))


def _named(part: str, asked: str | None, agreed: str | None) -> Excess:
    if asked is None and agreed is not None:
        yield f"a study without {part}"
    elif asked is not None and (agreed is None or name_key(asked) != name_key(agreed)):
        yield f"{part} {quoted(asked)}"


def _beyond(step: Step, training: Training) -> Excess:
    if step.batch_size != training.batch_size:
        yield f"batches of {step.batch_size}"
    if step.round > training.rounds:
        yield f"round {step.round}"
    if step.epochs > training.epochs:
        yield f"{step.epochs} passes in a round"
    varies = training.learning_rate is None and step.learning_rate <= _LONGEST_VARYING_STEP
    if not varies and step.learning_rate != training.learning_rate:
        yield f"a step of {step.learning_rate:g}"
