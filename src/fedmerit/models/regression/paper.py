"""The paper's tables, ready to paste: baseline characteristics, coefficients and a methods paragraph."""

import io
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import chain, groupby
from operator import attrgetter

from fedmerit.core.errors import listed, quoted
from fedmerit.core.files import csv_bytes, visible
from fedmerit.core.text import Data
from fedmerit.core.version import __version__
from fedmerit.data.changes import Change, changes_in
from fedmerit.models import flow
from fedmerit.models.regression import coefficients, figures

FOLDER, WITHHELD = "paper", "*"


@dataclass(frozen=True)
class Table:
    name: str
    caption: str
    header: list[str]
    lines: list[list[str]]


@dataclass(frozen=True)
class Words:
    """From the model's family: its name and rows, the caption's notes, and the methods' further sentences."""

    lead: str
    notes: list[str]
    further: list[str]


def baseline_table(results: Data) -> Table:
    everyone, *lines = results["baseline"]
    totals, rows, last = everyone["counts"], [], None
    label = coefficients.labelled(results, results["label"])
    names = ["All", *(f"{label}: {name}" for name in results["classes"])]
    for line in lines:
        title = {"missing": "Missing, n (%)", "level": f"{line['level']}, n (%)"}.get(
            line["kind"], "Mean (SD)"
        )
        cells = [_cell(line, place, total) for place, total in enumerate(totals)]
        column = "" if line["column"] == last else coefficients.labelled(results, line["column"])
        rows.append([column, title, *cells])
        last = line["column"]
    caption = (
        "Baseline characteristics of the rows fitted, before any imputation or weighting. "
        "Percentages are of each column's n."
    )
    if any(WITHHELD in row[2:] for row in rows):
        least = results["settings"]["min_count"]
        caption += f" {WITHHELD} Withheld: under {least} people, or it would show such a count."
    header = [f"{name} (n = {total:,})" for name, total in zip(names, totals, strict=False)]
    return Table("baseline", caption, ["Characteristic", "", *header], rows)


def _cell(line: Data, place: int, total: int) -> str:
    if (count := line["counts"][place]) is None or (
        line["means"] and count and line["means"][place] is None
    ):
        return WITHHELD
    if not line["means"]:
        return f"{count:,} ({count / total:.1%})" if total else "0"
    mean, deviation = line["means"][place], line["deviations"][place] or 0
    if mean is None:
        return ""
    if line["kind"] == "date":
        return f"{date(1970, 1, 1) + timedelta(round(mean))} ({deviation:,.0f} days)"
    spread = line["deviations"][0] or 1
    digits = next((own for own in range(1, 9) if spread * 10**own >= 10), 9) if spread < 1000 else 0
    return f"{mean:,.{digits}f} ({deviation:,.{digits}f})"


def _effect(line: coefficients.Line) -> str:
    if not line.interval:
        return line.problem or line.effect
    return f"{line.effect} ({line.interval}){f', {line.problem}' if line.problem else ''}"


def coefficient_table(name: str, results: Data, caption: str, problems: Data) -> Table:
    table, terms, tests = (
        coefficients.coefficient_table(results, problems),
        results["fit"]["terms"],
        results.get("tests", {}),
    )
    lines, seen = [], set()
    for line in table["lines"]:
        group, is_spline = terms[line.term]["group"], coefficients.is_of_a_spline(line.term)
        joint = (
            coefficients.p_value(tests[group]["p"]) if group in tests and group not in seen else ""
        )
        if not is_spline:
            lines.append(
                [line.title, line.reference, _effect(line), "" if line.problem else line.p, joint]
            )
        elif group not in seen:
            bend = tests.get(f"{group}, non-linear part")
            said = f"; non-linearity: {coefficients.p_sentence(bend['p'])}" if bend else ""
            lines.append([group, "", f"Spline{said}", "", joint])
        seen.add(group)
    header = ["Term", "Reference", f"{table['effect']} (95% CI)", "p", "Joint p"]
    width = len(header) - (not tests)
    return Table(name, caption, header[:width], [line[:width] for line in lines])


def subgroup_table(results: Data, problems: Data) -> Table:
    found, table = results["subgroups"], figures.subgroup_forest(results, problems)
    sizes = ", ".join(
        f"{level} (n = {own['fit']['rows']:,})" for level, own in found["levels"].items()
    )
    lines = [
        [term, level, _effect(own), p]
        for (term, level, p), own in zip(table["heads"], table["lines"], strict=True)
    ]
    header = ["Term", found["column"], f"{table['effect']} (95% CI)", "p for interaction"]
    return Table(
        "subgroups",
        f"The same model in each subgroup of {found['column']}: {sizes}.",
        header,
        lines,
    )


def methods_paragraph(results: Data, words: Words) -> str:
    parts = _of_the_study(results, words.lead), words.notes, _of_the_terms(results), words.further
    return " ".join((*chain(*parts), *_of_the_tools(results)))


def _of_the_study(results: Data, lead: str) -> Iterator[str]:
    settings, classes, sites = results["settings"], results["classes"], len(results["sites"])
    yield f"Data from {sites:,} sites were analysed by federated regression, from sums over each site's rows."
    if found := flow.sentence(results):
        yield found
    each = changes_in(settings)
    if changes := [_changed(*own) for _, own in groupby(each, attrgetter("option", "site", "key"))]:
        yield f"To harmonise the data, {'; '.join(changes)}."
    if codes := settings.get("missing"):
        yield f"These codes counted as missing values: {listed(codes, 40)}."
    event = f" being {quoted(classes[1])}" if len(classes) == 2 else ""
    time, start = settings.get("time"), settings.get("start")
    span = f"days from {quoted(start)} to {quoted(time)}" if start else time and quoted(time)
    yield f"The outcome was {f'the time ({span}) to ' if time else ''}{quoted(results['label'])}{event}."
    if later := flow.later_rows(results):
        yield f"For validation in time, a fit on all other rows was scored on those{later}."
    groups = dict.fromkeys(own["group"] for own in results["fit"]["terms"].values() if own["group"])
    yield f"{lead} had the terms {listed((coefficients.labelled(results, own) for own in groups), 100)}."
    if settings.get("site_effects") == "fixed":
        yield "Each site had an intercept of its own."
    if penalty := results["fit"]["penalty"]:
        yield f"The standardised coefficients had a ridge penalty of {penalty:g}."


def _changed(own: Change, *more: Change) -> str:
    pairs = (pair for change in (own, *more) for pair in change.codes)
    codes = ", ".join(f"{quoted(old)} as {quoted(new) if new else 'missing'}" for old, new in pairs)
    how = {
        "rename": f"taken as {quoted(own.name)}",
        "recode": f"recoded ({codes})",
        "scale": f"multiplied by {own.factor:g}",
    }
    return (
        f"{quoted(own.column)}{f' at {quoted(own.site)}' if own.site else ''} was {how[own.option]}"
    )


def _of_the_terms(results: Data) -> Iterator[str]:
    for column, knots in {
        own["column"]: own["knots"] for own in results.get("splines", {}).values()
    }.items():
        places = ", ".join(f"{knot:g}" for knot in knots)
        yield f"{quoted(column)} entered as a natural cubic spline with knots at {places}."
    if (found := results.get("subgroups")) and found["levels"]:
        tested = ", and effects were compared by Wald tests of interaction" * bool(found["tests"])
        yield f"The model was also fitted in each subgroup of {quoted(found['column'])}{tested}."
    yield "Intervals and p-values are Wald's, two-sided, and not adjusted for multiple comparisons."


def _of_the_tools(results: Data) -> Iterator[str]:
    settings, kinds = results["settings"], ("merged-inputs", "merged-classes", "extreme-values")
    if settings.get("epsilon"):
        yield f"The sums were noised for differential privacy, at ε = {settings['epsilon']:g} a site."
    elif changed := dict.fromkeys(
        own["column"] for own in results["warnings"] if own["kind"] in kinds and own["column"]
    ):
        yield (
            f"So that no sum stood for fewer than {settings['min_count']} people, rare or extreme values of "
            f"{listed(changed, 40)} were merged, cut off or left out."
        )
    yield f"The analysis used fedmerit {__version__}."


def paper_files(results: Data, words: Words, problems: Mapping[str, str]) -> dict[str, bytes]:
    tables = [baseline_table(results)] if "baseline" in results else []
    tables.append(
        coefficient_table(
            "coefficients", results, " ".join((f"{words.lead}.", *words.notes)), problems
        )
    )
    if "competing" in results:
        events = listed(results["settings"]["competing"])
        caption = f"Cause-specific hazard ratios for the competing events, {events}."
        rival = results["competing"] | {"labels": results.get("labels", {})}
        tables.append(coefficient_table("competing", rival, caption, problems))
    if results.get("subgroups", {}).get("levels"):
        tables.append(subgroup_table(results, problems))
    if steps := flow.steps(results):
        tables.append(
            Table(
                "flow",
                "The rows read, left out and used.",
                ["Rows", "n"],
                [[s.title, s.count] for s in steps],
            )
        )
    methods = methods_paragraph(results, words)
    files = {f"{own.name}.csv": csv_bytes(own.header, own.lines) for own in tables}
    files |= {
        "methods.txt": f"{visible(methods)}\n".encode(),
        "tables.docx": _word_file(methods, tables),
    }
    return {f"{FOLDER}/{name}": content for name, content in files.items()}


def _word_file(methods: str, tables: Sequence[Table]) -> bytes:
    # Imported on use, since most commands write none.
    from docx import Document
    from docx.oxml.ns import qn
    from docx.shared import Inches, Pt

    document = Document()
    document.core_properties.author, document.core_properties.comments = "", ""
    document.add_heading("Statistical methods", 2)
    document.add_paragraph(visible(methods))
    for number, own in enumerate(tables, start=1):
        caption = document.add_paragraph()
        caption.add_run(f"Table {number}. ").bold = True
        caption.add_run(visible(own.caption))
        caption.paragraph_format.keep_with_next = True
        caption.paragraph_format.space_before = Pt(18)
        table = document.add_table(0, len(own.header), "Light List")
        # A heading can wrap between its words, and a figure should not.
        lengths = [
            3 + min(40, max(map(len, (*heading.split(), *cells)), default=0))
            for heading, *cells in zip(own.header, *own.lines, strict=True)
        ]
        lengths[0] += lengths[0] // 3  # The first column is bold.
        for column, length in zip(table.columns, lengths, strict=True):
            column.width = Inches(6 * length / sum(lengths))
        # Copying one row is twenty times as quick as building each.
        for cell in (pattern := table.add_row()).cells:
            cell.paragraphs[0].add_run(" ").font.size = Pt(9)
        for line in (own.header, *own.lines):
            pattern._tr.addprevious(row := deepcopy(pattern._tr))
            for element, text in zip(row.iter(qn("w:t")), line, strict=True):
                element.text = visible(text)
        table._tbl.remove(pattern._tr)
    document.save(saved := io.BytesIO())
    # Without the time of writing, the same run gives the same bytes.
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(packed := io.BytesIO(), "w") as target:
        for name in source.namelist():
            target.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED)
    return packed.getvalue()
