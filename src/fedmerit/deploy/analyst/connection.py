"""A study's connection to real sites, from their approval to their signatures."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fedmerit.core.errors import Notice
from fedmerit.deploy.analyst.asking import Board, absence_notices, real_sites, seek_approval
from fedmerit.deploy.analyst.delivery import deliver_at_end
from fedmerit.deploy.engine import RemoteEngine
from fedmerit.deploy.plan import approval_in
from fedmerit.runs.connect import Scope, Status, require_known_sites
from fedmerit.runs.inputs import Inputs


@contextmanager
def approved_sites(
    inputs: Inputs, status: Status, scope: Scope | None
) -> Iterator[tuple[RemoteEngine, dict[str, Any] | None, list[Notice]]]:
    """The engine, the approval as a run stores it, and who takes no part. Only a `scope` asks them."""
    with real_sites(inputs, status) as engine:
        # A mistyped name should stop the study before any officer reads its plan.
        require_known_sites(inputs.study, engine.sites, inputs.validation is not None)
        approval = approval_in(inputs.approval)
        if approval is None and scope is not None:
            approval = seek_approval(engine, inputs, scope, status)
        if approval is None:
            yield engine, None, []
            return
        engine.leave_out(approval.out)
        engine.work_under(approval.plan)
        yield engine, approval.model_dump(exclude_defaults=True), absence_notices(approval)


def finish(engine: RemoteEngine, inputs: Inputs, status: Status) -> None:
    approval = approval_in(inputs.approval)
    if approval and inputs.with_baselines and inputs.trial is None:
        Board(inputs).finish(approval.plan)
    if inputs.out is not None:
        deliver_at_end(engine, inputs.out, status)
