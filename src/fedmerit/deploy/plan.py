"""What a real site is asked to approve: the limits within which every later request must stay.

Signatures by the RSA key of a kit's TLS certificate.

Before and after a study at a real site: asking for its approval, and handing over its share.

A site answers these two whatever its policy's `requests`, since neither reads a row for the analyst.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.padding import PKCS1v15
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey, RSAPublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from cryptography.x509.oid import NameOID
from pydantic import Field, PositiveFloat, PositiveInt, ValidationError

from fedmerit.core.errors import RunError
from fedmerit.core.frozen import Frozen
from fedmerit.data.settings import Dialect
from fedmerit.federation.messages import Request
from fedmerit.federation.model import ModelSpec
from fedmerit.federation.query import Query
from fedmerit.federation.settings import LONGEST_NAME, LONGEST_PURPOSE
from fedmerit.models.registry import FAMILIES
from fedmerit.models.stored import Protocol
from fedmerit.payouts.terms import PaymentTerms

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
ID_LENGTH = 12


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
        known = (recipe.model.name for recipe in self.recipes if recipe.model.name in FAMILIES)
        holds = {
            "epsilon": self.privacy is not None,
            "exact": self.privacy is None,
            "open": not self.secure_aggregation,
            "horizontal": self.vertical is None,
            **{trait: True for name in known for trait in FAMILIES[name].traits},
            "sgd": any(recipe.batch_size for recipe in self.recipes),
            "person": self.columns.person is not None,
            "table": not self.recipes,
        }
        return {trait for trait, applies in holds.items() if applies}

    def asks(self, query: Query | type[Query]) -> bool:
        return query.permission in self.requests and self.traits.issuperset(query.only_in)

    @property
    def digest(self) -> str:
        """Defaults are left out, so that a later release's new fields do not change it."""
        fields = self.model_dump(mode="json", exclude_defaults=True)
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()

    @property
    def id(self) -> str:
        """How people, commands and the log name it."""
        return self.digest[:ID_LENGTH]


# No TLS handshake starts so, and so neither kind of signature can pass for the other.
_CONTEXT = b"fedmerit attestation\n"
_INVALID = (InvalidSignature, UnsupportedAlgorithm, ValueError, TypeError)


def sign(key: bytes, content: bytes) -> str:
    """`key` is the signer's own, in PEM. The same content always gets the same signature."""
    private = load_pem_private_key(key, None, unsafe_skip_rsa_key_validation=True)
    assert isinstance(private, RSAPrivateKey)
    return private.sign(_CONTEXT + content, PKCS1v15(), SHA256()).hex()


def signer(certificate: str, content: bytes, signature: str) -> str | None:
    """The certificate's common name, or None if its key did not sign this content."""
    try:
        own = x509.load_pem_x509_certificate(certificate.encode())
        if not isinstance(key := own.public_key(), RSAPublicKey):
            return None
        key.verify(bytes.fromhex(signature), _CONTEXT + content, PKCS1v15(), SHA256())
        (name,) = own.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    except _INVALID:
        return None
    return str(name.value)


def is_issued_by(certificate: str, root: bytes) -> bool:
    """Dates play no part: a run must still verify when its certificates have expired.

    Raises:
        ValueError: `root` is no certificate in PEM.
    """
    authority = x509.load_pem_x509_certificate(root)
    try:
        x509.load_pem_x509_certificate(certificate.encode()).verify_directly_issued_by(authority)
    except _INVALID:
        return False
    return True


State = Literal["waiting", "approved", "declined"]
STATEMENT, WORKINGS = "statement.html", "payout.json"
DeliveredFile = Literal[
    "statement.html", "payout.json", "model.safetensors", "schema.json", "columns.json"
]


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
        return json.dumps(fields, sort_keys=True).encode()


class Signature(Frozen):
    says: Attestation
    certificate: str = Field(max_length=20_000)
    value: str = Field(max_length=4096)

    @property
    def signer(self) -> str | None:
        """The name in its certificate, if it holds and that is a name which a kit gives this site."""
        pass

        name = signer(self.certificate, self.says.content, self.value)
        own = re.escape(certificate_name(self.says.site))
        return name if name and re.fullmatch(rf"{own}(-\d+)*", name) else None


class Decision(Frozen):
    """An approval is signed if its study keeps a record."""

    state: State
    reason: str = Field(default="", max_length=LONGEST_PURPOSE)
    signature: Signature | None = None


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


def approval_in(stored: Mapping[str, Any] | None) -> Approval | None:
    """From the plain form in which a run holds it."""
    try:
        return None if stored is None else Approval.model_validate(stored)
    except ValidationError:
        raise RunError("The approval in study.json is damaged. Restore it from a copy.") from None
