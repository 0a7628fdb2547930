"""The one way out of a site: what may be registered, what is refused, and what masks and polls show."""

import csv
import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from helpers import command, lone_site, run_network, sites, table, write

import fedmerit
from fedmerit.data.settings import Dialect
from fedmerit.deploy.site.policy import TEMPLATE, Policy, read_policy
from fedmerit.federation.messages import Sums
from fedmerit.federation.queries.reading import Describe
from fedmerit.federation.queries.summaries import ClassCounts, ClassSizes
from fedmerit.federation.query import QUERIES, Statistic, registered
from fedmerit.runs.connect import connect
from fedmerit.runs.inputs import gather

DESCRIBE = Describe(label="outcome", dialect=Dialect(), min_count=5)
GLM = {"label": "outcome", "model": "glm", "skip_pooled": True}


class Ages(Statistic):
    name, permission, leaves, behind = "ages", "summarise", "The sum of the ages.", "Everyone."

    def sums(self, site):
        return np.ones(1)


def test_a_query_that_does_not_count_its_people_cannot_be_registered():
    with pytest.raises(TypeError, match="does not declare: people"):
        registered(Ages)
    assert "ages" not in QUERIES


def test_a_site_answers_no_query_that_is_not_registered():
    class Counted(Ages):
        def people(self, reply, site):
            return [100]

    class Posing(Counted):
        name = "class-counts"

    site = lone_site(table(50, 0))
    for query in (Counted, Posing):
        with pytest.raises(fedmerit.RunError, match="knows no"):
            site.answer(query(shape=(1,)))


def with_cases(cases, rows=50):
    return table(rows, 0).with_columns(outcome=pl.Series(["yes"] * cases + ["no"] * (rows - cases)))


@pytest.mark.parametrize("cases", [1, 4, 5])
def test_a_simulated_site_refuses_its_own_count_of_a_few_people(cases):
    site, query = (
        lone_site(with_cases(cases)),
        ClassCounts(numeric=False, classes=("1",), shape=(1,)),
    )
    site.answer(DESCRIBE)
    if cases < 5:
        with pytest.raises(fedmerit.InputError, match="under 5 people"):
            site.answer(query)
    else:
        assert isinstance(site.answer(query), Sums)


def kept(folder):
    with (folder / "index.csv").open(encoding="utf-8-sig", newline="") as index:
        return list(csv.DictReader(index))


def sums_in(folder, line):
    with np.load(folder / line["file"]) as stored:
        return stored["sums"]


@pytest.mark.parametrize(
    "cases", [(0, 0), (1, 0), (2, 2), (2, 3), (0, 5), (40, 1), (1,) * 4 + (0,) * 5, (1,) * 9]
)
def test_a_poll_tells_nobody_from_too_few_and_enough_and_a_total_is_exact(cases, tmp_path):
    tables = {f"s{place}": with_cases(own) for place, own in enumerate(cases)}
    with connect(gather(tables, {"label": "outcome", "keep_replies": tmp_path})) as federation:
        federation.described(federation.to_all(DESCRIBE))
        asked = {"numeric": False, "classes": ("yes",), "shape": (1,)}
        # Given site by site, a poll is asked anew each time.
        polls = federation.to_all(ClassSizes(**asked, needed=5))
        verdicts = [federation.poll(polls) for _ in range(20)]
        assert federation.total(ClassCounts(**asked)).tolist() == [sum(cases)]
    assert {(*one.anyone, *one.enough) for one in verdicts} == {(sum(cases) > 0, sum(cases) >= 5)}
    words = [sums_in(tmp_path, line) for line in kept(tmp_path) if line["form"] == "masked"]
    assert min(abs(int(word)) for own in words for word in own.view(np.int64)) > 2**32
    # The same counts give totals of any size.
    totals = np.reshape(words[: 20 * len(cases)], (20, len(cases), 2)).sum(axis=1).view(np.int64)
    assert np.abs(totals[:, 1]).max() > 1000 * np.abs(totals[:, 1]).min()


def test_the_kept_replies_are_what_the_analyst_adds_up(tmp_path):
    results = run_network(sites(), **GLM, keep_replies=tmp_path)
    lines = kept(tmp_path)
    assert {line["file"] for line in lines} == {path.name for path in tmp_path.glob("*.npz")}
    assert all(line["holds"] == QUERIES[line["query"]].leaves for line in lines)
    *masked, total = (line for line in lines if line["query"] == "class-counts")
    assert [line["site"] for line in masked] == [*"abc"] and total["form"] == "total"
    assert (sum(sums_in(tmp_path, line) for line in masked) == sums_in(tmp_path, total)).all()
    assert sums_in(tmp_path, total).sum() == 450
    assert json.loads(lines[0]["fields"])["rows"] == 200
    assert results == run_network(sites(), **GLM)


@pytest.mark.parametrize("model", ["glm", "trees", "mlp", "auto"])
def test_an_officer_can_keep_the_replies_of_one_file(model, tmp_path):
    (file,) = write(tmp_path, sites((300,)))
    few_trees = {"trees": 3} if model in ("trees", "auto") else ()
    options = {"label": "outcome", "model": model, "set": few_trees}
    with pytest.raises(fedmerit.InputError, match="only one site"):
        run_network([file], **options)
    results = run_network([file], **options, keep_replies=tmp_path / "kept", out=tmp_path / "run")
    assert results["model"]["auroc"] > 0.7 and fedmerit.verify(tmp_path / "run")
    assert {"describe", "path-sums", "score"} <= {line["query"] for line in kept(tmp_path / "kept")}


def test_a_study_file_names_the_folder_beside_itself_and_another_use_of_it_is_refused(tmp_path):
    write(tmp_path, sites())
    study = 'files = ["a.csv", "b.csv"]\nlabel = "outcome"\nmodel = "glm"\nkeep-replies = "kept"'
    (tmp_path / "study.toml").write_text(study)
    run_network(tmp_path / "study.toml")
    assert kept(tmp_path / "kept")
    refusal = command("describe", "a.csv", "b.csv", "--keep-replies", ".", cwd=tmp_path, code=2)
    assert "already holds something else" in " ".join(refusal.split())


def test_a_policy_that_omits_a_line_is_no_looser_than_a_new_kits(tmp_path):
    (path := tmp_path / "policy.toml").write_text("")
    bare = read_policy(path)
    path.write_text(TEMPLATE)
    written = read_policy(path)
    assert bare.approval == "ask"
    for name in Policy.model_fields:
        own, other = getattr(bare, name), getattr(written, name)
        assert set(own) <= set(other) if name in ("requests", "models") else own == other


def test_a_real_site_imports_no_planted_fault():
    code = "import sys, fedmerit.deploy.site.gateway; assert not [m for m in sys.modules if 'planted' in m]"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("cases", [1, 4, 5])
def test_how_well_a_column_predicts_a_few_cases_would_be_their_rank_in_it(cases, tmp_path):
    fedmerit.check(sites() | {"d": with_cases(cases, 400)}, label="outcome", keep_replies=tmp_path)
    (line,) = (own for own in kept(tmp_path) if (own["query"], own["site"]) == ("prepare", "d"))
    assert bool(json.loads(line["fields"])["predictive_power"]) == (cases >= 5)
