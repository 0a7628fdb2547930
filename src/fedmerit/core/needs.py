"""What a method or option can need from a study, and what another can rule out."""

from enum import Enum


class Need(Enum):
    """Each value completes "--option needs ...". A refusal names the first that is ruled out."""

    # The kind of study.
    HORIZONTAL = "sites with rows of their own"
    VERTICAL = "parties with columns of their own"
    SHARED_MODEL = "one shared model"
    SERVER = "a server that trains one shared model"
    TIMES = "each row's time to the event"

    # How it trains.
    LOCAL_SGD = "local training by SGD"
    LINEAR_MODEL = "a linear model"
    TREES = "boosted trees"
    CLASS_CHANCES = "a model that gives the chance of each class"
    FEDAVG = "plain FedAvg"
    UNSCALED_UPDATES = "each site's update at its own length"
    EVERY_SITE = "every site in every round"

    # What can be seen.
    SITE_UPDATES = "each site's own update"
    AVERAGED_UPDATES = "a model that is a fixed average of the sites' updates"
    COALITION_MODELS = "a model for each coalition of sites"
    SITE_STATISTICS = "each site's own statistics"
    EXACT_STATISTICS = "exact counts, losses or sums of the training rows"
    CLEAR_OUTPUTS = "the parties' outputs in the clear"
    SECURE_SUMS = "the reports that sites make under secure aggregation"

    # How it is scored.
    HELD_OUT_ROWS = "held-out rows"
    SITE_SCORES = "to be scored on the sites' own rows"
    EXACT_SCORES = "held-out scores without noise"
    SINGLE_SITES = "to value sites one by one"
    PREVIOUS_MODEL = "to start each round from the previous model"
    FURTHER_MODELS = "to train further models"
    UNUSED_ROWS = "rows that the model was not fitted on"
    NEW_SITES = "a model that applies to a new site"
    REPAIRED_MODEL = "to deliver the very model that it repaired"
    OWN_THRESHOLDS = "to set where the model decides"

    # Known only once the files are read and the model is built.
    THREE_SITES = "at least three sites"
    TABLES = "tables"
    CLASSES = "classes to predict"
    ONE_OUTPUT = "a number or two classes to predict"
    TWO_CLASSES = "two classes to predict"
    SMALL_MODEL = "a small model"
    GRADIENT_STEPS = "updates that are gradient steps"


def needing(*needs: Need) -> frozenset[Need]:
    return frozenset(needs)
