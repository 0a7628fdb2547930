"""Vertical studies: split training, contributions, fairness and the run folder."""

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
from helpers import already_read, command, parties, people, real_data, stopped_after, values, write
from sklearn.linear_model import LogisticRegression

import fedmerit
from fedmerit.data.encoding import Rows
from fedmerit.data.scoring.tasks import TASKS
from fedmerit.federation.messages import Step
from fedmerit.federation.model import ModelSpec
from fedmerit.federation.release import Release
from fedmerit.vertical import split_network
from fedmerit.vertical.queries import PartyOperation

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("reused_matching")]

FRAMES = parties(400)
PARTIES = already_read(FRAMES)
OPTIONS = {"vertical": True, "id": "id", "label": "outcome"}
QUICK = OPTIONS | {"rounds": 3}


def pooled(joined):
    inputs = np.hstack([joined[name].inputs["training"] for name in sorted(joined)])
    return inputs, joined["bank"].rows["training"].targets


def saved(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    return np.vstack(
        [tensors[name] for name in sorted(tensors) if name.startswith("party")]
    ), tensors


def test_linear_split_training_equals_pooled_logistic_regression(joined, tmp_path):
    fedmerit.run(
        PARTIES, **OPTIONS, model="linear", rounds=12, epochs=60, measure="none", out=tmp_path
    )
    (inputs, labels), (weights, tensors) = pooled(joined), saved(tmp_path)
    reference = LogisticRegression(C=1, tol=1e-10).fit(inputs, labels)
    assert inputs @ weights[:, 0] + tensors["bias.0"] == pytest.approx(
        reference.decision_function(inputs), abs=0.02
    )


def plain_sgd(joined, rounds, rate, slope, delay=lambda step: step):
    """`delay` gives the step as of which the other parties' weights are seen."""
    (inputs, labels), holder = pooled(joined), joined["bank"]
    (step,), own = holder._batches, np.arange(inputs.shape[1]) < holder.inputs["training"].shape[1]
    weights, bias = np.zeros(inputs.shape[1]), float(holder.baseline_outputs[0, 0, 0])
    for number in range(1, rounds + 1):
        history, decayed = [], step.model_copy(update={"round": number})
        for index, rows in enumerate(holder.batches(decayed)):
            history.append(weights)
            errors = slope(
                inputs[rows] @ np.where(own, weights, history[delay(index)]) + bias, labels[rows]
            )
            weights, bias = (
                weights - rate * errors @ inputs[rows] / len(rows),
                bias - rate * errors.mean(),
            )
    return weights


def logistic(scores, labels):
    return 1 / (1 + np.exp(-scores)) - labels


@pytest.mark.parametrize(
    ("protocol", "staleness"), [("split", 0), ("vfb2", 0), ("vfb2", 3), ("split", 1)]
)
def test_without_delay_it_is_sgd_and_a_delay_stays_within_its_bound(
    protocol, staleness, joined, tmp_path
):
    options = {"protocol": protocol, "staleness": staleness, "model": "linear", "batch_size": 30}
    fedmerit.run(PARTIES, **QUICK, **options, learning_rate=0.3, out=tmp_path)
    span = (staleness + 1) // 2

    def seen(step):
        return max(0, step // span - 1) * span if span else step

    assert max(step - seen(step) for step in range(10)) == staleness
    assert saved(tmp_path)[0][:, 0] == pytest.approx(
        plain_sgd(joined, 3, 0.3, logistic, seen), abs=1e-7
    )


@pytest.mark.parametrize("protocol", ["paillier", "secureml"])
@pytest.mark.parametrize("task", ["binary", "regression"])
def test_encrypted_training_equals_plain_training_on_its_loss(protocol, task, joined, tmp_path):
    frames = parties(46, task=task)
    # Negative, zero and large values: the missing one is a zero, and the first row lies far out.
    dose = pl.Series([1e7, None, *(-1e6 * frames["shop"]["dose"][2:])], strict=False)
    tables = {"bank": frames["bank"], "shop": frames["shop"].with_columns(dose=dose)}
    steps = 100 if task == "binary" else 10
    options = {"protocol": protocol, "rounds": 2, "epochs": steps // 4, "batch_size": 16}
    fedmerit.run(
        tables, **OPTIONS, **options, learning_rate=0.2 + 0.6 * (task == "binary"), out=tmp_path
    )
    slopes = {
        "paillier": lambda scores, labels: scores / 4 + 0.5 - labels,
        "secureml": lambda scores, labels: np.clip(scores / 4 + 0.5, 0, 1) - labels,
    }
    slope = slopes[protocol] if task == "binary" else lambda scores, labels: 2 * (scores - labels)
    expected = plain_sgd(joined, 2, 0.2 + 0.6 * (task == "binary"), slope)
    assert np.abs(expected).max() > 0.3
    assert "could work out the labels" in (tmp_path / "report.html").read_text()
    assert saved(tmp_path)[0][:, 0] == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(("task", "activation"), [("multiclass", "tanh"), ("regression", "relu")])
def test_the_split_mlp_is_the_pooled_one(task, activation, joined, tmp_path):
    torch = pytest.importorskip("torch")
    options = {
        **OPTIONS,
        "hidden": "6,4",
        "activation": activation,
        "epochs": 1,
        "learning_rate": 0.3,
    }
    for rounds in (2, 3):
        fedmerit.run(parties(100, task=task), **options, rounds=rounds, out=tmp_path / str(rounds))
    (first, before), (after, _), (inputs, labels) = (
        saved(tmp_path / "2"),
        saved(tmp_path / "3"),
        pooled(joined),
    )
    first = torch.tensor(first, requires_grad=True)
    top, layer = {n: torch.tensor(t) for n, t in before.items()}, torch.tensor(inputs) @ first
    layer = layer + top["bias.0"]
    for index in (1, 2):
        layer = getattr(torch, activation)(layer) @ top[f"weight.{index}"] + top[f"bias.{index}"]
    if task == "multiclass":
        torch.nn.functional.cross_entropy(layer, torch.tensor(labels).long()).backward()
    else:
        (layer[:, 0] - torch.tensor(labels)).square().mean().backward()
    assert first.grad.abs().max() > 1e-3
    assert after == pytest.approx((first - 0.3 * first.grad).detach().numpy(), abs=1e-6)


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_the_top_layers_take_pytorchs_adam_steps_whatever_else_is_in_the_stack(task):
    torch, random = pytest.importorskip("torch"), np.random.default_rng(0)
    spec, outputs = ModelSpec(name="mlp", hidden=(6, 4)), 3 if task == "multiclass" else 1
    summed = random.normal(size=(3, 50, 6)).astype(np.float32)
    rows = Rows(summed[0], summed[0], random.integers(max(2, outputs), size=50).astype(np.float32))
    shapes = {n: own.shape for n, own in split_network.top_layers(spec, np.zeros(outputs)).items()}
    stack = {n: random.normal(size=(3, *own)).astype(np.float32) for n, own in shapes.items()}
    stack["steps"] = np.zeros(3, int)
    alone = {name: own[2:] for name, own in stack.items()}
    theirs = {name: torch.tensor(stack[name][2], requires_grad=True) for name in shapes}
    adam = torch.optim.Adam(theirs.values(), 0.05, (0.9, 0.99), 1e-6)
    step = Step(round=1, learning_rate=0.05, epochs=1, batch_size=50, clip=None)
    for _ in range(5):
        for state, own in ((stack, summed), (alone, summed[2:])):
            gradients = split_network.top_gradients(spec, task, state, own, rows)[1]
            split_network.apply_gradients(state, gradients, "adam", step)
        layer = torch.tensor(summed[2]) + theirs["bias.0"]
        for index in (1, 2):
            layer = layer.relu() @ theirs[f"weight.{index}"] + theirs[f"bias.{index}"]
        adam.zero_grad()
        TASKS[task].torch_loss(layer, torch.tensor(rows.targets)).backward()
        adam.step()
    for name, own in theirs.items():
        assert alone[name].dtype == np.float32 and np.array_equal(alone[name][0], stack[name][2])
        assert alone[name][0] == pytest.approx(own.detach().numpy(), abs=1e-5)


def test_divergence_is_an_error():
    with pytest.raises(fedmerit.RunError, match="diverged at site"):
        fedmerit.run(
            parties(100, task="regression"), **OPTIONS, protocol="secureml", learning_rate=50
        )


def test_noise_earns_nothing_copies_earn_alike_and_a_free_rider_is_not_paid():
    frames, random = parties(4000), np.random.default_rng(0)
    noise = frames["shop"].select("id", a=random.normal(size=4000), b=random.normal(size=4000))
    tables = {**frames, "noise": noise, "copy": frames["shop"]}
    results = fedmerit.run(
        tables, **OPTIONS, rounds=6, pool=100, plant="telco=free-rider", hidden=8
    )
    found = results["contributions"]["shapley"]
    assert found["noise"]["share"] < 0.02 and found["telco"]["value"] == pytest.approx(0, abs=1e-3)
    assert found["copy"]["share_low"] < found["shop"]["share"] < found["copy"]["share_high"]
    assert sum(values(results).values()) == pytest.approx(results["model"]["auroc"] - 0.5)
    flags = {(flag["site"], flag["kind"]) for flag in results["flags"]}
    assert flags == {
        ("telco", "free-rider"),
        ("shop", "near-duplicate"),
        ("copy", "near-duplicate"),
    }
    assert results["payouts"]["telco"] == "0.00"


def test_the_vertical_measures_meet_their_closed_forms(joined, tmp_path):
    options = {
        **OPTIONS,
        "model": "linear",
        "rounds": 8,
        "utility": "loss",
        "plant": "telco=free-rider",
    }
    results = fedmerit.run(PARTIES, **options, measure="verfedsv,group-shapley", out=tmp_path)
    fall = results["history"]["model"]["loss"][0] - results["model"]["loss"]
    # The rest of the fall is the bias's, which is no party's.
    assert sum(values(results, "verfedsv").values()) == pytest.approx(fall, abs=0.02) and fall > 0.2
    assert values(results, "verfedsv")["telco"] == pytest.approx(0, abs=1e-12)
    inputs = joined["shop"].inputs
    moved = (inputs["validation"] - np.median(inputs["training"])) @ saved(tmp_path)[1]["party.1"]
    assert values(results, "group-shapley")["shop"] == pytest.approx(np.abs(moved).mean())
    assert results["model"] == fedmerit.run(PARTIES, **options, measure="shapley")["model"]


@pytest.mark.parametrize("first", [{}, {"pool": 100}])
def test_a_run_measured_by_verfedsv_can_be_paid_again(first, tmp_path):
    results = fedmerit.run(PARTIES, **QUICK, **first, measure="verfedsv", out=tmp_path)
    earned = {party: max(value, 0) for party, value in values(results, "verfedsv").items()}
    assert sum(value > 0 for value in earned.values()) > 1
    for pool, options in ((500, {}), (70, {"measure": "verfedsv"})):
        paid = fedmerit.pay(tmp_path, pool=pool, **options)
        assert paid["payment"]["paid"] == f"{pool}.00"
        assert {party: float(amount) for party, amount in paid["payouts"].items()} == pytest.approx(
            {party: pool * value / sum(earned.values()) for party, value in earned.items()},
            abs=0.01,
        )
        assert fedmerit.load(tmp_path)["payouts"] == paid["payouts"]
        assert fedmerit.verify(tmp_path) != results.digest
    with pytest.raises(fedmerit.InputError, match="did not measure 'shapley'"):
        fedmerit.pay(tmp_path, pool=70, measure="shapley")


@pytest.mark.parametrize("way", [{}, {"staleness": 3}, {"protocol": "vfb2"}])
@pytest.mark.parametrize("method", ["fedfair", "constraint"])
def test_fair_training_halves_the_gap_with_the_groups_at_another_party(way, method):
    rows = people(4000, 0, lead=1).with_row_index("id")
    tables = {
        "bank": rows.select("id", "hired", "age"),
        "b": rows.select("id", "skill"),
        "c": rows.select("id", "sex"),
    }
    options = {
        "label": "hired",
        "sensitive": "sex",
        "fair": "equal-opportunity",
        "mitigation": method,
    }
    found = fedmerit.run(
        tables, **OPTIONS | options | way, model="linear", rounds=10, measure="none"
    )["mitigation"]
    assert (
        found["after"]["gap"] < found["before"]["gap"] / 2 > 0.1
        and found["after"]["accuracy"] > 0.75
    )


def test_vfb2s_label_holder_sees_only_masked_scores_whose_masks_are_fresh(monkeypatch):
    seen, answer = [], Release.answer

    def watched(site, request):
        if isinstance(request, PartyOperation) and request.operation == "active step":
            seen.append(
                safetensors.numpy.load(request.mail["embeddings"]["shop"].tobytes())["values"]
            )
        return answer(site, request)

    monkeypatch.setattr(Release, "answer", watched)
    first, second = (fedmerit.run(PARTIES, **QUICK, protocol="vfb2") for _ in range(2))
    assert first == second and (seen[0] != seen[len(seen) // 2]).all()
    assert np.unpackbits(seen[0].view(np.uint8)).mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    "way",
    [
        {"measure": "shapley,verfedsv,group-shapley", "repeats": 2},
        {"protocol": "secureml", "epochs": 1},
        {"sensitive": "ward", "fair": "statistical-parity"},
    ],
)
def test_it_resumes_to_the_same_bytes_verifies_and_stores_no_id(way, tmp_path):
    tables = {
        name: frame.with_columns(id=pl.format("person-{}", "id")) for name, frame in FRAMES.items()
    }
    tables, options = already_read(tables), QUICK | way | {"pool": 100}
    whole = fedmerit.run(tables, **options, out=tmp_path / "whole")
    stopped_after(2, tables, **options, out=tmp_path / "cut")
    assert not any(b"person-" in path.read_bytes() for path in (tmp_path / "cut").iterdir())
    assert fedmerit.run(tables, **options, out=tmp_path / "cut", resume=True).digest == whole.digest
    assert fedmerit.verify(tmp_path / "cut") == whole.digest
    assert fedmerit.pay(tmp_path / "cut", pool=50)["payment"]["paid"] == "50.00"


def test_the_commands_check_run_and_predict(tmp_path):
    write(tmp_path, FRAMES)
    study = 'files = ["bank.csv", "shop.csv", "telco.csv"]\nlabel = "outcome"\nvertical = true\nid = "id"'
    (tmp_path / "study.toml").write_text(study)
    output = command("run", tmp_path / "study.toml", "--rounds", "8", "--out", tmp_path / "run")
    assert "3 parties, 400 people in common" in output
    assert "Who holds what" in (tmp_path / "run" / "report.html").read_text()
    new = parties(200, seed=1)
    files = write(
        tmp_path / "new", {"x": new["shop"].reverse(), "y": new["bank"], "z": new["telco"][20:]}
    )
    assert "20 people are not in every file" in command(
        "predict", tmp_path / "run", *files, "--out", tmp_path / "p.csv"
    )
    found = pl.read_csv(tmp_path / "p.csv").reverse()
    assert found["id"].equals(new["bank"]["id"]) and found["score"].null_count() == 20
    assert (found["prediction"] == new["bank"]["outcome"])[20:].mean() > 0.75
    one_file = new["bank"].join(new["shop"], "id").join(new["telco"], "id").sort("id")
    assert fedmerit.predict(tmp_path / "run", one_file)["score"][20:].to_list() == pytest.approx(
        found["score"][20:].to_list()
    )
    with pytest.raises(fedmerit.InputError, match="columns of 'telco'"):
        fedmerit.predict(tmp_path / "run", files[:2])


def test_the_credit_files_run_as_they_are():
    """Slow, since it matches 30,000 ids. It alone holds the documented score."""
    files = [real_data(f"credit/default_credit_hetero_{party}.csv") for party in ("guest", "host")]
    results = fedmerit.run(files, vertical=True, id="id", label="y")
    assert (
        results["model"]["auroc"]
        > 0.77
        > max(site["utility_alone"] for site in results["sites"].values())
    )


def test_svrg_and_saga_reach_the_optimum_where_plain_sgd_keeps_its_noise(joined, tmp_path):
    options = OPTIONS | {"protocol": "vfb2", "measure": "none", "rounds": 8, "epochs": 16}
    distances = {}
    for form in ("sgd", "svrg", "saga"):
        fedmerit.run(
            PARTIES,
            **options,
            learning_rate=1,
            batch_size=32,
            set=f"gradient={form}",
            out=tmp_path / form,
        )
        (inputs, labels), (weights, tensors) = pooled(joined), saved(tmp_path / form)
        best = LogisticRegression(C=1e9, tol=1e-10).fit(inputs, labels).decision_function(inputs)
        distances[form] = np.abs(inputs @ weights[:, 0] + tensors["bias.0"] - best).max()
    assert max(distances["svrg"], distances["saga"]) < distances["sgd"] / 20


@pytest.mark.parametrize(
    ("protocol", "rows", "rounds"), [("secureml", 8000, 8), ("paillier", 700, 4)]
)
def test_fair_training_under_encryption_keeps_its_prices_from_the_other_party(
    protocol, rows, rounds, monkeypatch
):
    whole, answer, treated = people(rows, 0, lead=1).with_row_index("id"), Release.answer, set()

    def noted(site, request):
        treated.update([site.data.name] * bool(getattr(request, "treatment", None)))
        return answer(site, request)

    monkeypatch.setattr(Release, "answer", noted)
    found = fedmerit.run(
        {"a": whole["id", "hired", "sex"], "b": whole["id", "skill", "town"]},
        **OPTIONS | {"label": "hired", "protocol": protocol, "rounds": rounds, "measure": "none"},
        **({"epochs": 1, "batch_size": 100, "holdout": 0.7} if protocol == "paillier" else {}),
        sensitive="sex",
        fair="statistical-parity",
    )["mitigation"]
    assert treated == {"a"} and found["after"]["accuracy"] > 0.68
    # Paillier is slow, so its few rounds go only part of the way.
    assert found["after"]["gap"] < (0.8 if protocol == "paillier" else 0.5) * found["before"]["gap"]
