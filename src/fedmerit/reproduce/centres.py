"""The analysis of Figures 7 and 8, on open or invented data in place of the Ebola records."""

import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fedmerit import api
from fedmerit.core.randomness import stream
from fedmerit.runs.documents import Results

# Patients, positive rate, share of men and median age.
TABLE_1 = {
    "Donka": (1975, 0.379, 0.578, 29),
    "Guéckédou": (1517, 0.900, 0.477, 31),
    "Kalihun": (1173, 0.726, 0.529, 27),
    "Makeni": (848, 0.207, 0.518, 28),
    "Foya": (564, 0.798, 0.512, 30),
    "Bong": (529, 0.317, 0.531, 31),
    "Bo": (519, 0.848, 0.511, 36),
    "Port-Loko": (477, 0.379, 0.539, 30),
    "Kerry-Town": (275, 0.956, 0.447, 25),
    "Kambia": (217, 0.216, 0.516, 29),
    "Magburaka": (155, 0.290, 0.581, 30),
    "Nzérékoré": (137, 0.577, 0.489, 28),
}
_SIGNS, _MEASUREMENTS = 65, 4
EBOLA_STUDY = files(__package__).joinpath("ebola.toml")
TITLES = {
    "stroke": "twelve countries of the International Stroke Trial",
    "synthetic": "SYNTHETIC centres that follow Table 1",
}


def synthetic_centres(seed: int = 0) -> pl.DataFrame:
    """Invented patients whose centres follow Table 1. Nothing about Ebola can be learned from them.

    They have the paper's shape: 2 categorical, 5 numerical and 65 binary columns.
    """
    shared = stream(seed, "synthetic effects")
    usual, effects = shared.normal(-1.5, 0.8, _SIGNS), shared.normal(0, 0.4, _SIGNS)
    frames = []
    for centre, (rows, positive_rate, male_share, median_age) in TABLE_1.items():
        random = stream(seed, "synthetic", centre)
        positive = random.permutation(rows) < round(positive_rate * rows)
        male = random.permutation(rows) < round(male_share * rows)
        ages = random.lognormal(0, 0.5, rows)
        # Each centre records signs with its own habits and its own link to the label.
        habits = usual + random.normal(0, 0.4, _SIGNS)
        logits = habits + np.outer(positive, effects + random.normal(0, 0.2, _SIGNS))
        signs = random.logistic(size=logits.shape) < logits
        columns = {
            "location": [f"{centre} (synthetic)"] * rows,
            "synthetic_label": positive.astype(int),
            "sex": np.where(male, "male", "female"),
            "referral": random.choice(["self", "clinic", "tracing"], rows),
            "age": (ages * median_age / np.median(ages)).round().clip(0, 99),
        }
        for i in range(_MEASUREMENTS):
            columns[f"measurement_{i + 1}"] = random.normal(0.2 * positive, 1).round(2)
        columns |= {f"sign_{i + 1}": signs[:, i].astype(int) for i in range(_SIGNS)}
        frames.append(pl.DataFrame(columns))
    return pl.concat(frames)


def run(stroke: Path | None, rounds: int, out: Path) -> Results:
    study = tomllib.loads(EBOLA_STUDY.read_text()) | {"rounds": rounds, "resume": True}
    options: dict[str, Any] = {name.replace("-", "_"): value for name, value in study.items()}
    if stroke is None:
        options |= {"files": synthetic_centres(), "label": "synthetic_label"}
    else:
        options |= {"files": stroke, "site_column": "COUNTRY", "label": "DEAD_OR_DEPENDENT"}
    return api.run(out=out, **options)


def matrix(results: Results) -> np.ndarray:
    """Cumulative MLa, standardised along each viewer's row."""
    values = np.array([list(row.values()) for row in results["peers"]["loo-round"].values()])
    return (values - values.mean(axis=1, keepdims=True)) / values.std(axis=1, keepdims=True)


def findings(results: Results) -> dict[str, Any]:
    values, sites = matrix(results), list(results["sites"])
    areas = [found["auroc"] for found in results["roc"].values()]
    to_others = (values.sum(axis=0) - values.diagonal()) / (len(sites) - 1)
    return {
        "sites": len(sites),
        "auroc_range": [min(areas), max(areas)],
        "value_themselves_most": int((values.argmax(axis=1) == np.arange(len(sites))).sum()),
        "least_helpful": sites[int(to_others.argmin())],
        "its_mean_to_others": float(to_others.min()),
    }


def page(name: str, found: dict[str, Any]) -> str:
    low, high = found["auroc_range"]
    return (
        f"## Figures 7 and 8: {TITLES[name]}\n\nThe peers' AUROC runs from {low:.2f} to {high:.2f}. "
        f"{found['value_themselves_most']} of {found['sites']} value themselves most. The least "
        f"helpful to others is {found['least_helpful']}, at {found['its_mean_to_others']:.2f} deviations.\n"
    )
