"""A package that adds a model family, an analysis, a measure and a payout rule to fedmerit.

pip install ./examples/plugin
fedmerit run a.csv b.csv --label y --model centroids --measure root-rows \\
    --reward equal --pool 900 --out run
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar, Literal

import numpy as np

from fedmerit import extending as fm
from fedmerit.extending import Need


@fm.registered
class ClassSums(fm.Statistic):
    """`[2, 1 + numbers]`: each class's rows, and its sum of each standardised number."""

    name = "class-sums"
    permission = "train"
    only_in = ("centroids",)
    is_total = True
    leaves = "For each class, the number of training rows and the sum of each number."
    behind = "The sums are over this site's rows, after those of too few people are merged."

    def sums(self, site):
        rows = site.learner.own_rows("training")
        values = np.column_stack([np.ones(len(rows)), rows.numbers])
        return np.array([values[rows.targets == label].sum(axis=0) for label in (0, 1)])

    def people(self, reply, site):
        return reply.sums[:, 0]


class Centroids(fm.Model):
    """The log odds of two classes whose standardised numbers are normal, with unit variance."""

    dtype = np.float64

    def __init__(self, schema):
        self.size = 1 + schema.numeric_inputs

    def initial(self):
        return np.zeros(self.size)

    def predictor(self, rows):
        return lambda models: (models[:, :1] + models[:, 1:] @ rows.numbers.T)[..., None]

    def tensors(self, vector):
        return {"weights": vector}

    def vector(self, tensors):
        return tensors["weights"]

    def step_cost(self, rows):
        return 1


@dataclass
class OneRound(fm.Trainer):
    context: fm.TrainingContext
    model: Centroids

    def __post_init__(self):
        self.observer = self.context.observer(self.context, [self.model.size])

    def start(self):
        state, metrics = self.observer.start(self.model.initial())
        return state, fm.Round(number=0, model=metrics)

    def train_round(self, state, past, sites):
        sums = self.context.federation.total(ClassSums(shape=(2, self.model.size)))
        no, yes = sums[:, 1:] / sums[:, :1]
        intercept = math.log(sums[1, 0] / sums[0, 0]) - (yes @ yes - no @ no) / 2
        models = np.append(intercept, yes - no)[None]
        unseen = fm.LocalModels(1, models[0], {}, self.context.weights)
        state, fields = self.observer.measure(state, fm.ModelStack(models), unseen, {}, past, True)
        return state | {"models": models}, fm.Round(number=1, attended=tuple(sites), **fields)

    def is_done(self, state, past):
        return len(past) > 1

    def tensors(self, state):
        return self.model.tensors(state["models"][0])


class CentroidFamily(fm.Family):
    traits, queries = ("centroids",), (__name__,)
    method = "be fitted from the classes' sums"

    def build(self, spec, schema, factory):
        return Centroids(schema)

    def cost(self, setup, plan):
        return len(plan.sites)

    def trainer(self, context, model):
        return OneRound(context, model)


CENTROIDS = CentroidFamily(
    "Nearest centroid",
    "Compares a row's numbers with the mean of each class.",
    "An example",
    defaults={"rounds": 1},
    needs=fm.needing(
        Need.HORIZONTAL, Need.SERVER, Need.EXACT_STATISTICS, Need.HELD_OUT_ROWS, Need.TWO_CLASSES
    ),
    rules_out=dict.fromkeys(
        (Need.LOCAL_SGD, Need.SITE_UPDATES, Need.AVERAGED_UPDATES, Need.COALITION_MODELS),
        "is fitted once, from one total",
    ),
)


class Weights(fm.Record):
    kind: Literal["example-weights"] = "example-weights"
    count: int


class WeightCount(fm.Analysis):
    records = (Weights,)
    sections: ClassVar = {35: "fedmerit_example/weights.html"}

    def after_training(self, run):
        if not fm.first_of(run.loop.records, Weights):
            run.loop.commit(Weights(count=sum(map(np.count_nonzero, run.tensors.values()))))

    def add_results(self, results, plan, records):
        if found := fm.first_of(records, Weights):
            results["weights"] = found.count


WEIGHTS = WeightCount()


def root_rows(view):
    return {site: math.sqrt(rows.rows_train) for site, rows in view.plan.sites.items()}


ROOT_ROWS = fm.Measure(
    "Root of the rows",
    "The square root of the site's training rows.",
    "An example",
    reduction="last",
    code=root_rows,
    taken="at-start",
    caveat="ignores whether a site's data helps, and rewards a site for entering as several",
)


def equal(claims, pool, settings):
    return fm.Award([fm.share_out(pool, dict.fromkeys(claims.totals, Fraction(1)))])


EQUAL = fm.PayoutRule("Equal shares", "Every site gets the same.", "An example", code=equal)
