"""Real sites give the simulation's analysis, read all of it in the plan, and answer nothing beyond it."""

import polars as pl
import pytest
from cohorts import cohorts, column, fitted, late_cohorts, with_gaps

from fedmerit import InputError
from fedmerit.deploy.analyst import asking
from fedmerit.deploy.site import approval
from fedmerit.deploy.site.policy import TEMPLATE

pytestmark = pytest.mark.filterwarnings("ignore")
TABLES = {site: with_gaps(own, "dose", "sick", 0) for site, own in cohorts().items()}
TABLES["s1"] = (
    TABLES["s1"]
    .with_columns(pl.col("sex").replace({"f": "2", "m": "1"}), pl.col("age") * 12)
    .rename({"sex": "gender"})
)
CHANGES = {"rename": "s1:gender=sex", "recode": "s1:sex:1=m,2=f", "scale": "s1:age=1/12"}
STUDIES = {
    "random": (
        TABLES,
        "logistic",
        CHANGES
        | {
            "formula": "age * sex + cr(dose, df=2)",
            "site_effects": "random",
            "where": "years > 0.7",
            "by": "stage",
            "impute": 3,
        },
    ),
    "clustered": (
        TABLES,
        "poisson",
        CHANGES
        | {
            "formula": "age + offset(log(years))",
            "cluster": "site",
            "weights": "w",
            "holdout_after": "w=3",
        },
    ),
    "survival": (
        late_cohorts(),
        "cox",
        {
            "label": "cause",
            "positive": "stroke",
            "competing": "other",
            "entry": "entry",
            "by": "sex",
        },
    ),
    "masked": (TABLES, "linear", CHANGES | {"secure_aggregation": True, "impute": 2, "by": "sex"}),
}


@pytest.mark.parametrize("study", STUDIES)
def test_it_equals_the_simulation_and_is_paid(study, link, tmp_path):
    tables, kind, options = STUDIES[study]
    link.save(tables)
    options = options | {"measure": None, "pool": 90}
    real = fitted(None, kind, engine="flare", out=tmp_path / "run", **options)
    simulated = fitted(link.files, kind, **options)
    assert column(real, "se") == pytest.approx(column(simulated, "se"), rel=1e-9)
    assert real["payouts"] == simulated["payouts"] and (tmp_path / "run/signatures.json").exists()


def test_the_officer_reads_every_choice(link):
    link.save(TABLES)
    fitted(None, "logistic", engine="flare", **STUDIES["random"][2])
    (plan,) = approval.plans(link.folder / "s1")
    words = " ".join(line for section in plan.words for line in section.lines)
    for said in (
        "The column 'gender' is called 'sex'",
        "'1' as 'm', '2' as 'f'",
        "multiplied by 0.08333",
        "this filter: 'years > 0.7'",
        "Its terms: 'age * sex + cr(dose, df=2)'",
        "each subgroup of 'stage'",
        "a random intercept",
        "imputes its missing inputs",
        "Inputs: 'age', 'sex', 'dose', 'stage'.",
    ):
        assert said in words


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        ({"selection": {"where": "years > 0.8"}}, "another filter"),
        ({"reading": {}}, "another --rename"),
        ({"estimation": {"formula": "age + sex + dose"}}, "the term"),
        ({"estimation": {"by": "sex"}}, "these subgroups"),
        ({"estimation": {"imputes": False}}, "input-products requests"),
        ({"estimation": {"is_random": False}}, "mixed-sums requests"),
        ({"every_row": False}, "held-out rows"),
    ],
)
def test_a_site_refuses_what_its_plan_did_not_show(change, refusal, link, monkeypatch):
    def understated(*given):
        plan = honest(*given)
        parts = {
            name: getattr(plan, name).model_copy(update=own)
            for name, own in change.items()
            if name in ("selection", "estimation")
        }
        return plan.model_copy(update=change | parts)

    honest = asking.plan_of
    monkeypatch.setattr(asking, "plan_of", understated)
    link.save(TABLES)
    with pytest.raises(InputError, match=f"refuses .*{refusal}"):
        fitted(None, "logistic", engine="flare", **STUDIES["random"][2])


@pytest.mark.parametrize(
    ("setting", "options", "refusal"),
    [
        ('labels = ["sick"]', {"rename": ["s0:died=sick", "s0:sick=x"]}, "predicting 'died'"),
        ('labels = ["absent"]', {"rename": "absent=sick"}, "predicting 'sick'"),
        ('hide = ["stage"]', {"where": "stage == 'I'"}, "»stage«.*no column"),
        ('hide = ["stage"]', {"rename": "s0:stage=grade"}, "»stage«.*no column"),
        ('hide = ["w"]', {"weights": "w"}, "»w«.*no column"),
    ],
)
def test_no_change_gets_around_a_policy(setting, options, refusal, link):
    link.save(cohorts())
    link.set_policy("s0", TEMPLATE.replace(f"\n{setting.split()[0]} = []", f"\n{setting}"))
    with pytest.raises(InputError, match=refusal):
        fitted(None, "logistic", engine="flare", **options)


def test_a_label_that_the_policy_allows_may_be_renamed(link):
    link.save(cohorts() | {"s0": cohorts()["s0"].rename({"sick": "ill"})})
    link.set_policy("s0", TEMPLATE.replace("\nlabels = []", '\nlabels = ["ill"]'))
    assert fitted(None, "logistic", engine="flare", rename="s0:ill=sick")["fit"]["rows"] == 900
