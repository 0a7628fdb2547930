"""What a real site's owner allows. It is read from the site's own disk, never from a request."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, field_validator

from fedmerit.contrib.model_rewards.credibility import Tabulate
from fedmerit.core.errors import InputError, listed, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.data.schema import Target
from fedmerit.data.spelling import name_key
from fedmerit.data.summaries import Classes, Profile
from fedmerit.deploy.messages import OPT_IN, PEER_QUERIES, PERMISSIONS
from fedmerit.fairness.audit_queries import Audit, AuditCensus, AuditTotal
from fedmerit.federation import release
from fedmerit.federation.messages import Prepared, Sums
from fedmerit.federation.queries.masking import Sum
from fedmerit.federation.queries.reading import CountRows, Describe, Prepare
from fedmerit.federation.queries.summaries import NameClasses, classes_of
from fedmerit.federation.query import Query
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.registry import family_named
from fedmerit.models.regression.queries import PersonSums
from fedmerit.models.stored import Protocol
from fedmerit.models.trees.layout import HISTOGRAM
from fedmerit.vertical.queries import Align, Join, Predict

POLICY = "policy.toml"
TEMPLATE = """\
# This site's rules. Changes apply from the next study. A line that is left out gets the safe choice.

# "ask": a study waits until someone here approves its plan; see `fedmerit plans`.
# "automatic": any study within these rules runs at once.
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

# Trees need "histogram". Without it they are grown only under --secure-aggregation.

# "quantiles" gives `fedmerit describe` a column's quartiles, and its sorted values as means of min_count
# or more. Without it, that table has only this site's counts, means and deviations.

# The fewest people behind any number that leaves. A study may ask for more, and never for fewer.
min_count = 5

# Whether it may name a label class that has fewer people than that, and that no other site names.
rare_classes = false

# The models that it will run. Add your own as "module:factory"; nothing else is imported.
models = ["mlp", "linear", "glm", "cox", "trees"]
max_parameters = 10_000_000
# The most parameters for each training row in an exact fit, such as that of glm or cox.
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
_OPEN_HISTOGRAMS = "histogram requests without --secure-aggregation"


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
    # No later model: a policy written before it existed did not agree to what it sends.
    models: tuple[str, ...] = ("mlp", "linear")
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

    def admit(self, data: SiteData, request: Query, masked: bool = False) -> Query:
        """The request as this site will answer it."""
        site = data.name
        if (kind := request.permission) not in self.requests:
            if kind != HISTOGRAM:
                raise _refusal(site, f"{kind} requests", "requests")
            if not masked:
                raise _refusal(site, _OPEN_HISTOGRAMS, "requests")
        if (
            getattr(request, "treatment", None) or getattr(request, "count", None)
        ) and "count" not in self.requests:
            raise _refusal(site, "count requests", "requests")
        if self.secure_aggregation and not (masked or request.hides_own_part):
            raise _refusal(site, "studies without --secure-aggregation", "secure_aggregation")
        if self.epsilon is not None and not request.is_private:
            raise _refusal(site, "studies without --epsilon", "epsilon")
        if request.parameters and data.prepared:
            self._admit_fit(site, request.parameters, len(data.prepared.rows("training")))
        match request:
            case Sum():
                for part in request.parts:
                    self.admit(data, part, True)
            case Align():
                self._admit_target(site, request.target)
                self._admit_vertical(
                    site, request, request.label, any(p == site for p, _ in request.groupings)
                )
            case Predict():
                self._admit_target(site, request.agreed.target)
                if request.roles.protocol not in self.vertical:
                    raise _refusal(
                        site, f"the vertical protocol {request.roles.protocol}", "vertical"
                    )
            case Join():
                self._admit_target(site, request.agreed.target)
                self._admit_vertical(
                    site, request, request.agreed.target.name, bool(request.agreed.groupings)
                )
                self._admit_model(site, request.model.name)
            case Audit() | AuditCensus() | AuditTotal():
                self._admit_target(site, request.target)
            case Describe():
                # One account holds one unit: a person's epsilon is not that of one of their rows.
                if self.epsilon and name_key(request.person or "") != name_key(self.person):
                    other = (
                        f"without --person {quoted(self.person)}"
                        if self.person
                        else "with --person"
                    )
                    raise _refusal(site, f"private studies {other}", "person")
                for column in (name for name in (request.label, request.time) if name is not None):
                    self._admit_label(site, column)
                return request.model_copy(
                    update={"min_count": max(request.min_count, self.min_count)}
                )
            case Tabulate() if request.epsilon > self.max_epsilon:
                raise _refusal(site, f"an epsilon of {request.epsilon:g}", "max_epsilon")
            case Prepare():
                self._admit_target(site, request.agreed.target)
                self._admit_model(site, request.model.name)
                is_open = request.protection is None and HISTOGRAM not in self.requests
                if is_open and family_named(request.model.name).permission == HISTOGRAM:
                    raise _refusal(site, _OPEN_HISTOGRAMS, "requests")
                for kind in (kind.permission for kind in PEER_QUERIES if request.as_peer):
                    if kind not in self.requests:
                        raise _refusal(site, f"{kind} requests", "requests")
                if request.agreed.groupings and "count" not in self.requests:
                    raise _refusal(site, "count requests, which --sensitive needs", "requests")
        return request

    def release(self, data: SiteData, request: Query, reply: Any) -> Frozen:
        """The reply as it may leave. Some of the site's terms depend on what it found."""
        site = data.name
        match request, reply:
            case Describe(), Profile():
                return reply.model_copy(update=self._terms())
            case NameClasses(), Classes() if request.known is not None and not self.rare_classes:
                people = classes_of(data, request.numeric, request.among)[1]
                self._require_people(
                    site, map(people.__getitem__, reply.counts), "naming a class of", "rare_classes"
                )
            case CountRows(), Sums():
                # The noised count stands in for the true one, which a refusal would give away.
                self._require_people(
                    site, [max(1, int(reply.sums[:2].sum()))], "using", "min_count"
                )
            case _, Prepared():
                self._require_people(
                    site, reply.people or [reply.rows_train], "training on", "min_count"
                )
            case PersonSums(), Sums() if (
                request.parameters > self.max_parameter_ratio * reply.sums[1] > 0
            ):
                errors = (
                    f"standard errors of {request.parameters:,} parameters from so few people, over "
                    f"{self.max_parameter_ratio:g} a person (--keep or --drop gives fewer)"
                )
                raise _refusal(site, errors, "max_parameter_ratio")
        return reply

    def _terms(self) -> dict[str, object]:
        return {
            "shares_statistics": self.share_statistics,
            "refuses": tuple(name for name in PERMISSIONS if name not in self.requests),
            "max_parameter_ratio": self.max_parameter_ratio
            if self.max_parameter_ratio < _ANY
            else None,
        }

    def _admit_model(self, site: str, name: str) -> None:
        if name not in self.models:
            raise _refusal(site, f"the model {quoted(name)}", "models")

    def _admit_fit(self, site: str, parameters: int, rows: int) -> None:
        """An exact fit with too many parameters would all but give away the rows."""
        if parameters > self.max_parameter_ratio * max(1, rows):
            fit = (
                f"a fit of {parameters:,} parameters to its {rows:,} training rows, over "
                f"{self.max_parameter_ratio:g} a row (--keep or --drop gives fewer)"
            )
            raise _refusal(site, fit, "max_parameter_ratio")

    def admit_size(self, site: str, parameters: int) -> None:
        if parameters > self.max_parameters:
            raise _refusal(site, f"a model of {parameters:,} parameters", "max_parameters")

    def _require_people(self, site: str, counts: Iterable[int], use: str, setting: str) -> None:
        if any(0 < count < self.min_count for count in counts):
            raise _refusal(site, f"{use} under {self.min_count} people", setting)

    def _admit_vertical(
        self, site: str, request: Align | Join, label: str, with_groups: bool
    ) -> None:
        if request.roles.protocol not in self.vertical:
            raise _refusal(site, f"the vertical protocol {request.roles.protocol}", "vertical")
        if self.label_epsilon and not 0 < (request.label_epsilon or 0) <= self.label_epsilon:
            without = f"vertical studies without --label-epsilon {self.label_epsilon:g} or less"
            raise _refusal(site, without, "label_epsilon")
        if with_groups and "count" not in self.requests:
            raise _refusal(site, "count requests, which --sensitive needs", "requests")
        self._admit_label(site, label)

    def allows_label(self, label: str) -> bool:
        return not self.labels or name_key(label) in map(name_key, self.labels)

    def _admit_target(self, site: str, target: Target | None) -> None:
        """The site finds a column by its key, so an allowed name is not enough."""
        for part in filter(None, (target, target and target.time)):
            self._admit_label(site, part.name)
            self._admit_label(site, part.key)

    def _admit_label(self, site: str, label: str) -> None:
        if not self.allows_label(label):
            raise _refusal(site, f"predicting {quoted(label)}", "labels")


def read_policy(path: Path) -> Policy:
    try:
        return Policy.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        problem = f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}"
    except (OSError, ValueError, RecursionError) as error:
        problem = getattr(error, "strerror", None) or str(error)
    raise InputError(f"The policy file {quoted(path.name)} cannot be used ({problem}). Correct it.")


def _refusal(site: str, what: str, setting: str) -> InputError:
    return InputError(
        f"Site {quoted(site)} does not allow {what}. Change the study, or ask the site to change "
        f"`{setting}` in its policy."
    )
