"""The paper's tables hold the fit's own figures, and its methods say only what this run did."""

import docx
import polars as pl
import pytest
from cohorts import cohorts, fitted, late_cohorts, together, with_gaps

import fedmerit
from fedmerit.core.files import visible

pytestmark = pytest.mark.filterwarnings("ignore")
TABLES = cohorts()
GAPPY = {site: with_gaps(own, "dose", "sick", 0) for site, own in TABLES.items()}


def table(folder, name):
    return pl.read_csv(folder / "paper" / f"{name}.csv", infer_schema=False).fill_null("")


def test_the_baseline_table_is_that_of_the_pooled_rows(tmp_path):
    fitted(GAPPY, "logistic", "age + dose + stage + died", out=tmp_path)
    rows, lines, column = together(GAPPY), {}, ""
    for name, title, *cells in table(tmp_path, "baseline").rows():
        lines[column := name or column, title] = cells
    for place, part in enumerate((rows, rows[rows["sick"] == 0], rows[rows["sick"] == 1])):
        assert (
            lines["dose", "Mean (SD)"][place]
            == f"{part['dose'].mean():.1f} ({part['dose'].std():.1f})"
        )
        counted = {
            ("dose", "Missing, n (%)"): part["dose"].isna(),
            ("stage", "II, n (%)"): part["stage"] == "II",
            ("died", "1, n (%)"): part["died"],
        }
        for line, own in counted.items():
            assert lines[line][place] == f"{own.sum()} ({own.mean():.1%})"


def test_a_small_cell_is_withheld_with_one_that_would_show_it(tmp_path):
    spared = (pl.col("stage") == "III") & ((pl.col("stage") == "III").cum_sum() > 1)
    tables = {
        site: own.with_columns(
            sick=pl.when(pl.col("stage") == "III").then(~spared).otherwise("sick").cast(int)
        )
        for site, own in TABLES.items()
    }
    results = fitted(tables, "logistic", "stage", out=tmp_path)
    by_level = {line["level"]: line["counts"] for line in results["baseline"][1:]}
    assert (
        by_level["III"][1:] == [None, None]
        and sum(own[1] is None for own in by_level.values()) >= 2
    )
    assert "*" in table(tmp_path, "baseline").row(2)


def test_the_word_file_has_the_csv_files_tables_and_text_stays_text(tmp_path):
    name = "=cmd|<b>&\x07"
    tables = {site: own.rename({"dose": name}) for site, own in TABLES.items()}
    results = fitted(
        tables, "logistic", f"age * sex + cr(w, df=2) + `{name}`", by="stage", out=tmp_path
    )
    document = docx.Document(tmp_path / "paper/tables.docx")
    assert document.paragraphs[1].text == (tmp_path / "paper/methods.txt").read_text().strip()
    for own, file in zip(
        document.tables, ("baseline", "coefficients", "subgroups", "flow"), strict=True
    ):
        cells = [[cell.text for cell in row.cells] for row in own.rows][1:]
        assert cells == [
            [cell.removeprefix("'") for cell in row] for row in table(tmp_path, file).rows()
        ]
    terms = table(tmp_path, "coefficients")["Term"].to_list()
    assert f"'{visible(name)}" in terms and "cr(w)" in terms and "cr(w)[1]" not in terms
    assert fedmerit.verify(tmp_path) == results.digest


CLAIMS = {
    "imputed 20 times": (GAPPY, "logistic", {}),
    "with a missing input are left out": (GAPPY, "logistic", {"complete_cases": True}),
    "count as the mean with an indicator": (GAPPY, "logistic", {"impute": 0}),
    "random intercept, fitted by REML": (TABLES, "linear", {"site_effects": "random"}),
    "an intercept of its own": (TABLES, "linear", {"site_effects": "fixed"}),
    "cluster-robust by site": (TABLES, "logistic", {"cluster": "site"}),
    "weighted by 'w'": (TABLES, "logistic", {"weights": "w"}),
    "times as much as Poisson's": (TABLES, "poisson", {}),
    "Only rows with 'age > 50'": (TABLES, "logistic", {"where": "age > 50"}),
    "natural cubic spline": (TABLES, "logistic", {"formula": "cr(age)"}),
    "in each subgroup of 'sex'": (TABLES, "logistic", {"by": "sex"}),
    "ridge penalty of 2": (TABLES, "logistic", {"set": "penalty=2"}),
    "'dose' was multiplied by 2": (TABLES, "logistic", {"scale": "dose=2"}),
    "Aalen and Johansen": (
        late_cohorts(),
        "cox",
        {"label": "cause", "positive": "stroke", "competing": "other"},
    ),
    "differential privacy": (TABLES, "logistic", {"epsilon": 50, "formula": None, "keep": "age"}),
}


@pytest.mark.parametrize("claim", CLAIMS)
def test_the_methods_say_what_was_done_and_nothing_else(claim, tmp_path):
    tables, kind, options = CLAIMS[claim]
    fitted(tables, kind, **options, out=tmp_path)
    methods = (tmp_path / "paper/methods.txt").read_text()
    assert [own for own in CLAIMS if own in methods] == [claim] and "--" not in methods


def test_a_mitigated_regression_is_fitted_on_every_row_too():
    results = fitted(
        TABLES, "logistic", sensitive="sex", fair="statistical-parity", mitigation="hardt"
    )
    assert results["fit"]["rows"] == 900 and results["fit"]["folds"] == 5


def test_a_private_run_writes_no_table_of_exact_counts(tmp_path):
    fitted(TABLES, "logistic", None, epsilon=50, keep="age", out=tmp_path)
    written = {path.name for path in (tmp_path / "paper").iterdir()}
    assert written == {"coefficients.csv", "methods.txt", "tables.docx"}
