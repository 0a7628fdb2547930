"""What `check` prints. It is apart from the other summaries, which load every analysis."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedmerit.core.errors import InputError, listed, quoted, shell_word
from fedmerit.core.files import csv_bytes, write_files
from fedmerit.core.text import say, show_table
from fedmerit.data.stops import entry_for
from fedmerit.models.wording import task_sentence


def show_files(files: Mapping[str, Any]) -> None:
    show_table(
        ["Site", "File", "Read as", "Rows", "Columns"],
        [
            [
                site,
                found["file"],
                ", ".join(f"{what}: {how}" for what, how in found["reading"].items()),
                (f"{found['rows']:,}" if found["rows"] else "private")
                + f" ({found.get('people', 0):,} people)" * ("people" in found),
                f"{found['columns']:,}",
            ]
            for site, found in files.items()
        ],
        text_columns=3,
    )


def show_check(found: Mapping[str, Any]) -> None:
    labels = found.get("labels", {})
    rows = [
        [
            f"{name} ({labels[name]})" if name in labels else name,
            column["kind"],
            "yes" if column["gaps"] else "no",
            _contents(column),
        ]
        for name, column in found["columns"].items()
    ]
    show_table(["Column", "Kind", "Missing", "Over all sites"], rows, text_columns=4)
    if "people" in found:
        say(f"{found['people']:,} people with a label are in every file.")
    if "task" in found:
        sentence = task_sentence(found["label"], found["task"], list(found["classes"]))
        counts = ", ".join(f"{name}: {rows:,}" for name, rows in found["classes"].items())
        say(f"Task ({found['task']}): predict {sentence}.{f' Rows of {counts}.' if counts else ''}")
    else:
        say("Give --label to check the label too, and to look for columns that leak it.")
    for warning in found["warnings"]:
        prefix, style = ("Warning", "yellow") if warning["caution"] else ("Note", "")
        if warning["stops"]:
            entry = shell_word(entry_for(warning["kind"], warning["column"]))
            say(
                f"Stop: {warning['detail']} If the data are right, a run needs --accept {entry}.",
                "red",
            )
        else:
            say(f"{prefix}: {warning['detail']}", style)
    if not any(warning["caution"] for warning in found["warnings"]):
        say("No disagreement between the sites was found.", "green")


def write_copies(found: Mapping[str, Any], path: Path) -> None:
    if "copies" not in found:
        raise InputError(
            "--copies needs --label and files of your own, without --epsilon or --keep-replies. A real "
            "site finds its list in its kit, as copies.csv."
        )
    if path.exists():
        raise InputError(f"--copies {quoted(str(path), 300)} exists already. Name a new file.")
    lines = [(site, *pair) for site, pairs in found["copies"].items() for pair in pairs]
    write_files(path.parent, {path.name: csv_bytes(("site", "line", "repeats_line"), lines)})
    say(f"{len(lines):,} lines are listed in {quoted(str(path), 300)}.")


def _contents(column: Mapping[str, Any]) -> str:
    if column["kind"] == "category":
        return listed(column["categories"], 5)
    unit = " (days since 1970)" if column["kind"] == "date" else ""
    return f"mean {column['mean']:.6g}, deviation {column['deviation']:.4g}{unit}"
