"""A party's private keys, made in its own kit, and the request to have them certified."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from fedmerit.core.errors import InputError, quoted
from fedmerit.core.extras import require_extra
from fedmerit.core.files import require_new_folder, write_files, write_secret
from fedmerit.engines.flare.kits import CARD, KEYS, Card, Kit, named, read_card, read_file
from fedmerit.engines.flare.members import Role, fingerprint
from fedmerit.site.policy import POLICY, TEMPLATE

REQUEST = "request.csr"
# The name and the exchange key travel in the request as one URI, and so are signed with it.
_URI = "urn:fedmerit:"


@dataclass(frozen=True)
class SigningRequest:
    """`file` is public, and goes to the authority."""

    file: Path
    name: str
    key: rsa.RSAPublicKey
    exchange_key: str

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.key)


def make_request(name: str, folder: Path, role: Role = "site") -> SigningRequest:
    """Start a kit; or, in an existing one, make keys that wait until a list names them."""
    require_extra("flare", "Making a kit")
    from nvflare.lighter.utils import generate_keys, serialize_pri_key, x509_name

    require_name(name)
    if not (folder / CARD).exists():
        start_kit(folder, Card(role=role, name=name))
    card = read_card(folder, role)
    if isinstance(card, Kit):
        raise InputError(
            f"The kit {named(folder)} has no authority to renew it. Name a new folder, and later "
            "name this one with `fedmerit site --replaces`."
        )
    if card.name != name:
        raise InputError(
            f"{named(folder)} is the kit of site {quoted(card.name)}. Give that name, or a new folder."
        )
    (key, public), exchange = generate_keys(), X25519PrivateKey.generate()
    stem = f"{KEYS}/{fingerprint(public)}"
    write_secret(folder, f"{stem}.key", serialize_pri_key(key))
    write_secret(folder, f"{stem}.exchange", exchange.private_bytes_raw())
    uri = f"{_URI}{exchange.public_key().public_bytes_raw().hex()}:{quote(name, safe='')}"
    request = (
        x509.CertificateSigningRequestBuilder()
        .subject_name(x509_name(f"fedmerit {role}"))
        .add_extension(x509.SubjectAlternativeName([x509.UniformResourceIdentifier(uri)]), False)
        .sign(key, hashes.SHA256())
    )
    write_files(folder, {REQUEST: request.public_bytes(serialization.Encoding.PEM)})
    return read_request(folder / REQUEST)


def read_request(file: Path) -> SigningRequest:
    content = read_file(file)
    with suppress(ValueError, x509.ExtensionNotFound, UnsupportedAlgorithm):
        request = x509.load_pem_x509_csr(content)
        names = request.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        (uri,) = names.get_values_for_type(x509.UniformResourceIdentifier)
        exchange, name = uri.removeprefix(_URI).split(":")
        # A degenerate key would fail here, and not later in every other member's kit.
        X25519PrivateKey.generate().exchange(
            X25519PublicKey.from_public_bytes(bytes.fromhex(exchange))
        )
        key = request.public_key()
        if request.is_signature_valid and isinstance(key, rsa.RSAPublicKey):
            require_name(unquote(name))
            if key.key_size >= 2048:
                return SigningRequest(file, unquote(name), key, exchange)
    raise InputError(
        f"{named(file)} is not a request from `fedmerit request`, or was changed on the way. "
        f"Ask the site for its {REQUEST}."
    )


def require_name(name: str) -> None:
    if not name.strip() or not name.isprintable():
        raise InputError(f"{quoted(name)} cannot name a site. Give printable text.")


def start_kit(folder: Path, card: Card) -> None:
    require_new_folder(folder)
    policy = {POLICY: TEMPLATE.encode()} if card.role == "site" else {}
    write_files(folder, policy | {CARD: card.model_dump_json(indent=1).encode()})
    folder.chmod(0o700)
