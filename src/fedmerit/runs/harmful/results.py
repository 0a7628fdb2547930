"""What the results say where a site was suspected of harm: which model is delivered, and the other."""

from collections.abc import Sequence
from typing import Any

from fedmerit.core.errors import Notice, listed
from fedmerit.core.text import Data
from fedmerit.models.registry import family_of
from fedmerit.models.regression.coefficients import coefficients_csv
from fedmerit.models.training.records import (
    LeftOut,
    Plan,
    Record,
    Round,
    left_out_of,
    of_kind,
    own_rounds,
)
from fedmerit.models.wording import UTILITY_NAMES
from fedmerit.validation.records import FurtherRound

FOLDER = "with-all-sites"


def delivered_rounds(records: Sequence[Record]) -> Sequence[Round | FurtherRound]:
    """Of the training that the run's scores describe, from round 0."""
    if not left_out_of(records):
        return own_rounds(records)
    return [own for own in of_kind(records, FurtherRound) if own.stage == "without-harmful"]


def add_results(
    results: dict[str, Any], plan: Plan, records: Sequence[Record], record: LeftOut
) -> None:
    names, them = listed(record.suspects), "it" if len(record.suspects) == 1 else "them"
    rows = (
        "the validation file" if results["validation"] == "coordinator" else "the other sites' rows"
    )
    if record.obstacle:
        detail = (
            f"The model may be better without {names}, and is trained on {them} all the same: no other was "
            f"tried, as {record.obstacle}. To see, run the study again without {them}."
        )
        results["warnings"].insert(0, Notice(kind="harmful-kept", detail=detail).model_dump())
    elif not record.sites:
        detail = f"A model without {names} was not clearly better on {rows}, so every site is in the model."
        results["warnings"].append(
            Notice(kind="harmful-kept", detail=detail, caution=False).model_dump()
        )
    if not record.sites:
        return
    last = own_rounds(records)[-1]
    judges = plan.without({*delivered_rounds(records)[-1].lost, *record.sites})
    other: dict[str, Any] = {
        "folder": FOLDER,
        "rounds": last.number,
        "model": judges.pooled(last.model),
    }
    if last.summary:
        # The family adds its parts to a copy, from which only the fit is kept.
        copy = {**results, "settings": dict(results["settings"]), "warnings": []}
        final = [
            own.summary
            for own in of_kind(records, FurtherRound)
            if own.stage == FOLDER and own.summary
        ]
        family_of(results).add_results(copy, (*final, last.summary)[0], last.summary, last.number)
        other |= {key: copy[key] for key in ("coefficients", "fit") if key in copy}
    results["left_out"] = {
        **record.model_dump(include={"metric", "lead", "margin"}),
        "with_all_sites": other,
    }
    results["left_out"]["sites"] = list(record.sites)
    better = (
        "loss is {} lower"
        if record.metric == "loss"
        else f"{UTILITY_NAMES[record.metric]} is {{}} higher"
    )
    better = better.format(f"{record.lead:.4f} (± {record.margin:.4f})")
    flags = [
        own
        for own in results["flags"]
        if own["kind"] != "harmful" or own["site"] not in record.sites
    ]
    without = "it" if len(record.sites) == 1 else names
    detail = f"The delivered model is trained without {without}: on {rows}, the {better} that way."
    results["flags"] = [
        *({"site": s, "kind": "harmful", "detail": detail} for s in record.sites),
        *flags,
    ]


def sentence(results: Data) -> str:
    """For the first screen."""
    if not (found := results.get("left_out")):
        return ""
    names, are = listed(found["sites"]), results["validation"] != "coordinator"
    fit = ", with its coefficients," * ("coefficients" in results)
    return (
        f"The model is trained without {names}, since it is clearly better so"
        f"{', and is scored on the other sites' * are}. The model of all sites{fit} is in the folder "
        f"{FOLDER}; --harmful keep delivers that one."
    )


def with_all_sites(results: Data) -> Data:
    """The results, with the other model's fit in the place of the delivered one's."""
    return {**results, **results["left_out"]["with_all_sites"]}


def files(results: Data) -> dict[str, bytes]:
    if "coefficients" not in results.get("left_out", {}).get("with_all_sites", {}):
        return {}
    return {f"{FOLDER}/coefficients.csv": coefficients_csv(with_all_sites(results))}
