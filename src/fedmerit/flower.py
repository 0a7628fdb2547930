"""Per-round contributions and a report for an existing Flower strategy (Message API)."""

import logging
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fedmerit.contrib.external_rounds import ExternalRounds
from fedmerit.core.errors import InputError, Notice, RunError, quoted
from fedmerit.core.runtime import require_extra
from fedmerit.data.scoring.tasks import Metric
from fedmerit.runs.documents import Results
from fedmerit.runs.ledger.sealed import REPORT
from fedmerit.runs.report import wording

require_extra("flower", "fedmerit.flower")

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord  # noqa: E402
from flwr.serverapp import Grid  # noqa: E402
from flwr.serverapp import strategy as strategies  # noqa: E402
from flwr.serverapp.strategy import Result, Strategy  # noqa: E402

__all__ = ["WithContributions"]

_NOISING = (
    strategies.DifferentialPrivacyServerSideFixedClipping,
    strategies.DifferentialPrivacyServerSideAdaptiveClipping,
    strategies.DifferentialPrivacyClientSideFixedClipping,
    strategies.DifferentialPrivacyClientSideAdaptiveClipping,
)
_BEFORE_NOISE = Notice(
    kind="before-noise",
    detail="The values come from the nodes' updates as they arrived, before the strategy clipped or "
    "noised them. Its differential privacy does not cover them, this report or the run folder.",
)


class WithContributions(Strategy):
    """Wraps a strategy, and measures each node's contribution without changing its training.

    Args:
        strategy: The strategy to run.
        score: Gives a model's `utility` on validation data that the server holds.
        utility: What `score` returns: "auroc", "accuracy", "r2" or "loss" (lower being better).
        out: The run folder to create when `start` ends.
        measure: Per-round measures; the first is paid on.
        evaluations: The most coalitions to score in a round.

    Attributes:
        results: Set when `start` ends.

    A node is named by a `site` entry in any config record of its reply, or else by its id.
    Updates are valued as they arrive, so no noise that the strategy adds protects the results.
    """

    def __init__(
        self,
        strategy: Strategy,
        score: Callable[[ArrayRecord], float],
        *,
        utility: Metric,
        out: str | os.PathLike[str] | None = None,
        measure: str | Sequence[str] = ("shapley-additive", "loo-round"),
        evaluations: int | None = None,
    ) -> None:
        if type(strategy).start is not Strategy.start:
            raise InputError(
                "This strategy has a round loop of its own, which wrapping would skip."
            )
        self.strategy, self._score = strategy, score
        options = {"utility": utility, "measure": measure, "evaluations": evaluations}
        folder = None if out is None else Path(out)
        self._rounds = ExternalRounds(self._score_vector, options, folder)
        layers = list(_layers(strategy))
        keys = (layer.weighted_by_key for layer in layers if hasattr(layer, "weighted_by_key"))
        self._weight_key = next(keys, "num-examples")
        self._notices = [_BEFORE_NOISE] if any(isinstance(one, _NOISING) for one in layers) else []
        self._layout: dict[str, np.ndarray] = {}
        self._nodes: set[int] = set()
        self._failure: Exception | None = None
        self.results: Results | None = None

    def start(self, *arguments: Any, **keywords: Any) -> Result:
        """Training goes on if measuring fails midway; the error then raised has Flower's `result`."""
        result = super().start(*arguments, **keywords)
        with self._failure_kept():
            if self._failure is None:
                trainer = f"Flower {type(self.strategy).__name__}"
                self.results = self._rounds.finish(trainer, len(self._nodes), self._notices)
                _announce(self.results)
        if self._failure is not None:
            error = RunError(f"Training finished, but measuring failed: {self._failure}")
            error.result = result  # type: ignore[attr-defined]
            raise error from self._failure
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._layout = {name: array.numpy() for name, array in arrays.items()}
        if server_round == 1:
            with _random_states_kept():
                self._rounds.begin(self._flatten(arrays, "the server"))
        messages = self.strategy.configure_train(server_round, arrays, config, grid)
        self._nodes.update(grid.get_node_ids())
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        with self._failure_kept():
            # Read first: a strategy may clip or noise the replies in place.
            local, weights = self._read(replies)
        arrays, metrics = self.strategy.aggregate_train(server_round, replies)
        if self._failure is None:
            with self._failure_kept(), _random_states_kept():
                before = self._vector(self._layout)
                after = before if arrays is None else self._flatten(arrays, "the server")
                self._rounds.watch_round(before, local, weights, after)
        return arrays, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        self.strategy.summary()

    @contextmanager
    def _failure_kept(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._failure is None:
                logging.getLogger("flwr").error("fedmerit has stopped measuring: %s", error)
                self._failure = error

    def _read(self, replies: Iterable[Message]) -> tuple[dict[str, np.ndarray], dict[str, float]]:
        local: dict[str, np.ndarray] = {}
        weights = {}
        for reply in (reply for reply in replies if not reply.has_error()):
            site = str(_entry(reply.content.config_records, "site") or reply.metadata.src_node_id)
            weight = _entry(reply.content.metric_records, self._weight_key)
            models = list(reply.content.array_records.values())
            if len(models) != 1 or weight is None or not weight > 0 or site in local:
                raise RunError(
                    f"Node {quoted(site)} must reply with one ArrayRecord, its number of "
                    "examples, and no other node's `site` name."
                )
            local[site], weights[site] = self._flatten(models[0], site), float(weight)
        return local, weights

    def _flatten(self, record: ArrayRecord, owner: str) -> np.ndarray:
        arrays = {name: array.numpy() for name, array in record.items()}
        sizes = [{name: own.size for name, own in one.items()} for one in (arrays, self._layout)]
        if sizes[0] != sizes[1] or not all(np.isfinite(array).all() for array in arrays.values()):
            raise RunError(
                f"The model from {quoted(owner)} is not finite, or not of the shape that was sent."
            )
        return self._vector(arrays)

    def _vector(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([arrays[name].ravel() for name in self._layout], dtype=np.float32)

    def _score_vector(self, vector: np.ndarray) -> float:
        parts = np.split(vector, np.cumsum([array.size for array in self._layout.values()])[:-1])
        record = ArrayRecord()
        for (name, like), part in zip(self._layout.items(), parts, strict=True):
            part = part if like.dtype.kind == "f" else part.round()
            record[name] = Array(part.astype(like.dtype).reshape(like.shape))
        return float(self._score(record))


def _layers(strategy: Any) -> Iterator[Any]:
    """The strategy, and each one that it wraps in turn."""
    while isinstance(strategy, Strategy):
        yield strategy
        strategy = getattr(strategy, "strategy", None)


def _announce(results: Results) -> None:
    log = logging.getLogger("flwr")
    for caution in wording.cautions(results):
        log.warning("fedmerit: %s", caution)
    if results.folder:
        log.info("Digest: %s", results.digest)
        log.info("Report: %s", (results.folder / REPORT).resolve())


def _entry(records: Any, key: str) -> Any:
    return next((record[key] for record in records.values() if key in record), None)


@contextmanager
def _random_states_kept() -> Iterator[None]:
    """Scoring may draw random numbers, from the same generators that choose the next nodes."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if "torch" in sys.modules:
            stack.enter_context(sys.modules["torch"].random.fork_rng())
        yield
