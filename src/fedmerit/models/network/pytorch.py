"""Any PyTorch module, as a flat vector.

The vector holds the whole state, so BatchNorm statistics are averaged like weights. An integer
buffer is held as its change since the start, which keeps constant ones exact, and is rounded
back to its own type.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.autograd import grad
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.flop_counter import FlopCounterMode

from fedmerit.core.errors import FedmeritError, InputError, RunError, quoted
from fedmerit.core.randomness import seeded, stream
from fedmerit.data.encoding import Rows, input_count
from fedmerit.data.schema import Schema
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.federation.model import LocalRound, LocalTrainer, ModelSpec, SgdModel, StepModifiers
from fedmerit.models.family import Factory

_SCORING_BATCH = 512
# In steps of a small compiled model: the interpreter's cost, and the arithmetic that equals one.
_STEP_OVERHEAD, _FLOPS_A_STEP = 20, 10**6


def _ties(module: torch.nn.Module) -> list[tuple[slice, slice]]:
    """Where the vector repeats a shared tensor, and where it first has it, which gets the gradient."""
    firsts: dict[int, slice] = {}
    ties, start = [], 0
    for tensor in module.state_dict(keep_vars=True).values():
        place = slice(start, start := start + tensor.numel())
        if firsts.setdefault(id(tensor), place) != place:
            ties.append((place, firsts[id(tensor)]))
    return ties


def _in_batches(rows: Rows) -> Iterator[Rows]:
    return map(rows.take, np.array_split(np.arange(len(rows)), -(-len(rows) // _SCORING_BATCH)))


class TorchModel(SgdModel):
    def __init__(self, spec: ModelSpec, schema: Schema, factory: Factory) -> None:
        self._name, self._schema = spec.name, schema
        shape = schema.example_shape or (input_count(schema),)
        seed = int(stream(spec.seed, "initial model").integers(2**32))
        doing = f"being built and tried on inputs of shape {shape}"
        with self._users_code(seed, InputError, doing):
            self._module = factory(shape[0] if len(shape) == 1 else shape, schema.target.outputs)
            if not isinstance(self._module, torch.nn.Module):
                raise TypeError("the factory must return a torch.nn.Module")
            trainable = [p for p in self._module.parameters() if p.requires_grad]
            if not trainable:
                raise TypeError("it has no parameter to train")
            self._device, self._dtype = trainable[0].device, trainable[0].dtype
            kind = torch.long if schema.example_is_integer else torch.float
            trial = torch.zeros((2, *shape), dtype=kind)
            # This also gives lazy layers their weights.
            with torch.no_grad(), FlopCounterMode(display=False) as counter:
                self._module.eval()
                self._forward(trial)
            self._flops = counter.get_total_flops() / len(trial)
            state = self._module.state_dict()
            self._start = {name: tensor.detach().cpu().clone() for name, tensor in state.items()}
            self._ties = _ties(self._module)
            if any(tensor.is_complex() for tensor in self._start.values()):
                raise TypeError("complex parameters are not supported")
        self._free = {n: p for n, p in self._module.named_parameters() if p.requires_grad}
        self.size = sum(tensor.numel() for tensor in self._start.values())
        self.has_statistics = any(name.endswith("running_var") for name in self._start)
        self._normalises = any(isinstance(part, _BatchNorm) for part in self._module.modules())

    def initial(self) -> np.ndarray:
        return self._flatten(self._start)

    def step_cost(self, batch_size: int) -> float:
        return _STEP_OVERHEAD + self._flops * batch_size / _FLOPS_A_STEP

    def trainable(self) -> np.ndarray:
        named = self._module.named_parameters(remove_duplicate=False)
        free = {name for name, parameter in named if parameter.requires_grad}
        return np.concatenate([np.full(t.numel(), name in free) for name, t in self._start.items()])

    def tied(self, vector: np.ndarray) -> np.ndarray:
        vector = vector.copy()
        for copy, first in self._ties:
            vector[copy] = vector[first]
        return vector

    def trainer(self, rows: Rows, work: LocalRound) -> LocalTrainer:
        batches: list[np.ndarray] = []
        for batch in (padded[padded >= 0] for padded in work.batches):
            # BatchNorm cannot train on one row, and no row is dropped.
            if len(batch) == 1 and self._normalises and batches:
                batches[-1] = np.append(batches[-1], batch)
            else:
                batches.append(batch)

        def train_one(vector: np.ndarray, own: StepModifiers | None) -> tuple[np.ndarray, float]:
            with self._loaded(vector, "training", work.noise_seed):
                rate = work.learning_rate * (float(own.rate_scales[0]) if own else 1)
                drift = self._drift(own, rate)
                losses = [self._step(rows.take(batch), rate, work.clip, drift) for batch in batches]
                return self._flatten(self._module.state_dict()), float(np.mean(losses))

        def train(models: np.ndarray, modifiers: StepModifiers | None) -> tuple[Any, Any]:
            own = (modifiers and modifiers.part(slice(row, row + 1)) for row in range(len(models)))
            trained, losses = zip(*map(train_one, models, own), strict=True)
            return np.stack(trained), np.array(losses)

        return train

    def predictor(self, rows: Rows) -> Callable[[np.ndarray], np.ndarray]:
        def predict_one(vector: np.ndarray) -> np.ndarray:
            with self._loaded(vector, "predicting"), torch.no_grad():
                outputs = [self._forward(self._inputs(batch)) for batch in _in_batches(rows)]
                return torch.cat(outputs).cpu().numpy()

        return lambda models: np.stack([predict_one(vector) for vector in models])

    def gradients(self, rows: Rows, models: np.ndarray, direction: np.ndarray | None) -> np.ndarray:
        return np.array([self._gradient(rows, vector, direction) for vector in models])

    def _gradient(self, rows: Rows, vector: np.ndarray, direction: np.ndarray | None) -> np.ndarray:
        with self._loaded(vector, "differentiating"):
            self._module.zero_grad()
            free, along = list(self._free.values()), self._free_parts(direction)
            for batch in _in_batches(rows):
                target = self._loss(batch) * len(batch) / len(rows)
                if along:
                    slopes = grad(target, free, create_graph=True, materialize_grads=True)
                    products = [(s * a).sum() for s, a in zip(slopes, along, strict=True)]
                    target = torch.stack(products).sum()
                target.backward()
            moved = {name: p.grad for name, p in self._free.items() if p.grad is not None}
            return self._flatten(self._state(np.zeros(self.size, np.float32)) | moved)

    def clipped_gradient(self, rows: Rows, vector: np.ndarray, clip: float) -> np.ndarray:
        """Row by row, since not every module can be vectorised."""
        total = np.zeros(self.size)
        for row in range(len(rows)):
            own = self._gradient(rows.take(np.array([row])), vector, None).astype(float)
            if np.isfinite(length := np.linalg.norm(own)):
                total += own * clip / max(length, clip)
        return total

    def tensors(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        # NumPy has no bfloat16.
        return {
            name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
            for name, tensor in self._state(vector).items()
        }

    def vector(self, tensors: dict[str, np.ndarray]) -> np.ndarray:
        if {n: t.shape for n, t in tensors.items()} != {n: t.shape for n, t in self._start.items()}:
            raise InputError(
                f"The model {quoted(self._name)} no longer has the layers that the run saved. "
                "Use the code that the run used."
            )
        return self._flatten({name: torch.tensor(tensor) for name, tensor in tensors.items()})

    def _loss(self, batch: Rows) -> torch.Tensor:
        outputs = self._forward(self._inputs(batch))
        if batch.terms is None:
            targets = torch.as_tensor(batch.targets, device=self._device)
            return TASKS[self._schema.target.task].torch_loss(outputs, targets)
        scale, slope, tilt = torch.as_tensor(batch.terms, device=self._device).T
        logits = outputs[:, 0]
        losses = scale * functional.softplus(logits) - slope * logits + tilt * logits.sigmoid()
        return losses.mean()

    def _drift(self, modifiers: StepModifiers | None, rate: float) -> Callable[[], None]:
        """The part of one model's step that does not depend on the batch."""
        if modifiers is None:
            return lambda: None
        anchors, corrections = map(self._free_parts, (modifiers.anchors, modifiers.corrections))

        def drift() -> None:
            for place, parameter in enumerate(self._free.values()):
                if anchors:
                    parameter.lerp_(anchors[place], rate * float(modifiers.proximal_weights[0]))
                if corrections:
                    parameter.sub_(corrections[place], alpha=rate)

        return drift

    def _free_parts(self, vector: np.ndarray | None) -> list[torch.Tensor]:
        """Of one vector, for each parameter that is trained."""
        if vector is None:
            return []
        state = self._state(vector.ravel())
        return [state[name].to(self._device) for name in self._free]

    def _step(
        self, batch: Rows, rate: float, clip: float | None, drift: Callable[[], None]
    ) -> float:
        loss = self._loss(batch)
        self._module.zero_grad()
        loss.backward()
        moved = [parameter for parameter in self._module.parameters() if parameter.grad is not None]
        if clip is not None:
            torch.nn.utils.clip_grad_norm_(moved, clip)
        with torch.no_grad():
            drift()
            for parameter in moved:
                parameter -= rate * parameter.grad
        return loss.item()

    def _inputs(self, rows: Rows) -> torch.Tensor:
        if rows.examples is not None:
            return torch.as_tensor(rows.examples.load())
        columns = zip(rows.codes.T, self._schema.categories, strict=True)
        one_hot = [codes[:, None] == np.arange(feature.codes) for codes, feature in columns]
        return torch.as_tensor(np.hstack([rows.numbers, *one_hot], dtype=np.float32))

    def _forward(self, inputs: torch.Tensor) -> torch.Tensor:
        inputs = inputs.to(self._device, self._dtype if inputs.is_floating_point() else None)
        outputs, target = self._module(inputs).float().reshape(len(inputs), -1), self._schema.target
        if target.task == "binary" and outputs.shape[1] == 2:
            return outputs[:, 1:] - outputs[:, :1]
        if outputs.shape[1] != target.outputs:
            raise ValueError(f"it gives {outputs.shape[1]} outputs a row, not {target.outputs}")
        return outputs

    def _flatten(self, state: dict[str, Any]) -> np.ndarray:
        parts = []
        for name, start in self._start.items():
            own = state[name].cpu()
            parts.append(own if start.is_floating_point() else own.long() - start.long())
        return torch.cat([part.float().flatten() for part in parts]).numpy()

    def _state(self, vector: np.ndarray) -> dict[str, torch.Tensor]:
        parts = torch.tensor(vector).split([start.numel() for start in self._start.values()])
        state = {}
        for (name, start), part in zip(self._start.items(), parts, strict=True):
            shaped = part.reshape(start.shape)
            value = shaped if start.is_floating_point() else start.long() + shaped.round().long()
            state[name] = value.to(start.dtype)
        return state

    @contextmanager
    def _loaded(self, vector: np.ndarray, doing: str, seed: int = 0) -> Iterator[None]:
        with self._users_code(seed, RunError, doing):
            self._module.load_state_dict(self._state(vector))
            self._module.train(doing == "training")
            yield

    @contextmanager
    def _users_code(self, seed: int, failure: type[FedmeritError], doing: str) -> Iterator[None]:
        try:
            with seeded(seed):
                yield
        except Exception as error:
            raise failure(
                f"The model {quoted(self._name)} failed while {doing}: "
                f"{type(error).__name__}: {error}. Correct the module."
            ) from error
