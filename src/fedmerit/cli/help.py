"""A command's help: one screen by default, and every option on request.

The short form is written here, and not read from the options' declarations, since those load NumPy and
Polars. The tests hold the two together.
"""

import shutil
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, get_type_hints

import typer
from typer.core import TyperCommand

from fedmerit.core.errors import InputError, either, quoted

# By heading, each option as it is typed and what it does.
Sections = Mapping[str, Mapping[str, str]]

ALL, TOPIC = "--help-all", "--help-on"
_WIDEST, _WIDEST_NAME = 100, 27
# fmt: off
COMMON: Sections = {
    "Data": {
        "--label COLUMN": "The column to predict.",
        "--positive A,B": "Which of its values are the outcome.",
        "--time COLUMN": "The follow-up time, for a survival study.",
        "--site-column COLUMN": "Split one file into sites by this column.",
        "--person COLUMN": "The id, where a person has several rows.",
        "--keep A,B": "Use only these columns as inputs.",
        "--drop A,B": "Leave these columns out.",
        "--where FILTER": 'Use only some rows, such as "AGE >= 70".',
        "--missing TEXT": "A code for a missing value, such as -999.",
        "--rename SITE:OLD=NEW": "Match a site's column name to the others'.",
        "--accept KIND": "Go on after a stop, if the data are right.",
    },
    "Model": {
        "--model NAME": "auto (the default), glm, cox, trees or mlp.",
        "--formula TERMS": 'A regression\'s terms, such as "AGE * SEX".',
        "--reference COLUMN=LEVEL": "The level to compare the others with.",
    },
    "Rewards": {
        "--pool AMOUNT": "The money to share, such as 10000.00.",
        "--currency CODE": "Its currency, such as EUR.",
        "--split PART=PERCENT": "Such as base=10,rows=30,merit=60.",
        "--cost [SITE=]AMOUNT": "What taking part costs a site.",
        "--costs-first": "Repay those costs, and share what is left.",
        "--floor [SITE=]AMOUNT": "The least that a site gets.",
        "--cap [SITE=]AMOUNT": "The most that a site gets.",
        "--since RUN": "Pay only for rows that are new since that run.",
    },
    "Fairness": {
        "--sensitive A,B": "Columns whose groups are compared.",
        "--fair NAME": "Close a gap, such as equal-opportunity.",
    },
    "Privacy": {
        "--secure-aggregation": "Show the analyst only totals over the sites.",
        "--epsilon BUDGET": "Train with differential privacy.",
    },
    "Running": {
        "--engine NAME": "local (the default), ray, or flare for real sites.",
        "--kit DIR": "The analyst's kit, for real sites.",
        "--resume": "Continue the unfinished run in --out.",
    },
}
# fmt: on


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = [part for word in args for part in word.split("=", 1)]
        if ALL in args:
            typer.echo(self._page(ctx, self._sections()))
            raise typer.Exit
        if TOPIC in words:
            typer.echo(self._topic("".join(words[words.index(TOPIC) + 1 :][:1])))
            raise typer.Exit
        return super().parse_args(ctx, args)

    def get_help(self, ctx: Any) -> str:
        if (common := getattr(self.callback, "common_options", None)) is None:
            return self._page(ctx, self._sections())
        sections = {"Options": self.own_options()} | {
            heading: {name: text for name, text in own.items() if name.split()[0] in common}
            for heading, own in COMMON.items()
        }
        more = f"{ALL} shows every option, and {TOPIC} TOPIC those of one topic."
        return f"{self._page(ctx, sections)}\n\n{more}"

    def own_options(self) -> Mapping[str, str]:
        """Its arguments, and the options that are not a study's."""
        return self._sections()["Options"]

    def _page(self, ctx: Any, sections: Sections) -> str:
        usage = " ".join(["Usage:", ctx.command_path, *self.collect_usage_pieces(ctx)])
        return f"{usage}\n{textwrap.fill(self.help or '', _width())}\n\n{_listed(sections)}"

    def _sections(self) -> Sections:
        found: dict[str, dict[str, str]] = {"Options": {}}
        hints = get_type_hints(self.callback, include_extras=True)
        for own in sorted(self.params, key=lambda own: own.param_type_name):
            heading = getattr(own, "rich_help_panel", None) or "Options"
            found.setdefault(heading, {})[_as_typed(own)] = _meaning(own, hints.get(own.name or ""))
        return found

    def _topic(self, name: str) -> str:
        """Without a name, the topics that there are."""
        sections = self._sections()
        topics = {own.lower().replace(" ", "-"): own for own in sections if own != "Options"}
        if topic := topics.get(name.lower().replace(" ", "-")):
            return _listed({topic: sections[topic]})
        known = f"{TOPIC} takes {either(list(topics))}." if topics else "--help shows every option."
        if name:
            raise InputError(f"There is no topic {quoted(name)}. {known}")
        return textwrap.fill(known, _width(), break_on_hyphens=False)


def _as_typed(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return str(parameter.metavar or parameter.name.upper())
    names = " / ".join([*parameter.opts, *parameter.secondary_opts])
    value = parameter.metavar or ("N" if parameter.type.name.startswith("int") else "TEXT")
    return names if parameter.is_flag else f"{names} {value}"


def _meaning(parameter: Any, hint: Any) -> str:
    # Under some versions of Click, Typer loses an argument's help, so its declaration is read.
    text = parameter.help or hint.__metadata__[0].help
    default = parameter.opts[0] if parameter.default is True else parameter.default
    if parameter.required and parameter.param_type_name == "option":
        return f"{text} Required."
    is_shown = not parameter.required and default is not False and default not in (None, "")
    return f"{text} Default: {default}." if is_shown else text


def _width() -> int:
    return max(60, min(_WIDEST, shutil.get_terminal_size().columns))


def _listed(sections: Sections) -> str:
    longest = max((len(name) for own in sections.values() for name in own), default=0)
    return "\n".join(_lines(sections, min(longest, _WIDEST_NAME) + 4))


def _lines(sections: Sections, indent: int) -> Iterator[str]:
    for heading, options in sections.items():
        if options:
            yield f"{heading}:"
        for name, meaning in options.items():
            lines = textwrap.wrap(meaning, _width() - indent, break_on_hyphens=False)
            beside = lines.pop(0) if lines and len(name) + 4 <= indent else ""
            yield (f"  {name}".ljust(indent) + beside).rstrip()
            yield from (" " * indent + line for line in lines)
