"""Made-up studies with a known model, for the analyses that a statistician would publish."""

import numpy as np
import pandas as pd
import polars as pl

import fedmerit

TRUTH = {"age": 0.04, "dose": 0.5, "sex[m]": -0.6}


def cohort(rows, seed, shift=0.0):
    """Every kind of outcome at once. `shift` is the site's own intercept."""
    random = np.random.default_rng(seed)
    age, sex = random.normal(60, 10, rows).round(), random.choice(["f", "m"], rows)
    dose = (5 + 0.05 * (age - 60) + random.normal(0, 1, rows)).round(3)
    effect = 0.04 * (age - 60) + 0.5 * (dose - 5) - 0.6 * (sex == "m") + shift
    years = random.uniform(0.5, 3, rows).round(2)
    death, last = random.exponential(20 * np.exp(-effect)), random.uniform(0, 60, rows)
    return pl.DataFrame(
        {
            "age": age,
            "sex": sex,
            "dose": dose,
            "stage": random.choice(["I", "II", "III"], rows),
            "years": years,
            "w": random.uniform(0.5, 4, rows).round(2),
            "sick": (random.random(rows) < 1 / (1 + np.exp(-effect))).astype(int),
            "score": (10 + effect + random.normal(0, 1, rows)).round(4),
            "visits": random.poisson(years * np.exp(0.5 + effect)),
            "months": np.minimum(death, last).round(4),
            "died": (death <= last).astype(int),
        }
    )


def cohorts(sizes=(400, 300, 200), seed=0, spread=0.0):
    shifts = np.random.default_rng([seed, 99]).normal(0, spread, len(sizes))
    return {f"s{i}": cohort(rows, [seed, i], shifts[i]) for i, rows in enumerate(sizes)}


def together(tables):
    rows = pl.concat([own.with_columns(site=pl.lit(site)) for site, own in tables.items()])
    return pd.DataFrame(rows.to_dict(as_series=False))


OUTCOMES = {
    "logistic": {"label": "sick", "model": "glm"},
    "linear": {"label": "score", "model": "glm"},
    "poisson": {"label": "visits", "model": "glm", "set": "family=poisson"},
    "cox": {"label": "died", "time": "months"},
}


def fitted(tables, kind, formula="age + dose + sex", **options):
    given = {"formula": formula, "measure": "none", "skip_pooled": True} | OUTCOMES[kind]
    return fedmerit.run(tables, **given | options)


def column(results, field):
    return {term: own[field] for term, own in results["coefficients"].items()}


def with_gaps(table, name, outcome, seed, share=0.3):
    """Missing at random: more often for the old and for a high outcome, whatever the value itself."""
    random = np.random.default_rng(seed)
    pull = sum((own - own.mean()) / own.std() for own in (table["age"], table[outcome])).to_numpy()
    scores = pull + random.logistic(size=len(table))
    is_missing = pl.Series(scores > np.quantile(scores, 1 - share))
    return table.with_columns(pl.when(~is_missing).then(pl.col(name)).alias(name))


def late_cohorts(seed=0, whole=False):
    """With late entry, and with a competing death that is likelier for the old."""
    tables = {}
    for site, own in cohorts(seed=seed).items():
        random = np.random.default_rng([seed, len(own)])
        other = random.exponential(60 * np.exp(-0.05 * (own["age"].to_numpy() - 60))).round(4)
        months = np.minimum(own["months"].to_numpy(), other)
        cause = np.where(
            other < own["months"].to_numpy(), "other", np.where(own["died"], "stroke", "alive")
        )
        entry = np.where(random.random(len(own)) < 0.5, 0, random.uniform(0, 10, len(own))).round(3)
        months, entry = (np.ceil(months), np.floor(entry)) if whole else (months, entry)
        changed = own.with_columns(
            months=months, cause=cause, entry=entry, died=1 * (cause == "stroke")
        )
        tables[site] = changed.filter(pl.col("entry") < pl.col("months"))
    return tables


MIXED_SIZES = (150, 40, 90, 25, 200, 60, 110, 30)
