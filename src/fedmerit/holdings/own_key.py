"""A site's lasting secrets, for noise that must not average out when a request is repeated."""

import hashlib
import secrets
from pathlib import Path

import numpy as np

from fedmerit.core.files import write_atomically
from fedmerit.data.encoding import Rows

KEY = "noise.key"


def own_key(folder: Path) -> bytes:
    if not (path := folder / KEY).exists():
        write_atomically(path, secrets.token_bytes(32))
    return path.read_bytes()


def secret_of(rows: Rows) -> bytes:
    """A key that only whoever has all these rows can know, the same in a simulation as at a real site."""
    digest = hashlib.sha256(b"fedmerit disclosure")
    for array in (rows.numbers, rows.codes, rows.targets):
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()
