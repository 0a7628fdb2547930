import io

import docx
import polars as pl
import pytest
from cohorts import cohorts, column, fitted
from pages import text

import fedmerit
from fedmerit.web.analyst import running

CLEAN = cohorts()
MESSY = CLEAN | {
    "s1": CLEAN["s1"]
    .with_columns(pl.col("sex").replace({"f": "F1", "m": "M1"}))
    .rename({"sex": "gender"})
}
CHOICES = {"formula": "age * sex + cr(dose, df=2)", "where": "age >= 45", "site_effects": "random"}


def test_from_files_that_differ_to_the_papers_tables(visitor, workspace):
    address = visitor.begin({f"{site}.csv": table for site, table in MESSY.items()})
    assert "s1:gender=sex" in text(visitor.get(f"{address}/files"))
    visitor.post(f"{address}/files", rename="s1:gender=sex", recode="s1:sex:F1=f,M1=m")
    refused = visitor.post(f"{address}/choices", label="sick", model="auto", formula="age * sexx")
    assert "»sexx«" in text(refused) and "--formula" not in text(refused)
    review = text(visitor.post(f"{address}/choices", label="sick", model="auto", **CHOICES))
    assert all(
        own in review
        for own in (
            "age * sex + cr(dose, df=2)",
            "age >= 45",
            "A random intercept",
            "s1:gender=sex",
        )
    )
    ((study, _),) = workspace.studies()
    running.run(study.path)
    assert column(fedmerit.load(study.run), "se") == pytest.approx(
        column(fitted(CLEAN, "logistic", **CHOICES), "se")
    )
    assert "as a Word file" in text(visitor.get(f"{address}/results"))
    document = docx.Document(io.BytesIO(visitor.get(f"{address}/download/paper/tables.docx").data))
    assert "random intercept" in document.paragraphs[1].text
