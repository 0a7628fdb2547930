"""Real gates and the remote engine, joined in this process by a link that can misbehave."""

from collections import Counter
from contextlib import nullcontext
from datetime import datetime
from functools import cache

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from helpers import ALL_MEASURES, run_network, sites, write

from fedmerit.data.settings import Dialect
from fedmerit.deploy import engine as remote
from fedmerit.deploy import messages as wire
from fedmerit.deploy.analyst import asking, delivery
from fedmerit.deploy.messages import every_query
from fedmerit.deploy.plan import Deliver, Propose, certificate_name
from fedmerit.deploy.site import approval
from fedmerit.deploy.site.gateway import Gateway, OwnSettings
from fedmerit.deploy.site.policy import TEMPLATE
from fedmerit.federation.crypto import SealedChannel
from fedmerit.runs.ledger.journal import sha256

OPTIONS = {"label": "outcome", "rounds": 6, "measure": ALL_MEASURES, "skip_pooled": True}


@cache
def _key(owner):
    return rsa.generate_private_key(65537, 2048)


@cache
def identity(name, authority="consortium"):
    """A key and a certificate in PEM. They expired long ago, which no signature minds."""
    subject, issuer = (x509.Name.from_rfc4514_string(f"CN={one}") for one in (name, authority))
    # All of an authority's sites share one key, since making one is slow.
    key = _key(authority if name == authority else f"sites of {authority}")
    dates = datetime(2020, 1, 1), datetime(2021, 1, 1)
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), 1, *dates)
    pem = serialization.Encoding.PEM
    return (
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        builder.sign(_key(authority), hashes.SHA256()).public_bytes(pem),
    )


def give_identity(kit, site, authority="consortium"):
    (kit / "startup").mkdir(parents=True, exist_ok=True)
    own, (_, root) = identity(certificate_name(site), authority), identity(authority, authority)
    for name, content in zip(("client.key", "client.crt", "rootCA.pem"), (*own, root), strict=True):
        (kit / "startup" / name).write_bytes(content)


class Link:
    """`meddle(site, request, reply)` gives what the coordinator receives of a study's requests.

    `officer(kit, id)` is called whenever a site says that a plan waits. By default it approves.
    """

    def __init__(self, folder):
        self.folder, self.exchanges, self.meddle = folder, 0, lambda site, request, reply: reply
        self.officer, self.requests = approval.approve, Counter()
        self.save(sites())

    def save(self, tables):
        self.files = dict(zip(tables, write(self.folder, tables), strict=True))
        for site in tables:
            self.set_policy(site, TEMPLATE)
            give_identity(self.folder / site, site)

    def set_policy(self, site, text):
        (self.folder / site).mkdir(exist_ok=True)
        (self.folder / site / "policy.toml").write_text(text)

    def post(self, site):
        return SealedChannel(
            site, {other: sha256(repr(sorted((site, other))).encode()) for other in self.files}
        )

    def online(self):
        return set(self.files)

    def open(self, sites):
        own = {"working_folder": str(self.folder), "dialect": Dialect()}
        self.gates = {
            s: Gateway(
                OwnSettings(name=s, file=str(self.files[s]), **own), self.folder / s, self.post(s)
            )
            for s in sites
        }

    def is_open(self):
        return True

    def forward(self, ticket, payloads):
        self.exchanges += ticket != "greeting"
        return {site: self.answer(site, ticket, payload) for site, payload in payloads.items()}

    def answer(self, site, ticket, payload):
        if payload is None:
            return "idle" if ticket == "greeting" else "busy"
        replies = [self.answer_one(site, own) for own in wire.unbundled(payload)]
        return next((own for own in replies if isinstance(own, str)), None) or wire.bundled(replies)

    def answer_one(self, site, payload):
        self.requests[site] += 1
        request, reply = (
            wire.decode(payload, *every_query().values(), Propose, Deliver),
            self.gates[site].answer(payload),
        )
        if isinstance(request, Propose) and b'"state": "waiting"' in reply:
            self.officer(self.folder / site, request.plan.id)
        if isinstance(request, Propose | Deliver):
            return reply
        return self.meddle(site, request, reply)

    def close(self):
        self.gates = {}

    def run(self, **options):
        return run_network(engine="flare", **{**OPTIONS, "timeout": 60, **options})


@pytest.fixture
def link(tmp_path, monkeypatch):
    link = Link(tmp_path)
    monkeypatch.setattr(remote, "_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(asking, "_ASK_AGAIN_SECONDS", 0.001)

    def real_sites(inputs, status):
        return nullcontext(
            remote.RemoteEngine(link, link.files, inputs.study.engine.timeout, status)
        )

    for module in (asking, delivery):
        monkeypatch.setattr(module, "real_sites", real_sites)
    return link
