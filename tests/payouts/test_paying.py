"""Payments in a run folder."""

import json
import shutil
from decimal import Decimal

import polars as pl
import pytest
from helpers import command, run_network, sites, values
from report_cache import reports_drawn_once  # noqa: F401

import fedmerit
from fedmerit.core import files
from fedmerit.models.registry import FAMILIES
from fedmerit.runs.ledger.journal import Seal, line_for, sha256
from fedmerit.runs.ledger.sealed import open_sealed

OPTIONS = {"label": "outcome", "rounds": 6}


@pytest.fixture(scope="module")
def paid(tmp_path_factory):
    out = tmp_path_factory.mktemp("paid")
    return run_network(
        sites(), **OPTIONS, plant="c=free-rider", pool=1000, out=out, measure="shapley,volume"
    )


@pytest.fixture
def folder(paid, tmp_path):
    return shutil.copytree(paid.folder, tmp_path / "copy")


def test_a_free_rider_gets_nothing_and_the_rest_follow_their_values(paid):
    found = values(paid)
    assert paid["payouts"]["c"] == "0.00"
    assert float(paid["payouts"]["a"]) == pytest.approx(
        1000 * found["a"] / (found["a"] + found["b"]), abs=0.01
    )
    assert paid.payouts["payout"].sum() == Decimal("1000.00")
    assert paid["payment"]["properties"]["robustness"]["verdict"] == "holds"
    table = pl.read_csv(paid.folder / "payouts.csv", infer_schema=False)
    assert dict(table.select("site", "payout").iter_rows()) == paid["payouts"]
    own = paid["payment"]["sites"]["a"]
    assert Decimal(own["low"]) < Decimal(own["amount"]) < Decimal(own["high"])
    page = (paid.folder / "statements" / "1-a.html").read_text()
    assert own["amount"] in page and own["low"] in page and paid["payouts"]["b"] not in page


def test_an_override_is_recorded_and_the_old_digest_says_so(paid, folder):
    before = (folder / "ledger.jsonl").read_bytes()
    again = fedmerit.pay(folder, measure="volume", pay_anyway="c")
    assert (
        again["payouts"]
        == {"a": "444.45", "b": "333.33", "c": "222.22"}
        == fedmerit.load(folder)["payouts"]
    )
    assert again["payment"]["properties"]["robustness"]["verdict"] == "fails"
    after = (folder / "ledger.jsonl").read_bytes()
    assert after.startswith(before) and b'"pay_anyway":["c"]' in after[len(before) :]
    assert "paid by the override" in (folder / "report.html").read_text()
    assert fedmerit.verify(folder, digest=again.digest) != paid.digest
    with pytest.warns(UserWarning, match="not the current payouts"):
        fedmerit.verify(folder, digest=paid.digest)


def test_the_command_tries_a_scheme_without_writing(paid, folder):
    output = command(
        "pay", folder, "--reward", "fli", "--periods", "3", "--cost", "100", "--dry-run"
    )
    assert "1,000.00 would be paid over 3 periods" in output
    assert fedmerit.verify(folder) == paid.digest


@pytest.mark.parametrize(
    "options",
    [
        {"reward": "contract"},
        {"reward": "rate", "cost": 9},
        {"reward": "flexible", "cost": 9},
        {"reward": "fli"},
    ],
)
def test_every_scheme_pays_a_run_and_verifies(folder, options):
    again = fedmerit.pay(folder, **options)
    assert (
        0 < sum(map(Decimal, again["payouts"].values())) <= 1000 and again["payouts"]["c"] == "0.00"
    )
    assert fedmerit.verify(folder) == again.digest


@pytest.mark.parametrize("name", ["payouts.csv", "statements/2-b.html"])
def test_an_edited_payout_fails_verification(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes().replace(b"0", b"9"))
    with pytest.raises(fedmerit.RunError, match="was changed"):
        fedmerit.verify(folder)


@pytest.mark.parametrize("forged", ["amount", "flags"])
def test_a_well_chained_later_payment_cannot_change_what_the_digest_covers(paid, folder, forged):
    run, results = open_sealed(folder), json.loads((folder / "results.json").read_text())
    if forged == "amount":
        results["payouts"] |= {"a": "1000.00", "b": "0.00"}
    else:
        results["flags"].append({"site": "b", "kind": "harmful", "detail": ""})
    payment = run.payment.model_copy(
        update={"settled": {key: results[key] for key in ("payouts", "payment")}}
    )
    (folder / "results.json").write_bytes(content := files.json_bytes(results))
    first, head = line_for(run.digest, payment)
    second, _ = line_for(head, Seal(files=run.seal.files | {"results.json": sha256(content)}))
    files.append(folder / "ledger.jsonl", first + second)
    with pytest.raises(fedmerit.RunError, match=r"do not follow|changed along with a payment"):
        fedmerit.verify(folder, digest=paid.digest)


def test_a_failure_at_any_write_leaves_the_run_wholly_paid_or_not_at_all(
    paid, tmp_path, monkeypatch
):
    write, pools = files._write, set()
    for failing in (0, 5, 6, 7, 10):
        folder, calls = shutil.copytree(paid.folder, tmp_path / str(failing)), iter(range(99))

        def fragile(*arguments, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(28, "No space left on device")
            write(*arguments)

        with monkeypatch.context() as patch, pytest.raises(fedmerit.RunError, match="Cannot write"):
            patch.setattr(files, "_write", fragile)
            fedmerit.pay(folder, pool=5)
        try:
            fedmerit.verify(folder)
        except fedmerit.RunError as error:
            assert "cut short" in str(error)
            fedmerit.rebuild_report(folder)
            fedmerit.verify(folder)
        pools.add(fedmerit.load(folder)["payment"]["pool"])
    assert pools == {"1000.00", "5.00"}
    fedmerit.pay(folder, pool=7)
    assert not list(folder.rglob("*.next")) and fedmerit.verify(folder)


def test_a_site_is_billed_and_credited_only_for_the_periods_it_attends():
    results = run_network(
        sites((80,) * 5),
        label="outcome",
        rounds=2,
        participation=0.4,
        measure="volume",
        pool=90,
        cost=1,
        periods=2,
    )
    for site, found in results["payment"]["sites"].items():
        rounds = results["sites"][site]["rounds_attended"]
        assert (Decimal(found["amount"]), found["status"]) == (
            Decimal("22.5") * rounds,
            "paid" if rounds else "absent",
        )


def test_terms_that_fail_only_after_training_do_not_cost_the_run(tmp_path):
    results = run_network(sites(), **OPTIONS, reward="contract", pool=1, out=tmp_path)
    assert "payouts" not in results and results["warnings"][0]["kind"] == "unpaid"
    assert fedmerit.pay(tmp_path, pool=10)["payment"]["paid"] == "10.00"
    assert fedmerit.verify(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost": 5}, "Give --pool too"),
        ({"pool": 5, "measure": "none"}, "follow a measure"),
        ({"pool": 5, "periods": 7}, "fewer periods"),
        ({"pool": 5, "budgets": "1,2"}, "add up to --pool"),
        ({"pool": 5, "pay_anyway": "z"}, "names no site"),
        ({"reward": "fli"}, "Give --pool"),
    ],
)
def test_bad_terms_are_refused_before_training(tmp_path, options, message):
    with pytest.raises(fedmerit.InputError, match=message):
        run_network(sites(), **OPTIONS, **options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_skipped_line_is_refused_and_months_are_sorted(tmp_path):
    path = tmp_path / "claims.csv"
    path.write_text("site,contribution\nShell,0.5\nBP,0.3\nTotal,0.4\n")
    with pytest.raises(fedmerit.InputError, match="Line 4 was skipped"):
        fedmerit.pay(path, pool=1200)
    path.write_text("site,contribution,period\na,1,2024.10\nb,1,2024.9\nc,1,2024.1\n")
    assert fedmerit.pay(path, budgets="1,2,3")["payouts"] == {"a": "3.00", "b": "2.00", "c": "1.00"}


@pytest.mark.parametrize("model", ["glm", "trees"])
def test_a_model_that_stops_early_is_paid_on_any_measure_and_in_every_period(model, tmp_path):
    results = fedmerit.run(sites(), label="outcome", model=model, pool=90, out=tmp_path)
    assert len(results["history"]["model"]["utility"]) < FAMILIES[model].defaults["rounds"] / 2
    assert fedmerit.pay(tmp_path, compare=True).table.height == 3
    for measure in ("shapley", "aumann-shapley"):
        paid = fedmerit.pay(tmp_path, measure=measure, periods=3, dry_run=True)["payment"]
        assert all(float(own["by_period"][-1]) > 0 for own in paid["sites"].values())
        assert paid["unspent"] == "0.00"
