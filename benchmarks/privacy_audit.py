"""A canary audit: how well can an attacker who knows every other row tell whether one is in the file?

A one-round private study is run, and its requests to one site are replayed to that site with and
without the canary. The attacker's errors, at their Clopper-Pearson upper limits, bound the Gaussian
trade-off curve and so epsilon from below (as in Nasr et al. 2023), with 95% confidence.
"""

import math
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import polars as pl
from networks import run_network
from scipy.optimize import brentq
from scipy.special import betaincinv, ndtr, ndtri

from fedmerit.federation.engines.local import Simulation, SourceReader
from fedmerit.federation.queries.learning import Train
from fedmerit.federation.queries.reading import Describe, Prepare
from fedmerit.federation.release import Release
from fedmerit.federation.site import private
from fedmerit.models.glm.bounded_sums import NoisedNewtonSums
from fedmerit.models.registry import build_model

EPSILON, DELTA = 3, 1e-5
ONE_STEP = {"model": "linear", "epochs": 1, "batch_size": 10_000}
# The options, the canary's input and its number of rows. A far input fills the clipped gradient,
# and a glm's sums move most where a row just keeps its full weight.
CASES = {
    "DP-SGD, one row": (ONE_STEP, 1000, 1),
    "DP-SGD, a person with 20 rows": (ONE_STEP | {"person": "id"}, 1000, 20),
    "glm, one row": ({"model": "glm"}, 1.37, 1),
    "glm, a person with 20 rows": ({"model": "glm", "person": "id"}, 1.37, 20),
}


def rows(seed, count=90):
    random = np.random.default_rng(seed)
    x = random.normal(size=count)
    return pl.DataFrame(
        {"id": range(count), "x": (x - x.mean()) / x.std(), "y": [0, 1] * (count // 2)}
    )


def requests_of(options):
    asked, answer = [], Release.answer

    def watched(site, request):
        asked.extend([request] * (site.data.name == "a"))
        return answer(site, request)

    sites = {"a": rows(0), "b": rows(1, 600)}
    study = {"label": "y", "keep": "x", "rounds": 1, "measure": "none", "validation": rows(2)}
    with patch.object(Release, "answer", watched):
        run_network(sites, **study, **options, epsilon=EPSILON, delta=DELTA)
    (step,) = (r for r in asked if isinstance(r, Train | NoisedNewtonSums))
    return [r for r in asked if isinstance(r, Describe | Prepare)], step


def releases(table, setup, step):
    """A function that gives one more reply of a site with this table."""
    simulation = Simulation(lambda spec, schema: build_model(spec, schema, None))
    site = simulation.site("a", SourceReader(table, None), ThreadPoolExecutor(1))
    for request in setup:
        site.answer(request)
    return lambda: getattr(
        site.answer(step), "models" if isinstance(step, Train) else "sums"
    ).ravel()


def lower_bound(errors, trials):
    """From the false alarms and the misses, each in so many trials."""
    mu = -sum(ndtri(betaincinv(count + 1, trials - count, 0.975)) for count in errors)

    def excess(epsilon):
        above, below = (ndtr(-epsilon / mu + side * mu / 2) for side in (1, -1))
        return above - math.exp(epsilon) * below - DELTA

    return brentq(excess, 0, 200) if mu > 0 and excess(0) > 0 else 0


def audit(case, trials, scales=(1, 0.5)):
    """The bound with the site's noise times each of `scales`."""
    options, far, copies = CASES[case]
    setup, step = requests_of(options)
    worlds, gaussian = [], private.gaussian
    for label in (None, 0, 1):
        canary = pl.DataFrame({"id": 999, "x": [float(far)] * copies, "y": label or 0})
        worlds.append(
            releases(
                pl.concat(
                    [rows(0), canary[: copies * (label is not None)]], how="vertical_relaxed"
                ),
                setup,
                step,
            )
        )
    with patch.object(private, "gaussian", np.zeros):
        without, *shifted = (world() for world in worlds)
    # The attacker gives the canary the label that moves the reply further.
    worse = int(np.argmax([np.linalg.norm(own - without) for own in shifted]))
    direction, middle = shifted[worse] - without, (shifted[worse] + without) / 2
    bounds = []
    for scale in scales:
        with patch.object(private, "gaussian", lambda count, scale=scale: scale * gaussian(count)):
            alarms, found = (
                sum((world() - middle) @ direction > 0 for _ in range(trials))
                for world in (worlds[0], worlds[1 + worse])
            )
        bounds.append(lower_bound((alarms, trials - found), trials))
    return bounds


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    trials = int(sys.argv[1]) if sys.argv[1:] else 5000
    print(f"Claimed epsilon: {EPSILON}. Lower bounds from {trials:,} trials of each file:")
    for case in CASES:
        built, halved = audit(case, trials)
        print(f"{case}: {built:.2f} as built, {halved:.2f} with half the noise", flush=True)
        assert built < EPSILON < halved
