"""`fedmerit compare`: several ways to train one study, chosen on one split and reported on another.

A candidate is the study with some training options changed. The rows for reporting are the study's
own validation rows, the same in every trial. A choosing trial never sees them: it holds out a part
of the training rows, another for each seed. Scores are kept as they come, so that it can resume.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from fedmerit.core.charts import GUIDE, pen, point_chart
from fedmerit.core.errors import InputError, RunError, SitesLostError, quoted
from fedmerit.core.files import (
    csv_bytes,
    json_bytes,
    require_new_folder,
    write_atomically,
    write_files,
)
from fedmerit.core.options import Names, Need, Several, declared, flag, needing
from fedmerit.core.pages import fill
from fedmerit.core.progress import counted
from fedmerit.core.registry import Choice, require_compatible
from fedmerit.core.text import Data
from fedmerit.federation.messages import Trial
from fedmerit.models.registry import NETWORK
from fedmerit.models.wording import UTILITY_NAMES
from fedmerit.runs.agreement import schema
from fedmerit.runs.commands import NOT_COMPARED, TOPICS
from fedmerit.runs.commands.train import run_study
from fedmerit.runs.connect import Scope, already_read, approved, connect
from fedmerit.runs.documents import Comparison
from fedmerit.runs.inputs import Inputs, gather, with_approval, with_study_file
from fedmerit.runs.ledger.journal import locked
from fedmerit.runs.ledger.sealed import REPORT
from fedmerit.runs.loop import ProgressListener
from fedmerit.runs.study.choices import model_choice
from fedmerit.runs.study.settings import OPTIONS

_LEAST_LEAD = 0.002

STAGES = ("choose", "report")


# By candidate and stage, a trial for each seed.
Trials = dict[str, dict[str, list[dict[str, Any]]]]
_USUAL = (
    "fedavg",
    "fednova",
    "fedprox",
    "scaffold",
    "qfedavg",
    "afl",
    "fedper",
    "apfl",
    "fedamp",
    "ditto",
)
TRIALS = "trials.json"
_COMPARE = Choice("fedmerit compare", needing(Need.LOCAL_SGD))


def summarise(trials: Trials) -> dict[str, Any]:
    utilities = {
        trial["utility"] for stages in trials.values() for done in stages.values() for trial in done
    }
    if len(utilities) > 1:
        raise InputError(
            "Some splits have too few rows of a class for the default utility. Give --utility loss."
        )
    first = next(iter(trials))
    reported = trials[first]["report"]
    alone, verdict = _best_baseline(trials, "alone"), _recommendation(trials, first)
    pooled = _best_baseline(trials, "pooled", alone)
    return {
        "format": 1,
        "utility": utilities.pop(),
        "seeds": len(reported),
        "candidates": {
            name: {
                stage: _scores(done, "together", alone if stage == "report" else None)
                for stage, done in stages.items()
            }
            for name, stages in trials.items()
        },
        "references": {"alone": alone} | ({"pooled": pooled} if pooled else {}),
        **verdict,
        "warnings": trials[verdict["recommended"]]["report"][0]["warnings"],
    }


def _best_baseline(
    trials: Trials, key: str, alone: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """With whichever of the candidates' models and schedules suits it best."""
    measured = (
        own["report"] for own in trials.values() if all(trial[key] for trial in own["report"])
    )
    return max(
        (_scores(done, key, alone) for done in measured),
        key=lambda found: found["mean"],
        default={},
    )


def _mean_and_worst(done: Sequence[Mapping[str, Any]], key: str = "together") -> np.ndarray:
    """`[seeds, 2]`. The mean is weighted by validation rows, as the utility is."""
    scores = [[trial[key][site] for site in trial["rows"]] for trial in done]
    return np.array(
        [
            [np.average(s, weights=list(t["rows"].values())), min(s)]
            for s, t in zip(scores, done, strict=True)
        ]
    )


def _scores(
    done: Sequence[Mapping[str, Any]], key: str, alone: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    pairs = _mean_and_worst(done, key)
    sites = {
        site: float(np.mean([t[key][site] for t in done if site in t[key]]))
        for site in done[0][key]
    }
    deviations = pairs.std(axis=0, ddof=1).tolist() if len(done) > 1 else [None, None]
    found = {
        **dict(zip(("mean", "worst"), pairs.mean(axis=0).tolist(), strict=True)),
        **dict(zip(("mean_deviation", "worst_deviation"), deviations, strict=True)),
        "spread": float(np.mean([np.std(list(trial[key].values())) for trial in done])),
        "sites": sites,
    }
    if alone is not None:
        found["worse_than_alone"] = [
            site for site in sites if sites[site] < alone["sites"][site] - _LEAST_LEAD
        ]
    return found


def _recommendation(trials: Trials, first: str) -> dict[str, str]:
    """The first candidate stands unless another clearly leads, on the choosing rows alone."""

    def leads(name: str, stage: str) -> np.ndarray:
        return (_mean_and_worst(trials[name][stage]) - _mean_and_worst(trials[first][stage])).mean(
            axis=1
        )

    def is_clear(lead: np.ndarray) -> bool:
        return len(lead) > 1 and lead.mean() > max(
            _LEAST_LEAD, 2 * lead.std(ddof=1) / len(lead) ** 0.5
        )

    clear = {name: lead.mean() for name in trials if is_clear(lead := leads(name, "choose"))}
    if not clear:
        reason = "No other candidate clearly beats it on the choosing rows."
        single = len(trials[first]["choose"]) == 1
        return {
            "recommended": first,
            "reason": "One seed cannot show a clear lead. Raise --seeds." if single else reason,
        }
    best = max(clear, key=clear.__getitem__)
    confirmed = leads(best, "report").mean()
    reason = (
        f"On the choosing rows it leads {quoted(first)} by {clear[best]:.3f}, averaging the "
        "mean and the worst site. "
        f"On the reporting rows the difference is {confirmed:+.3f}"
    )
    doubt = ", which does not confirm it." if confirmed < _LEAST_LEAD else "."
    return {"recommended": best, "reason": reason + doubt}


def render_comparison(found: Data) -> bytes:
    rows = {name: stages["report"] for name, stages in found["candidates"].items()}
    points = [
        (str(number), pen(name == found["recommended"]), row)
        for number, (name, row) in enumerate(rows.items(), start=1)
    ]
    points += [(name, GUIDE, row) for name, row in found["references"].items()]
    score = UTILITY_NAMES[found["utility"]]
    chart = point_chart(
        "comparison",
        [(mark, own, row["mean"], row["worst"]) for mark, own, row in points],
        f"Mean {score}",
        f"Worst site's {score}",
    )
    return fill("fedmerit/runs/commands/comparison.html", found=found, chart=chart, score=score)


def make_candidates(
    files: Any, options: Mapping[str, Any], texts: Sequence[str]
) -> dict[str, Inputs]:
    """A text is an algorithm, then any `name=value` settings or training options."""
    if options.get("validation") is not None:
        raise InputError("compare looks at each site's own score. Remove --validation.")
    if options.get("vertical"):
        raise InputError("compare is for sites with rows of their own. Remove --vertical.")
    if options.get("secure_aggregation") or options.get("epsilon") is not None:
        raise InputError(
            "compare needs each site's exact score, over many runs. Remove --secure-aggregation "
            "and --epsilon."
        )
    if options.get("holdout") == 0:
        raise InputError("compare chooses and reports on held-out rows. Raise --holdout above 0.")
    _require_comparable(options)
    if options.get("set"):
        raise InputError(
            'Settings belong to one candidate. Write them as --candidate "fedprox mu=0.1".'
        )
    names = list(dict.fromkeys(" ".join(text.split()) for text in texts or _USUAL))
    if len(names) < 2:
        raise InputError(
            "compare needs two candidates. Give more with --algorithm or --candidate, or none for all."
        )
    # A study file may also hold options for measuring and paying, which play no part here.
    common = {n: value for n, value in options.items() if n not in OPTIONS or _applies(n, TOPICS)}
    candidates = {}
    for name in names:
        try:
            changes = _changes(name)
            _require_comparable(changes)
            candidates[name] = gather(
                files, {"model": NETWORK} | common | changes | {"measure": "none"}
            )
        except InputError as error:
            raise InputError(f"Candidate {quoted(name)}: {error}") from None
    return candidates


def _require_comparable(options: Mapping[str, Any]) -> None:
    if isinstance(model := options.get("model"), str):
        require_compatible([_COMPARE, model_choice(model)])


def _applies(name: str, topics: Sequence[str]) -> bool:
    topic = declared(OPTIONS[name]).topic
    return name not in NOT_COMPARED and (name in topics or topic in topics)


def _changes(text: str) -> dict[str, Any]:
    words = text.split()
    changes: dict[str, Any] = {
        "algorithm": words.pop(0) if words and "=" not in words[0] else None,
        "set": [],
    }
    for word in words:
        name, _, value = word.partition("=")
        name = name.removeprefix("--").replace("-", "_")
        if name not in OPTIONS:
            changes["set"].append(word)
        elif name != "seed" and _applies(name, ("Model", "Network", "Training")):
            changes[name] = value
        else:
            raise InputError(f"{flag(name)} must be the same for every candidate. Remove it here.")
    return changes


def run_trials(
    candidates: Mapping[str, Inputs], seeds: int, folder: Path | None, status: Callable[[str], None]
) -> Trials:
    first = already_read(next(iter(candidates.values())))
    studies = [inputs.study for inputs in candidates.values()]
    first = approved(first, status, Scope("compare", studies, trial_seeds=seeds))
    candidates = {
        name: with_approval(replace(inputs, files=first.files), first.approval)
        for name, inputs in candidates.items()
    }
    identity = {
        "inputs": _hashes(first) if folder else {},
        "settings": {name: inputs.study.settings for name, inputs in candidates.items()},
        "seeds": seeds,
    }
    trials = _stored(folder, identity) or {
        name: {stage: [] for stage in STAGES} for name in candidates
    }
    # Training alone depends on the model and the schedule, but not on the algorithm.
    baselines = {
        repr(inputs.study.settings | {"algorithm": None, "set": None}): name
        for name, inputs in reversed(list(candidates.items()))
    }
    for place, (name, inputs) in enumerate(counted(candidates.items(), "Candidates")):
        status(f"Candidate {place + 1} of {len(candidates)}: {name}")
        for stage, done in trials[name].items():
            while len(done) < seeds:
                done.append(
                    _trial(
                        name,
                        inputs,
                        len(done),
                        stage,
                        with_baselines=name in baselines.values() and stage == "report",
                    )
                )
                if folder is not None:
                    write_atomically(
                        folder / TRIALS, json_bytes({"format": 1, "of": identity, "trials": trials})
                    )
    return trials


def _trial(
    name: str, inputs: Inputs, repeat: int, stage: str, with_baselines: bool
) -> dict[str, Any]:
    study = inputs.study
    # Every candidate must be judged on the same sites.
    changed = study.with_options(seed=study.training.seed_of(repeat), resume=False, absent="stop")
    trial = Trial(split_seed=study.training.seed, nested=stage == "choose")
    try:
        results = run_study(
            replace(inputs, study=changed, out=None, trial=trial, with_baselines=with_baselines),
            ProgressListener(),
        )
    except RunError as error:
        if isinstance(error, SitesLostError):
            raise
        raise RunError(f"Candidate {quoted(name)}: {error}") from None
    scored = {
        site: found for site, found in results["sites"].items() if found["utility"] is not None
    }
    return {
        "utility": results["utility"],
        "rows": {site: found["rows_validation"] for site, found in scored.items()},
        "together": {site: found["utility"] for site, found in scored.items()},
        "alone": {site: found["utility_alone"] for site, found in scored.items() if with_baselines},
        "pooled": results.get("pooled", {}).get("sites", {}),
        "warnings": [warning["detail"] for warning in results["warnings"] if warning["caution"]],
    }


def _hashes(inputs: Inputs) -> dict[str, str]:
    with connect(inputs) as federation:
        return {
            site: found.sha256 for site, found in schema.describe(federation, inputs.study).items()
        }


def _stored(folder: Path | None, identity: dict[str, Any]) -> Trials | None:
    if folder is None or not (folder / TRIALS).exists():
        return None
    try:
        stored = json.loads((folder / TRIALS).read_bytes())
        if stored["of"] == identity:
            return dict(stored["trials"])
    except (ValueError, KeyError, TypeError):
        raise RunError(
            f"Cannot resume: {TRIALS} is damaged. Start again with a new --out."
        ) from None
    raise InputError(
        "Cannot resume: the files, candidates or options have changed. Restore them, or use a new --out."
    )


def compare(files: Any, options: Mapping[str, Any], status: Callable[[str], None]) -> Comparison:
    files, given = with_study_file(files, options)
    seeds = given.pop("seeds", 5)
    if not isinstance(seeds, int) or not 1 <= seeds <= 1000:
        raise InputError(f"--seeds takes a whole number from 1 to 1000, not {quoted(str(seeds))}.")
    try:
        texts = [
            *TypeAdapter(Names).validate_python(given.pop("algorithm", ())),
            *TypeAdapter(Several).validate_python(given.pop("candidate", ())),
        ]
    except ValidationError:
        raise InputError("--algorithm and --candidate take text. Correct them.") from None
    folder = Path(given.pop("out")) if "out" in given else None
    if given.pop("resume", False) and folder is None:
        raise InputError("--resume needs the comparison's folder. Give --out.")
    candidates = make_candidates(files, given, texts)
    if folder is not None and not (options.get("resume") and (folder / TRIALS).exists()):
        require_new_folder(folder)
    with locked(folder) if folder else nullcontext():
        found = Comparison(summarise(run_trials(candidates, seeds, folder, status)), folder)
        if folder is not None:
            table = csv_bytes(found.table.columns, found.table.iter_rows())
            outputs = {"comparison.json": json_bytes(dict(found)), "comparison.csv": table}
            write_files(folder, outputs | {REPORT: render_comparison(found)})
    return found
