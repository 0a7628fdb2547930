"""Rewrites the generated pages of the manual: `python -m fedmerit.cli.reference docs`."""

import sys
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path

from pydantic.fields import FieldInfo

from fedmerit.cli.flags import explanation
from fedmerit.core.errors import either
from fedmerit.core.options import declared, flag
from fedmerit.core.registry import Method
from fedmerit.deploy.messages import PERMISSIONS, every_query
from fedmerit.fairness.settings import MITIGATIONS
from fedmerit.models.registry import FAMILIES
from fedmerit.models.training.algorithms import ALGORITHMS
from fedmerit.payouts.settings import REWARDS
from fedmerit.runs.study.settings import OPTIONS
from fedmerit.runs.study.titles import title
from fedmerit.runs.study.vertical import PROTOCOLS

REGISTERS: dict[str, Mapping[str, Method]] = {
    "--model": FAMILIES,
    "--algorithm": ALGORITHMS,
    "--reward": REWARDS,
    "--mitigation": MITIGATIONS,
    "--protocol": PROTOCOLS,
}
RECOMMENDED = {
    "Predict from tables": "--model auto",
    "Publish odds ratios or coefficients": "--model glm",
    "Publish hazard ratios": "--model cox --time COLUMN",
    "Train a network on non-IID sites": "--algorithm fednova",
    "Give each site a personalised model": "--algorithm ditto",
    "Value each site's data": "--measure aumann-shapley",
    "Ask whether a site does harm": "--measure loo",
    "Share money": "--reward proportional",
    "Reward with models in place of money": "--reward rffl",
    "Close a gap between groups, in a network": "--mitigation constraint",
    "Close it in any model, if you may decide by group": "--mitigation hardt",
    "Join different columns about the same people": "--vertical --model trees",
    "The same, with the gradients encrypted": "--vertical --protocol secureboost",
}
_INTRODUCTION = """\
# Options

A flag of `fedmerit run`, a key in a TOML study and a keyword of `fedmerit.run` share one name:
`--batch-size 64`, `batch-size = 64`, `batch_size=64`. Flags override the study file. The app, reports and
statements call an option by the title under "On pages".

```toml
files = ["north.csv", "south.xlsx"]   # or a table of site names: files.North = "north.csv"
label = "outcome"
measure = ["shapley", "loo"]
plant.south = "label-noise:0.3"       # any SITE=VALUE option can be a table
```

Paths in a study are relative to its file. Besides the options below there are `files`, `out`
(the run folder) and `validation` (a file of the coordinator's to score on; sites then train on all
their rows). Options that take several values can be repeated.

The exit code is 0 on success, 2 for bad input, 1 for a failed run or verification, and 130 after
Ctrl-C.
"""


def options_page() -> str:
    lines = [_INTRODUCTION]
    fields = OPTIONS.items()
    for topic, group in groupby(fields, key=lambda item: declared(item[1]).topic):
        lines += [f"## {topic}", "", "| Option | On pages | Meaning |", "|---|---|---|"]
        for name, field in group:
            written = f"{flag(name)} {declared(field).metavar}".strip()
            lines.append(f"| `{written}` | {title(name)} | {explanation(field)} |")
        lines.append("")
    for option, register in REGISTERS.items():
        if not any(method.settings for method in register.values()):
            continue
        lines += [
            f"## Settings of `{option}`",
            "",
            "| Method | `--set` | Meaning |",
            "|---|---|---|",
        ]
        for name, method in register.items():
            lines += [
                f"| `{name}` | `{usage(item)}` | {item[1].description} |"
                for item in method.settings.items()
            ]
        lines.append("")
    return "\n".join(lines)


def usage(item: tuple[str, FieldInfo]) -> str:
    """A setting's name, with its default if that is fixed."""
    name, default = item[0], item[1].default
    if default is None:
        return name
    return f"{name}={default}" if isinstance(default, str) else f"{name}={default:g}"


_STUDIES = {
    "epsilon": "with `--epsilon`",
    "exact": "no `--epsilon`",
    "open": "no `--secure-aggregation`",
    "horizontal": "horizontal",
    "sgd": "networks",
    "person": "with `--person`",
    "table": "`describe`",
    "formula": "with `--formula`",
    "imputes": "unless `--impute 0`",
    "random": "with `--site-effects random`",
    "no rule": "with `--min-count 1`",
}
_HEADING = "## The queries\n"
_LEAD = "A real site's [policy](deployment.md#a-sites-policy) allows them by the permissions in the headings."


def _families_with(trait: str) -> str:
    return either([f"`{name}`" for name, family in FAMILIES.items() if trait in family.traits])


def with_queries(page: str) -> str:
    """The page, with all that follows its heading written from the queries' own declarations."""
    lines = [page.partition(_HEADING)[0] + _HEADING, _LEAD, ""]
    ordered = sorted(every_query().values(), key=lambda query: PERMISSIONS.index(query.permission))
    for permission, queries in groupby(ordered, lambda query: query.permission):
        lines += [f"### `{permission}`", "", "| Query | Only | What leaves |", "|---|---|---|"]
        for query in queries:
            studies = ", ".join(
                _STUDIES.get(trait) or _families_with(trait) for trait in query.only_in
            )
            lines.append(f"| `{query.name}` | {studies} | {query.sentence()} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    docs = Path(sys.argv[1])
    (docs / "options.md").write_text(options_page(), "utf-8")
    leaving = docs / "what-leaves.md"
    leaving.write_text(with_queries(leaving.read_text("utf-8")), "utf-8")
