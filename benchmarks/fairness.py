"""The mitigations: beside Fairlearn's pooled training, and beside each other. Five seeds.

Four sites are skewed by group: they get 55, 25, 15 and 5% of one group, and the reverse of the rest.
"""

import sys
import tempfile
import warnings

import numpy as np
import polars as pl
from fairlearn import metrics, reductions
from networks import run_network
from quality import pooled_rows
from sklearn.linear_model import LogisticRegression
from tables import DATA

import fedmerit
from fedmerit.data.encoding import join_rows
from fedmerit.demo import adult
from fedmerit.fairness.settings import MITIGATIONS
from fedmerit.runs.connect import already_read
from fedmerit.runs.inputs import gather

SEEDS, SHARES = range(5), np.array([0.55, 0.25, 0.15, 0.05])
COMPAS = DATA / "compas" / "compas-two-years-reduced.csv"
COMPAS_UNUSED = ("age_cat", "days_b_screening_arrest", "decile_score", "score_text", "is_recid")
RIVALS = {
    "statistical-parity": (reductions.DemographicParity, metrics.demographic_parity_difference),
    "equalized-odds": (reductions.EqualizedOdds, metrics.equalized_odds_difference),
}


def study(name, seed):
    if name == "adult":
        rows, group, options = adult(), "Female", {"label": "income", "sensitive": "sex"}
    else:
        rows, group = pl.read_csv(COMPAS).drop(COMPAS_UNUSED), "Caucasian"
        rows = rows.filter(pl.col("race").is_in(["African-American", group]))
        options = {"label": "two_year_recid", "sensitive": "race", "favourable": "0"}
    random = np.random.default_rng(seed)
    places = [random.choice(4, len(rows), p=shares) for shares in (SHARES, SHARES[::-1])]
    place = np.where((rows[options["sensitive"]] == group).to_numpy(), *places)
    options |= {"model": "mlp", "seed": seed, "measure": "none", "skip_pooled": True}
    tables = {site: rows.filter(place == index) for index, site in enumerate("abcd")}
    return already_read(gather(tables, options)).files, options


def ours(tables, options, side="after", **more):
    found = run_network(tables, **options, **more)["mitigation"][side]
    return found["gap"], found["accuracy"]


def fairlearn(tables, options, criterion):
    """With its default bound, on the very rows and split that the sites used."""
    training, validation, matrix = pooled_rows(tables, options)
    (constraint, gap), held = RIVALS[criterion], join_rows(validation)
    model = reductions.ExponentiatedGradient(LogisticRegression(max_iter=1000), constraint())
    model.fit(matrix(training), training.targets.astype(int), sensitive_features=training.cells)
    decisions, labels = model.predict(matrix(held), random_state=0), held.targets.astype(int)
    return gap(labels, decisions, sensitive_features=held.cells), (decisions == labels).mean()


def cell(runs):
    gaps, accuracies = np.array(runs).T
    return f"{gaps.mean():.3f} at {accuracies.mean():.1%}"


def rival():
    studies = [study("adult", seed) for seed in SEEDS]
    for criterion in RIVALS:
        for model in ("mlp", "linear", "fairlearn"):
            runs = [
                fairlearn(*one, criterion)
                if model == "fairlearn"
                else ours(*one, fair=criterion, model=model)
                for one in studies
            ]
            print(criterion, model, cell(runs), f"largest gap {max(runs)[0]:.3f}", flush=True)


def shift():
    """The signed parity gap among new people, of whom one kind is four times as common as in training."""
    kinds = {
        "public employees": pl.col("workclass") != "Private",
        "over 40": pl.col("age") > 40,
        "graduates": pl.col("education-num") > 10,
        "married": pl.col("marital-status") == "Married-civ-spouse",
    }
    print("| `--mitigation` |", " | ".join(kinds), "|")
    for method in ("constraint", "zafar", "agnostic-fair"):
        runs = []
        for seed in SEEDS[:3]:
            rows = adult().sample(fraction=1, shuffle=True, seed=seed)
            new, options = rows[::2], {"label": "income", "sensitive": "sex", "measure": "none"}
            with tempfile.TemporaryDirectory() as folder:
                run_network(
                    {"a": rows[1::4], "b": rows[3::4]}, **options, validation=new, skip_pooled=True,
                    fair="statistical-parity", mitigation=method, seed=seed, out=folder,
                )  # fmt: skip
                new = new.with_columns(
                    decided=fedmerit.predict(folder, new)["prediction"] == ">50K"
                )
            men = (new["sex"] == "Male").to_numpy()
            weights = 1 + 3 * new.select(**kinds).to_numpy().T
            rates = [
                weights[:, g] @ new["decided"].to_numpy()[g] / weights[:, g].sum(axis=1)
                for g in (men, ~men)
            ]
            runs.append(np.subtract(*rates))
        print(
            f"| `{method}` |",
            " | ".join(f"{gap:+.3f}" for gap in np.mean(runs, axis=0)),
            "|",
            flush=True,
        )


def methods(chosen=(None, *MITIGATIONS)):
    names = ["adult", *["compas"] * COMPAS.exists()]
    studies = {name: [study(name, seed) for seed in SEEDS] for name in names}
    columns = [(name, criterion) for name in names for criterion in RIVALS]
    print("| `--mitigation` |", " | ".join(map(", ".join, columns)), "|")
    for method in chosen:
        cells = []
        for name, criterion in columns:
            more = {"mitigation": method} if method else {"mitigation": "hardt", "side": "before"}
            if method == "feldman":  # It is defined for a model that does not read the group.
                more["drop"] = studies[name][0][1]["sensitive"]
            suits = not method or criterion in MITIGATIONS[method].criteria
            cells.append(
                cell([ours(*one, fair=criterion, **more) for one in studies[name]]) if suits else ""
            )
        print(f"| `{method}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in sys.argv[1:] or ["rival", "methods", "shift"]:
        methods([part]) if part in MITIGATIONS else {
            "rival": rival,
            "methods": methods,
            "shift": shift,
        }[part]()
