"""The survival kernels against their definitions, written out pair by pair and event by event."""

import numpy as np
import pytest
from lifelines.utils import concordance_index
from scipy.special import logsumexp, softmax

from fedmerit.data.schema import FollowUp
from fedmerit.data.scoring.ranking import concordance, concordance_influences, has_pairs
from fedmerit.data.scoring.risk_sets import PartialLikelihood, RiskSets
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.models.cox.model import curve_sums


def sample(seed, rows=60):
    random = np.random.default_rng(seed)
    times = random.integers(0, [4, 20, 10**6][seed % 3], rows).astype(float)
    return random.normal(size=(rows, 3)), times, random.random(rows) < 0.7


def weighted_concordance(scores, times, events, weights):
    later = (times > times[:, None]) | ((times == times[:, None]) & ~events)
    pairs = np.outer(weights * events, weights) * later
    return (pairs * (1 + np.sign(scores[:, None] - scores)) / 2).sum() / pairs.sum()


@pytest.mark.parametrize("seed", range(6))
def test_concordance_and_its_influences_follow_the_definition(seed):
    inputs, times, events = sample(seed)
    scores = np.array([inputs[:, 0], inputs[:, 1].round(), 0 * times])
    found = concordance(scores, times, events)
    assert found == pytest.approx([concordance_index(times, -s, events) for s in scores])
    for own, influences in zip(scores, concordance_influences(scores, times, events), strict=True):
        ends = [
            [weighted_concordance(own, times, events, 1 + step) for step in side * np.eye(60)]
            for side in (1e-5, -1e-5)
        ]
        assert influences == pytest.approx(np.subtract(*ends) / 2e-5, abs=1e-8)


def test_only_an_event_that_someone_outlasts_makes_a_pair():
    times = np.array([1.0, 2, 2])
    assert has_pairs(times, np.array([False, True, False]))
    assert not has_pairs(times, np.array([False, True, True]))
    assert not has_pairs(times, np.zeros(3, bool))


@pytest.mark.parametrize("size", [1, 400], ids=["ordinary", "overflowing"])
@pytest.mark.parametrize("seed", range(3))
def test_the_partial_likelihood_follows_efrons_formula(seed, size):
    inputs, times, events = sample(seed)
    predictor = size * inputs @ [1, -0.5, 0.2]
    loss, information, residuals = -predictor[events].sum(), np.zeros((3, 3)), np.zeros((60, 3))
    for time in np.unique(times[events]):
        tied = events & (times == time)
        for k in range(tied.sum()):
            logs = np.where(times >= time, predictor + np.log(1 - tied * k / tied.sum()), -np.inf)
            centred = inputs - softmax(logs) @ inputs
            loss += logsumexp(logs)
            information += centred.T * softmax(logs) @ centred
            residuals += (tied / tied.sum() - softmax(logs))[:, None] * centred
    sets = RiskSets(times, events)
    found, ordered = PartialLikelihood(sets, predictor[sets.order]), inputs[sets.order]
    assert found.losses.sum() == pytest.approx(loss)
    assert found.gradient(ordered) == pytest.approx(-residuals.sum(axis=0), abs=1e-8)
    assert found.information(ordered, found.means(ordered)) == pytest.approx(information, abs=1e-8)
    assert found.score_residuals(ordered) == pytest.approx(residuals[sets.order], abs=1e-8)


@pytest.mark.parametrize("metric", ["concordance", "loss"])
def test_influences_give_the_spread_of_a_gain_over_samples(metric):
    random, task, gains, errors = np.random.default_rng(0), TASKS["survival"], [], []
    for _ in range(300):
        scores = random.normal(size=200)
        death, last = random.exponential(np.exp(-scores)), random.exponential(2, 200)
        targets = np.column_stack([death < last, np.minimum(death, last)])
        outputs = np.array([scores, 0 * scores])[..., None]
        gains.append(np.diff(task.score(metric, outputs, targets)))
        errors.append(np.linalg.norm(np.diff(task.influences(metric, outputs, targets), axis=0)))
    assert np.mean(errors) == pytest.approx(np.std(gains), rel=0.15)


@pytest.mark.parametrize("horizon", [None, 3.0])
@pytest.mark.parametrize("least", [1, 5, 11])
def test_no_cell_of_a_curve_is_small_and_moving_an_event_within_one_changes_nothing(least, horizon):
    grid, random = np.arange(1.0, 9), np.random.default_rng(0)
    follow_up = FollowUp(key="t", name="t", grid=tuple(grid), strata=(), horizon=horizon)
    for rows in range(2, 120, 3):
        times, events = random.exponential(3, rows), random.random(rows) < 0.6
        found = curves_of(times, events, follow_up, least)
        ends = grid[found.closes > 0]
        counts = np.histogram(times[events], [0, *ends, np.inf])[0][:-1]
        assert counts.tolist() == found.events[found.closes > 0].tolist()
        assert ((counts == 0) | (counts >= least)).all() and not (found.at_risk % least).any()
        assert all((times >= end).sum() >= least for end in ends)
        moved = np.floor(times) + (times % 1) ** 3
        again = curves_of(moved, events, follow_up, least)
        assert np.array_equal(again.packed(), found.packed())


def curves_of(times, events, follow_up, least):
    sets = RiskSets(times, events)
    return curve_sums(sets, PartialLikelihood(sets, np.zeros(len(times))), follow_up, least)
