"""The same kinds of fault as in the cases, under other names, codes and sizes."""

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest
from helpers import run_network, sites, warnings_of

import fedmerit
from fedmerit import InputError
from fedmerit.data.agreeing.oddities import outliers
from fedmerit.data.reading.table import read_table
from fedmerit.data.settings import Dialect


def changed(table, column, cells):
    values = table[column].cast(pl.String).to_list()
    return table.with_columns(
        pl.Series(column, [cells.get(row, own) for row, own in enumerate(values)])
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_stray_cell_never_changes_another(seed, tmp_path):
    random = np.random.default_rng(seed)
    values, separator = random.uniform(1, 9, 30).round(3), ",\t;"[seed % 3]
    table = pl.DataFrame({"x": [f"{v:.3f}" for v in values], "z": random.integers(1, 5, 30)})
    strays = dict.fromkeys(random.choice(30, 1 + seed % 2).tolist(), f"{seed % 9 + 1},5")
    for column in "xz":
        changed(table, column, strays).write_csv(tmp_path / "f.csv", separator=separator)
        read = read_table(tmp_path / "f.csv", Dialect())
        if column == "x" or separator == ";":
            with pytest.raises(InputError, match="--decimal"):
                read.values(read.columns["x"])
        else:
            assert read.values(read.columns["x"]).tolist() == values.tolist()


def test_honest_extremes_are_rarely_called_odd():
    random = np.random.default_rng(0)
    kinds = [
        random.normal,
        random.lognormal,
        random.exponential,
        lambda size: random.poisson(0.7, size),
    ]
    kinds.append(lambda size: random.lognormal(8, 1, size).round() * (random.random(size) < 0.1))
    alarms = [
        any(outliers(1.0 * draw(size=n)))
        for draw in kinds
        for n in (15, 40, 300)
        for _ in range(100)
    ]
    assert np.mean(alarms) < 0.005


@pytest.mark.parametrize(
    ("rest", "odd"),
    [
        (range(20, 90), [-1, -1]),
        (range(1, 6), [99]),
        ([0, 1], [9, 9]),
        (range(-40, 40), [-9999]),
        (range(50, 120), [888, 999]),
    ],
)
def test_stand_ins_of_other_kinds(rest, odd):
    values = np.array([*list(rest) * 20, *odd], float)
    assert {(value, kind) for value, kind, _ in outliers(values)} == {
        (value, "stand-in") for value in odd
    }


@pytest.mark.parametrize("options", [{}, {"secure_aggregation": True}])
def test_a_wild_cell_at_each_site_costs_the_model_nothing(options, tmp_path):
    clean, study = (
        sites((400, 400, 400)),
        {"label": "outcome", "model": "linear", "measure": "none"},
    )
    wild = {site: changed(table, "dose", {3: "9999"}) for site, table in clean.items()}
    results = run_network(wild, **study, **options, out=tmp_path / "run")
    assert results["model"]["auroc"] > run_network(clean, **study)["model"]["auroc"] - 0.01
    assert "'dose' holds" in warnings_of(results, "stand-in")[0]["detail"]

    import onnxruntime

    fedmerit.export(results.folder, format="onnx", out=tmp_path / "model.onnx")
    new = pl.DataFrame({"age": [50.0], "dose": [9999.0], "ward": ["icu"]})
    inputs = {name: new[name].to_numpy()[:, None] for name in new.columns}
    (score,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["score"], inputs)
    assert score.item() == pytest.approx(
        fedmerit.predict(results.folder, new)["score"][0], rel=1e-3
    )


def test_a_real_site_names_the_line_of_a_wild_cell_but_not_its_value(link):
    link.save(sites() | {"a": changed(sites()["a"], "age", {5: "73519"})})
    (warning,) = warnings_of(fedmerit.check(engine="flare", label="outcome"), "wild")
    assert "'a', line 7" in warning["detail"]
    assert '"73519"' not in (link.folder / "a" / "sent.jsonl").read_text() + warning["detail"]


def test_a_code_matches_across_sites_unless_a_file_holds_both(tmp_path):
    def coded(*codes):
        return pl.DataFrame({"unit": codes * 40, "y": (np.arange(40 * len(codes)) % 7 < 3) * 1})

    def categories(*tables):
        found = fedmerit.check(dict(zip("ab", tables, strict=True)), label="y", categorical="unit")
        return found["columns"]["unit"]["categories"]

    assert categories(coded("01", "02"), coded("1", "2")) == ["1", "2"]
    assert categories(coded("V1", "V2", "042"), coded("V1", "V2", "42")) == ["042", "v1", "v2"]
    assert categories(coded("01", "1"), coded("01", "2")) == ["01", "1", "2"]
    both = pl.DataFrame({"unit": ["01", "1"] * 50, "y": [1, 0] * 45 + [0, 1] * 5})
    results = fedmerit.run(
        {"a": both, "b": both[4:]}, label="y", model="glm", measure="none", out=tmp_path / "r"
    )
    alone = [
        fedmerit.predict(results.folder, pl.DataFrame({"unit": [code]}))["score"][0]
        for code in ("01", "1")
    ]
    assert alone[0] > 0.8 and alone[1] < 0.2


@pytest.mark.parametrize("names", [("1.1", "1.10"), ("N", "no"), ("01", "1"), ("Y", "TRUE")])
def test_names_are_not_numbers(names):
    parts = [
        table.with_columns(site=pl.lit(name))
        for name, table in zip(names, sites().values(), strict=False)
    ]
    found = fedmerit.check(pl.concat(parts), site_column="site", label="outcome")
    assert {site: own["rows"] for site, own in found["sites"].items()} == dict(
        zip(names, (200, 150), strict=True)
    )
    table = pl.DataFrame({"site": names, "contribution": [1, 3], "period": ["2025-Q1", "2025-Q2"]})
    assert fedmerit.pay(table.drop("period"), pool="100")["payouts"] == dict(
        zip(names, ("25.00", "75.00"), strict=True)
    )
    assert fedmerit.pay(table, pool="100")["payouts"].keys() == set(names)


def test_value_labels_are_used_where_they_cover_the_column(tmp_path):
    frame = pd.DataFrame({"sex": [1.0, 2, 9], "pain": [0.0, 5, 10]})
    labels = {"sex": {1: "male", 2: "female", 9: "refused"}, "pain": {0: "none", 10: "worst"}}
    pyreadstat.write_sav(
        frame, tmp_path / "f.sav", variable_value_labels=labels, missing_ranges={"sex": [9]}
    )
    table = read_table(tmp_path / "f.sav", Dialect())
    sex = table.columns["sex"]
    assert sex.cells.gather(sex.codes).to_list() == ["male", "female", ""]
    assert table.values(table.columns["pain"]).tolist() == [0, 5, 10]


@pytest.mark.parametrize(("first", "rows"), [("years,kg,", 20), ("unknown,refused,icu", 21)])
def test_a_row_of_units_is_skipped_but_not_a_patient_with_missing_values(first, rows, tmp_path):
    (tmp_path / "f.csv").write_text(f"age,weight,ward\n{first}\n" + "50,70.5,icu\n" * 20)
    assert len(read_table(tmp_path / "f.csv", Dialect(missing=["refused"]))) == rows


def test_odd_frames_are_explained():
    frames = {site: pd.DataFrame(table.to_dict(as_series=False)) for site, table in sites().items()}
    found = fedmerit.check({site: own.set_index("dose") for site, own in frames.items()})
    assert "index 'dose' is left out" in warnings_of(found, "reading")[0]["detail"]
    frames["b"]["ward"] = pd.Series(["icu", "ic\ud800"] * 75, dtype=object)
    with pytest.raises(
        InputError, match=r"Site 'b', data frame, line 2, column 'ward'.*broken character"
    ):
        fedmerit.check(frames)
    with pytest.raises(InputError, match="not all numbers"):
        fedmerit.check(dict.fromkeys("ab", np.array([[1, "x"]] * 9, object)))
