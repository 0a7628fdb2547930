"""Writes the manual's reference from the code's declarations: `python -m fedmerit.cli.reference docs`."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from typer.main import get_group

from fedmerit.cli.commands import app
from fedmerit.cli.flags import explanation
from fedmerit.cli.methods import METHODS, RECOMMENDED, REGISTERS, usage
from fedmerit.core.errors import either
from fedmerit.core.options import Declaration, Need, declared, flag
from fedmerit.core.registry import Method
from fedmerit.data import words
from fedmerit.deploy.messages import PERMISSIONS, every_query
from fedmerit.deploy.site.policy import TEMPLATE
from fedmerit.models.registry import FAMILIES
from fedmerit.runs.study.settings import OPTIONS
from fedmerit.runs.study.titles import title

_INTRODUCTION = """\
# Options

A flag of `fedmerit run`, a key in a TOML study and a keyword of `fedmerit.run` share one name:
`--batch-size 64`, `batch-size = 64`, `batch_size=64`. Flags override the study file. The app, reports and
statements call an option by the title under "On pages". Most studies need only
[a few](../index.md#what-most-studies-need).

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


def _families_with(trait: str) -> str:
    return either([f"`{name}`" for name, family in FAMILIES.items() if trait in family.traits])


def queries_page() -> str:
    lines = [
        "# What leaves a site\n",
        "A site answers only these queries, and its [policy](policy.md) allows them by the permissions in "
        "the headings.",
        "*Enough* people are at least [`--min-count`](../privacy.md#the-rule-on-small-cells).\n",
    ]
    ordered = sorted(every_query().values(), key=lambda query: PERMISSIONS.index(query.permission))
    for permission, queries in groupby(ordered, lambda query: query.permission):
        lines += [f"## `{permission}`", "", "| Query | Only | What leaves |", "|---|---|---|"]
        for query in queries:
            studies = ", ".join(
                _STUDIES.get(trait) or _families_with(trait) for trait in query.only_in
            )
            lines.append(f"| `{query.name}` | {studies} | {query.sentence()} |")
        lines.append("")
    return "\n".join(lines)


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def commands_page() -> str:
    parts = ["# Commands\n", "Those that read files also take the study's [options](options.md).\n"]
    commands: Mapping[str, Any] = get_group(app).commands
    for name, command in commands.items():
        own = "".join(f"- `{typed}`: {text}\n" for typed, text in command.own_options().items())
        parts += [f"## `{name}`\n", f"{command.help}\n", *filter(None, [own])]
    return "\n".join(parts)


def methods_page() -> str:
    recommended = ((job, f"`{option}`") for job, option in RECOMMENDED.items())
    parts = ["# Methods\n", "## Recommended\n", _table(["To", "Use"], recommended)]
    for option, register in METHODS.items():
        rows = ((f"`{name}`", _described(own), own.source) for name, own in register.items())
        parts += [f"## `{option}`\n", _table(["Name", "What it does", "Source"], rows)]
    return "\n".join(parts)


def _described(method: Method) -> str:
    caveat = getattr(method, "caveat", "")
    return f"**{method.title}.** {method.meaning}{f' It {caveat}.' if caveat else ''}"


def combinations_page() -> str:
    parts = [
        "# Combinations\n",
        "Two choices go together unless one needs what the other rules out. An option without a value counts "
        "unless it is at its default.",
        "The files, a validation file and `--holdout 0` can rule out more.\n",
    ]
    for need in Need:
        needing = [name for name, own in _choices() if need in own.needs]
        ruling = [name for name, own in _choices() if need in own.rules_out]
        if needing:
            parts += [
                f"## Needs {need.value}\n",
                f"- **`{need.name}` is needed by** {_by_option(needing)}.",
            ]
            parts += [f"- **It is ruled out by** {_by_option(ruling)}.\n" if ruling else ""]
    return "\n".join(parts)


def _choices() -> Iterator[tuple[tuple[str, str], Method | Declaration]]:
    for option, register in METHODS.items():
        yield from (((option, name), own) for name, own in register.items())
    yield from (((flag(name), ""), declared(field)) for name, field in OPTIONS.items())


def _by_option(choices: Iterable[tuple[str, str]]) -> str:
    written = []
    for option, own in groupby(choices, lambda choice: choice[0]):
        first, *rest = (name for _, name in own)
        written.append(either([f"`{name}`" for name in (f"{option} {first}".strip(), *rest)]))
    return "; ".join(written)


def words_page() -> str:
    bracketed = {word for word in words.MISSING if word.startswith(("[", "(", "<"))}
    lists: dict[str, Iterable[str]] = {
        "Missing values": words.MISSING - bracketed,
        "Missing in brackets of any kind": {word[1:-1] for word in bracketed},
        "Missing among numbers": words.MAYBE_MISSING,
        "Yes": words.YES,
        "No": words.NO,
        "Classes that are the outcome": words.EVENTS,
        "Classes that are its absence": words.NON_EVENTS,
        "Negations": words.NEGATIONS,
        "Outcomes that are not favourable": words.HARMS,
        "Currencies": words.CURRENCIES | set(words.CURRENCY_SIGNS),
    }
    parts = ["# Words in files\n", "Case does not matter.\n"]
    for heading, own in lists.items():
        parts += [f"## {heading}\n", ", ".join(f"`{word}`" for word in sorted(own) if word) + "\n"]
    return "\n".join(parts)


def policy_page() -> str:
    return f"# A site's policy\n\nA new kit has this `policy.toml`.\n\n```toml\n{TEMPLATE}```\n"


PAGES = {
    "commands.md": commands_page,
    "options.md": options_page,
    "methods.md": methods_page,
    "combinations.md": combinations_page,
    "words.md": words_page,
    "policy.md": policy_page,
    "what-leaves.md": queries_page,
}

if __name__ == "__main__":
    for file, page in PAGES.items():
        (Path(sys.argv[1]) / "reference" / file).write_text(page(), "utf-8")
