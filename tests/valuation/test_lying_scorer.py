import pytest
from helpers import already_read, run_network, sites

import fedmerit
from fedmerit import demo

MEASURE, LIE = "aumann-shapley", {"b": "lying-scorer"}
SITES = already_read(sites((400, 400, 400)))


def run(**options):
    quick = {"label": "outcome", "rounds": 3, "skip_pooled": True}
    return run_network(SITES, **quick | options)


def share(results, measure):
    return results["contributions"][measure]["b"]["share"]


@pytest.mark.parametrize("options", [{}, {"utility": "loss"}, {"model": "glm", "rounds": 50}])
def test_false_scores_raise_a_shapley_share_and_leave_the_default_as_it_was(options):
    honest, lying = run(**options), run(**options, plant=LIE)
    assert share(lying, "shapley") > share(honest, "shapley") + 0.1
    assert lying["measure"] == MEASURE
    assert lying["contributions"][MEASURE] == honest["contributions"][MEASURE]


def test_under_masks_it_moves_the_unchecked_measures_and_the_default_catches_it():
    options = {
        "secure_aggregation": True,
        "measure": [MEASURE, "everybody-else", "fair-private"],
    }
    honest, lying = run(**options), run(**options, plant=LIE)
    for measure in options["measure"][1:]:
        assert share(honest, measure) < 0.5 < 0.8 < share(lying, measure)
    assert lying["model"] == honest["model"]
    assert (honest["valuation"]["adds_up"], lying["valuation"]["adds_up"]) == (True, False)
    assert "reports-disagree" in {notice["kind"] for notice in lying["warnings"]}
    assert any("copies" in line for line in honest["protection"]["not_covered"])


def test_it_is_refused_among_peers():
    with pytest.raises(fedmerit.InputError, match="lying-scorer"):
        run(topology="complete", plant=LIE)


@pytest.mark.slow
def test_the_demo_pays_its_small_site_by_size_and_its_corrupt_site_next_to_nothing():
    results = run_network(demo.site_tables(), **demo.OPTIONS, rounds=1, skip_pooled=True)
    paid = {site: float(amount) / 10_000 for site, amount in results["payouts"].items()}
    assert paid == pytest.approx({"North": 0.6, "East": 0, "South": 0.32, "West": 0.08}, abs=0.03)
    assert min(own["share"] for own in results["contributions"]["shapley"].values()) > 0.15
    assert {flag["site"] for flag in results["flags"]} == {"East"}
