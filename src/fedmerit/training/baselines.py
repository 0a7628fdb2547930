"""What a federation is compared with: each site alone and, in simulation, all rows pooled."""

import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from fedmerit.engines import POOLED
from fedmerit.ledger.records import State
from fedmerit.models.interface import Model, SgdModel
from fedmerit.protocol import Trained
from fedmerit.queries import Train
from fedmerit.training.context import TrainingContext
from fedmerit.training.local_jobs import train_jobs
from fedmerit.training.scoring import ModelStack, Scoring
from fedmerit.training.strategies.fedavg import Job
from fedmerit.training.trainer import Trainer


def train_alone(
    context: TrainingContext, initial: np.ndarray, sites: Collection[str]
) -> dict[str, np.ndarray]:
    federation, plan, training = context.federation, context.plan, context.training
    own = dict.fromkeys(sites, initial)
    for number in range(1, training.rounds + 1):
        jobs, step = (
            {site: [Job(model)] for site, model in own.items()},
            context.step(number),
        )
        replies = train_jobs(federation, plan, jobs, step, " of training alone")
        own = {site: reply.models[0] for site, reply in replies.items()}
    return own


@contextmanager
def pooled_training(
    trainer: Trainer, model: Model, state: State
) -> Iterator[Callable[[], dict[str, float]]]:
    """One model occupies one core, so it trains while the caller goes on.

    The function waits for its utilities by scorer: none where rows cannot be pooled, or if it diverges.
    """
    context = trainer.context
    federation, plan, training = context.federation, context.plan, context.training
    abandoned = threading.Event()

    def train() -> np.ndarray | None:
        if training.skip_pooled or not federation.can_pool:
            return None
        if not isinstance(model, SgdModel):
            return trainer.pooled(state)
        models = model.initial()[None]
        for number in range(1, training.rounds + 1):
            request = Train(models=models, step=context.step(number))
            models = federation.ask({POOLED: request}, Trained)[POOLED].models
            if abandoned.is_set() or not np.isfinite(models).all():
                return None
        return models

    def utilities() -> dict[str, float]:
        if (models := started.result()) is None:
            return {}
        (row,) = Scoring(federation, plan).utilities(ModelStack(models), "pooled training")
        return dict(zip(plan.scorers, row.tolist(), strict=True))

    with ThreadPoolExecutor(1) as thread:
        started = thread.submit(train)
        try:
            yield utilities
        finally:
            abandoned.set()
