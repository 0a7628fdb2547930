"""VFB2's SVRG and SAGA forms (Zhang, Gu et al. 2021).

In a linear model a row's gradient is its inputs times one derivative. The label holder stores each
row's last derivative and sends the change, and each party keeps the mean gradient of the stored ones.
"""

import numpy as np

from fedmerit.holdings.party.party import PartyContext
from fedmerit.models.split_network import Weights


def changes(context: PartyContext, rows: np.ndarray, derivatives: np.ndarray) -> np.ndarray:
    """The label holder's part. `derivatives` are `[coalitions, rows, outputs]`, of a batch's mean loss."""
    coalitions, _, outputs = derivatives.shape
    shape = coalitions, len(context.party.rows["training"]), outputs
    stored = context.state.setdefault("stored derivatives", np.zeros(shape))
    found = derivatives - stored[:, rows] / len(rows)
    if context.request.variance_reduction != "svrg":
        stored[:, rows] = derivatives * len(rows)
    return found


def apply(context: PartyContext, rows: np.ndarray, gradients: Weights) -> None:
    """One step on a batch's gradients or, with variance reduction, on their changes."""
    form, state = context.request.variance_reduction, context.state
    if form is None:
        context.apply_gradients(gradients)
        return
    means = {name: state.get(f"mean.{name}", 0 * own) for name, own in gradients.items()}
    if form != "snapshot":
        context.apply_gradients({name: own + means[name] for name, own in gradients.items()})
    if form != "svrg":
        share = len(rows) / len(context.party.rows["training"])
        state.update({f"mean.{n}": means[n] + share * own for n, own in gradients.items()})
