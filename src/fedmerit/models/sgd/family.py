"""What all families that sites train by local gradient steps have in common."""

import math

from fedmerit.core.errors import Notice
from fedmerit.core.options import Need
from fedmerit.core.registry import load
from fedmerit.federation.model import SgdModel, layer_numbers
from fedmerit.models.family import Family, Setup
from fedmerit.models.sgd.rounds import SecureRounds, StarRounds
from fedmerit.models.training.algorithms import PEER_ROUNDS
from fedmerit.models.training.records import Plan
from fedmerit.models.training.settings import TrainingSettings, default_epochs
from fedmerit.models.training.trainer import Trainer, TrainingContext


class SgdFamily(Family):
    """A subclass only builds its `SgdModel`. It then has every --algorithm, measure and protection."""

    def plan(self, setup: Setup, plan: Plan) -> Plan:
        training = setup.options.topic(TrainingSettings)
        sizes = [rows.rows_train for rows in plan.sites.values()]
        epochs = training.epochs or default_epochs(sizes, training.batch_size)
        notices = *self._nothing_shared(setup), *plan.notices
        return plan.model_copy(update={"epochs": epochs, "notices": notices})

    def cost(self, setup: Setup, plan: Plan) -> float:
        training = setup.options.topic(TrainingSettings)
        sizes, batch = [rows.rows_train for rows in plan.sites.values()], training.batch_size
        steps = training.rounds * (plan.epochs or 1) * sum(math.ceil(n / batch) for n in sizes)
        times = training.repeats * training.participation * training.algorithm_entry.jobs
        return steps * times * setup.model.step_cost(min(batch, max(sizes)))

    def trainer(self, context: TrainingContext, model: SgdModel) -> Trainer:
        if context.federation.totals:
            return SecureRounds(context, context.federation.totals, model)
        return (StarRounds if context.plan.graph is None else load(PEER_ROUNDS))(context, model)

    def _nothing_shared(self, setup: Setup) -> list[Notice]:
        if (personal := setup.options.method_settings.get("layers")) is None:
            return []
        if not (layer_numbers(setup.model) >= personal).any():
            detail = "every layer of this model stays personal, so each site trains alone"
        elif personal and Need.LINEAR_MODEL not in self.rules_out:
            detail = "a linear model shares only its categories' weights, so each site fits the rest alone"
        else:
            return []
        detail = f"Under fedper {detail}. Use a model with hidden layers, or --algorithm ditto."
        return [Notice(kind="nothing-shared", detail=detail)]
