"""The user's own datasets, such as images: inputs that are not columns of a table."""

import hashlib
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedmerit.core.errors import InputError
from fedmerit.core.randomness import seeded

LABEL = "label"


@dataclass(frozen=True)
class Examples:
    """Some items of a dataset. They are fetched batch by batch, so it need not fit in memory."""

    dataset: Any
    indices: np.ndarray
    shape: tuple[int, ...]
    is_integer: bool

    def take(self, rows: np.ndarray | slice) -> "Examples":
        return replace(self, indices=self.indices[rows])

    def load(self) -> np.ndarray:
        inputs = [np.asarray(_item(self.dataset, index)[0]) for index in self.indices.tolist()]
        return np.stack(inputs).astype(np.int64 if self.is_integer else np.float32)

    def hashes(self) -> np.ndarray:
        """`[items, 2]` numbers that depend on each item alone, even where it is augmented at random."""
        digests = []
        for index in self.indices.tolist():
            with _fixed_augmentation():
                inputs = np.asarray(_item(self.dataset, index)[0])
            digests.append(hashlib.sha256(inputs.tobytes()).digest()[:8])
        return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)


def join_examples(parts: list[Examples]) -> Examples:
    items = [(part.dataset, index) for part in parts for index in part.indices.tolist()]
    return replace(parts[0], dataset=items, indices=np.arange(len(items)))


def is_dataset(source: Any) -> bool:
    """A pair of input and label arrays, an array of inputs, or a PyTorch dataset."""
    if isinstance(source, tuple):
        return len(source) == 2 and _is_array(source[0])
    torch = sys.modules.get("torch")
    return _is_array(source) or (torch is not None and isinstance(source, torch.utils.data.Dataset))


def read_examples(dataset: Any, where: str) -> tuple[Examples, list[Any], str]:
    """One pass over a dataset, for its examples, its labels and its hash."""
    digest, labels, shapes = hashlib.sha256(), [], set()
    try:
        if isinstance(dataset, tuple) and len(dataset[0]) != len(dataset[1]):
            raise ValueError("it has unequal numbers of inputs and labels")
        with _fixed_augmentation():
            for index in range(len(dataset[0] if isinstance(dataset, tuple) else dataset)):
                inputs, label = map(np.asarray, _item(dataset, index))
                if inputs.dtype.kind not in "biuf":
                    raise ValueError(
                        "its inputs are not all numbers (give a table as a data frame)"
                    )
                if not np.isfinite(inputs).all():
                    raise ValueError(f"item {index} has an input that is not finite")
                labels.append(label.item())
                shapes.add(inputs.shape)
                digest.update(inputs.tobytes() + repr(labels[-1]).encode())
        if len(shapes) != 1:
            raise ValueError(f"its inputs have {len(shapes)} shapes")
    except (TypeError, ValueError, LookupError) as error:
        raise InputError(
            f"{where}: {error}. Each item must be a pair of an array, always of one shape, "
            "and a single label."
        ) from error
    # Wide integers are tokens for an embedding; bytes are pixels.
    is_integer = inputs.dtype in (np.int32, np.int64)
    examples = Examples(dataset, np.arange(len(labels)), shapes.pop(), is_integer)
    return examples, labels, digest.hexdigest()


def _is_array(source: Any) -> bool:
    return hasattr(source, "ndim") and hasattr(source, "reshape")


def _item(dataset: Any, index: int) -> tuple[Any, Any]:
    if isinstance(dataset, list):  # Joined: each item's own dataset, and its index there.
        return _item(*dataset[index])
    if isinstance(dataset, tuple):
        return dataset[0][index], dataset[1][index]
    return (dataset[index], "") if _is_array(dataset) else dataset[index]


def _fixed_augmentation() -> AbstractContextManager[Any]:
    return seeded(0) if "torch" in sys.modules else nullcontext()
