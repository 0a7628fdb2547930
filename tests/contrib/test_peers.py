"""Peer-to-peer learning."""

import networkx
import numpy as np
import polars as pl
import pytest
import safetensors.numpy
from helpers import already_read, command, run_network, sites, table, values, write
from sklearn.metrics import roc_curve

import fedmerit
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.models.training.settings import build_graph
from fedmerit.runs.commands.train import run_study
from fedmerit.runs.inputs import gather
from fedmerit.runs.loop import ProgressListener

SITES = already_read(sites())
QUICK = {"label": "outcome", "rounds": 4, "skip_pooled": True}


def run(tables=None, **options):
    return run_network(tables or SITES, **QUICK | options)


def clusters(rows=300):
    opposite = pl.col("outcome").replace({"yes": "no", "no": "yes"})
    return {s: t.with_columns(opposite) if s in "def" else t for s, t in sites((rows,) * 6).items()}


@pytest.mark.slow
@pytest.mark.parametrize("weighting", ["equal", "size"])
def test_a_complete_graph_equals_fedavg(weighting, tmp_path):
    options = {"weighting": weighting, "measure": "shapley-round,loo-round", "dropout": 0.1}
    star = run(out=tmp_path / "star", algorithm="fedavg", **options)
    peers = run(out=tmp_path / "peers", topology="complete", **options)
    shared, own = (
        safetensors.numpy.load_file(r.folder / "model.safetensors") for r in (star, peers)
    )
    for peer in range(3):
        assert all(
            np.array_equal(own[f"peer.{peer}.{name}"], tensor) for name, tensor in shared.items()
        )
    assert peers.peers["value"].to_list() == pytest.approx(star.peers["value"].to_list(), abs=1e-12)
    assert peers.sites.drop("gain_margin").equals(star.sites.drop("gain_margin"))
    assert values(peers, "loo-round") == pytest.approx(values(star, "loo-round"), abs=1e-12)


def test_on_a_ring_values_cover_the_neighbourhood_and_sum_to_its_gain():
    results = run(sites((100,) * 6), topology="ring", utility="loss")
    assert (
        set(results["peers"]["shapley-round"]["a"])
        == set(results["peers"]["loo-round"]["a"])
        == {"f", "a", "b"}
    )
    for peer, seen in results["peers"]["shapley-round"].items():
        curve = results["history"]["sites"][peer]
        assert sum(seen.values()) == pytest.approx(curve[-1] - curve[0])
        assert np.sum(
            list(results["history"]["peers"]["shapley-round"][peer].values()), axis=0
        ) == pytest.approx(np.diff(curve))
        assert results["peers"]["loo-round"][peer][peer] != 0


def test_a_large_neighbourhood_is_sampled():
    results = run(sites((60,) * 9), topology="complete", rounds=2)
    assert results["estimators"]["shapley-round"] == {
        "name": "regression",
        "evaluations": 73,
        "interval_covers": [],
    }
    assert sum(results["peers"]["shapley-round"]["a"].values()) == pytest.approx(
        results["sites"]["a"]["utility"] - 0.5
    )


@pytest.mark.slow
def test_peers_find_their_cluster_and_the_second_phase_beats_one_shared_model(tmp_path):
    tables = already_read(clusters())
    results = run(tables, topology="complete", rounds=10, second_phase=10, out=tmp_path)
    shared = run(tables, rounds=20, measure="none")
    for peer in tables:
        own = set("abc" if peer in "abc" else "def")
        assert set(results["collaborators"][peer]) == own - {peer}
        for seen in (viewers[peer] for viewers in results["peers"].values()):
            assert min(seen[site] for site in own) > max(seen[site] for site in set(tables) - own)
        assert results["sites"][peer]["utility"] > max(0.85, shared["sites"][peer]["utility"])
    assert results["model"]["utility"] > shared["model"]["utility"] + 0.2
    assert results["peers"] == run(tables, topology="complete", rounds=10)["peers"]
    fresh = table(200, 9)
    right = [
        (fedmerit.predict(tmp_path, fresh, site=s)["prediction"] == fresh["outcome"]).mean()
        for s in "ad"
    ]
    assert right[0] > 0.75 > 0.25 > right[1]
    with pytest.raises(fedmerit.InputError, match="Give --site"):
        fedmerit.predict(tmp_path, fresh)


def test_a_peer_without_neighbours_trains_alone_and_links_can_run_one_way():
    results = run(topology={"a": ["b"]})
    assert results["graph"] == {"a": ["b"], "b": [], "c": []}
    gains = (results.sites["utility"] - results.sites["utility_alone"]).to_list()
    assert gains[0] != 0 == gains[1] == gains[2]


@pytest.mark.slow
def test_a_graph_may_come_from_a_file_toml_flags_or_networkx(tmp_path):
    paths, expected = write(tmp_path, sites()), {"a": ["b"], "b": ["a", "c"], "c": ["b"]}
    (tmp_path / "links.csv").write_text("a,b\nb,c\n")
    (tmp_path / "arrows.txt").write_text("from to\na b\n")
    (tmp_path / "study.toml").write_text(
        'files = ["a.csv", "b.csv", "c.csv"]\ntopology = "links.csv"\n'
    )
    assert (
        run(tmp_path / "study.toml")["graph"]
        == run(topology=networkx.path_graph("abc"))["graph"]
        == expected
    )
    assert run(topology=tmp_path / "arrows.txt")["graph"] == {"a": [], "b": ["a"], "c": []}
    flags = ["--label", "outcome", "--rounds", 2, "--neighbours", "a=c", "--second-phase", 1]
    assert "best helped by" in command("run", *paths, *flags, "--out", tmp_path / "run")
    command("predict", tmp_path / "run", paths[0], "--site", "a", "--out", tmp_path / "out.csv")


@pytest.mark.parametrize("seed", range(5))
def test_a_random_graph_is_connected_and_mutual(seed):
    graph = networkx.DiGraph(build_graph("random:0.2", (), [f"s{i:02}" for i in range(15)], seed))
    assert networkx.is_strongly_connected(graph)
    assert networkx.reciprocity(graph) == 1
    assert networkx.density(graph) < 0.4


@pytest.mark.slow
@pytest.mark.parametrize("stop", [0, 2, 4, 5])
def test_peers_resume_in_either_phase(stop, tmp_path):
    class Interrupt(ProgressListener):
        def round_done(self, record):
            if record.number == stop:
                raise KeyboardInterrupt

    options = {
        **QUICK,
        "topology": "ring",
        "model": "mlp",
        "second_phase": 2,
        "advice": "all",
    }
    tables = already_read(clusters(60))
    with pytest.raises(KeyboardInterrupt):
        run_study(gather(tables, {**options, "out": tmp_path}), Interrupt())
    assert dict(run(tables, **options, out=tmp_path, resume=True)) == dict(run(tables, **options))
    assert fedmerit.verify(tmp_path)


def test_the_roc_curve_is_scikit_learns():
    random = np.random.default_rng(0)
    labels = random.integers(2, size=333)
    scores = (random.normal(size=333) + labels).round(1)
    theirs = np.interp(
        np.linspace(0, 1, 21), *roc_curve(labels, scores, drop_intermediate=False)[:2]
    )
    assert TASKS["binary"].roc_curve(scores[:, None], labels) == pytest.approx(theirs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topology": "mesh"}, "not star, complete"),
        ({"topology": "ring", "measure": "shapley"}, "Use --measure shapley-round or loo-round"),
        ({"topology": "ring", "participation": 0.5}, "needs every site in every round"),
        ({"topology": "ring", "validation": table(50, 0)}, "the sites' own rows"),
        ({"topology": "ring", "neighbours": "a=b"}, "not both"),
        ({"topology": {"a": "d"}}, "does not join two sites"),
        ({"topology": "random:0.00001"}, "unconnected"),
        ({"second_phase": 3}, "is for peers"),
    ],
)
def test_senseless_combinations_are_refused(options, message):
    with pytest.raises(fedmerit.InputError, match=message):
        run(**options)
