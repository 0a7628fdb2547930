"""Masked sums, over real gates with sealed envelopes, and with sites that drop out."""

import itertools
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from helpers import (
    already_read,
    lone_site,
    people,
    run_network,
    sites,
    stopped_after,
    table,
    values,
)

import fedmerit
from fedmerit.deploy import messages as wire
from fedmerit.deploy.site.policy import TEMPLATE
from fedmerit.fairness.queries import Count
from fedmerit.federation import masks
from fedmerit.federation.crypto import OpenChannel
from fedmerit.federation.fixed_point import decode
from fedmerit.federation.messages import Routed
from fedmerit.federation.queries.learning import Train
from fedmerit.federation.queries.masking import SelfReport, SelfReported, Sum
from fedmerit.federation.queries.numbers import PooledMoments
from fedmerit.federation.site.learner import Learner
from fedmerit.federation.site.masking import Masking

FRAMES = sites((200, 150, 100, 120, 90))
SITES = already_read(FRAMES)
PLAIN = {"label": "outcome", "rounds": 3, "measure": "none", "skip_pooled": True}
SECURE = PLAIN | {"secure_aggregation": True}


def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not():
    for secret in (bytes(32), b"\xff" * 32, masks.new_secret()):
        shares = dict(enumerate(masks.split_secret(secret, 5, 3), start=1))
        for count in (2, 3, 4):
            joined = {
                masks.join_secret(dict(part))
                for part in itertools.combinations(shares.items(), count)
            }
            assert (joined == {secret}) if count >= 3 else (secret not in joined)


@pytest.mark.parametrize(
    ("task", "way"), [("binary", {}), ("multiclass", {"algorithm": "fedprox"}), ("regression", {})]
)
def test_the_schema_the_model_and_its_scores_are_the_plain_ones(task, way, tmp_path):
    tables = already_read(sites(task=task))
    plain, secure = (
        run_network(tables, **o, **way, out=tmp_path / str(i))
        for i, o in enumerate((PLAIN, SECURE))
    )
    assert secure["model"] == pytest.approx(plain["model"], abs=1e-6)
    assert secure["chance"] == pytest.approx(plain["chance"], abs=1e-8)
    one, other = (
        fedmerit.predict(tmp_path / name, table(50, 9, task))["score"].to_list() for name in "01"
    )
    assert one == pytest.approx(other, abs=1e-4)
    assert {site["utility"] for site in secure["sites"].values()} == {None}


def test_fifty_sites_of_a_million_rows_do_not_overflow_and_nothing_is_clipped(monkeypatch):
    request = PooledMoments.of_columns({"x": "number", "y": "number"})
    means, site, words = np.linspace(-1e100, 0.5e100, 50), lone_site(table(9, 0)).data, []
    for mean in means:
        own = {"x": (10**6, mean, 1e206), "y": (10**6, 1e9 + 0.1, 1e-6)}
        columns = {
            key: SimpleNamespace(
                whole=whole, missing=(0, 0), tails=SimpleNamespace(within=lambda *_, w=whole: w)
            )
            for key, whole in own.items()
        }
        monkeypatch.setattr(PooledMoments, "numbers", lambda *_, columns=columns: columns)
        words.append(request.words(request.sums(site), site, 50))
    pooled = request.moments(request.read(np.sum(words, axis=0), 50))
    assert (pooled["x"].mean, pooled["x"].variance) == pytest.approx(
        (means.mean(), means.var() + 1e200), rel=1e-12
    )
    assert (pooled["y"].count, pooled["y"].mean, pooled["y"].variance) == (
        5 * 10**7,
        1e9 + 0.1,
        pytest.approx(1e-12, abs=0),
    )
    counting = Count(kind="scores", models=np.zeros(1), rows="training", shape=(2,))
    own = counting.words(np.array([1e6 + 2**-30, -1e15]), site, 50)
    assert counting.read(own * np.uint64(50), 50).tolist() == [5e7 + 50 * 2**-30, -5e16]
    with pytest.raises(fedmerit.RunError, match="nothing is clipped"):
        counting.words(np.array([1e18, 0]), site, 50)


@pytest.fixture
def updates(monkeypatch):
    """What each site's training really gave, by round."""
    found, train = {}, Learner.train

    def watched(learner, models, step, *rest):
        trained = train(learner, models, step, *rest)
        found.setdefault(step.round, {})[learner.name] = models[0], trained.models[0]
        return trained

    monkeypatch.setattr(Learner, "train", watched)
    return found


def dropping(sites, stage):
    """The sites fall silent at that stage of the second round's sum of updates, and stay so."""
    scored, gone = [], set()

    def meddle(site, request, reply):
        if isinstance(request, Sum) and site in sites:
            # A sum's first stage does not say what it is for, but it follows the last round's scores.
            if request.addend and request.addend.train and request.addend.train.step.round == 1:
                scored[:] = [request.id]
            scored.extend([request.id] * (bool(scored) and request.id not in scored))
            if request.stage == stage and scored[2:3] == [request.id]:
                gone.add(site)
        return "silent" if site in gone else reply

    return meddle


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["share", "mask", "unmask"])
def test_a_site_may_drop_out_at_any_stage(link, updates, stage):
    link.save(FRAMES)
    link.meddle = dropping({"b"}, stage)
    results = link.run(**SECURE, algorithm="fedavg", absent="continue", timeout=0.3)
    rows = {site: own["rows_train"] for site, own in results["sites"].items()}
    counted = [site for site in rows if site != "b" or stage == "unmask"]
    (start, _), (end, _) = updates[2]["a"], updates[3]["a"]
    steps = [updates[2][site][1].astype(float) - start for site in counted]
    assert end == pytest.approx(
        start + np.average(steps, axis=0, weights=[rows[s] for s in counted]), abs=2e-7
    )
    assert results["sites"]["b"]["rounds_attended"] == 1 + (stage == "unmask")


@pytest.mark.slow
def test_below_the_threshold_nothing_is_unmasked_and_the_run_resumes(link, tmp_path):
    link.save(FRAMES)
    drop, asked = dropping({"a", "b", "c"}, "mask"), []
    link.meddle = lambda site, request, reply: asked.append(request) or drop(site, request, reply)
    with pytest.raises(fedmerit.RunError, match=r"needs 4 sites.*Nothing was unmasked"):
        link.run(**SECURE, absent="continue", timeout=0.3, out=tmp_path / "run")
    last = [request for request in asked if isinstance(request, Sum)][-1]
    assert not any(getattr(r, "stage", "") == "unmask" and r.id == last.id for r in asked)
    link.meddle = lambda site, request, reply: reply
    resumed = link.run(**SECURE, out=tmp_path / "run", resume=True)
    assert dict(resumed) == {**run_network(link.files, **SECURE), "attested": list("abcde")}


def test_the_transcript_holds_no_sites_update(link, updates):
    heard = []
    link.meddle = lambda site, request, reply: heard.append((site, request, reply)) or reply
    link.run(**SECURE | {"measure": "path-own,fair-private"})
    assert not any(isinstance(request, Train) for _, request, _ in heard)
    everything, checked = b"".join(reply for *_, reply in heard), 0
    for site, request, reply in heard:
        if isinstance(request, Sum) and request.addend and request.addend.train:
            start, end = updates[request.addend.train.step.round][site]
            update, masked = end - start.astype(float), wire.decode(reply, Routed).clear["masked"]
            assert abs(np.corrcoef(update, decode(masked, 0))[0, 1]) < 0.35
            assert np.unpackbits(masked.view(np.uint8)).mean() == pytest.approx(0.5, abs=0.03)
            for form in (
                end,
                update,
                (request.addend.weight * update * 2**32).round().astype(np.int64),
            ):
                assert form[np.abs(update).argmax() :][:2].tobytes() not in everything
            checked += 1
    assert checked == 9


def test_a_site_unmasks_a_sum_in_one_way_only(link):
    link.save(FRAMES)
    refusals = []

    def meddle(site, request, reply):
        if isinstance(request, Sum) and request.stage == "unmask":
            again = wire.encode(request.model_copy(update={"survivors": request.survivors[1:]}))
            refusals.append(b"in two ways" in link.gates[site].answer(again))
        return reply

    link.meddle = meddle
    link.run(**SECURE | {"rounds": 1})
    assert refusals and all(refusals)


def test_own_path_values_are_the_additive_shapley_values_and_a_lie_is_caught(link):
    common = {"utility": "loss", "model": "linear"}
    exact = values(
        run_network(link.files, **PLAIN | {"measure": "shapley-additive"}, **common),
        "shapley-additive",
    )
    honest = link.run(**SECURE | {"measure": "path-own"}, **common)
    assert values(honest, "path-own") == pytest.approx(exact, abs=1e-4)

    def inflate(site, request, reply):
        if site != "b" or not isinstance(request, SelfReport):
            return reply
        said = wire.decode(reply, SelfReported)
        return wire.encode(said.model_copy(update={"along": 1.2 * said.along}))

    link.meddle = inflate
    lied = link.run(**SECURE | {"measure": "path-own"}, **common)
    assert ["reports-disagree" in {w["kind"] for w in r["warnings"]} for r in (honest, lied)] == [
        False,
        True,
    ]


def test_own_scores_are_those_of_the_additive_game_on_the_sites_rows():
    options = {"plant": "c=free-rider", "rounds": 1, "pool": 100}
    own = run_network(
        SITES, **SECURE | options | {"measure": "fair-private,loo-own,everybody-else"}
    )
    assert (
        values(own, "fair-private")["c"]
        == values(own, "loo-own")["c"]
        == 0
        < values(own, "fair-private")["a"]
    )
    assert own["payouts"]["c"] == "0.00" and values(own, "everybody-else")["c"] > 0
    # With two sites that train, first and last are the only places, so this is the Shapley value.
    three = {site: SITES[site] for site in "abc"}
    exact = run_network(three, **PLAIN | options | {"measure": "shapley-additive"})["peers"][
        "shapley-additive"
    ]
    own = run_network(three, **SECURE | options | {"measure": None})
    assert values(own, "fair-private") == pytest.approx(
        {site: exact[site][site] for site in "abc"}, abs=1e-9
    )


def test_fairness_is_counted_and_mitigated_under_masks():
    tables = already_read({site: people(500, seed) for seed, site in enumerate("abc")})
    options = {
        "label": "hired",
        "sensitive": "sex",
        "fair": "statistical-parity",
        "mitigation": "kamishima",
    }
    plain, secure = (run_network(tables, **base | options) for base in (PLAIN, SECURE))
    assert secure["fairness"]["sex"]["groups"] == plain["fairness"]["sex"]["groups"]
    assert secure["fairness"]["sex"]["sites"] == {} and secure["audit"]["consistency"] == {}


@pytest.mark.parametrize(("asked", "paid"), [(None, "aumann-shapley"), ("path-own", "path-own")])
def test_it_resumes_and_verifies_with_a_validation_file(asked, paid, tmp_path):
    options = SECURE | {"measure": asked, "validation": table(200, 7), "pool": 10}
    whole = run_network(SITES, **options, out=tmp_path / "a")
    stopped_after(2, SITES, **options, out=tmp_path / "b")
    assert run_network(SITES, **options, out=tmp_path / "b", resume=True).digest == whole.digest
    assert fedmerit.verify(tmp_path / "b") and whole["measure"] == paid
    assert "What this does not cover" in (tmp_path / "b" / "report.html").read_text()


def test_a_site_can_insist(link):
    link.set_policy(
        "b", TEMPLATE.replace("secure_aggregation = false", "secure_aggregation = true")
    )
    with pytest.raises(
        fedmerit.InputError, match="'b' does not allow studies without --secure-aggregation"
    ):
        link.run(**PLAIN)
    assert link.run(**SECURE)["protection"]["secure_aggregation"]


def test_a_one_class_site_is_valued_by_the_loss():
    results = run_network(
        FRAMES | {"b": FRAMES["b"].filter(outcome="yes")}, **SECURE | {"measure": None}
    )
    assert results["utility"] == "loss" and values(results, "fair-private")["b"] != 0


def test_a_label_spelt_in_two_ways_is_still_refused():
    tables = FRAMES | {
        "a": FRAMES["a"].with_columns(pl.col("outcome").replace({"yes": "ill", "no": "well"}))
    }
    with pytest.raises(fedmerit.InputError, match="written differently"):
        run_network(tables, **SECURE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"measure": name}, "own update.*Use --measure .*path-own")
            for name in ("shapley", "loo-round", "cosine")
        ),
        ({"algorithm": "scaffold"}, "fedavg, fednova or fedprox"),
        ({"topology": "ring"}, "one shared model"),
        ({"participation": 0.8}, "needs every site in every round"),
        ({"measure": "loo-own", "validation": FRAMES["a"]}, "Use --measure .*path-own"),
        ({"measure": "loo-own", "secure_aggregation": False}, "add --secure-aggregation"),
        ({"files": dict(list(SITES.items())[:2])}, "takes 3 to 200 sites"),
    ],
)
def test_what_would_expose_a_site_is_refused(options, message):
    with pytest.raises(fedmerit.InputError, match=message):
        run_network(**{"files": SITES} | SECURE | options)


def test_a_site_remembers_a_sum_across_a_restart_and_takes_its_stages_in_turn(tmp_path):
    def site(name):
        return Masking(name, OpenChannel(), tmp_path / name)

    def words(sites):
        return np.ones(2, np.uint64), np.array([0.5])

    with pytest.raises(fedmerit.RunError, match="did not start"):
        site("a").share("one", {}, 0)
    keys = {name: site(name).greet().clear["key"] for name in "abcd"}
    mail = {name: site(name).share("one", keys, 0).mail["shares"]["a"] for name in keys}
    for early in (
        lambda: site("a").unmask("one", keys),
        lambda: site("a").mask("two", mail, words),
    ):
        with pytest.raises(fedmerit.RunError, match="did not start"):
            early()
    first, again = (site("a").mask("one", mail, words).clear["masked"] for _ in range(2))
    assert (first == again).all() and site("a").last_update.tolist() == [0.5]
    site("a").unmask("one", keys)
    with pytest.raises(fedmerit.RunError, match="in two ways"):
        site("a").unmask("one", "abc")
