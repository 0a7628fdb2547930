"""The experiments of Berdoz, Jaggi and Hartley 2021, run offline.

Where the paper and its code are unclear or differ:

- Algorithm 3's scores are summed, and divided by the total of validation rows.
- In equation 6 both coalitions include the peer itself, or its own value would be zero.
- Peers are weighted by the neighbourhood's size, not the number of users.
- Leave-one-out is against this round's model. The code's previous round makes early values negative.
- The empty coalition is the initial model, where the code draws another random network.
- Losses are true means. The code's are about 318 times smaller, so its softmax factors become 250 and
  6.3.

The authors' saved models predict one class, so their printed values are no reference for ours.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.core.files import json_bytes, write_atomically
from fedmerit.reproduce import adult, centres, closed_forms, figures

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
    for names, known in ((parts, PARTS), (settings, adult.STEPS)):
        for name in (name for name in names if name not in known):
            raise InputError(f"There is no {quoted(name)} to reproduce. {suggestion(name, known)}")
    if "stroke" in parts and not stroke.is_file():
        raise InputError(f"The stroke file {quoted(str(stroke), 300)} is missing. Give --stroke.")
    _claim_folder(out)
    parts, pages = parts or PARTS, ["# Berdoz, Jaggi and Hartley 2021, reproduced\n"]
    findings: dict[str, Any] = {}
    if "table-2" in parts:
        say("Table 2: counting models and aggregations.")
        findings["table-2"] = list(closed_forms.count_costs())
        pages.append(closed_forms.costs_page(findings["table-2"]))
    if "two-users" in parts:
        say("Section 5.3: the two-user case.")
        findings["two-users"] = [closed_forms.compare(step, rounds) for step in closed_forms.STEPS]
        figures.two_users(findings["two-users"], out / "section-5.3.png")
        figures.descent(closed_forms.paths(0.15, 6), out / "figure-06.png")
        pages.append(closed_forms.two_users_page(findings["two-users"]))
    if "adult" in parts:
        for setting in settings:
            runs = [adult.run_all(setting, n, rounds, out / "runs", say) for n in range(seeds)]
            figures.adult(runs[0], out, setting)
            findings.setdefault("adult", {})[setting] = [adult.judge(found) for found in runs]
        pages.append(adult.page(findings["adult"], rounds))
    for name in (name for name in ("stroke", "synthetic") if name in parts):
        if name == "stroke" and not stroke.is_file():
            say("Figures 7 and 8 on the stroke data are skipped: give its file with --stroke.")
            continue
        say(f"Figures 7 and 8: {centres.TITLES[name]}.")
        folder = out / "runs" / f"{name}-{rounds}"
        results = centres.run(stroke if name == "stroke" else None, rounds, folder)
        figures.centres(results, centres.TITLES[name], out, name)
        findings[name] = centres.findings(results)
        pages.append(centres.page(name, findings[name]))
    write_atomically(out / "ebola.toml", centres.EBOLA_STUDY.read_bytes())
    write_atomically(out / _MARK, json_bytes(findings))
    write_atomically(out / "findings.md", "\n".join(pages).encode())
    return out / "findings.md"


def _claim_folder(out: Path) -> None:
    if (out / _MARK).exists():
        return
    shown = quoted(str(out), 300)
    if out.is_file() or any(out.glob("*")):
        raise InputError(f"--out {shown} holds other files. Name a new folder.")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create --out {shown}: {error.strerror}.") from None
    write_atomically(out / _MARK, json_bytes({}))
