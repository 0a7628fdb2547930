"""Stopping a run in every way, and continuing it."""

import errno
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import command, run_network, sites, table, write
from report_cache import reports_drawn_once  # noqa: F401

import fedmerit
from fedmerit.core import files

OPTIONS = {
    "label": "outcome",
    "measure": "shapley,shapley-round",
    "model": "mlp",
    "participation": 0.7,
    "dropout": 0.1,
}
FLAGS = [part for name, value in OPTIONS.items() for part in (f"--{name}", str(value))]
ROUNDS = 80


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data"), sites())


@pytest.fixture(scope="module")
def unbroken(paths, tmp_path_factory):
    return run_network(paths, **OPTIONS, rounds=ROUNDS, out=tmp_path_factory.mktemp("unbroken"))


def start(paths, folder, setup="pass"):
    program = f"import resource, signal, fedmerit.cli; {setup}; fedmerit.cli.main()"
    arguments = [
        sys.executable,
        "-c",
        program,
        "run",
        *paths,
        *FLAGS,
        "--rounds",
        str(ROUNDS),
        "--out",
        folder,
        "--resume",
    ]
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def ledger(folder):
    return (folder / "ledger.jsonl").read_bytes() if (folder / "ledger.jsonl").exists() else b""


def wait_for_lines(process, folder, lines):
    deadline = time.monotonic() + 120
    while ledger(folder).count(b"\n") < lines:
        assert process.poll() is None or ledger(folder).count(b"\n") >= lines, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def assert_same(folder, unbroken):
    for name in ("contributions.csv", "results.json", "model.safetensors", "report.html"):
        assert (folder / name).read_bytes() == (unbroken.folder / name).read_bytes()
    assert fedmerit.verify(folder)
    assert not (folder / "checkpoint.safetensors").exists()


@pytest.mark.slow
def test_kills_at_random_moments_lose_nothing(paths, unbroken, tmp_path):
    random, folder = np.random.default_rng(0), tmp_path / "run"
    for lines in [0, 1, *sorted(random.integers(2, ROUNDS, 3)), ROUNDS + 3]:
        before, process = ledger(folder), start(paths, folder)
        wait_for_lines(process, folder, lines)
        time.sleep(random.random() / 50)
        process.kill()
        process.communicate()
        assert ledger(folder).startswith(before)
    command("run", "--resume", "--out", folder)
    assert_same(folder, unbroken)


@pytest.mark.slow
def test_ctrl_c_and_a_second_process_lose_nothing(paths, unbroken, tmp_path):
    process = start(paths, tmp_path, "signal.signal(signal.SIGINT, signal.default_int_handler)")
    wait_for_lines(process, tmp_path, 5)
    process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(fedmerit.InputError, match="Another process"):
            run_network(out=tmp_path, resume=True)
    finally:
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)
    output = process.communicate()[0]
    assert (process.returncode, "--resume" in output, "Traceback" in output) == (130, True, False)
    run_network(out=tmp_path, resume=True, workers=1)
    assert_same(tmp_path, unbroken)


@pytest.mark.slow
def test_a_real_write_failure_loses_nothing(paths, unbroken, tmp_path):
    process = start(paths, tmp_path, "resource.setrlimit(resource.RLIMIT_FSIZE, (40_000,) * 2)")
    output = process.communicate()[0]
    assert (process.returncode, "Cannot write" in output, "Traceback" in output) == (1, True, False)
    assert len(ledger(tmp_path)) == 40_000
    run_network(out=tmp_path, resume=True)
    assert_same(tmp_path, unbroken)


def fill_disk_at(monkeypatch, failing_write):
    write_file, count = files._write, iter(range(10**6))

    def write_half(path, mode, content):
        if next(count) != failing_write:
            return write_file(path, mode, content)
        write_file(path, mode, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(files, "_write", write_half)


@pytest.mark.slow
def test_a_full_disk_at_each_write_loses_nothing(paths, tmp_path, monkeypatch):
    whole = run_network(paths, **OPTIONS, rounds=2, out=tmp_path / "whole")
    # Two opening files, four closing ones, and two writes for each of six entries.
    for failing in range(18):
        folder = tmp_path / str(failing)
        with (
            monkeypatch.context() as patch,
            pytest.raises(fedmerit.RunError, match="No space left"),
        ):
            fill_disk_at(patch, failing)
            run_network(paths, **OPTIONS, rounds=2, out=folder)
        assert (
            run_network(paths, **OPTIONS, rounds=2, out=folder, resume=True).digest == whole.digest
        )
        assert_same(folder, whole)


def test_resume_refuses_any_change(tmp_path, monkeypatch):
    paths, folder = write(tmp_path, sites()), tmp_path / "run"
    options = {"label": "outcome", "rounds": 4, "out": folder, "resume": True}
    with monkeypatch.context() as patch, pytest.raises(fedmerit.RunError):
        fill_disk_at(patch, 8)
        run_network(paths, **options)
    with pytest.raises(fedmerit.InputError, match="unfinished"):
        fedmerit.verify(folder)
    with pytest.raises(fedmerit.InputError, match="--seed was 0 and is now 1"):
        run_network(paths, **options, seed=1)
    with pytest.raises(fedmerit.InputError, match=r"sites have changed \('c'\)"):
        run_network(paths[:2], **options)
    for path in (
        folder / "checkpoint.safetensors",
        folder / "schema.json",
        folder / "ledger.jsonl",
    ):
        original = path.read_bytes()
        path.write_bytes(original[:-70] + bytes([original[-70] ^ 1]) + original[-69:])
        with pytest.raises(fedmerit.RunError):
            run_network(paths, **options)
        path.write_bytes(original)
    write(tmp_path, {"b": table(150, 77)})
    with pytest.raises(fedmerit.InputError, match=r"'b.csv' of site 'b' has changed"):
        run_network(paths, **options)
