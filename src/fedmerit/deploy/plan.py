"""A study's plan, and what a real site signs for it: first its approval, and last the run's digest.

A site signs with the RSA key of its kit's TLS certificate.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

import numpy as np
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.padding import PKCS1v15
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey, RSAPublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from fedmerit.core.errors import RunError, quoted
from fedmerit.core.frozen import Frozen
from fedmerit.data.harmonising import name_key
from fedmerit.data.selection import Selection
from fedmerit.data.settings import Dialect, time_columns
from fedmerit.deploy import migrations
from fedmerit.federation.messages import Request
from fedmerit.federation.model import ModelSpec
from fedmerit.federation.query import Query
from fedmerit.federation.settings import LONGEST_NAME, LONGEST_PURPOSE
from fedmerit.models.registry import FAMILIES
from fedmerit.models.stored import Protocol
from fedmerit.payouts.terms import Terms

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
State = Literal["waiting", "approved", "declined"]
DeliveredFile = Literal[
    "statement.html", "payout.json", "model.safetensors", "schema.json", "columns.json"
]
STATEMENT, WORKINGS, COLUMNS = "statement.html", "payout.json", "columns.json"
ID_LENGTH = 12
# No TLS handshake starts so, and so neither kind of signature can pass for the other.
_CONTEXT = b"fedmerit attestation\n"
_INVALID = (InvalidSignature, UnsupportedAlgorithm, ValueError, TypeError)


class Columns(Frozen):
    """By the names that the study gives them. The plan's words and its enforcement both ask here.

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

    def is_input(self, site: str, key: str) -> bool:
        others = (
            self.label,
            self.time,
            *time_columns(self.time),
            self.person,
            self.ids.get(site),
            *self.drop,
        )
        if key in (name_key(name) for name in others if name):
            return False
        return not self.keep or key in map(name_key, self.keep)

    def sensitive_cuts(self, key: str) -> tuple[float, ...] | None:
        """None if the column is not sensitive. A column's own name may hold a colon."""
        for entry in self.sensitive:
            name, *cuts = entry.split(":")
            if name_key(entry) == key:
                return ()
            if name_key(name) == key:
                with suppress(ValueError):
                    return tuple(map(float, cuts))
        return None

    def may_summarise(self, site: str, key: str) -> bool:
        outcomes = (name_key(name) for name in (self.label, self.time) if name)
        return key in outcomes or self.is_input(site, key) or self.sensitive_cuts(key) == ()


class Training(Frozen):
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


class Estimation(Frozen):
    """What a regression does beyond its main effects, by the options of the same names."""

    formula: str | None = None
    by: str | None = None
    competing: tuple[str, ...] = ()
    imputes: bool = False
    is_random: bool = False
    clusters_sites: bool = False


class Privacy(Frozen):
    epsilon: PositiveFloat
    delta: float = Field(gt=0, lt=1)


class StudyPlan(Frozen):
    """The limits of all later requests. Each site writes its officer's sentences from these fields.

    Attributes:
        nonce: Tells two studies with the same settings apart.
        name, analyst, purpose: The analyst's own words, which no site can check.
        requests: The permissions that it uses.
        trainings: Stored and signed under their alias.
        seeds: The first splits the rows; the others are those of repeats and trials.
        trials: Whether the training rows are split again, to compare candidates.
        every_row: Whether a model is also fitted on the held-out rows.
        subsets: Whether a model may be trained on a part of the training rows.
        counts_epsilon: Of each `Tabulate` reply.
        threshold: The score from which an audit counts a decision as positive.
        is_recorded: Whether it ends in a run folder, and so with a digest to sign.
        attests: Whether a site that approves it thereby declares that its rows are real and its own.
        leaves_out: Whether the model may be trained again without a harmful site.
        amends: A finished study that this plan only pays anew. It then has no requests.
        signed_revision: Only `migrations` reads it.
    """

    model_config = ConfigDict(populate_by_name=True, serialize_by_alias=True)
    nonce: str = Field(max_length=LONGEST_NAME)
    name: str = Field(max_length=LONGEST_NAME)
    analyst: str = Field(default="", max_length=LONGEST_NAME)
    purpose: str = Field(default="", max_length=LONGEST_PURPOSE)
    sites: tuple[str, ...]
    requests: tuple[str, ...] = ()
    columns: Columns = Columns()
    reading: dict[str, Dialect] = Field(default_factory=dict)
    selection: Selection = Selection()
    estimation: Estimation = Estimation()
    min_count: PositiveInt = 1
    trainings: tuple[Training, ...] = Field(default=(), alias="recipes")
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
    payment: Terms | None = None
    model_reward: str | None = Field(default=None, max_length=LONGEST_NAME)
    is_recorded: bool = False
    attests: bool = False
    leaves_out: bool = False
    amends: Digest | None = None
    signed_revision: int | None = None

    _migrate = model_validator(mode="before")(migrations.plan)

    @property
    def models(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(training.model.name for training in self.trainings))

    @property
    def traits(self) -> set[str]:
        """What kind of study it is, in the words by which a query says where it is used."""
        holds = {
            "epsilon": self.privacy is not None,
            "exact": self.privacy is None,
            "open": not self.secure_aggregation,
            "horizontal": self.vertical is None,
            "sgd": any(training.batch_size for training in self.trainings),
            "person": self.columns.person is not None,
            "table": not self.trainings,
            "formula": self.estimation.formula is not None,
            "imputes": self.estimation.imputes,
            "random": self.estimation.is_random,
            "no rule": self.min_count == 1,
        }
        of_families = (FAMILIES[name].traits for name in self.models if name in FAMILIES)
        return {trait for trait, applies in holds.items() if applies}.union(*of_families)

    def asks(self, query: Query | type[Query]) -> bool:
        return query.permission in self.requests and self.traits.issuperset(query.only_in)

    @property
    def digest(self) -> str:
        """Defaults are left out, so that a later release's new fields do not change it."""
        fields = self.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        signed = json.dumps(migrations.plan_as_signed(fields), sort_keys=True)
        return hashlib.sha256(signed.encode()).hexdigest()

    @property
    def id(self) -> str:
        """How people, commands and the log name it."""
        return self.digest[:ID_LENGTH]


class Attestation(Frozen):
    """What a site signs: that it approved a `plan` and, with a `digest`, that this closed it.

    Attributes:
        earlier: The digests that it signed for the same study before a later payment.
        amount: Its own payout, which it recomputed.
        statement, model: The fingerprints of what it was given.
    """

    site: str
    plan: Digest
    digest: Digest | None = None
    earlier: tuple[Digest, ...] = ()
    amount: str | None = None
    statement: Digest | None = None
    model: Digest | None = None

    @property
    def content(self) -> bytes:
        fields = self.model_dump(mode="json", exclude_defaults=True)
        return _CONTEXT + json.dumps(fields, sort_keys=True).encode()


class Signature(Frozen):
    says: Attestation
    certificate: str = Field(max_length=20_000)
    value: str = Field(max_length=4096)

    @classmethod
    def of(cls, says: Attestation, key: bytes, certificate: str) -> Self:
        """`key` is the signer's own, in PEM. The same content always gets the same signature."""
        private = load_pem_private_key(key, None, unsafe_skip_rsa_key_validation=True)
        assert isinstance(private, RSAPrivateKey)
        value = private.sign(says.content, PKCS1v15(), SHA256())
        return cls(says=says, certificate=certificate, value=value.hex())

    @property
    def signer(self) -> str | None:
        """The name in its certificate, if it holds and that is a name which a kit gives this site."""
        try:
            certificate = x509.load_pem_x509_certificate(self.certificate.encode())
            if not isinstance(key := certificate.public_key(), RSAPublicKey):
                return None
            key.verify(bytes.fromhex(self.value), self.says.content, PKCS1v15(), SHA256())
            (found,) = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
        except _INVALID:
            return None
        name, own = str(found.value), re.escape(certificate_name(self.says.site))
        return name if re.fullmatch(rf"{own}(-\d+)*", name) else None

    def approves(self, site: str, plan: StudyPlan) -> bool:
        return self.says == Attestation(site=site, plan=plan.digest) and self.signer is not None

    def is_under(self, root: x509.Certificate) -> bool:
        """Dates play no part: a run must still verify when its certificates have expired."""
        try:
            certificate = x509.load_pem_x509_certificate(self.certificate.encode())
            certificate.verify_directly_issued_by(root)
        except _INVALID:
            return False
        return True


class SiteAnswer(Frozen):
    """`reason` is the site's own text."""

    state: State
    reason: str = Field(default="", max_length=LONGEST_PURPOSE)


class Decision(SiteAnswer):
    """An approval is signed if its study keeps a record."""

    signature: Signature | None = None


# A site answers these two whatever its policy's `requests`, since neither reads a row for the analyst.
class Propose(Request):
    """Say what you have decided about this plan. All later requests belong to it."""

    permission = "propose"
    reply = Decision
    plan: StudyPlan


class Deliver(Request):
    """Take what you are due under this plan, check your payout, and sign the last of `digests`.

    The others are the run's earlier seals.
    """

    permission = "deliver"
    reply = Signature
    plan: Digest
    digests: tuple[Digest, ...] = Field(min_length=1)
    files: dict[DeliveredFile, np.ndarray]


class Approval(Frozen):
    """A plan with the `signatures` of the sites that approved it, and why the others are `out`."""

    plan: StudyPlan
    signatures: dict[str, Signature] = Field(default_factory=dict)
    out: dict[str, Decision] = Field(default_factory=dict)


def approval_in(stored: Mapping[str, Any] | None) -> Approval | None:
    """From the plain form in which a run holds it."""
    try:
        return None if stored is None else Approval.model_validate(stored)
    except ValidationError:
        raise RunError("The approval in study.json is damaged. Restore it from a copy.") from None


def certificate_name(site: str) -> str:
    """Where two sites would share one, a kit adds numbers.

    >>> certificate_name("São Paulo")
    'site-S-o-Paulo'
    """
    return "site-" + (re.sub(r"[^A-Za-z0-9]+", "-", site).strip("-")[:40] or "x")


def model_fingerprint(tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode() + tensor.tobytes())
    return digest.hexdigest()


def saying(reason: str) -> str:
    return f", saying {quoted(reason, 300)}" if reason else ""
