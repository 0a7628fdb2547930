"""A real FLARE federation on this machine, in a network namespace with loopback alone."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time

from helpers import COMMAND
from typer.testing import CliRunner

from fedmerit import consortium
from fedmerit.cli.commands import app
from fedmerit.cli.deferred import complete
from fedmerit.core.errors import InputError
from fedmerit.deploy.kits.kit import Kit

LONG_HOST = f"{'federation-' * 5}hub.{'research-' * 4}net.hospital.invalid"


class Sandbox:
    """Runs commands where they can reach each other and nothing else, if the system allows it."""

    def __init__(self):
        self.prefix, self._processes = [], []
        for flags in (["-n"], ["-rn"]):
            script = "ip link set lo up && echo up && exec cat"
            with contextlib.suppress(FileNotFoundError):
                holder = subprocess.Popen(
                    ["unshare", *flags, "sh", "-c", script],
                    stdin=-1,
                    stdout=-1,
                    stderr=subprocess.DEVNULL,
                )
                if holder.stdout.readline():
                    user = ["-U", "--preserve-credentials"] * (flags == ["-rn"])
                    self.prefix, self._processes = (
                        ["nsenter", "-t", str(holder.pid), "-n", *user],
                        [holder],
                    )
                    return

    def start(self, arguments, log, **keywords):
        with log.open("a") as file:
            process = subprocess.Popen(
                [*self.prefix, *map(str, arguments)],
                stdout=file,
                stderr=file,
                start_new_session=True,
                **keywords,
            )
        self._processes.append(process)
        return process

    def close(self):
        for process in reversed(self._processes):
            process.kill()
            process.wait()


def wait_until(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what()}"
        time.sleep(0.05)


def in_process(*arguments, code=0):
    """The command's output, without the cost of a new process."""
    words = list(map(str, arguments))
    complete(app, words)
    done = CliRunner().invoke(app, words)
    if isinstance(done.exception, InputError):
        assert code == 2, done.exception
        return str(done.exception)
    assert done.exit_code == code, (done.output, done.exception)
    return done.output


def as_of_ba4158c(folder):
    """Turn a kit into one as that release wrote it: FLARE's settings allow the classes of that time."""
    if (path := folder / "local/resources.json").exists():
        text = path.read_text().replace("fedmerit.deploy.flare", "fedmerit.engines.flare")
        path.write_text(text.replace("components.SiteExecutor", "components.Desk"))


def as_of_87ea3ab(folder):
    """That release also had no list of members, and kept the shared keys in fedmerit.json."""
    kit = Kit(folder)
    stored = {"role": kit.role, **kit.contacts().model_dump()}
    (folder / "fedmerit.json").write_text(json.dumps(stored))
    (folder / "members.json").unlink()
    shutil.rmtree(folder / "keys")
    as_of_ba4158c(folder)


def flags(options):
    return [part for name, own in options.items() for part in (f"--{name.replace('_', '-')}", own)]


class Deployment:
    def __init__(self, sandbox, folder, files, host="localhost", asks=False):
        self.sandbox, self.folder, self.files, self.parties = sandbox, folder, files, {}
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.kits = self.provision("kits", host)
        # As with the flare extra alone. FLARE would import PyTorch at the end of every job.
        (folder / "hidden").mkdir()
        (folder / "hidden" / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
        for site in () if asks else files:
            policy = self.kits[site] / "policy.toml"
            policy.write_text(policy.read_text().replace('= "ask"', '= "automatic"'))

    def provision(self, name, host="localhost"):
        found = consortium.provision(self.files, out=self.folder / name, host=host, port=self.port)
        return {owner.split(" ", 1)[1]: path for owner, path in found.items()}

    def start(self, *names):
        path = filter(None, (str(self.folder / "hidden"), os.environ.get("PYTHONPATH")))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
        for name in names:
            role = (
                ["coordinator", self.kits[name]]
                if name == "coordinator"
                else ["site", self.kits[name], self.files[name]]
            )
            self.log(name).unlink(missing_ok=True)
            self.parties[name] = self.sandbox.start(
                [*COMMAND, *role], self.log(name), cwd=self.folder, env=environment
            )
        for name in names:
            self.await_ready(name)

    def await_ready(self, name):
        def is_ready():
            assert self.parties[name].poll() is None, self.log(name).read_text()
            return "Ready for" in self.log(name).read_text()

        wait_until(is_ready, self.log(name).read_text)

    def kill(self, name):
        os.kill(self.parties[name].pid, signal.SIGKILL)
        self.parties[name].wait()

    def log(self, name):
        return self.folder / f"{name}.log"

    def await_text(self, name, text):
        wait_until(
            lambda: text in self.log(name).read_text(),
            lambda: f"{text} in {self.log(name).read_text()}",
        )

    def submit(self, name, *given, kit=None):
        arguments = ["run", "--engine", "flare", "--kit", kit or self.kits["analyst"], *given]
        self.log(name).unlink(missing_ok=True)
        self.parties[name] = self.sandbox.start(
            [*COMMAND, *arguments, "--out", self.folder / name], self.log(name), cwd=self.folder
        )

    def await_round(self, name, number):
        ledger = self.folder / name / "ledger.jsonl"

        def reached():
            assert self.parties[name].poll() is None, self.log(name).read_text()
            return ledger.exists() and ledger.read_bytes().count(b"\n") >= number + 2

        wait_until(reached, self.log(name).read_text)

    def finish(self, name, code=0):
        found, output = self.parties[name].wait(400), self.log(name).read_text()
        assert (found, "Traceback" in output) == (code, False), output
        return output
