"""The scorecard's studies. In each, site b is the one that differs."""

from functools import partial

import edits
import numpy as np
import polars as pl
from problems import sample, with_own_rule, with_rare_class
from tables import STROKE, STROKE_OPTIONS, deal, heart

from fedmerit import demo

MEASURE, ROWS, JUDGES = "aumann-shapley", 12_000, 3000
EQUAL, SIZES, PRIVATE_SIZES = [0.25] * 4, [0.7, 0.2, 0.09, 0.01], [0.7, 0.2, 0.1]
SUBGROUP, NEEDED = 0.05, 0.3
WRONG = {
    f"{share:.0%} wrong labels": partial(edits.with_wrong_labels, share=share)
    for share in (0.1, 0.3)
}
FURTHER_EDITS = {
    "Three times, with noise of half a deviation": partial(edits.tripled, size=0.5),
    "A fifth of the labels from its own model": partial(edits.self_predicted, share=0.2),
    "The worst 5% of rows dropped": partial(edits.without_worst, share=0.05),
    "Exact copies": lambda table, random: pl.concat([table] * 3),
    "Invented rows": edits.with_invented,
}
CHANGES = edits.EDITS | FURTHER_EDITS | WRONG
# How the study is run, and the sites' shares of the rows.
SETTINGS = {
    "Two sites": [0.5] * 2,
    "Ten sites": [0.1] * 10,
    "--owner": EQUAL,
    "--validation": EQUAL,
    "Masks": EQUAL,
}


def study(problem, model, case, setting, seed):
    """The sites and the options."""
    # The values do not depend on the training, so the least of it will do.
    quick = {"measure": MEASURE, "rounds": 1, "harmful": "keep"}
    quick |= {"mlp": {"epochs": 1}, "trees": {"set": {"trees": 1}}}.get(model, {})
    options = {"label": "y", "model": model, "time": "time" if problem == "Survival" else None}
    if case == "Real sites":
        sites, own = {
            "Stroke": lambda: (STROKE, STROKE_OPTIONS),
            "Heart": lambda: (heart(), {}),
            "Demo": lambda: (demo.site_tables(seed=seed), demo.OPTIONS),
        }[problem]()
        return sites, options | quick | own
    if case == "Subgroup":
        sites, validation = with_subgroup(problem, seed)
        return sites, options | {"validation": validation, "measure": [MEASURE, "loo"]}
    if setting == "--epsilon":
        table = sample(problem, None, seed)
        sites = deal(table, PRIVATE_SIZES, None, seed)
        return changed(sites, case, seed), options | {"measure": MEASURE, "epsilon": 3}
    rows, shares = 1000 if case == "250 rows each" else ROWS, SETTINGS.get(setting, EQUAL)
    whole = sample(problem, rows + JUDGES, seed)
    table = with_rare_class(problem, rows, seed) if case == "1% positives" else whole[:rows]
    sites = changed(deal(table, SIZES if case == "Sizes" else shares, rows, seed), case, seed)
    if setting == "--owner":
        sites |= in_parts(sites["b"], 2)
        options |= {"owner": {"b": "b", "b1": "b"}}
    options |= {"validation": whole[rows:] if setting == "--validation" else None}
    return sites, options | quick | {"secure_aggregation": setting == "Masks"}


def in_parts(table, count):
    return {f"b{part or ''}": table[part::count] for part in range(count)}


def changed(sites, case, seed):
    case, _, parts = case.partition(", as ")
    if case in CHANGES:
        sites["b"] = CHANGES[case](sites["b"], np.random.default_rng([seed, 1]))
    if case == "Entered twice":
        sites["b1"] = sites["b"]
    return sites | (in_parts(sites["b"], 10) if parts else {})


def with_subgroup(problem, seed):
    """Site b alone holds a subgroup, which makes up `NEEDED` of the validation rows."""
    whole = sample(problem, ROWS + JUDGES, seed)
    rest, usual = (1 - SUBGROUP) / 3, pl.lit("usual")
    sites, rare = (
        deal(whole[:ROWS], [rest, SUBGROUP, rest, rest], ROWS, seed),
        round(NEEDED * JUDGES),
    )
    tables = {site: table.with_columns(group=usual) for site, table in sites.items()}
    judges = with_own_rule(problem, whole[-rare:]), whole[ROWS:-rare].with_columns(group=usual)
    return tables | {"b": with_own_rule(problem, sites["b"])}, pl.concat(judges)
