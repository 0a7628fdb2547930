"""Results in plain words, shared by the report and the terminal."""

from collections.abc import Iterator

from fedmerit.core.errors import listed, quoted
from fedmerit.core.options import by_site
from fedmerit.core.text import Data
from fedmerit.models.registry import family_of
from fedmerit.models.wording import gain, gain_verdict, has_own_models, warned
from fedmerit.payouts import wording
from fedmerit.payouts.terms import OFFERS
from fedmerit.payouts.wording import BY_ROWS, NEGATIVE
from fedmerit.valuation.flag_wording import Item, flag_items, is_called_negative
from fedmerit.valuation.measures import AUMANN_SHAPLEY, MEASURES

_RIDES = {"": "the model unchanged", "random": "random updates", "replay": "one stale update"}
_UNMEASURABLE = "Merit cannot be measured."
_COUNTED = ("volume", "variety", "rounds")
_UNDERMINING = ("no-signal", "leak", "repeating-id", "reports-disagree")


def by_sgd(results: Data) -> bool:
    return family_of(results).by_sgd


def unused_settings(results: Data) -> tuple[str, ...]:
    of_sgd = ("hidden", "activation", "dropout", "init", "algorithm", "topology", "second_phase")
    of_sgd_rounds = ("weighting", "batch_size", "participation", "repeats", "baseline")
    unused: tuple[str, ...] = () if by_sgd(results) else (*of_sgd, *of_sgd_rounds)
    unused += ("holdout",) * bool(results["settings"].get("holdout_after"))
    return unused if "fit" in results and "survival" not in results else (*unused, "site_effects")


def paid_measure(results: Data) -> str:
    """The latest payment's, or else the run's first; empty if nothing was measured."""
    return results.get("payment", results).get("measure", "")


def ranked_sites(results: Data) -> list[str]:
    """Sites by their value on the measure paid on, highest first."""
    paid = results.get("contributions", {}).get(paid_measure(results))
    return sorted(results["sites"], key=lambda site: -paid[site]["value"] if paid else 0)


def gain_sentence(results: Data) -> str:
    sites = results["sites"]
    if all(gain(found) is None for found in sites.values()):
        return "No site trained alone, so the gain from joining was not measured."
    better, worse = (
        [s for s, found in sites.items() if gain_verdict(results, found) == side]
        for side in (1, -1)
    )
    with_margins = "graph" not in results
    if with_margins and all(found.get("gain_margin") is None for found in sites.values()):
        higher = sum((gain(found) or 0) > 0 for found in sites.values())
        return (
            f"{higher} of {len(sites)} sites score higher together than alone, which may be chance."
        )
    together = "with their neighbours" if "graph" in results else "with the shared model"
    together = "together" if has_own_models(results) else together
    if len(worse) == len(sites):
        return (
            f"All {len(sites)} sites score {'clearly ' * with_margins}better alone than {together}."
        )
    count = f"All {len(sites)}" if len(better) == len(sites) else f"{len(better)} of {len(sites)}"
    sentence = f"{count} sites score {'clearly ' * with_margins}better {together} than alone"
    if worse:
        return f"{sentence}; {listed(worse, 5)} did better alone."
    return sentence + (
        "." if len(better) == len(sites) else "; none is clearly worse off." * with_margins or "."
    )


def tie_sentence(results: Data) -> str:
    if not (ties := results.get("ties")):
        return ""
    order = ranked_sites(results)
    pairs = [
        (one, other)
        for i, one in enumerate(order)
        for other in order[i + 1 :]
        if other in ties.get(one, ())
    ]
    everyone = len(order) * (len(order) - 1) // 2
    if not pairs:
        return ""
    if len(pairs) == everyone:
        return "No two sites can be told apart: their order may be chance."
    if len(pairs) > 3:
        return f"{len(pairs)} of the {everyone} pairs of sites cannot be told apart (see the measures)."
    named = "; ".join(f"{quoted(one)} and {quoted(other)}" for one, other in pairs)
    return f"These cannot be told apart, so their order may be chance: {named}."


def disagreement(results: Data) -> str:
    paid = results["measure"]
    others = [
        name
        for name, found in results.get("agreement", {}).items()
        if found is not None and found < 0.5
    ]
    if not others:
        return ""
    return (
        f"{listed(others, 4)} rank{'s' * (len(others) == 1)} the sites differently from {paid}. Measures ask "
        "different questions, so agree on one before paying; where intervals overlap, it may be only noise."
    )


def planted(results: Data) -> Iterator[str]:
    for site, fault in by_site(results["settings"].get("plant", ())):
        kind, _, level = fault.partition(":")
        if kind == "free-rider":
            yield f"{quoted(site or '')} was made to return {_RIDES[level]} in place of training."
        elif kind == "sign-flip":
            yield f"{quoted(site or '')} was made to return the opposite of its updates."
        elif kind == "lying-scorer":
            yield f"{quoted(site or '')} was made to misreport its scores in its own favour."
        elif kind == "label-noise":
            yield f"{float(level):.0%} of the labels at {quoted(site or '')} were made wrong on purpose."
        else:
            level, _, column = level.partition(":")
            where = f"{f' in {quoted(column)}' * bool(column)} at {quoted(site or '')}"
            yield (
                f"{float(level):.0%} of the categories{where} were swapped between rows on purpose."
                if kind == "category-noise"
                else f"Noise of {level} standard deviations was added to the numbers{where}."
            )


def merit_doubt(results: Data) -> tuple[str, str] | None:
    """A headline and the reason, if the values of the measure paid on are no findings."""
    paid = paid_measure(results)
    if not paid:
        return None
    if paid == AUMANN_SHAPLEY and not results["valuation"]["measurable"]:
        return _UNMEASURABLE, (
            "All the rows together improve predictions by no more than noise would, so no site has a "
            "share of merit. Add rows or more informative columns."
        )
    if paid == AUMANN_SHAPLEY and results["valuation"]["adds_up"] is False:
        return _UNMEASURABLE, warned(results, "reports-disagree")
    if any(found["share"] is None for found in results["contributions"][paid].values()):
        return _UNMEASURABLE, f"No site has a positive {paid} value, so there are no shares."
    # The Aumann-Shapley value has its own test, and does not rest on the trained model.
    if paid not in (AUMANN_SHAPLEY, *_COUNTED) and warned(results, "no-signal"):
        return (
            "These shares are mostly noise.",
            "They divide the gain of a model that has hardly any.",
        )
    return None


def attention(results: Data) -> Iterator[Item]:
    """What puts every figure in doubt, then the flagged sites, then the rest. `merit_doubt` stands apart."""
    warnings = [w for w in results["warnings"] if w["caution"] and not _is_implied(results, w)]
    yield from (Item(w["detail"], tone="grave") for w in warnings if w["kind"] in _UNDERMINING)
    yield from flag_items(results)
    yield from map(Item, _payment_cautions(results))
    if paid_measure(results) == AUMANN_SHAPLEY and not merit_doubt(results):
        yield from map(Item, _vague_merit(results))
    yield from (Item(w["detail"]) for w in warnings if w["kind"] not in _UNDERMINING)
    if "measure" in results and not merit_doubt(results):
        yield from map(Item, measure_cautions(results, paid_measure(results)))


def _is_implied(results: Data, warning: Data) -> bool:
    """Whether a graver or fuller finding already says as much."""
    match warning["kind"]:
        case "no-shares" | "reports-disagree":
            return bool(merit_doubt(results))
        case "miscalibrated":
            return bool(warned(results, "no-signal"))
        case "identical-files":
            flags = {(flag["site"], flag["kind"]) for flag in results["flags"]}
            return (warning["site"], "near-duplicate") in flags
        case "negative-value":
            # It is about the run's first measure, whichever was paid on later.
            return _are_explained(results, results["measure"])
    return False


def _are_explained(results: Data, measure: str) -> bool:
    """Whether the flags already say of each site with a negative value that it has one."""
    below = [s for s, found in results["contributions"][measure].items() if found["value"] < 0]
    return bool(below) and all(is_called_negative(results, site) for site in below)


def _payment_cautions(results: Data) -> Iterator[str]:
    if "payment" not in results:
        return
    paid = paid_measure(results)
    for note in wording.cautions(results["payment"]):
        if note == BY_ROWS and merit_doubt(results):
            yield "Since merit was not measurable, the money for it is shared by rows."
        elif not note.startswith(NEGATIVE) or (
            not _are_explained(results, paid)
            and not (paid == results["measure"] and warned(results, "negative-value"))
        ):
            yield note


def _vague_merit(results: Data) -> Iterator[str]:
    sites = results["contributions"][AUMANN_SHAPLEY]
    merit = results["payment"]["split"]["merit"] if "payment" in results else 100
    if not merit or results.get("payment", {}).get("reward") in OFFERS:
        return
    vague = sum(found["low"] <= 0 < found["high"] for found in sites.values())
    widest = max(found["share_high"] - found["share_low"] for found in sites.values())
    remedy = "Paying partly by rows, with --split, is steadier."
    if merit < 100:
        remedy = f"That bears only on the {merit:g}% that is paid for merit."
    if vague > len(sites) / 4:
        yield (
            f"The merit of {vague:,} of the {len(sites):,} sites cannot be told from zero, so the study "
            f"says little on whether their shares are right. {remedy}"
        )
    elif widest > _WIDE_RANGE:
        yield (
            f"A share's confidence interval is up to {100 * widest:.0f} points wide: other rows like "
            f"these could move it that far. {remedy}"
        )


def cautions(results: Data) -> Iterator[str]:
    if doubt := merit_doubt(results):
        yield " ".join(doubt)
    yield from map(str, attention(results))


def all_clear(results: Data) -> str:
    also = " else" * bool(merit_doubt(results) or list(attention(results)))
    return f"The checks found nothing{also}. {warned(results, 'unchecked')}".strip()


def measure_cautions(results: Data, paid: str) -> Iterator[str]:
    if caveat := MEASURES[paid].caveat:
        yield f"{paid} {caveat}."
    if (
        paid == "path-own" or (MEASURES[paid].game and results["utility"] in ("loss", "r2"))
    ) and results["validation"].startswith("sites"):
        yield (
            "On this score, wrong labels in a site's own validation rows can raise its credit. "
            "A trusted --validation file prevents that."
        )
    if "graph" in results:
        yield "Among peers, a share also depends on who a site's neighbours are. See who helps whom."
    if paid == AUMANN_SHAPLEY:
        # It follows size, so like sites should tie and other measures disagree. No training moves it.
        return
    if paid == results["measure"]:
        yield from filter(None, (tie_sentence(results), disagreement(results)))
    widest = max(
        (found.get("share_high") or 0) - (found.get("share_low") or 0)
        for found in results["contributions"][paid].values()
    )
    if widest > 0.9:
        yield f"A share by {paid} could be almost anything from 0 to 100%, so these are mostly noise."
    elif widest > _WIDE_RANGE:
        yield (
            f"A share's confidence interval is up to {100 * widest:.0f} points wide. Another --seed, or "
            "another name for a site, holds out other rows and can move shares that far: agree both "
            "beforehand."
        )
    covers = results["estimators"][paid].get("interval_covers", ())
    if not covers and paid not in _COUNTED:
        yield "These figures have no error bars, and small differences may be chance."
    elif covers and "training seed" not in covers and by_sgd(results):
        yield "The intervals leave out training's luck. Add --repeats 5 before paying on small differences."
    elif covers and (luck := family_of(results).luck) and MEASURES[paid].game:
        yield f"The intervals leave out the luck of {luck}. Try another --seed before paying."


_WIDE_RANGE = 0.1
