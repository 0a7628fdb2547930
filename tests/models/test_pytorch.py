"""The user's own modules and datasets."""

import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch
from helpers import (
    ALL_MEASURES,
    already_read,
    command,
    sites,
    table,
    values,
    write,
)
from torch import nn

import fedmerit
from fedmerit.models.training.algorithms import ALGORITHMS
from fedmerit.runs.commands.train import run_study
from fedmerit.runs.inputs import gather
from fedmerit.runs.loop import ProgressListener

pytestmark = pytest.mark.slow

NUMBERS = already_read(sites(task="regression"))


def zero_linear(inputs, outputs):
    layer = nn.Linear(inputs, outputs)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Normalised(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.norm, self.drop, self.last = (
            nn.BatchNorm1d(inputs, momentum=1),
            nn.Dropout(0.2),
            nn.LazyLinear(outputs),
        )
        self.register_buffer("key", torch.tensor([2**40 + 1]))
        self.register_buffer("mask", torch.tensor([True, False]))

    def forward(self, inputs):
        return self.last(self.drop(self.norm(inputs)))


def test_a_linear_module_gives_the_built_in_models_contributions():
    # Both start at zero in regression, and one-hot weights are the built-in category weights.
    options = {"label": "outcome", "rounds": 3, "measure": ALL_MEASURES, "algorithm": "fednova"}
    ours, theirs = (
        fedmerit.run(sites(task="regression"), model=m, **options) for m in ("linear", zero_linear)
    )
    for measure in ALL_MEASURES:
        assert values(theirs, measure) == pytest.approx(values(ours, measure), abs=1e-5)


@pytest.mark.parametrize("algorithm", [name for name in list(ALGORITHMS)[1:] if name != "fedper"])
def test_every_algorithm_trains_a_module_as_it_does_the_built_in_model(algorithm):
    options = {
        "label": "outcome",
        "rounds": 3,
        "epochs": 1,
        "measure": "none",
        "algorithm": algorithm,
    }
    ours, theirs = (
        fedmerit.run(NUMBERS, model=model, **options) for model in ("linear", zero_linear)
    )
    assert theirs.sites["utility"].to_list() == pytest.approx(
        ours.sites["utility"].to_list(), abs=1e-5
    )


@pytest.mark.parametrize("algorithm", ["scaffold", "qfedavg", "fedper", "apfl", "fedamp"])
def test_algorithms_keep_running_statistics_sound(tmp_path, algorithm):
    options = {"label": "outcome", "rounds": 3, "epochs": 2, "measure": "none", "out": tmp_path}
    assert (
        fedmerit.run(NUMBERS, model=Normalised, algorithm=algorithm, **options)["model"]["r2"] > 0.3
    )
    saved = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert all(
        (tensor >= 0).all() for name, tensor in saved.items() if name.endswith("running_var")
    )
    assert fedmerit.predict(tmp_path, NUMBERS["a"], model=Normalised, site="a").height == 200


def test_batchnorm_statistics_are_averaged_and_integer_buffers_keep_their_type(tmp_path):
    random = np.random.default_rng(0)
    data = {
        s: (random.normal(mean, 1, (rows, 3)), np.arange(rows) % 2)
        for s, mean, rows in [("a", 5, 60), ("b", -3, 20)]
    }
    fedmerit.run(
        data,
        model=Normalised,
        validation=data["a"],
        rounds=2,
        epochs=1,
        batch_size=64,
        out=tmp_path,
    )
    saved = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    pooled = np.vstack([inputs for inputs, _ in data.values()]).mean(axis=0)
    assert saved["norm.running_mean"] == pytest.approx(pooled, abs=1e-5)
    assert (saved["norm.num_batches_tracked"].dtype, saved["norm.num_batches_tracked"].item()) == (
        np.int64,
        2,
    )
    assert (saved["key"].tolist(), saved["mask"].tolist()) == ([2**40 + 1], [True, False])
    module = Normalised(3, 1).eval()
    module.load_state_dict({name: torch.tensor(tensor) for name, tensor in saved.items()})
    expected = torch.sigmoid(module(torch.tensor(data["b"][0]).float()))[:, 0].tolist()
    assert fedmerit.predict(tmp_path, data["b"][0], model=Normalised)[
        "score"
    ].to_list() == pytest.approx(expected, abs=1e-5)
    with pytest.raises(fedmerit.InputError, match="If you trust that code"):
        fedmerit.predict(tmp_path, data["b"][0])


def test_dropout_and_a_lone_last_row_survive_workers_and_resume(tmp_path):
    class Interrupt(ProgressListener):
        def round_done(self, record):
            if record.number == 1:
                raise KeyboardInterrupt

    tables, state = sites((47, 47, 60)), torch.get_rng_state()
    options = {"label": "outcome", "model": Normalised, "rounds": 3}
    whole = fedmerit.run(tables, workers=1, **options)
    assert whole["sites"]["a"]["rows_train"] == 33
    with pytest.raises(KeyboardInterrupt):
        run_study(gather(tables, {**options, "out": tmp_path}), Interrupt())
    assert dict(fedmerit.run(tables, workers=4, out=tmp_path, resume=True, **options)) == dict(
        whole
    )
    assert torch.equal(state, torch.get_rng_state())


def test_a_costly_model_falls_back_and_says_so():
    class Stop(ProgressListener):
        def planned(self, plan):
            raise StopIteration(plan)

    def plan(model):
        with pytest.raises(StopIteration) as stop:
            run_study(
                gather(sites((3000,) * 6), {"label": "outcome", "model": model, "rounds": 500}),
                Stop(),
            )
        return stop.value.value

    assert plan("linear").measures == ("aumann-shapley", "shapley", "loo")
    assert (plan(zero_linear).measures, plan(zero_linear).notices[-1].kind) == (
        ("aumann-shapley", "shapley-additive"),
        "cheaper-measure",
    )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("nowhere:make", "cannot be loaded"),
        ("resnet", "module:factory"),
        (lambda inputs, outputs: "net", "must return a torch.nn.Module"),
        (lambda inputs, outputs: nn.Linear(inputs, 7), "7 outputs a row, not 1"),
        (lambda inputs, outputs: nn.Linear(99, outputs), "inputs of shape"),
    ],
)
def test_a_bad_factory_is_refused_before_training(model, message):
    with pytest.raises(fedmerit.InputError, match=message):
        fedmerit.run(sites(), label="outcome", model=model)


def test_bad_datasets_are_refused_by_site():
    good = (np.zeros((30, 2, 2)), np.arange(30) % 2)
    for bad, message in [
        ((np.zeros((30, 3)), good[1]), "inputs differ"),
        ((good[0], good[1][1:]), "Site 'b'.*unequal"),
    ]:
        with pytest.raises(fedmerit.InputError, match=message):
            fedmerit.run({"a": good, "b": bad}, model=zero_linear)
    with pytest.raises(fedmerit.InputError, match="needs a PyTorch module"):
        fedmerit.run({"a": good, "b": good})


def test_the_command_finds_a_module_in_the_working_folder(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\ndef make(i, o): return torch.nn.Linear(i, o)\n"
    )
    paths = write(tmp_path, sites() | {"new": table(9, 0)})
    command(
        "run",
        *paths[:3],
        "--label",
        "outcome",
        "--model",
        "mine:make",
        "--rounds",
        2,
        "--out",
        "run",
        cwd=tmp_path,
    )
    assert "9 predictions" in command("predict", "run", "new.csv", "--out", "out.csv", cwd=tmp_path)


def test_the_core_runs_without_extras_and_names_the_missing_one(tmp_path):
    program = """
import sys
sys.modules.update(dict.fromkeys(["torch", "nvflare", "flwr", "pandas", "sklearn", "gmpy2"]))
import fedmerit
options = {"label": "outcome", "rounds": 1}
fedmerit.run(sys.argv[1:], out="run", **options)
for attempt in (
    lambda: fedmerit.run(sys.argv[1:], model="mine:make", **options),
    lambda: fedmerit.run(engine="flare", **options),
    lambda: __import__("fedmerit.flower"),
):
    try:
        attempt()
    except fedmerit.InputError as error:
        print(error)
"""
    output = subprocess.check_output(
        [sys.executable, "-c", program, *write(tmp_path, sites())], cwd=tmp_path, text=True
    )
    for extra in ("torch", "flare", "flower"):
        assert f'pip install "fedmerit[{extra}]"' in output
