"""However sites drop out, a minority of them and the analyst never see one other site's part."""

import pytest
from helpers import sites

import fedmerit
from fedmerit.deploy import messages as wire
from fedmerit.federation import masks
from fedmerit.federation.queries.masking import Sum

SECURE = {"label": "outcome", "rounds": 3, "measure": "none", "secure_aggregation": True}
SECURE |= {"model": "linear", "absent": "continue", "timeout": 0.3}


def test_the_smallest_sum_holds_two_sites_outside_any_minority():
    for count in range(masks.FEWEST_SITES, masks.MOST_SITES + 1):
        minority = max(c for c in range(count) if 2 * c < count)
        assert minority + 2 == masks.threshold(count) <= count


@pytest.mark.slow
@pytest.mark.parametrize(
    "leaving", [{"a": 1, "b": 1}, {"a": 1, "b": 2}], ids=["together", "in-turn"]
)
def test_five_sites_never_unmask_a_sum_of_three(link, leaving):
    link.save(sites((60,) * 5))
    gone, unmasked = set(), []

    def meddle(site, request, reply):
        if isinstance(request, Sum):
            train = request.addend and request.addend.train
            if train and train.step.round == leaving.get(site):
                gone.add(site)
            if request.stage == "unmask":
                unmasked.append(len(request.survivors))
        return "silent" if site in gone else reply

    link.meddle = meddle
    with pytest.raises(fedmerit.RunError, match=r"needs 4 sites.*Nothing was unmasked"):
        link.run(**SECURE)
    assert min(unmasked) >= 4


def test_a_site_counts_the_absent_toward_the_threshold(link):
    link.save(sites((60,) * 5))
    replies = []

    def meddle(site, request, reply):
        if isinstance(request, Sum) and request.stage == "share" and site == "a":
            keys = {name: request.keys[name] for name in "abc"}
            fewer = Sum(stage="share", id="other", keys=keys, absent=2)
            replies.append(link.gates[site].answer(wire.encode(fewer)))
        return reply

    link.meddle = meddle
    link.run(**SECURE | {"rounds": 1})
    assert replies and all(b"a sum of under 4 sites" in reply for reply in replies)
