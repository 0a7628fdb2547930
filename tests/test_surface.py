"""What programs may rely on. surface.json only ever gains entries.

To add what is new: PYTHONPATH=tests python tests/test_surface.py
"""

import inspect
import json
from pathlib import Path

import typer
from helpers import already_read, parties, patients, people

import fedmerit
import fedmerit.consortium
import fedmerit.flower
from fedmerit.cli.commands import app
from fedmerit.cli.deferred import complete
from fedmerit.cli.reference import REGISTERS
from fedmerit.deploy.site.policy import Policy
from fedmerit.runs.study.settings import OPTIONS
from fedmerit.valuation.measures import MEASURES

PINNED = Path(__file__).with_name("surface.json")


def python_names():
    public = {name: getattr(fedmerit, name) for name in fedmerit.__all__}
    public |= {
        f"consortium.{n}": getattr(fedmerit.consortium, n) for n in fedmerit.consortium.__all__
    }
    for name, value in (
        public | {"flower.WithContributions": fedmerit.flower.WithContributions}
    ).items():
        yield name
        if inspect.isclass(value):
            yield from (f"{name}.{member}" for member in vars(value) if member[0] != "_")
        if inspect.isfunction(value) or name.startswith("flower"):
            for place, own in enumerate(inspect.signature(value).parameters.values()):
                yield f"{name}({own.name}{f' at {place}' * (own.kind is own.POSITIONAL_OR_KEYWORD)})"


def flags():
    complete(app, [command.callback.__name__ for command in app.registered_commands])
    for name, command in typer.main.get_command(app).commands.items():
        yield name
        yield from (
            f"{name} {flag}" for own in command.params for flag in own.opts if flag[0] == "-"
        )


def methods():
    yield from (f"--measure {name}" for name in MEASURES)
    for option, register in REGISTERS.items():
        for name, method in register.items():
            yield from (f"{option} {name} {setting}".strip() for setting in ("", *method.settings))


def keys(value, path=""):
    """Those under site a, for keys that name a site."""
    for key, part in value.items() if hasattr(value, "items") else ():
        if key not in ("b", "c", "shop", "telco", "m", "settings"):
            yield f"{path}{key}"
            yield from keys(part, f"{path}{key}.")
    if isinstance(value, list) and value:
        yield from keys(value[0], path)


def result_keys():
    tables = already_read({site: people(300, seed) for seed, site in enumerate("abc")})
    quick = {"label": "hired", "rounds": 2, "model": "linear"}
    for options in (
        {"pool": 10, "sensitive": "sex", "fair": "statistical-parity", "plant": "a=free-rider"},
        {},
        {"topology": "ring", "advice": "all"},
        {"reward": "rffl", "measure": "none"},
        {"epsilon": 3, "secure_aggregation": True, "validation": tables["a"]},
    ):
        yield from keys(fedmerit.run(tables, **quick, **options))
    # Under their own names, since a key that only another model kept would be lost to these.
    timed = already_read({site: patients(300, seed) for seed, site in enumerate("abc")})
    for name, files, options in (
        ("default", tables, {"label": "hired", "rounds": 2}),
        ("glm", tables, {"label": "hired", "model": "glm"}),
        ("cox", timed, {"label": "died", "time": "months"}),
        ("trees", tables, {"label": "hired", "model": "trees", "set": "trees=3"}),
    ):
        yield from keys(fedmerit.run(files, **options), f"{name}:")
    yield from keys(
        {
            "vertical": fedmerit.run(
                parties(60), label="outcome", vertical=True, id="id", rounds=1
            )["vertical"]
        }
    )
    yield from keys(fedmerit.audit(tables, prediction="hired", sensitive="sex"), "audit():")
    yield from keys(fedmerit.check(tables, label="hired"), "check():")
    yield from keys(
        fedmerit.compare(tables, **quick, algorithm="fedavg,afl", seeds=1), "compare():"
    )


def surface():
    return {
        "python": python_names(),
        "flags": flags(),
        "options": OPTIONS,
        "policy": Policy.model_fields,
        "methods": methods(),
        "results": result_keys(),
    }


def test_nothing_promised_is_gone_and_nothing_new_is_unlisted():
    pinned = json.loads(PINNED.read_text())
    for part, names in surface().items():
        now, promised = set(names), set(pinned[part])
        assert promised - now == set(), "programs rely on these"
        assert now - promised == set(), "add these to surface.json"


if __name__ == "__main__":
    before = json.loads(PINNED.read_text()) if PINNED.exists() else {}
    after = {part: sorted({*names, *before.get(part, ())}) for part, names in surface().items()}
    PINNED.write_text(json.dumps(after, indent=1) + "\n")
