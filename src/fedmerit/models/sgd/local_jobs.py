"""Sending sites their jobs for a round, in one exchange, and checking what comes back."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedmerit.core.errors import DivergedError, quoted
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import Step, Trained
from fedmerit.federation.model import StepModifiers
from fedmerit.federation.queries.learning import Train
from fedmerit.models.sgd.strategies import Job
from fedmerit.models.training.records import Plan


def train_jobs(
    federation: Federation,
    plan: Plan,
    jobs: Mapping[str, Sequence[Job]],
    step: Step,
    when: str = "",
    with_start_losses: bool = False,
) -> dict[str, Trained]:
    requests = {
        site: Train(
            models=np.stack([job.start for job in own]),
            step=step,
            modifiers=step_modifiers(own),
            with_start_losses=with_start_losses,
        )
        for site, own in jobs.items()
        if own
    }
    replies = federation.ask(requests, Trained)
    for site, reply in replies.items():
        arrays = (array for array in (reply.models, reply.start_losses) if array is not None)
        finite = all(np.isfinite(array).all() for array in arrays)
        require_stable(plan, site, f"round {step.round}{when}", finite, reply.losses)
    return replies


def step_modifiers(jobs: Sequence[Job]) -> StepModifiers | None:
    def stack(vectors: list[np.ndarray | None]) -> np.ndarray | None:
        if all(vector is None for vector in vectors):
            return None
        nothing = np.zeros_like(jobs[0].start)
        return np.stack([nothing if v is None else v for v in vectors], dtype=np.float32)

    anchors = stack([job.anchor if job.proximal else None for job in jobs])
    corrections = stack([job.correction for job in jobs])
    if anchors is None and corrections is None and all(job.rate_scale == 1 for job in jobs):
        return None
    return StepModifiers(
        rate_scales=np.array([job.rate_scale for job in jobs], np.float32),
        proximal_weights=np.array([job.proximal for job in jobs], np.float32),
        anchors=anchors,
        corrections=corrections,
    )


def require_stable(plan: Plan, site: str, when: str, finite: bool, losses: np.ndarray) -> None:
    absurd = TASKS[plan.task or "binary"].absurd_loss
    if not (finite and (losses < absurd).all()):
        raise DivergedError(
            f"The model diverged at site {quoted(site)} in {when}. Lower --learning-rate or "
            "leave it out, check that site's file for extreme values, and use a new --out."
        )
