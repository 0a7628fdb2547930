"""The values under --epsilon, from one noised reply of each site.

Along the path, a site's value comes to about the fall in its own rows' loss. So here that fall is
measured under the trained model, as a squared error, to which one person can add only so much.
"""

import math
from typing import ClassVar

import numpy as np
from scipy.special import expit, softmax

from fedmerit.analysis import Session
from fedmerit.data.copies.exact import NOTABLE_COPIES, content_hashes
from fedmerit.data.encoding import Rows, join_rows
from fedmerit.data.schema import Target
from fedmerit.federation.messages import Sums
from fedmerit.federation.query import NoisedStatistic, registered
from fedmerit.federation.site.site_data import SiteData
from fedmerit.models.stored import model_vector
from fedmerit.models.training.records import first_of
from fedmerit.valuation.aumann_shapley.records import RowValues, ValuedSite
from fedmerit.valuation.aumann_shapley.worth import at_share

# The furthest that one person moves the sums. It is large, so that they can be rounded.
_SENSITIVITY = 1e4
# How that length, squared, is divided: among the distinct rows, the products, the squares of the
# predictions and of the labels, and the sums of each.
_PARTS = np.array([0.05, 0.55, 0.15, 0.03, 0.11, 0.11])
# In the label's standard deviations, where predictions and labels are cut off.
_REACHES = 1.0, 2.0
# Copies are looked for where a typical site's rows nearly all differ.
_NEARLY_ALL, _CLEAR = 0.9, 4


def _scales(width: int) -> np.ndarray:
    return _SENSITIVITY * np.sqrt(np.repeat(_PARTS, [1, 1, 1, 1, width, width]))


def _bounded(outputs: np.ndarray, rows: Rows, target: Target) -> list[np.ndarray]:
    """Predictions and labels about their pooled mean, none longer than one."""
    labels, mean, spread = rows.targets[:, None].astype(float), np.zeros(1), 1.0
    if target.classes:
        rates = np.array([own.rows for own in target.classes]) / sum(
            own.rows for own in target.classes
        )
        mean = rates[-target.outputs :]
        spread = max(1e-9, math.sqrt(mean @ (1 - mean)))
        outputs = expit(outputs) if target.outputs == 1 else softmax(outputs, axis=1)
        labels = labels == np.arange(len(rates))[-target.outputs :]
    scaled = (
        (own - mean) / (spread * reach)
        for own, reach in zip((outputs, labels), _REACHES, strict=True)
    )
    return [own / np.linalg.norm(own, axis=1, keepdims=True).clip(1) for own in scaled]


@registered
class NoisedFitSums(NoisedStatistic):
    """The sums that `_PARTS` lists, over all the site's rows. A person's rows share one row's weight."""

    name = "noised-fit-sums"
    permission = "appraise"
    only_in = ("epsilon",)
    hides_own_part: ClassVar[bool] = True
    part = 0.07
    leaves = "To value this site, its number of distinct rows, and how its labels go with the predictions."
    model: np.ndarray

    def sums(self, site: SiteData) -> np.ndarray:
        learner, target = site.learner, site.learner.schema.target
        learner.require_stack(self.model[None])
        if self.shape != _scales(target.outputs).shape:
            raise learner.mismatch()
        rows = join_rows([learner.rows("training"), learner.rows("validation")])
        if not len(rows):
            return np.zeros(self.shape)
        units = content_hashes(rows) if rows.persons is None else rows.persons
        _, which, counts = np.unique(units, return_inverse=True, return_counts=True)
        weights = np.ones(len(rows)) if rows.persons is None else 1 / counts[which]
        with np.errstate(all="ignore"):
            outputs = np.nan_to_num(learner.model.predictor(rows)(self.model[None])[0]).clip(
                -1e6, 1e6
            )
        said, seen = _bounded(outputs.astype(float), rows, target)
        products = [
            (one * other).sum(axis=1) for one, other in ((said, seen), (said, said), (seen, seen))
        ]
        sums = weights @ np.column_stack([*products, said, seen])
        return np.append(len(counts), sums) * _scales(target.outputs)

    @property
    def sensitivity(self) -> float:
        return _SENSITIVITY


def value_with_noise(run: Session) -> None:
    """If the plan asks for it, and the ledger does not have it yet."""
    if run.plan.basis and run.federation.budget and not first_of(run.loop.records, RowValues):
        run.loop.commit(run.loop.attempt(lambda: _valued(run)))


def _valued(run: Session) -> RowValues:
    federation, width = run.federation, run.stored.table.target.outputs
    assert federation.budget
    scales = _scales(width)
    query = NoisedFitSums(shape=scales.shape, model=model_vector(run.model, run.tensors))
    replies = federation.ask(dict.fromkeys(run.plan.sites, query), Sums)
    noise = federation.budget.multiplier(query) * _SENSITIVITY / scales
    sums = np.array([own.sums for own in replies.values()]) / scales
    rows = np.array([sum(dict(run.plan.sites[site]).values()) for site in replies], float)
    said, seen = (own / rows[:, None] for own in np.hsplit(sums[:, 4:], 2))
    # About each site's own means, so that a base rate is neither paid nor punished.
    pairs = (said, seen), (said, said), (seen, seen)
    joint, of_said, of_seen = (
        sums[:, 1 + i] / rows - (a * b).sum(axis=1) for i, (a, b) in enumerate(pairs)
    )
    together, spread, whole = (
        max(1e-9, rows @ own / rows.sum()) for own in (joint, of_said, of_seen)
    )
    slope = together / spread
    gains = 2 * slope * joint - slope**2 * of_said
    counted = _without_copies(sums[:, 0], rows, noise[0])
    of_rows = spread * whole / counted
    of_noise = (
        noise[1] ** 2 + (np.square(said) + np.square(seen)).sum(axis=1) * noise[4] ** 2
    ) / rows**2
    errors = 2 * slope * np.sqrt(of_rows + of_noise + (slope * noise[2] / rows / 2) ** 2)
    slopes = np.array([joint, errors / (2 * slope)]) / (slope * of_said.clip(1e-9))
    is_seen, scale = of_said > _CLEAR * noise[2] / rows, counted / counted.sum() / whole
    sites = {
        site: ValuedSite(
            units=counted[i],
            copies=rows[i] - counted[i],
            weight=1,
            value=gains[i] * scale[i],
            errors=(errors[i] * scale[i],),
            slope=tuple(slopes[:, i].round(4)) if is_seen[i] else None,
        )
        for i, site in enumerate(replies)
    }
    lost = tuple(sorted(federation.lost))
    return RowValues(
        number=0, lost=lost, sites=sites, overlaps=(), folds=0, penalty=0, is_noised=True
    )


def _without_copies(distinct: np.ndarray, rows: np.ndarray, noise: float) -> np.ndarray:
    shares = distinct / rows
    if (usual := min(1, shares[at_share(shares, np.ones(len(rows)), 0.6)])) < _NEARLY_ALL:
        return rows
    is_copied = usual * rows - distinct > np.maximum(_CLEAR * 2 * noise, NOTABLE_COPIES * rows)
    return np.where(is_copied, (distinct / usual).round().clip(1), rows)
