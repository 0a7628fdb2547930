"""Every coalition's memory as a few arrays, which is how a run's state holds it.

A round around one coordinator: train every tracked coalition by the strategy, then measure.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from threading import Event

import numpy as np

from fedmerit.core import limits
from fedmerit.core.needs import Need
from fedmerit.core.registry import load
from fedmerit.federation.averaging import LocalModels, coefficients
from fedmerit.federation.messages import POOLED, Step, Trained
from fedmerit.federation.model import SgdModel, layer_numbers
from fedmerit.federation.queries.learning import Train
from fedmerit.models.sgd.local_jobs import train_jobs
from fedmerit.models.sgd.strategies import ClientUpdates, Job, ServerState
from fedmerit.models.stored import own_tensors
from fedmerit.models.training.records import Alone, Round, State
from fedmerit.models.training.scoring import ModelStack
from fedmerit.models.training.trainer import REWARDED, Trainer, TrainingContext

_OWN = "own."


def pack(memories: Sequence[ServerState], like: ServerState) -> State:
    """`like` gives the entries and their types."""
    return {
        name: (np.concatenate if name.startswith(_OWN) else np.stack)(
            [m[name] for m in memories], dtype=array.dtype
        )
        for name, array in like.items()
    }


def unpack(state: State, like: ServerState, members: np.ndarray) -> list[ServerState]:
    """`members` counts each coalition's sites."""
    parts = {
        name: np.split(state[name], members.cumsum()[:-1])
        if name.startswith(_OWN)
        else list(state[name])
        for name in like
    }
    return [{name: rows[index] for name, rows in parts.items()} for index in range(len(members))]


@dataclass
class _Seen:
    """By site: its version of the whole federation's model, its loss, and its models trained."""

    local: dict[str, np.ndarray] = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)


class StarRounds(Trainer):
    """The state holds the strategy's server state for each trained coalition, everyone's first."""

    def __init__(self, context: TrainingContext, model: SgdModel) -> None:
        plan, training = context.plan, context.training
        self.context, self._federation, self._plan = context, context.federation, plan
        self._training, self._model, self._initial = training, model, model.initial()
        self._sites, self._masks = list(plan.sites), plan.trained_masks
        self._members = [[self._sites[i] for i in np.flatnonzero(mask)] for mask in self._masks]
        self._weights = context.weights
        self._strategy = load(training.algorithm_entry.code)(
            {"rate-scale": context.personal_rate_scale, **context.settings},
            training.rounds,
            layer_numbers(model),
            model.trainable(),
        )
        self._like = self._strategy.start(self._initial, 1)
        layers = [tensor.size for tensor in model.tensors(self._initial).values()]
        self._observer = context.observer(context, layers)

    def start(self) -> tuple[State, Round]:
        state, metrics = self._observer.start(self._initial)
        first = [self._strategy.start(self._initial, len(sites)) for sites in self._members]
        return state | pack(first, self._like), Round(number=0, model=metrics)

    def train_round(
        self, state: State, past: Sequence[Round], sites: Sequence[str]
    ) -> tuple[State, Round]:
        number, training, seen = len(past), self._training, _Seen()
        present, step = set(sites), self.context.step(number)
        before, after = self._server_states(state), list[ServerState]()
        for part in limits.chunks(
            len(before), self._initial.nbytes * max(1, len(present)) * training.algorithm_entry.jobs
        ):
            after += self._train(before, part, present, step, seen)
        trained = pack(after, self._like)
        updates = LocalModels(
            number,
            state["models"][0],
            seen.local,
            self._weights,
            self._plan.owners,
            self.context.normalisation(step),
        )
        state, measured = self._observer.measure(
            state, self.model_stack(trained), updates, seen.losses, past, number == self.rounds
        )
        return state | trained, Round(
            number=number,
            attended=tuple(seen.local),
            unchanged=updates.unchanged,
            models_trained=dict(seen.counts),
            **measured,
        )

    def alone(self, state: State) -> Alone:
        federation, training, own = self._federation, self._training, {}
        plan, rewarded = self._plan.without(federation.lost), REWARDED in state
        # Only under plain averaging is a coalition of one the same as training alone.
        if training.participation == 1 and Need.FEDAVG not in training.algorithm_entry.rules_out:
            own = {
                sites[0]: state["models"][row]
                for row, sites in enumerate(self._members)
                if len(sites) == 1
            }
        wanted = [
            site
            for site in self._sites
            if (rewarded or plan.scorer_of(site) in plan.scorers) and site not in federation.lost
        ]
        own |= train_alone(self.context, self._initial, [s for s in wanted if s not in own])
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
        return self.model_stack(state) if "retraining" in self._plan.designs else None

    def _server_states(self, state: State) -> list[ServerState]:
        return unpack(state, self._like, self._masks.sum(axis=1))

    def _own_models(self, state: State) -> dict[str, np.ndarray]:
        own = (
            state[REWARDED]
            if REWARDED in state
            else self._strategy.personal(self._server_states(state)[0])
        )
        return {} if own is None else dict(zip(self._sites, own, strict=True))

    def model_stack(self, state: State) -> ModelStack:
        """The models of every trained coalition."""
        if not self._training.algorithm_entry.personal:
            return ModelStack(state["models"])
        own = (np.asarray(self._strategy.personal(server)) for server in self._server_states(state))
        return ModelStack(
            state["models"],
            [
                dict(zip(sites, models, strict=True))
                for sites, models in zip(self._members, own, strict=True)
            ],
        )

    def _train(
        self, before: list[ServerState], part: slice, present: set[str], step: Step, seen: _Seen
    ) -> list[ServerState]:
        jobs: dict[str, list[Job]] = defaultdict(list)
        # For each coalition: its attending members, and where their jobs stand in each site's stack.
        placements: list[dict[str, tuple[int, slice]]] = []
        for server, sites in zip(before[part], self._members[part], strict=True):
            places = np.array([place for place, site in enumerate(sites) if site in present], int)
            placements.append({})
            for place, own in zip(
                places, self._strategy.jobs(server, places) if len(places) else (), strict=True
            ):
                stack = jobs[sites[place]]
                placements[-1][sites[place]] = place, slice(len(stack), len(stack) + len(own))
                stack += own
        replies = train_jobs(
            self._federation,
            self._plan,
            dict(sorted(jobs.items())),
            step,
            "",
            self._strategy.needs_start_losses,
        )
        seen.counts.update({site: len(own) for site, own in sorted(jobs.items())})
        for site in placements[0] if part.start == 0 else ():
            shared, start, model = before[0]["models"], jobs[site][0].start, replies[site].models[0]
            seen.local[site] = (
                model.copy() if np.array_equal(start, shared) else shared + (model - start)
            )
            seen.losses[site] = float(replies[site].losses[0])
        after, normalisation = [], self.context.normalisation(step)
        for server, sites, placed in zip(
            before[part], self._members[part], placements, strict=True
        ):
            if not placed:
                after.append(server)
                continue
            losses = [
                (replies[site].start_losses, rows.start) for site, (_, rows) in placed.items()
            ]
            factors = coefficients({site: self._weights[site] for site in placed}, normalisation)
            done = ClientUpdates(
                number=step.round,
                rate=step.learning_rate,
                places=np.array([place for place, _ in placed.values()]),
                starts=np.array(
                    [[job.start for job in jobs[s][rows]] for s, (_, rows) in placed.items()]
                ),
                models=np.array([replies[site].models[rows] for site, (_, rows) in placed.items()]),
                start_losses=np.array([found[row] for found, row in losses if found is not None]),
                steps=np.array([step.steps(self._plan.sites[site].rows_train) for site in placed]),
                member_weights=np.array([self._weights[site] for site in sites]),
                normalised=None if normalisation is None else np.array(list(factors.values())),
            )
            after.append(server | self._strategy.aggregate(server, done))
        return after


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
