"""Boosted trees behind real sites' gates."""

import numpy as np
import pytest
import safetensors.numpy
from helpers import run_network, sites

import fedmerit
from fedmerit.deploy import messages as wire
from fedmerit.deploy.site.policy import TEMPLATE
from fedmerit.federation.messages import Failure
from fedmerit.federation.queries.masking import Sum
from fedmerit.models.trees.queries import Histograms

OPTIONS = {"label": "outcome", "model": "trees", "set": "trees=12", "rounds": 3, "measure": "none"}


def histograms_of(request):
    asked = request.addend.statistic if isinstance(request, Sum) and request.addend else request
    return asked if isinstance(asked, Histograms) else None


@pytest.mark.slow
def test_a_policy_without_their_line_gives_histograms_only_inside_secure_sums(link):
    link.set_policy("b", TEMPLATE.replace('"histogram", ', ""))
    with pytest.raises(fedmerit.InputError, match="'b' does not allow histogram requests without"):
        link.run(**OPTIONS, out=link.folder / "refused")
    assert not (link.folder / "refused").exists()
    masked = link.run(**OPTIONS, secure_aggregation=True)
    assert masked["importance"] == run_network(link.files, **OPTIONS)["importance"]


def test_leaves_hold_the_largest_min_count_of_any_site(link):
    link.set_policy("b", TEMPLATE.replace("min_count = 5", "min_count = 30"))
    assert link.run(**OPTIONS, out=link.folder / "run")["trees"]["min_leaf"] == 30
    rows = safetensors.numpy.load_file(link.folder / "run" / "model.safetensors")["rows"]
    assert 30 <= rows[rows > 0].min() < 40


@pytest.mark.parametrize("masks", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sites_that_restart_within_a_tree_rebuild_their_margins(masks, link):
    options = OPTIONS | {"secure_aggregation": masks, "measure": "none" if masks else "shapley"}
    seen = []

    def meddle(site, request, reply):
        if site == "b" and (asked := histograms_of(request)):
            seen.append(asked.is_whole and asked.trees.shape[1] > 1)
            if len(seen) in (18, 19):
                return "silent"
        return reply

    link.meddle = meddle
    remote, local = link.run(**options), run_network(link.files, skip_pooled=True, **options)
    for key in ("model", "sites", "trees", "importance", "contributions"):
        assert remote.get(key) == local.get(key)
    assert masks or sum(seen) == 1


@pytest.mark.slow
@pytest.mark.parametrize("masks", [False, True])
def test_trees_go_on_without_a_site_that_leaves_within_a_tree(masks, link):
    link.save(sites((200, 150, 100, 300)))
    seen = set()

    def meddle(site, request, reply):
        # The sites' own models are asked for in the same exchanges.
        seen.update([link.exchanges] * (site == "d" and bool(histograms_of(request))))
        return "silent" if site == "d" and len(seen) >= 18 else reply

    link.meddle, out = meddle, link.folder / "run"
    options = {"secure_aggregation": masks, "absent": "continue", "timeout": 2, "out": out}
    found = link.run(**OPTIONS, **options)["trees"]
    rows = safetensors.numpy.load_file(out / "model.safetensors")["rows"]
    assert found["rows_fitted"] + found["rows_stopping"] == 315
    assert rows[0].sum() > 1.3 * rows[-1].sum()
    assert rows[-1].sum() == pytest.approx(found["rows_fitted"], rel=0.2)
    assert rows[rows != 0].min() >= 10


def test_a_site_refuses_histograms_that_do_not_fit_its_model(link):
    refusals = []

    def meddle(site, request, reply):
        if isinstance(request, Histograms) and request.level == 1 and not refusals:
            for change in (
                {"wanted": request.wanted - 5},
                {"wanted": request.wanted + 5},
                {"level": 9},
                {"growing": request.growing[..., 1:]},
                {"trees": np.zeros((1, 1, 1, 3))},
                {"cuts": request.cuts[1:]},
                {"shape": (5,)},
            ):
                answer = link.gates[site].answer(wire.encode(request.model_copy(update=change)))
                refusals.append(wire.decode(answer, Failure).message)
        return reply

    link.meddle = meddle
    link.run(**OPTIONS)
    assert len(refusals) == 7 and all("do not fit its model" in text for text in refusals)


def test_the_sites_own_models_grow_in_the_exchanges_of_the_shared_one(link):
    exchanges = set()

    def meddle(site, request, reply):
        exchanges.update([link.exchanges] * isinstance(request, Histograms))
        return reply

    link.meddle = meddle
    assert link.run(**OPTIONS)["sites"] == run_network(link.files, **OPTIONS)["sites"]
    assert len(exchanges) <= 12 * 4 + 1
