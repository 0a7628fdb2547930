"""The cautions and stops of `check` on clean real data, and what it read. Any release can be on the path."""

import hashlib
import json
from collections import Counter

import polars as pl
from tables import DATA, HEART_COLUMNS, STROKE, STROKE_OPTIONS, deal

import fedmerit

ADULT = (
    "age,workclass,fnlwgt,education,education-num,marital-status,occupation,relationship,race,sex,"
    "capital-gain,capital-loss,hours-per-week,native-country,income"
)


def studies():
    yield (
        "Adult",
        [DATA / "adult" / f"adult.{part}" for part in ("data", "test")],
        {"columns": ADULT, "label": "income"},
    )
    yield "Heart", sorted((DATA / "heart").iterdir()), {"columns": HEART_COLUMNS, "label": "num"}
    yield "Stroke, 12 countries", STROKE, STROKE_OPTIONS
    hospitals = STROKE_OPTIONS | {"site_column": "HOSPNUM"}
    yield "Stroke, 466 hospitals", DATA / "stroke" / "all_hospitals.csv", hospitals
    for name, label in (("compas", "two_year_recid"), ("credit", "default.payment.next.month")):
        file = max((DATA / name).glob("*.csv"), key=lambda f: label in f.read_text()[:2000])
        table = pl.read_csv(file, infer_schema=False)
        for sites in (4, 40):
            yield (
                f"{name}, {sites} sites",
                deal(table, [1 / sites] * sites, None, 0),
                {"label": label},
            )


if __name__ == "__main__":
    for name, files, options in studies():
        found = fedmerit.check(files, **options)
        cautions = Counter(own["kind"] for own in found["warnings"] if own["caution"])
        stops = sum(own.get("stops", False) for own in found["warnings"])
        read = hashlib.sha256(json.dumps(found["columns"], sort_keys=True).encode()).hexdigest()[:8]
        print(
            f"{name}: {cautions.total()} cautions {dict(cautions)}, {stops} stops; columns {read}",
            flush=True,
        )
