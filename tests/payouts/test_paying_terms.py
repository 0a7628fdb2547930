"""A run's payments under a split, floors and caps, and what its statements say."""

import html
import json
import re
import shutil
from datetime import date
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from helpers import ROOT, command, run_network, sites, table, values, write

import fedmerit
from fedmerit.core import files
from fedmerit.federation.queries.learning import Train
from fedmerit.payouts.analysis import make_payment, with_payment
from fedmerit.payouts.statements import statements
from fedmerit.payouts.terms import Terms
from fedmerit.runs.ledger.journal import Seal, line_for, sha256
from fedmerit.runs.ledger.sealed import open_sealed
from fedmerit.valuation.aumann_shapley import results as valuation

OPTIONS = {"label": "outcome", "rounds": 4}
SPLIT = "base=10,rows=30,merit=60"
TERMS = {"pool": 10000, "split": SPLIT, "cost": 100, "costs_first": True, "currency": "EUR"}


@pytest.fixture(scope="module")
def paid(tmp_path_factory):
    """b entered its rows twice, c has wrong labels, and d rides free."""
    tables = sites((900, 600, 600, 300))
    tables["b"] = pl.concat([tables["b"]] * 2)
    plant, out = ["c=label-noise:0.3", "d=free-rider"], tmp_path_factory.mktemp("paid")
    return run_network(tables, **OPTIONS, **TERMS, floor=1500, plant=plant, out=out)


@pytest.fixture
def folder(paid, tmp_path):
    return shutil.copytree(paid.folder, tmp_path / "copy")


def text(page):
    page = page.decode() if isinstance(page, bytes) else page.read_text()
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page.partition("<main>")[2])).split())


def amounts(paid):
    return list(map(float, paid["payouts"].values()))


def repaid(paid, change=lambda results: None, **terms):
    """A payment on a copy of the run's results, changed as another study might have found them."""
    results = json.loads(json.dumps(dict(paid)))
    change(results)
    terms = Terms(**{"reward": "proportional", "pool": "1000.00"} | terms)
    return with_payment(results, make_payment(results, open_sealed(paid.folder).records, terms))


def test_copies_earn_no_part_and_a_free_rider_gets_no_base_floor_or_costs(paid):
    found = paid["payment"]["sites"]
    assert found["d"]["amount"] == "0.00"
    assert set(found["d"]["parts"].values()) == {"0.00"}
    assert [float(found[site]["parts"]["rows"]) for site in "abc"] == pytest.approx(
        2910 * np.array([900, 600, 600]) / 2100, rel=0.02
    )
    assert (found["c"]["amount"], found["c"]["limit"]) == ("1500.00", "floor")
    assert paid.payouts["payout"].sum() == 10000
    assert fedmerit.verify(paid.folder) == paid.digest


def test_pay_keeps_the_rules_until_told_otherwise(paid, folder):
    assert fedmerit.pay(folder)["payouts"] == paid["payouts"]
    with pytest.warns(UserWarning, match="--split, --costs-first, --floor cannot apply under fli"):
        assert fedmerit.pay(folder, reward="fli", dry_run=True)["payment"]["currency"] == "EUR"
    with pytest.raises(fedmerit.InputError, match="Lower --floor"):
        fedmerit.pay(folder, pool=4000)
    by_period = fedmerit.pay(folder, periods=2, cap=4400)
    assert by_period["payouts"]["a"] == "4400.00" and fedmerit.verify(folder) == by_period.digest
    plain = fedmerit.pay(folder, reset=True)["payment"]
    assert list(plain["sites"]["a"]["parts"]) == ["merit"] and plain["currency"] == "EUR"


def test_verify_takes_the_digest_on_a_statement_and_knows_when_it_is_replaced(paid, folder):
    def digest():
        return re.search("Reference ([0-9a-f]{64})", text(folder / "statements" / "1-a.html"))[1]

    first = digest()
    assert fedmerit.verify(folder, digest=first) == paid.digest
    again = fedmerit.pay(folder, pool=20000)
    assert fedmerit.verify(folder, digest=digest()) == again.digest
    with pytest.warns(UserWarning, match="not the current payouts"):
        fedmerit.verify(folder, digest=first)


@pytest.mark.parametrize("forged", ["parts", "currency"])
def test_verify_recomputes_the_parts_and_the_currency(folder, forged):
    run = open_sealed(folder)
    results = run.results()
    if forged == "parts":
        parts = results["payment"]["sites"]["a"]["parts"]
        parts["base"], parts["rows"] = parts["rows"], parts["base"]
    else:
        results["payment"]["currency"] = "GBP"
    payment = run.payment.model_copy(
        update={"settled": {k: results[k] for k in run.payment.settled}}
    )
    (folder / "results.json").write_bytes(content := files.json_bytes(results))
    first, head = line_for(run.digest, payment)
    seal = Seal(files=run.seal.files | {"results.json": sha256(content)})
    files.append(folder / "ledger.jsonl", first + line_for(head, seal)[0])
    with pytest.raises(fedmerit.RunError, match="do not follow from the contributions"):
        fedmerit.verify(folder)


def test_compare_shows_what_each_rule_would_pay_and_changes_nothing(paid, folder):
    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    before, found = contents(), fedmerit.pay(folder, compare=True)
    output = command("pay", folder, "--compare")
    assert contents() == before
    assert found["payouts"]["equal"] == {
        "a": "3333.34",
        "b": "3333.33",
        "c": "3333.33",
        "d": "0.00",
    }
    assert found["payouts"]["chosen"] == paid["payouts"] and not found["missing"]
    for measure in ("shapley", "aumann-shapley"):
        alone = fedmerit.pay(folder, measure=measure, reset=True, dry_run=True)
        assert found["payouts"][measure] == alone["payouts"]
    assert re.search(r"Equal +By rows +Shapley +Aumann-Shapley +Chosen", output)


def test_a_released_run_is_compared_and_split_on_the_measure_that_it_was_paid_on(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-1/finished", tmp_path / "run")
    stored, found = fedmerit.load(folder), fedmerit.pay(folder, compare=True)
    assert found["missing"] == {"aumann-shapley": "This run did not measure aumann-shapley."}
    assert found.table["aumann-shapley"].null_count() == 3
    again = fedmerit.pay(folder, split=SPLIT)
    assert again["payment"]["measure"] == stored["payment"]["measure"]
    assert fedmerit.verify(folder) == again.digest
    # As when that release was stopped between the payment and the seal.
    assert stored["payouts"]["a"] in text(statements(stored, "0" * 64)["1-a.html"]).replace(",", "")


def test_a_study_file_gives_the_terms_and_an_owner_gets_one_base(tmp_path):
    write(tmp_path, sites((100,) * 3))
    (tmp_path / "study.toml").write_text(
        'files = ["a.csv", "b.csv", "c.csv"]\nlabel = "outcome"\nrounds = 2\npool = 110\ncost = 0\n'
        'costs-first = true\ncurrency = "GBP"\npayment-date = 2025-03-31\nsplit = {base = 100}\n'
        'cap = {c = 50}\nowner = {a = "trust", b = "trust"}\n'
    )
    payment = run_network(tmp_path / "study.toml")["payment"]
    assert [own["parts"]["base"] for own in payment["sites"].values()] == [
        "27.50",
        "27.50",
        "55.00",
    ]
    assert [own["amount"] for own in payment["sites"].values()] == ["30.00", "30.00", "50.00"]
    assert (payment["currency"], payment["date"]) == ("GBP", "2025-03-31")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": SPLIT}, "Give --pool too"),
        ({"pool": 5, "floor": 2}, "floors take 6.00"),
        ({"pool": 5, "costs_first": True}, "needs the sites' costs"),
        ({"pool": 5, "cap": "z=1"}, "names no site"),
    ],
)
def test_bad_rules_are_refused_before_training(tmp_path, options, message):
    with pytest.raises(fedmerit.InputError, match=message):
        run_network(sites(), **OPTIONS, **options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_merit_that_is_only_noise_is_shared_by_rows(tmp_path):
    tables = {
        site: frame.with_columns(table(len(frame), [9, len(frame)])["outcome"])
        for site, frame in sites((300, 200, 100)).items()
    }
    results = run_network(tables, **OPTIONS, pool=600, out=tmp_path)
    assert not results["valuation"]["measurable"]
    assert amounts(results) == pytest.approx([300, 200, 100], rel=0.01)
    assert "shared by rows" in results["payment"]["notes"][0]
    assert "Merit could not be measured" in text(tmp_path / "statements" / "1-a.html")
    assert "the money for it is shared by rows" in command("pay", tmp_path, "--reward", "fli")
    assert amounts(fedmerit.load(tmp_path)) == pytest.approx(amounts(results), abs=0.05)


def test_values_that_do_not_add_up_are_not_paid_on(tmp_path, monkeypatch):
    monkeypatch.setattr(valuation, "MOST_UNEXPLAINED", -1)
    results = run_network(sites(), **OPTIONS, secure_aggregation=True, pool=90, out=tmp_path)
    assert "payouts" not in results and fedmerit.verify(tmp_path)
    assert re.search("pool unspent.*do not add up", results["warnings"][0]["detail"])
    with pytest.raises(fedmerit.InputError, match="--split without merit"):
        fedmerit.pay(tmp_path, split=SPLIT)
    assert {"aumann-shapley", "chosen"} <= fedmerit.pay(tmp_path, compare=True)["missing"].keys()
    assert amounts(fedmerit.pay(tmp_path, split="rows=100")) == pytest.approx(
        [40, 30, 20], rel=0.01
    )
    assert "merit is not shown" in text(tmp_path / "statements" / "1-a.html")


def test_a_site_that_left_is_paid_for_the_rounds_that_it_attended(link, tmp_path, monkeypatch):
    # So few rounds would otherwise be over before the rows are valued.
    monkeypatch.setattr("fedmerit.runs.head_start._MOST_ROWS", 0)

    def silent_after_round_2(site, request, reply):
        # The exchange that scores round 3 also trains round 4.
        is_gone = site == "b" and isinstance(request, Train) and request.step.round >= 4
        return "silent" if is_gone else reply

    link.meddle, out = silent_after_round_2, tmp_path / "run"
    terms = {"pool": 10**6, "split": SPLIT, "measure": "aumann-shapley"}
    results = link.run(timeout=0.5, absent="continue", **terms, out=out)
    assert results.sites["rounds_attended"].to_list() == [6, 2, 6]
    whole = {
        "base": dict.fromkeys("ab", 1),
        "rows": {site: own["counted"] for site, own in results["valuation"]["sites"].items()},
        "merit": values(results, "aumann-shapley"),
    }
    for part, weights in whole.items():
        a, b = (float(results["payment"]["sites"][site]["parts"][part]) for site in "ab")
        assert b / a == pytest.approx(weights["b"] / weights["a"] / 3, rel=1e-4)
    assert "It left after 33% of the training rounds" in text(out / "statements" / "2-b.html")
    assert fedmerit.verify(out)


def valued(measure="aumann-shapley", **intervals):
    def change(results):
        for site, (value, margin) in intervals.items():
            ends = {"value": value, "low": value - margin, "high": value + margin}
            results["contributions"][measure][site] |= ends

    return change


def test_a_site_that_takes_the_whole_pool_has_a_range(paid):
    # At worst a has 3 against b's 1.
    change = valued(a=(4, 1), b=(-1, 2), c=(-3, 1), d=(-1, 0))
    for terms, ends in [
        ({}, ["750.00", "1000.00"]),
        ({"periods": 2}, ["750.00", "1000.00"]),
        ({"reward": "fli"}, ["750.00", "1000.00"]),
        ({"split": ("base=30", "merit=70")}, ["625.00", "800.00"]),
        ({"floor": ("c=200",), "cap": ("a=700",)}, ["600.00", "700.00"]),
    ]:
        own = repaid(paid, change, **terms)["payment"]["sites"]["a"]
        assert [own["low"], own["high"]] == ends


def test_ranges_keep_the_limits_and_are_the_same_by_either_method(paid):
    terms = {"split": tuple(SPLIT.split(",")), "floor": ("150",), "cap": ("530",)}
    once, twice = (repaid(paid, **terms, periods=n)["payment"]["sites"] for n in (None, 2))
    for site in "abc":
        low, amount, high = (Decimal(once[site][key]) for key in ("low", "amount", "high"))
        assert 150 <= low <= amount <= high <= 530
        for end in ("low", "high"):
            assert float(twice[site][end]) == pytest.approx(float(once[site][end]), abs=0.05)
    assert once["b"]["low"] != once["b"]["high"]


def test_fairness_is_judged_by_a_separate_measure(paid):
    def verdict(**loo):
        properties = repaid(paid, valued("loo", **loo))["payment"]["properties"]
        return properties["collaboration_fairness"]["verdict"]

    assert verdict(a=(3, 1), b=(2, 1), c=(-1, 1)) == "holds"
    assert verdict(a=(-1, 1), b=(2, 1), c=(3, 1)) == "fails"
    assert verdict(a=(3, 1), b=(99, 1), c=(-1, 1)) == "holds", "retraining counts the copies at b"
    assert verdict(a=(-1, 9), b=(2, 9), c=(3, 9)) == "does not apply"


def test_robustness_fails_when_a_planted_free_rider_is_missed(paid):
    missed = repaid(paid, lambda results: results["flags"].clear(), split=("base=100",))
    assert missed["payment"]["properties"]["robustness"]["verdict"] == "fails"


def test_a_statement_gives_the_parts_and_only_measured_reasons(paid):
    a, b, c, d = map(text, sorted((paid.folder / "statements").iterdir()))
    own = paid["payment"]["sites"]["a"]
    for amount in (*own["parts"].values(), own["low"], own["high"], own["amount"]):
        assert f"{Decimal(amount):,}" in a
    assert "in EUR" in a and "predict" in a and "alone scores" in a
    assert f"dated {date.fromisoformat(paid['payment']['date'])}" in a
    assert f"repeat others ({paid['valuation']['sites']['b']['copies']} here)" in b
    assert "as strongly as" in c and "cannot tell which" in c and "recorded wrongly" not in a + b
    assert (
        "cannot be told from typical ones" in a and "earn less than typical ones, which raises" in a
    )
    assert "No signature" in a and "other sites' rows bear that out" in a
    assert "Raised to its agreed floor of 1,500.00" in c
    assert "free rider" in d and "Share of merit" not in d


def test_a_statement_claims_no_cause_without_evidence(paid):
    def page(change, **terms):
        return text(statements(repaid(paid, change, **terms), "")["3-c.html"])

    def no_slope(results):
        results["valuation"]["sites"]["c"]["calibration_slope"] = None

    def wide(results):
        results["contributions"]["shapley"]["c"] |= {"share_low": 0, "share_high": 0.9}

    assert "did not measure why" in page(no_slope) and "wrongly" not in page(no_slope)
    assert "within noise" in page(wide, measure="shapley")
    assert "within noise" not in page(wide)


@pytest.mark.slow
def test_the_fullest_statement_prints_on_one_page(paid, browser):
    def crowd(results):
        results["label"] = "an outcome with a long name " * 20
        results["valuation"]["sites"]["c"] |= {"copies": 50, "shared": 70}
        results["warnings"] += [
            {"kind": "leak", "site": "c", "detail": f"{n} long warning " * 40} for n in range(9)
        ]

    terms = {
        "split": tuple(SPLIT.split(",")),
        "cost": ("9",),
        "costs_first": True,
        "floor": ("250",),
    }
    page = browser.new_page()
    for results in (paid, repaid(paid, crowd, periods=4, **terms)):
        for content in statements(results, "f" * 64).values():
            page.set_content(content.decode())
            assert b"/Count 1\n" in page.pdf(prefer_css_page_size=True)
