"""Secure sums on a real FLARE federation of six sites, three of which die: one at each stage.

The result must equal that of the same dropouts in one process, which the tests check against plain sums.
"""

import os
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from deployment import Deployment, Sandbox, flags, wait_until
from helpers import sites
from links import Link

import fedmerit
from fedmerit.deploy.analyst import asking
from fedmerit.deploy.engine import RemoteEngine

# By site: the stage at which it dies, in the sum of updates that follows this many others.
DEATHS = {"d": ("share", 5), "e": ("mask", 7), "f": ("unmask", 9)}
OPTIONS = {"model": "mlp", "label": "outcome", "rounds": 4, "measure": "none", "absent": "continue"}
HOOK = """
import os, pathlib, time
from fedmerit.federation.queries.masking import Sum
answer = Sum.compute
def dying(request, site):
    log = pathlib.Path({folder!r}, site.name + ".sums")
    names = dict.fromkeys([*(log.read_text().split() if log.exists() else ()), request.id])
    log.write_text(" ".join(names))
    if {deaths!r}.get(site.name) == (request.stage, len(names) - 1):
        log.with_suffix(".dying").touch()
        time.sleep(2)
        os._exit(1)
    return answer(request, site)
Sum.compute = dying
"""


def in_one_process(link):
    numbers, dead = {"": -1}, set()

    def meddle(site, request, reply):
        if hasattr(request, "stage"):
            number = numbers.setdefault(request.id, len(numbers) - 1)
            dead.update([site] * (DEATHS.get(site) == (request.stage, number)))
        return "silent" if site in dead else reply

    link.meddle = meddle
    with mock.patch.object(
        asking,
        "real_sites",
        lambda _, status: nullcontext(RemoteEngine(link, link.files, 1, status)),
    ):
        return link.run(**OPTIONS, secure_aggregation=True)


if __name__ == "__main__":
    sandbox = Sandbox()
    if not sandbox.prefix:
        sys.exit("This needs a network namespace (unshare, ip).")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            folder = Path(scratch)
            link = Link(folder)
            link.save(sites((100,) * 6))
            expected, real = in_one_process(link), Deployment(sandbox, folder, link.files)
            (folder / "hook").mkdir()
            (folder / "hook" / "sitecustomize.py").write_text(
                HOOK.format(folder=scratch, deaths=DEATHS)
            )
            with mock.patch.dict(
                os.environ, PYTHONPATH=f"{folder / 'hook'}:{os.environ.get('PYTHONPATH', '')}"
            ):
                real.start("coordinator", *link.files)
            real.submit("run", "--secure-aggregation", "--timeout", 60, *flags(OPTIONS))
            for site in DEATHS:
                wait_until((folder / f"{site}.dying").exists, real.log("run").read_text, 600)
                real.kill(site)
            real.finish("run")
            found = fedmerit.load(folder / "run")
            print(
                found.sites["rounds_attended"].to_list(),
                found["model"],
                expected["model"],
                sep="\n",
            )
            assert found["model"] == expected["model"] and found["sites"] == expected["sites"]
        finally:
            sandbox.close()
