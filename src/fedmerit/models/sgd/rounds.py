"""Rounds of SGD around one coordinator: train every tracked coalition by the strategy, then measure."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from threading import Event
from typing import Any

import numpy as np

from fedmerit.core import limits
from fedmerit.core.errors import DivergedError, quoted
from fedmerit.core.options import Need
from fedmerit.core.registry import load
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.federation.averaging import LocalModels, coefficients
from fedmerit.federation.coordinator.secure_aggregation import Totals
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import POOLED, Step, Trained
from fedmerit.federation.model import Model, SgdModel, StepModifiers, layer_numbers
from fedmerit.federation.queries.learning import Train
from fedmerit.models.sgd.strategies import ClientUpdates, Job, ServerState
from fedmerit.models.stored import own_tensors
from fedmerit.models.training.next_round import NextRound
from fedmerit.models.training.records import Alone, Plan, Round, State
from fedmerit.models.training.scoring import ModelStack
from fedmerit.models.training.trainer import REWARDED, Trainer, TrainingContext

_OWN = "own."


class StarRounds(Trainer):
    """The state joins the strategy's server states of all trained coalitions, everyone's first."""

    def __init__(self, context: TrainingContext, model: SgdModel) -> None:
        self.context, self._plan = context, context.plan
        self._entry = entry = context.training.algorithm_entry
        self._model, self._initial, self._sites = model, model.initial(), list(context.plan.sites)
        self._members = [list(compress(self._sites, mask)) for mask in self._plan.trained_masks]
        shape = context.training.rounds, layer_numbers(model), model.trainable()
        self._strategy = load(entry.code)(context.settings, *shape, context.personal_rate_scale)
        self._like = self._strategy.start(self._initial, 1)
        layers = [tensor.size for tensor in model.tensors(self._initial).values()]
        self._observer = context.observer(context, layers)
        self._next = NextRound(context.federation, self._trained)

    def start(self) -> tuple[State, Round]:
        state, metrics = self._observer.start(self._initial)
        first = [self._strategy.start(self._initial, len(sites)) for sites in self._members]
        return state | self._joined(first), Round(number=0, model=metrics)

    def train_round(
        self, state: State, past: Sequence[Round], sites: Sequence[str]
    ) -> tuple[State, Round]:
        number, own = len(past), {name: state[name] for name in self._like}
        trained, updates, losses, counts = self._next.done(own, number, sites)
        stack, is_last = self._model_stack(trained), number == self.rounds
        measure = partial(self._observer.measure, state, stack, updates, losses, past, is_last)
        if is_last or self.context.training.participation < 1:
            state, measured = measure()
        else:
            state, measured = self._next.beside(measure, trained, number + 1, sites)
        return state | trained, Round(
            number=number,
            attended=tuple(updates.local),
            unchanged=updates.unchanged,
            models_trained=dict(sorted(counts.items())),
            **measured,
        )

    def _trained(
        self, state: State, number: int, sites: Sequence[str]
    ) -> tuple[State, LocalModels, dict[str, float], Counter[str]]:
        """The next state, the sites' updates and losses, and how many models each trained."""
        context, shared = self.context, state["models"][0]
        step, present, servers = context.step(number), set(sites), self._server_states(state)
        local, losses, counts = {}, {}, Counter[str]()
        size = self._initial.nbytes * max(1, len(present)) * self._entry.jobs
        for part in limits.chunks(len(servers), size):
            for index, done in self._train(servers, part, present, step):
                attending = [self._members[index][place] for place in done.places]
                servers[index] |= self._strategy.aggregate(servers[index], done)
                counts.update(dict.fromkeys(attending, done.models.shape[1]))
                for row, site in enumerate(attending if index == 0 else ()):
                    # The site's version of the whole federation's model.
                    start, end = done.starts[row, 0], done.models[row, 0]
                    local[site] = end if np.array_equal(start, shared) else shared + (end - start)
                    losses[site] = float(done.losses[row])
        trained = self._joined(servers)
        owners, normalisation = self._plan.owners, context.normalisation(step)
        updates = LocalModels(number, shared, local, context.weights, owners, normalisation)
        return trained, updates, losses, counts

    def alone(self, state: State) -> Alone:
        federation, training, own = self.context.federation, self.context.training, {}
        plan, rewarded = self._plan.without(federation.lost), REWARDED in state
        # Only under plain averaging is a coalition of one the same as training alone.
        if training.participation == 1 and Need.FEDAVG not in self._entry.rules_out:
            coalitions = zip(self._members, state["models"], strict=True)
            own = {sites[0]: model for sites, model in coalitions if len(sites) == 1}
        present = (site for site in self._sites if site not in federation.lost)
        wanted = [site for site in present if rewarded or plan.scorer_of(site) in plan.scorers]
        fresh = {site: self._initial for site in wanted if site not in own}
        for step in map(self.context.step, range(1, training.rounds + 1)):
            jobs = {site: [Job(model)] for site, model in fresh.items()}
            replies = train_jobs(federation, self._plan, jobs, step, " of training alone")
            fresh = {site: reply.models[0] for site, reply in replies.items()}
        own |= fresh
        alone, together = {site: own[site] for site in wanted}, self._own_models(state)
        scoring = self._observer.scoring
        record = scoring.alone(alone, state["models"][0], together)
        if not rewarded:
            return record
        return record.model_copy(update={"everywhere": scoring.everywhere(alone, together)})

    def tensors(self, state: State) -> dict[str, np.ndarray]:
        own = own_tensors(self._plan, self._model, self._own_models(state))
        return self._model.tensors(state["models"][0]) | own

    def pooled(self, state: State, abandoned: Event) -> np.ndarray | None:
        return train_pooled(self.context, self._initial, abandoned)

    def coalition_models(self, state: State) -> ModelStack | None:
        return self._model_stack(state) if "retraining" in self._plan.designs else None

    def _joined(self, servers: Sequence[ServerState]) -> State:
        state = {}
        for name, like in self._like.items():
            join: Any = np.concatenate if name.startswith(_OWN) else np.stack
            state[name] = join([server[name] for server in servers], dtype=like.dtype)
        return state

    def _server_states(self, state: State) -> list[ServerState]:
        """An "own.*" entry has a row for each member of each coalition, and any other one for each."""
        ends = np.cumsum(list(map(len, self._members)))[:-1]
        parts = [np.split(state[n], ends) if n.startswith(_OWN) else state[n] for n in self._like]
        return [dict(zip(self._like, own, strict=True)) for own in zip(*parts, strict=True)]

    def _own_models(self, state: State) -> dict[str, np.ndarray]:
        own = state.get(REWARDED)
        if own is None:
            own = self._strategy.personal(self._server_states(state)[0])
        return {} if own is None else dict(zip(self._sites, own, strict=True))

    def _model_stack(self, state: State) -> ModelStack:
        if not self._entry.personal:
            return ModelStack(state["models"])
        models = map(self._strategy.personal, self._server_states(state))
        own = zip(self._members, models, strict=True)
        return ModelStack(state["models"], [dict(zip(*pair, strict=True)) for pair in own])

    def _train(
        self, servers: list[ServerState], part: slice, present: set[str], step: Step
    ) -> Iterator[tuple[int, ClientUpdates]]:
        """In one exchange, the work of each of those coalitions that has an attending member."""
        context, stacks, placements = self.context, defaultdict[str, list[Job]](list), []
        for index, sites in list(enumerate(self._members))[part]:
            if not len(places := np.flatnonzero([site in present for site in sites])):
                continue
            jobs, rows = self._strategy.jobs(servers[index], places), {}
            for place, own in zip(places, jobs, strict=True):
                stack = stacks[sites[place]]
                rows[sites[place]] = slice(len(stack), len(stack) + len(own))
                stack += own
            placements.append((index, places, jobs, rows))
        by_site, with_losses = dict(sorted(stacks.items())), self._strategy.needs_start_losses
        replies = train_jobs(context.federation, self._plan, by_site, step, "", with_losses)
        normalisation = context.normalisation(step)
        for index, places, jobs, rows in placements:
            factors = coefficients({site: context.weights[site] for site in rows}, normalisation)
            found: list[tuple[Any, slice]] = [(replies[site], own) for site, own in rows.items()]
            done = ClientUpdates(
                number=step.round,
                rate=step.learning_rate,
                places=places,
                starts=np.array([[job.start for job in own] for own in jobs]),
                models=np.array([reply.models[own] for reply, own in found]),
                losses=np.array([reply.losses[own.start] for reply, own in found]),
                start_losses=np.array(
                    [r.start_losses[own.start] for r, own in found if with_losses]
                ),
                steps=np.array([step.steps(self._plan.sites[site].rows_train) for site in rows]),
                member_weights=np.array([context.weights[site] for site in self._members[index]]),
                normalised=None if normalisation is None else np.array(list(factors.values())),
            )
            yield index, done


class SecureRounds(Trainer):
    """Under secure aggregation, where only the total of the updates is seen."""

    def __init__(self, context: TrainingContext, totals: Totals, model: Model) -> None:
        self.context, self._totals, self._model = context, totals, model
        self._observer = context.observer(context, [model.size])

    def start(self) -> tuple[State, Round]:
        initial = self._model.initial()
        return {"models": initial[None]}, Round(number=0, model=self._observer.start(initial)[1])

    def train_round(
        self, state: State, past: Sequence[Round], sites: Sequence[str]
    ) -> tuple[State, Round]:
        context, start, number = self.context, state["models"], len(past)
        modifiers = step_modifiers([Job(start[0], start[0], context.settings.get("mu", 0))])
        request = Train(models=start, step=context.step(number), modifiers=modifiers)
        normalisation = context.normalisation(request.step)
        step, shares = self._totals.mean_update(request, context.weights, normalisation)
        models = (start + step).astype(np.float32)
        fields = self._observer.measure_total(start[0], step, shares, number == self.rounds)
        return {"models": models}, Round(number=number, attended=tuple(shares), **fields)

    def tensors(self, state: State) -> dict[str, np.ndarray]:
        return self._model.tensors(state["models"][0])


def train_pooled(
    context: TrainingContext, initial: np.ndarray, abandoned: Event
) -> np.ndarray | None:
    """None if it diverges."""
    models = initial[None]
    for number in range(1, context.training.rounds + 1):
        request = Train(models=models, step=context.step(number))
        models = context.federation.ask({POOLED: request}, Trained)[POOLED].models
        if abandoned.is_set() or not np.isfinite(models).all():
            return None
    return models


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
            models=np.array([job.start for job in own]),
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
