"""The remote engine and real gates, when sites and the link misbehave."""

import json

import numpy as np
import polars as pl
import pytest
from helpers import parties, people, run_network, sites, values, warnings_of
from links import OPTIONS

import fedmerit
from fedmerit.contrib.peers.queries import Mix, Share, Shared
from fedmerit.deploy import engine as remote
from fedmerit.deploy import messages as wire
from fedmerit.deploy.site.policy import TEMPLATE, Policy, read_policy
from fedmerit.federation.crypto import seal, unseal
from fedmerit.federation.messages import Failure, Scores, Trained
from fedmerit.federation.queries.learning import Score, Train
from fedmerit.federation.site.learner import Learner
from fedmerit.models.training.algorithms import ALGORITHMS
from fedmerit.runs.report import wording

pytestmark = pytest.mark.slow


def from_round(number, site, answer):
    def meddle(name, request, reply):
        hit = name == site and isinstance(request, Train | Share) and request.step.round >= number
        return answer(reply) if hit else reply

    return meddle


def test_the_wire_changes_nothing_and_every_reply_is_logged(link):
    assert link.run() == run_network(link.files, **OPTIONS)
    sent = [
        json.loads(line) for line in (link.folder / "a" / "sent.jsonl").read_text().splitlines()
    ]
    assert len(sent) == link.requests["a"] > link.exchanges
    assert (
        next(entry for entry in sent if entry["request"] == "train")["reply"]["models"]["shape"][0]
        == 4
    )


@pytest.mark.parametrize("masked", [False, True])
def test_the_default_measure_equals_the_local_engines(link, masked):
    options = OPTIONS | {"measure": None, "rounds": 1, "secure_aggregation": masked}
    found, local = link.run(**options), run_network(link.files, **options)
    assert found["measure"] == "aumann-shapley" and not warnings_of(found, "smaller-basis")
    assert found["contributions"] == local["contributions"]


def test_a_policy_that_narrows_the_default_measure_is_named(link):
    link.set_policy("c", TEMPLATE.replace("ratio = 0.33", "ratio = 0.12"))
    results = link.run(measure="aumann-shapley", rounds=1)
    (warning,) = warnings_of(results, "smaller-basis")
    assert "policy of 'c'" in warning["detail"] and "differ from" in warning["detail"]
    assert warning["detail"] in " ".join(wording.cautions(results))


def test_a_study_whose_policies_leave_it_no_measure_refuses_to_pay(link):
    link.set_policy("b", TEMPLATE.replace('"differentiate"', '"describe"'))
    with pytest.raises(fedmerit.InputError, match=r"policy of 'b' refuses.*Use --measure volume"):
        link.run(model="trees", measure=None, secure_aggregation=True, pool=30)


@pytest.mark.parametrize(
    "method",
    [
        *({"algorithm": name} for name in list(ALGORITHMS)[1:]),
        {"reward": "hffl"},
        {"reward": "cffl"},
    ],
    ids=str,
)
def test_every_algorithm_crosses_the_wire(link, method):
    options = {"measure": "loo", "rounds": 2, **method}
    assert link.run(**options) == run_network(link.files, **OPTIONS | options)


@pytest.mark.parametrize(("reward", "kind"), [("sim", "multiply"), ("credibility", "tabulate")])
def test_a_site_must_opt_in_to_the_requests_of_two_rewards(link, reward, kind):
    options = {"measure": "none", "rounds": 1, "model": "linear", "reward": reward}
    with pytest.raises(fedmerit.InputError, match=f"does not allow {kind} requests"):
        link.run(**options)
    for site in link.files:
        link.set_policy(site, TEMPLATE.replace('"reveal"]', f'"reveal", "{kind}"]'))
    assert link.run(**options)["model_rewards"]["sites"]["a"]["utility"] > 0.7


def test_exchanges_do_not_depend_on_the_number_of_coalitions(link):
    link.save(sites((60,) * 6))
    counts = []
    for evaluations in (33, 63):
        link.exchanges = 0
        link.run(evaluations=evaluations)
        counts.append(link.exchanges)
    assert counts[0] == counts[1]


def altered(change):
    def answer(reply):
        found = wire.decode(reply, Trained)
        return wire.encode(Trained(models=change(found.models), losses=found.losses))

    return answer


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda reply: reply[:-5], "Site 'b' sent a malformed reply to a Train"),
        (lambda reply: wire.encode(Scores(metrics={})), "Site 'b' sent a malformed"),
        (altered(lambda models: models[1:]), "Site 'b' sent a malformed"),
        (altered(lambda models: models.astype(float)), "Site 'b' sent a malformed"),
        (altered(lambda models: models * np.nan), "site 'b' in round 2"),
    ],
)
def test_a_malformed_reply_is_rejected_by_name(link, answer, message):
    link.meddle = from_round(2, "b", answer)
    with pytest.raises(fedmerit.RunError, match=message):
        link.run(absent="continue")


def test_a_site_checks_what_it_receives(link):
    link.run(rounds=1)
    link.close = lambda: None
    size = link.gates["a"]._site.data.learner.model.size
    stacks = [
        np.zeros((1, 3), np.float32),
        np.full((1, size), np.inf, np.float32),
        np.zeros(size, np.float32),
    ]
    for content in [
        b"junk",
        *(wire.encode(Score(models=stack, metrics=("loss",))) for stack in stacks),
    ]:
        assert "Site 'a'" in wire.decode(link.gates["a"].answer(content), Failure).message


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        ('requests = ["describe", "summarise", "prepare", "train"]', {}, "score requests"),
        ('models = ["linear"]', {}, "the model 'mlp'"),
        ("", {"model": "torch.nn:Linear"}, "the model 'torch.nn:Linear'"),
        ("max_parameters = 50", {}, "a model of"),
        ('labels = ["ward"]', {}, "predicting 'outcome'"),
        ("min_count = 160", {}, "training on under 160 people"),
    ],
)
def test_a_sites_policy_has_the_last_word(link, policy, options, message):
    for site in "ac":
        link.set_policy(site, 'min_count = 1\nmodels = ["mlp", "torch.nn:Linear"]')
    link.set_policy("b", policy)
    with pytest.raises(fedmerit.InputError, match=f"Site 'b' does not allow {message}"):
        link.run(**options)


def test_hidden_columns_rare_categories_and_bad_cells_stay_at_the_site(link):
    tables = sites()
    ward = pl.when(pl.int_range(150) < 7).then(pl.lit("secret ward")).otherwise("ward")
    tables["b"] = tables["b"].with_columns(ward=ward, secret=1)
    link.save(tables)
    link.set_policy("b", 'min_count = 10\nhide = ["Secret"]')
    link.run(min_count=1, rounds=1)
    tables["b"].with_columns(
        dose=pl.when(pl.int_range(150) == 3).then(pl.lit("secret")).otherwise("dose")
    ).write_csv(link.files["b"])
    with pytest.raises(
        fedmerit.InputError, match=r"Site 'b'.*line 5, column 'dose': \(see the site's own log\)"
    ):
        link.run()
    assert "secret" not in (link.folder / "b" / "sent.jsonl").read_text()
    assert "'secret' is not a number" in (link.folder / "b" / "errors.log").read_text()


def test_the_policy_template_states_the_defaults_and_a_glm_needs_its_line(link):
    models = ("mlp", "linear", "glm", "cox", "trees")
    assert Policy().models == ("mlp", "linear")
    written = read_policy(link.folder / "a" / "policy.toml")
    # Like the later models, quantiles are allowed only by a policy that names them.
    assert set(written.requests) == {*Policy().requests, "quantiles", "histogram"}
    assert written == Policy(approval="ask", models=models, requests=written.requests)
    link.set_policy("b", "")
    with pytest.raises(fedmerit.InputError, match="Site 'b' does not allow the model 'glm'"):
        link.run(model="glm", measure="none")


def test_a_site_that_returns_with_another_file_is_refused(link):
    def swap(reply):
        sites(seed=5)["b"].write_csv(link.files["b"])
        return "silent"

    link.meddle = from_round(2, "b", swap)
    with pytest.raises(fedmerit.InputError, match="Site 'b' came back with a changed file"):
        link.run()


def test_a_slow_site_stops_the_run_which_resumes_to_the_same_result(link, tmp_path):
    whole = link.run()
    link.meddle = from_round(3, "b", lambda reply: "busy")
    with pytest.raises(
        fedmerit.RunError, match=r"Site 'b' was still working after 1.5 s.*--absent continue"
    ):
        link.run(out=tmp_path / "run", timeout=0.5)
    link.meddle = lambda site, request, reply: reply
    resumed = link.run(out=tmp_path / "run", resume=True)
    assert dict(resumed) == {**whole, "attested": ["a", "b", "c"]}


def test_going_on_without_a_site_keeps_the_values_consistent(link, tmp_path):
    # The exchange that trains round 4 also scores round 3.
    link.meddle = from_round(4, "b", lambda reply: "silent")
    results = link.run(out=tmp_path / "run", timeout=0.5, absent="continue")
    assert results.sites["rounds_attended"].to_list() == [6, 2, 6]
    assert [(flag["site"], flag["kind"]) for flag in results["flags"]] == [("b", "absent")]
    assert (results["sites"]["b"]["utility"], set(results["peers"]["shapley"])) == (
        None,
        {"a", "c"},
    )
    for measure in ("shapley", "shapley-round", "shapley-additive"):
        assert sum(values(results, measure).values()) == pytest.approx(
            results["model"]["utility"] - 0.5
        )
    assert results["history"]["contributions"]["shapley-round"]["b"][2:] == [0] * 4
    assert "attended 2 of 6 rounds" in (tmp_path / "run" / "report.html").read_text()
    assert fedmerit.verify(tmp_path / "run")


def test_an_envelope_opens_only_with_its_key_and_purpose():
    key, other = "11" * 32, "22" * 32
    envelope = seal(key, "request 1", b"model weights")
    assert b"weights" not in envelope
    assert unseal(key, "request 1", envelope) == b"model weights"
    assert (
        unseal(other, "request 1", envelope)
        is unseal(key, "reply 1", envelope)
        is unseal(key, "x", b"")
        is None
    )


PEERS = {"topology": "complete", "measure": "shapley-round,loo-round"}


def test_peers_models_cross_the_relay_unreadable(link, monkeypatch):
    models, relayed, train = [], [], Learner.train

    def note(*given):
        models.append(train(*given))
        return models[-1]

    def listen(site, request, reply):
        relayed.extend([wire.encode(request), reply] if isinstance(request, Share | Mix) else [])
        return reply

    link.meddle = listen
    monkeypatch.setattr(Learner, "train", note)
    results = link.run(**PEERS)
    assert len(relayed) == 4 * len(models) > 0
    assert not any(trained.models.tobytes()[-64:] in b"".join(relayed) for trained in models)
    assert dict(results) == dict(run_network(link.files, **OPTIONS | PEERS))


def test_a_peers_forged_envelope_is_rejected_by_name(link):
    def swap(reply):
        found = wire.decode(reply, Shared)
        return wire.encode(
            found.model_copy(update={"envelopes": found.envelopes | {"a": found.envelopes["c"]}})
        )

    link.meddle = from_round(2, "b", swap)
    with pytest.raises(fedmerit.RunError, match="Site 'a' got a malformed model from site 'b'"):
        link.run(**PEERS)


def test_peers_go_on_without_a_lost_one(link, tmp_path):
    link.meddle = from_round(3, "b", lambda reply: "silent")
    results = link.run(
        **PEERS, second_phase=2, timeout=0.5, absent="continue", out=tmp_path / "run"
    )
    assert results.sites["rounds_attended"].to_list() == [8, 2, 8]
    assert set(results["peers"]["shapley-round"]) == {"a", "c"}
    with pytest.raises(fedmerit.InputError, match="left before the run ended"):
        fedmerit.predict(tmp_path / "run", link.files["b"], site="b")


def test_a_real_site_shares_statistics_only_by_its_own_policy(link):
    for site in "ab":
        link.set_policy(site, "share_statistics = true")
    results = link.run(advice="all", rounds=1)
    assert {site: found["helpers"] for site, found in results["advice"].items()} == {
        "a": ["b"],
        "b": ["a"],
    }


FAIR = {"label": "hired", "sensitive": "sex", "fair": "statistical-parity", "rounds": 2}


def allow_counts(link):
    policy = TEMPLATE.replace("min_count = 5", "min_count = 1")
    for site in link.files:
        link.set_policy(site, policy.replace('"reveal"]', '"reveal", "count", "audit"]'))


def test_fairness_needs_each_sites_consent(link):
    link.save({site: people(300, seed) for seed, site in enumerate("abc")})
    audit = {"prediction": "hired", "sensitive": "sex"}
    with pytest.raises(fedmerit.InputError, match="not allow count requests, which --sensitive"):
        link.run(**FAIR, measure="shapley")
    with pytest.raises(fedmerit.InputError, match="does not allow audit requests"):
        fedmerit.audit(engine="flare", **audit)
    allow_counts(link)
    assert fedmerit.audit(engine="flare", **audit) == fedmerit.audit(link.files, **audit)


@pytest.mark.parametrize("method", ["constraint", "agnostic-fair", "feldman", "hardt"])
def test_a_mitigation_gives_the_local_result(link, method):
    link.save({site: people(300, seed) for seed, site in enumerate("abc")})
    allow_counts(link)
    options = FAIR | {"mitigation": method, "measure": "shapley"}
    assert link.run(**options) == run_network(link.files, **OPTIONS | options)


VERTICAL = {"vertical": True, "id": "id", "rounds": 2, "epochs": 1, "measure": "shapley"}


@pytest.mark.parametrize("protocol", ["split", "vfb2", "paillier", "secureml"])
def test_a_vertical_study_needs_consent_hides_ids_and_survives_a_restart(link, protocol):
    link.save(
        {name: t.with_columns(id=pl.format("person-{}", "id")) for name, t in parties(120).items()}
    )
    with pytest.raises(
        fedmerit.InputError, match=f"does not allow the vertical protocol {protocol}"
    ):
        link.run(**VERTICAL, protocol=protocol)
    for site in link.files:
        link.set_policy(site, TEMPLATE.replace("vertical = []", f'vertical = ["{protocol}"]'))
    operations = []

    def meddle(site, request, reply):
        assert b"person-" not in reply
        operations.append(getattr(request, "operation", None))
        if (
            sum(name in ("active step", "sum residuals", "server step") for name in operations)
            == 2 + 3 * (protocol == "secureml")
            and "cut" not in operations
        ):
            operations.append("cut")
            raise remote.LinkError
        return reply

    link.meddle = meddle
    found = link.run(**VERTICAL, protocol=protocol)
    assert "cut" in operations and found == run_network(
        link.files, **OPTIONS | VERTICAL, protocol=protocol
    )
