"""From trials to one table, a recommendation and its page."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedmerit.core import figures
from fedmerit.core.errors import InputError, quoted
from fedmerit.core.pages import fill
from fedmerit.core.text import Data
from fedmerit.models.wording import UTILITY_NAMES

_LEAST_LEAD = 0.002

STAGES = ("choose", "report")


# By candidate and stage, a trial for each seed.
Trials = dict[str, dict[str, list[dict[str, Any]]]]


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
        (str(number), figures.pen(name == found["recommended"]), row)
        for number, (name, row) in enumerate(rows.items(), start=1)
    ]
    points += [(name, figures.GUIDE, row) for name, row in found["references"].items()]
    score = UTILITY_NAMES[found["utility"]]
    chart = figures.point_chart(
        "comparison",
        [(mark, pen, row["mean"], row["worst"]) for mark, pen, row in points],
        f"Mean {score}",
        f"Worst site's {score}",
    )
    return fill(
        "fedmerit/runs/commands/compare/comparison.html", found=found, chart=chart, score=score
    )
