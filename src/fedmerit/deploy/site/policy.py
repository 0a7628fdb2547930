"""What a real site's owner allows. It is read from the site's own disk, never from a request."""

import json
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, field_validator

from fedmerit.contrib.model_rewards.credibility import Tabulate
from fedmerit.core.errors import InputError, listed, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.data.agreeing.summaries import Classes, Profile
from fedmerit.data.harmonising import name_key
from fedmerit.data.schema import Target
from fedmerit.data.settings import time_columns
from fedmerit.deploy import migrations
from fedmerit.deploy.messages import AMONG_PEERS, OPT_IN, PERMISSIONS
from fedmerit.fairness.audit_queries import Auditing
from fedmerit.federation import release
from fedmerit.federation.messages import Prepared, Sums
from fedmerit.federation.queries.masking import Sum
from fedmerit.federation.queries.reading import CountRows, Describe, Prepare
from fedmerit.federation.queries.summaries import NameClasses, classes_of
from fedmerit.federation.query import Query
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.registry import FAMILIES, family_named
from fedmerit.models.regression.final.queries import PersonSums
from fedmerit.models.stored import Protocol
from fedmerit.vertical.queries import Align, Join, Predict

POLICY = "policy.toml"
TEMPLATE = f"""\
# This site's rules. Changes apply from the next study. A line that is left out gets the safe choice.

# "ask": a study waits until someone here approves its plan; see `fedmerit plans`.
# "automatic": any study within these rules runs at once.
# Either way, with each approval this site signs that the rows in its file are real and its own.
approval = "ask"

# The requests that this site answers. The last three are for peer-to-peer studies.
requests = ["describe", "summarise", "quantiles", "prepare", "train", "score", "differentiate",
            "histogram", "sum", "appraise", "align", "join", "move", "share", "mix", "reveal"]

# Whether it insists that its updates, statistics and scores leave only inside secure sums. For
# contributions it still reports what its own update adds, unless "appraise" is removed above.
secure_aggregation = false

# Remove the # to insist on differential privacy. The budget is for all studies together, as written
# down in spent.jsonl, so leave a little for steps that are repeated after an interruption.
# epsilon = 3.1
delta = 1e-5
# With an epsilon, name the column of people's ids to keep that budget for each person, not each row.
# person = "patient_id"

# The vertical protocols that it takes part in: "split", "vfb2", "paillier", "secureml",
# "secureboost". In each, other parties learn which people it shares with them, and something about
# those people. Applying a finished model to new people also needs the request "predict".
vertical = []

# Remove the # to insist that vertical studies randomise the labels, with --label-epsilon at most this.
# label_epsilon = 2.0

# Two reward schemes need a further request: "tabulate" (differentially private counts, each time
# at no more than this epsilon) or "multiply" (sums of products).
max_epsilon = 3.0

# Fairness needs "count" in a run, and "audit" for `fedmerit audit`. Both give sums by sensitive
# group. If a cell has under min_count people, it is withheld and the rest of its table is rounded.

# Without "histogram", a model that is grown from histograms needs --secure-aggregation.

# "quantiles" gives `fedmerit describe` a column's quartiles, and its sorted values as means of min_count
# or more. Without it, that table has only this site's counts, means and deviations.

# The fewest people behind any number that leaves. A study may ask for more, and never for fewer.
min_count = 5

# Whether it may name a label class that has fewer people than that, and that no other site names.
rare_classes = false

# The models that it will run. Add another package's by name, and your own as "module:factory".
models = {json.dumps(list(FAMILIES.built_in))}
max_parameters = 10_000_000
# The most parameters for each training row in an exact fit, such as a regression.
max_parameter_ratio = 0.33

# The columns that may be predicted, including any --time; if empty, any.
labels = []

# The only columns that a study may see, labels and ids included; if empty, all but the hidden ones.
# With this list, a column that a later export gains stays unseen.
columns = []

# Columns that no study may see.
hide = []

# Whether its summary statistics may be used in advice to other sites, and it gets advice in turn.
# Either way, a warning about its own columns may quote a mean or a common category.
share_statistics = false

# Keep the full bytes of each reply beside the log, which otherwise holds only hashes of models.
keep_replies = false
"""
_ANY = 1e12
# A site that does not list this permission still answers such requests inside secure sums.
OPTIONAL_IF_MASKED = "histogram"
# What the policy does not allow, and the setting that says so.
Objections = Iterator[tuple[str, str]]


class Policy(release.Policy):
    """Each default is the safe choice."""

    stands_alone = False
    approval: Literal["ask", "automatic"] = "ask"
    requests: tuple[str, ...] = tuple(name for name in PERMISSIONS if name not in OPT_IN)
    secure_aggregation: bool = False
    epsilon: PositiveFloat | None = None
    delta: float = Field(default=1e-5, gt=0, lt=1)
    person: str = ""
    vertical: tuple[Protocol, ...] = ()
    label_epsilon: PositiveFloat | None = None
    max_epsilon: PositiveFloat = 3.0
    min_count: PositiveInt = 5
    rare_classes: bool = False
    models: tuple[str, ...] = migrations.FIRST_MODELS
    max_parameters: PositiveInt = 10_000_000
    max_parameter_ratio: PositiveFloat = 0.33
    labels: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    hide: tuple[str, ...] = ()
    share_statistics: bool = False
    keep_replies: bool = False

    @field_validator("requests")
    @classmethod
    def _known(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if set(names) - set(PERMISSIONS):
            raise ValueError(f"choose from {listed(PERMISSIONS, 30)}")
        return names

    @property
    def asks(self) -> bool:
        return self.approval == "ask"

    def allows_label(self, *names: str) -> bool:
        """Under any of these names. A time in several columns needs each."""
        allowed = set(map(name_key, self.labels))
        forms = (form for name in names for form in ([name], time_columns(name)))
        return not allowed or any(form and allowed >= {*map(name_key, form)} for form in forms)

    def admit(self, data: SiteData, request: Query) -> Query:
        for what, setting in self._to_request(data, request):
            raise refusal(data.name, what, setting)
        if isinstance(request, Describe):
            return request.model_copy(update={"min_count": max(request.min_count, self.min_count)})
        return request

    def release(self, data: SiteData, request: Query, reply: Any) -> Frozen:
        for what, setting in self._to_reply(data, request, reply):
            raise refusal(data.name, what, setting)
        if not isinstance(reply, Profile):
            return reply
        ratio = self.max_parameter_ratio
        terms = {
            "shares_statistics": self.share_statistics,
            "refuses": tuple(name for name in PERMISSIONS if name not in self.requests),
            "max_parameter_ratio": ratio if ratio < _ANY else None,
        }
        return reply.model_copy(update=terms)

    def _to_request(self, data: SiteData, request: Query, masked: bool = False) -> Objections:
        yield from self._permission(request.permission, masked)
        if is_by_group(request):
            yield from self._permission("count")
        if self.secure_aggregation and not (masked or request.hides_own_part):
            yield "studies without --secure-aggregation", "secure_aggregation"
        if self.epsilon is not None and not request.is_private:
            yield "studies without --epsilon", "epsilon"
        if request.parameters and data.prepared:
            rows = len(data.prepared.rows("training"))
            fit = f"a fit of {request.parameters:,} parameters to its {rows:,} training rows"
            yield from self._ratio(request.parameters, max(1, rows), fit, "row")
        match request:
            case Sum():
                for part in request.parts:
                    yield from self._to_request(data, part, True)
            case Describe():
                # One account holds one unit: a person's epsilon is not that of one of their rows.
                if self.epsilon and name_key(request.person or "") != name_key(self.person):
                    own = quoted(self.person)
                    other = f"without --person {own}" if self.person else "with --person"
                    yield f"private studies {other}", "person"
                own_keys = (
                    key for own in request.dialect.changes for key in (own.key, name_key(own.name))
                )
                if self.person and name_key(self.person) in own_keys:
                    yield f"changes to {quoted(self.person)}", "person"
                for label in filter(None, (request.label, request.time)):
                    if not self.allows_label(label, request.dialect.source_of(label)):
                        yield f"predicting {quoted(label)}", "labels"
            case Prepare():
                yield from self._target(data, request.agreed.target)
                yield from self._model(request.model.name)
                if family_named(request.model.name).permission == OPTIONAL_IF_MASKED:
                    yield from self._permission(OPTIONAL_IF_MASKED, request.protection is not None)
                for kind in AMONG_PEERS if request.as_peer else ():
                    yield from self._permission(kind)
                yield from self._groups(bool(request.agreed.groupings))
            case Align():
                yield from self._vertical(data, request, request.target)
                yield from self._groups(any(party == data.name for party, _ in request.groupings))
                yield from self._labels(data, request.label)
            case Join():
                yield from self._vertical(data, request, request.agreed.target)
                yield from self._groups(bool(request.agreed.groupings))
                yield from self._model(request.model.name)
            case Predict():
                yield from self._vertical(data, request, request.agreed.target)
            case Auditing():
                yield from self._target(data, request.target)
            case Tabulate() if request.epsilon > self.max_epsilon:
                yield f"an epsilon of {request.epsilon:g}", "max_epsilon"

    def _to_reply(self, data: SiteData, request: Query, reply: Any) -> Objections:
        """Some of the site's terms depend on what it found."""
        match request, reply:
            case Describe(), Profile():
                yield from self._labels(data, request.label, request.time)
                if self.epsilon and reply.lacks_person:
                    yield f"private studies of a file without {quoted(self.person)}", "person"
            case NameClasses(), Classes() if request.known is not None and not self.rare_classes:
                people = classes_of(data, request.numeric, request.among)[1]
                counts = [people[name] for name in reply.counts]
                yield from self._people(counts, "naming a class of", "rare_classes")
            case CountRows(), Sums():
                # The noised count stands in for the true one, which a refusal would give away.
                yield from self._people([max(1, int(reply.sums[:2].sum()))], "using")
            case _, Prepared():
                yield from self._people(reply.people or [reply.rows_train], "training on")
            case PersonSums(unit="person"), Sums() if (
                people := reply.sums[0, 1]
            ) and not request.subgroup:
                errors = f"standard errors of {request.parameters:,} parameters from so few people"
                yield from self._ratio(request.parameters, people, errors, "person")

    def _permission(self, kind: str, masked: bool = False) -> Objections:
        if kind not in self.requests and kind != OPTIONAL_IF_MASKED:
            yield f"{kind} requests", "requests"
        elif kind not in self.requests and not masked:
            yield f"{kind} requests without --secure-aggregation", "requests"

    def _groups(self, are_asked: bool) -> Objections:
        if are_asked and "count" not in self.requests:
            yield "count requests, which --sensitive needs", "requests"

    def _model(self, name: str) -> Objections:
        if name not in self.models:
            yield f"the model {quoted(name)}", "models"

    def _ratio(self, parameters: int, units: float, what: str, unit: str) -> Objections:
        """An exact fit with too many parameters would all but give away the rows."""
        if parameters > self.max_parameter_ratio * units:
            limit = f"over {self.max_parameter_ratio:g} a {unit} (--keep or --drop gives fewer)"
            yield f"{what}, {limit}", "max_parameter_ratio"

    def _people(self, counts: Iterable[int], use: str, setting: str = "min_count") -> Objections:
        if any(0 < count < self.min_count for count in counts):
            yield f"{use} under {self.min_count} people", setting

    def _vertical(
        self, data: SiteData, request: Align | Join | Predict, target: Target | None
    ) -> Objections:
        yield from self._target(data, target)
        if request.roles.protocol not in self.vertical:
            yield f"the vertical protocol {request.roles.protocol}", "vertical"
        if (most := self.label_epsilon) is None or isinstance(request, Predict):
            return
        if not 0 < (request.label_epsilon or 0) <= most:
            yield f"vertical studies without --label-epsilon {most:g} or less", "label_epsilon"

    def _target(self, data: SiteData, target: Target | None) -> Objections:
        """The site finds a column by its key, so an allowed name is not enough."""
        for part in filter(None, (target, target and target.time)):
            yield from self._labels(data, part.name, part.key)

    def _labels(self, data: SiteData, *labels: str | None) -> Objections:
        """A column that a study renames stays what the file calls it."""
        for label in (data.sources.get(name_key(own), own) for own in labels if own is not None):
            if not self.allows_label(label):
                yield f"predicting {quoted(label)}", "labels"


def is_by_group(request: Query) -> bool:
    """Whether it counts or treats rows by sensitive group, which takes the permission "count"."""
    return bool(getattr(request, "treatment", None) or getattr(request, "count", None))


def read_policy(path: Path) -> Policy:
    try:
        return Policy.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        problem = f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}"
    except (OSError, ValueError, RecursionError) as error:
        problem = getattr(error, "strerror", None) or str(error)
    raise InputError(f"The policy file {quoted(path.name)} cannot be used ({problem}). Correct it.")


def refusal(site: str, what: str, setting: str) -> InputError:
    return InputError(
        f"Site {quoted(site)} does not allow {what}. Change the study, or ask the site to change "
        f"`{setting}` in its policy."
    )
