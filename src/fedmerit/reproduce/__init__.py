"""The experiments of Berdoz, Jaggi and Hartley 2021, run offline."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.core.files import json_bytes, write_atomically
from fedmerit.reproduce import adult, centres, costs, figures, two_users
from fedmerit.reproduce.adult import judge, page

PARTS = ("table-2", "two-users", "adult", "stroke", "synthetic")
_MARK = "findings.json"


def reproduce(
    parts: Sequence[str],
    out: Path,
    settings: Sequence[str],
    seeds: int,
    rounds: int,
    stroke: Path,
    say: Callable[[str], None],
) -> Path:
    """Write figures, findings.json and findings.md. Finished runs in `out` are reused."""
    for name, known in [
        *((part, PARTS) for part in parts),
        *((s, tuple(adult.STEPS)) for s in settings),
    ]:
        if name not in known:
            raise InputError(f"There is no {quoted(name)} to reproduce. {suggestion(name, known)}")
    if "stroke" in parts and not stroke.is_file():
        raise InputError(f"The stroke file {quoted(str(stroke), 300)} is missing. Give --stroke.")
    _claim_folder(out)
    parts, pages = parts or PARTS, ["# Berdoz, Jaggi and Hartley 2021, reproduced\n"]
    findings: dict[str, Any] = {}
    if "table-2" in parts:
        say("Table 2: counting models and aggregations.")
        findings["table-2"] = costs.count_costs()
        pages.append(costs.page(findings["table-2"]))
    if "two-users" in parts:
        say("Section 5.3: the two-user case.")
        findings["two-users"] = [two_users.compare(step, rounds) for step in two_users.STEPS]
        figures.two_users(findings["two-users"], out / "section-5.3.png")
        figures.descent(two_users.paths(0.15, 6), out / "figure-06.png")
        pages.append(two_users.page(findings["two-users"]))
    if "adult" in parts:
        runs = {
            s: [adult.run_all(s, seed, rounds, out / "runs", say) for seed in range(seeds)]
            for s in settings
        }
        for setting, by_seed in runs.items():
            figures.adult(by_seed[0], out, setting)
        findings["adult"] = {
            setting: [judge(found) for found in by_seed] for setting, by_seed in runs.items()
        }
        pages.append(page(findings["adult"], rounds))
    for name in (name for name in ("stroke", "synthetic") if name in parts):
        if name == "stroke" and not stroke.is_file():
            say("Figures 7 and 8 on the stroke data are skipped: give its file with --stroke.")
            continue
        say(f"Figures 7 and 8: {centres.TITLES[name]}.")
        results = centres.run(
            stroke if name == "stroke" else None, rounds, out / "runs" / f"{name}-{rounds}"
        )
        figures.centres(results, centres.TITLES[name], out, name)
        findings[name] = centres.findings(results)
        pages.append(centres.page(name, findings[name]))
    write_atomically(out / "ebola.toml", centres.EBOLA_STUDY.read_bytes())
    write_atomically(out / _MARK, json_bytes(findings))
    write_atomically(out / "findings.md", "\n".join(pages).encode())
    return out / "findings.md"


def _claim_folder(out: Path) -> None:
    if not (out / _MARK).exists():
        if out.is_file() or any(out.glob("*")):
            raise InputError(f"--out {quoted(str(out), 300)} holds other files. Name a new folder.")
        try:
            out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot create --out {quoted(str(out), 300)}: {error.strerror}."
            ) from None
        write_atomically(out / _MARK, json_bytes({}))
