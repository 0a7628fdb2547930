import json
import tomllib

import polars as pl
import pytest
from helpers import people
from pages import text, upload

A, B = people(80, 0), people(80, 1)


def study_file(visitor, study):
    return tomllib.loads(visitor.get(f"{study}/study.toml").text)


def stored(workspace):
    ((_, draft),) = workspace.studies()
    return {upload.site: upload.stored for upload in draft.uploads}


def test_a_stray_word_is_named_in_the_apps_words_and_settled_on_the_page(visitor):
    ages = pl.Series("age", ["refused", *map(str, B["age"][1:])])
    study = visitor.begin({"a.csv": A, "Bern 2024.csv": B.with_columns(ages)})
    said = text(visitor.post(f"{study}/files", next=""))
    assert "file 'Bern 2024.csv', line 2, column 'age': 'refused' is not a number" in said
    assert "name it with “Missing values”" in said
    settled = visitor.post(f"{study}/files", missing="age=refused", next="")
    assert settled.request.path == f"{study}/choices"


def test_a_files_own_reading_follows_it_through_a_new_name(visitor, workspace):
    days = pl.Series("seen", [f"{1 + i % 12:02}/{1 + i % 7:02}/2024" for i in range(80)])
    iso = days.str.to_date("%d/%m/%Y")
    study = visitor.begin({"a.csv": A.with_columns(days), "b.csv": B.with_columns(iso)})
    assert "Set “Order of dates” to" in text(visitor.get(f"{study}/files"))
    own, address = stored(workspace)["a"], f"{study}/files"
    assert f'href="{address}#{own}.dates"' in visitor.get(address).text
    assert "already a site 'b'" in text(visitor.post(address, **{f"{own}.site": "b"}))
    changes = {f"{own}.site": "Aarau", f"{own}.dates": "day-first", "missing": "a:age=-1"}
    assert "must be settled" not in text(visitor.post(address, **changes))
    assert study_file(visitor, study)["missing"] == ["Aarau:age=-1"]
    assert study_file(visitor, study)["dates"] == ["Aarau=day-first"]


def test_one_file_is_split_by_its_site_column(visitor):
    study = visitor.begin({"all.csv": pl.concat([A, B])})
    assert "two sites or more" in text(visitor.post(f"{study}/choices", label="hired", model="glm"))
    visitor.post(f"{study}/files", site_column="town")
    assert "3 sites with 160 rows" in text(visitor.get(f"{study}/review"))


def test_refused_choices_are_kept_to_be_corrected(visitor):
    study = visitor.begin({"a.csv": A, "b.csv": B})
    mix = {"rule": "own", "part": ["base", "merit"], "percent": ["20", "70"]}
    reply = visitor.post(f"{study}/choices", label="hired", model="glm", pool="123.45", **mix)
    assert "“Payment rule”: the parts add up to 90" in text(reply)
    assert all(f'value="{kept}"' in reply.text for kept in ("123.45", "20", "70"))
    assert "Start the run" not in text(visitor.get(f"{study}/review"))


def test_the_toml_says_what_was_chosen_and_forgets_a_removed_site(visitor, workspace):
    study = visitor.begin({"a.csv": A, "b.csv": B, "c.csv": people(80, 2)})
    visitor.post(f"{study}/files", column=["town", "hired"], use=["drop", "categorical"])
    visitor.post(
        f"{study}/choices",
        **{"label": "hired", "model": "trees", "seed": "0", "holdout": "0.25", "pool": "90"},
        **{"sensitive": ["sex", "age"], "banded": "age", "cuts": "30, 50", "rule": "rows=100"},
        **{"site": ["a", "b", "c"], "floor": ["", "5", "7"]},
    )
    visitor.post(f"{study}/files", remove=stored(workspace)["c"])
    assert study_file(visitor, study) == {
        **{"label": "hired", "model": "trees", "seed": 0, "holdout": 0.25, "pool": "90"},
        **{"sensitive": ["sex", "age:30:50"], "drop": ["town"], "split": ["rows=100"]},
        "floor": {"b": "5"},
        "files": {site: f"files/{name}" for site, name in stored(workspace).items()},
    }
    assert len(list(workspace.path.glob("*/files/*"))) == 2
    assert "Start the run" in text(visitor.get(f"{study}/review"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "content", [b"", b"\x00\x01\x02" * 50, b"only,a,header\n", b"PAR1\x15PAR1"]
)
def test_an_unreadable_file_leaves_every_page_open(visitor, workspace, content):
    study = visitor.begin({"a.csv": A, "b.csv": content})
    assert "Cannot be read" in text(visitor.get(f"{study}/files"))
    refused = visitor.post(f"{study}/choices", label="hired", model="glm")
    assert "file 'b.csv'" in text(refused)
    visitor.post(f"{study}/files", **{f"{stored(workspace)['b']}.file": upload("new.csv", B)})
    assert "2 sites with 160 rows: a, b" in text(visitor.get(f"{study}/review"))


def test_a_damaged_study_hides_no_other_and_a_deleted_one_leaves_nothing(visitor, workspace):
    damaged, whole = visitor.begin({"a.csv": A}), visitor.begin({"kept.csv": B})
    (workspace.path / damaged.rpartition("/")[2] / "draft.json").write_text("{")
    assert {"Damaged", "kept"} <= set(text(visitor.get("/")).split())
    visitor.post(f"{whole}/delete")
    assert len(list(workspace.path.iterdir())) == 1
    assert visitor.get(f"{whole}/files").status_code == 404


def test_the_example_is_ready_to_run(visitor):
    reply = visitor.post("/example")
    assert "Becker and Kohavi" in text(reply) and "Continue" in text(reply)
    assert "'capital-gain' holds '99999'" in text(reply)


def test_a_draft_that_was_stored_with_only_the_first_fields_opens_whole(visitor, workspace):
    study = visitor.begin({"a.csv": A, "b.csv": B})
    path = workspace.path / study.rpartition("/")[2] / "draft.json"
    kept = {
        key: own
        for key, own in json.loads(path.read_text()).items()
        if key in ("created", "uploads")
    }
    kept["uploads"][0]["reading"] = {"separator": "comma"}
    options = {
        "label": "hired",
        "model": "auto",
        "pool": "9",
        "split": ["merit=100"],
        "cap": {"a": "4"},
    }
    path.write_text(
        json.dumps(kept | {"title": "Old", "options": options | {"missing": ["b:age=20"]}})
    )
    said = text(visitor.get(f"{study}/review"))
    assert all(
        own in said for own in ("a=comma", "b:age=20", "At most a 4", "Old", "Start the run")
    )
