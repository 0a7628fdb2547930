import csv
import re
import shutil
from decimal import Decimal

import numpy as np
import pytest
from helpers import command, sites, table

import fedmerit

HOSTILE = "=<b>x"


@pytest.fixture(scope="module")
def quarters(tmp_path_factory):
    """By rows alone, so the amounts are known: 500, 300, 200; then b leaves and a new site joins."""
    folder = tmp_path_factory.mktemp("quarters")
    plans = {
        "q1": (("a", "b", "c"), (250, 150, 100), "1000.00", "2026-03-31"),
        "q2": (("a", "c", HOSTILE), (100, 200, 100), "2000.00", "2026-06-30"),
    }
    for seed, (name, (names, sizes, pool, date)) in enumerate(plans.items()):
        # A weight of its own keeps any row from counting as a copy of another.
        random = np.random.default_rng(seed)
        tables = {
            site: table(size, 10 * seed + at).with_columns(weight=random.normal(size=size))
            for at, (site, size) in enumerate(zip(names, sizes, strict=True))
        }
        terms = {"pool": pool, "payment_date": date, "currency": "EUR", "split": "rows=100"}
        fedmerit.run(tables, label="outcome", model="glm", out=folder / name, **terms)
    return folder / "q1", folder / "q2"


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_periods_add_up_in_the_order_of_their_dates(quarters):
    books = fedmerit.account(reversed(quarters))
    found = books.entries.select("site", "period", "amount", "running_total").cast(str).rows()
    assert found == [
        (HOSTILE, "q2", "500.00", "500.00"),
        ("a", "q1", "500.00", "500.00"),
        ("a", "q2", "500.00", "1000.00"),
        ("b", "q1", "300.00", "300.00"),
        ("c", "q1", "200.00", "200.00"),
        ("c", "q2", "1000.00", "1200.00"),
    ]
    changes = books.entries["share_change"].to_list()
    assert changes == [None, None, pytest.approx(-0.25), None, None, pytest.approx(0.3)]
    assert books["owed"] == books["earned"] == "3000.00"
    assert books["notes"] == [
        "Some periods could not be checked for rows that they share, at 'a', 'c'."
    ]
    assert books.balances["owed"].sum() == Decimal(3000)


def test_transfers_lower_what_is_owed_and_an_excess_settles_nobody_else(quarters, tmp_path):
    sent, out = tmp_path / "sent.csv", tmp_path / "books"
    sent.write_text("Site;Amount;Reference\nA;400,50;x\nb;350,00;y\na;99,50;z\n")
    printed = command("account", *quarters, "--transfers", sent, "--out", out)
    assert "850.00 EUR has been sent, and 2,200.00 EUR is still owed" in printed
    assert "'b' was sent 50.00 more than it earned" in printed
    owed = {row["site"]: row["owed"] for row in rows_of(out / "balances.csv")}
    assert owed == {"'" + HOSTILE: "500.00", "a": "500.00", "b": "-50.00", "c": "1200.00"}
    assert [row["running_total"] for row in rows_of(out / "account.csv")][-1] == "1200.00"
    page = (out / "report.html").read_text()
    assert HOSTILE not in page and "=&lt;b&gt;x" in page
    assert all(fedmerit.verify(folder) in page for folder in quarters)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("site,amount\nd,5\n", "line 2: no run has a site 'd'"),
        ("site,amount,currency\na,5,USD\n", "line 2: the currency is 'USD'"),
        ("site,amount\na,5.0001\n", "finer than a cent"),
        ("site,amount,fee\na,5,1\n", "'fee' is not known"),
    ],
)
def test_a_doubtful_transfer_is_refused(quarters, tmp_path, content, message):
    (tmp_path / "sent.csv").write_text(content)
    with pytest.raises(fedmerit.InputError, match=message):
        fedmerit.account(quarters, transfers=tmp_path / "sent.csv")


def test_a_run_counts_once_even_as_a_copy_that_was_paid_again(quarters, tmp_path):
    with pytest.raises(fedmerit.InputError, match="named twice"):
        fedmerit.account([*quarters, quarters[0] / ".." / "q1"])
    copy = shutil.copytree(quarters[0], tmp_path / "q1")
    fedmerit.pay(copy, pool="10.00", cost="4.00")
    with pytest.raises(fedmerit.InputError, match="are one run"):
        fedmerit.account([*quarters, copy])
    books = fedmerit.account(copy)
    assert books["earned"] == "10.00" and "replaced 1 earlier" in books["notes"][0]
    uncovered = {site: own["cost_uncovered"] for site, own in books["balances"].items()}
    assert uncovered == {"a": "0.00", "b": "1.00", "c": "2.00"}


def test_mixed_currencies_and_an_edited_run_are_refused(quarters, tmp_path):
    copy = shutil.copytree(quarters[1], tmp_path / "later")
    fedmerit.pay(copy, currency="CHF")
    with pytest.raises(fedmerit.InputError, match="'q1' is in EUR, and 'later' in CHF"):
        fedmerit.account([quarters[0], copy])
    (copy / "payouts.csv").write_text("site,payout\na,999999.00\n")
    with pytest.raises(fedmerit.RunError, match=r"Cannot count .*later.*payouts\.csv"):
        fedmerit.account([quarters[0], copy], out=tmp_path / "books")
    assert not (tmp_path / "books").exists()


def test_an_unpaid_run_is_refused_and_paying_the_same_files_twice_is_noted(tmp_path):
    for seed in (0, 1):
        fedmerit.run(sites(), label="outcome", model="glm", seed=seed, out=tmp_path / f"{seed}/run")
    folders = [tmp_path / "0/run", tmp_path / "1/run"]
    with pytest.raises(fedmerit.InputError, match="'0/run' has no payouts"):
        fedmerit.account(folders)
    for folder in folders:
        fedmerit.pay(folder, pool="1.00")
    assert "same files and label" in fedmerit.account(folders)["notes"][0]


def test_periods_go_by_the_names_that_the_user_chose(tmp_path):
    names = [{"title": "Sepsis", "period_name": "Spring"}, {"title": "Sepsis"}, {}]
    runs = [tmp_path / name for name in "xyz"]
    for seed, (out, own) in enumerate(zip(runs, names, strict=True)):
        fedmerit.run(sites(seed=seed), label="outcome", model="glm", pool=90, out=out, **own)
    digest = fedmerit.verify(runs[0])
    with pytest.warns(UserWarning, match="so it stands"):
        assert fedmerit.pay(runs[0], pool="90.00", split="merit=100").digest == digest
    fedmerit.pay(runs[0], pool=60)
    books = fedmerit.account(runs)
    assert [(own["period"], own["paid"], own["stands"]) for own in books["history"]] == [
        ("Spring", "90.00", False),
        ("Spring", "60.00", True),
        ("Sepsis", "90.00", True),
        ("z", "90.00", True),
    ]
    assert fedmerit.account({"Own": runs[0]})["periods"][0]["name"] == "Own"


def test_a_period_that_is_run_again_counts_once_and_keeps_its_place(tmp_path):
    terms, tables = {"label": "outcome", "model": "glm", "split": "base=100"}, sites()
    spring, autumn, again = (tmp_path / name for name in ("spring", "autumn", "again"))
    fedmerit.run(
        tables, out=spring, pool=90, payment_date="2026-03-31", period_name="Spring", **terms
    )
    fedmerit.run(sites(seed=1), out=autumn, pool=30, payment_date="2026-09-30", **terms)
    del tables["c"]
    paid = fedmerit.run(tables, out=again, pool=90, period_name="Spring", revises=spring, **terms)[
        "payment"
    ]
    assert paid["number"] == 2 and "gave 'c' 30.00" in paid["notes"][0] and fedmerit.verify(again)
    assert re.search(
        r"Less payment 1 of 2026-03-31.*30.00.*Now due.*15.00",
        (again / "statements/1-a.html").read_text(),
        re.S,
    )
    books = fedmerit.account([again, autumn, spring])
    assert [own["name"] for own in books["periods"]] == ["Spring", "autumn"]
    assert [own["earned"] for own in books["balances"].values()] == ["55.00", "55.00", "10.00"]
    assert "90.00" in command("account", spring, again)
    with pytest.raises(fedmerit.InputError, match="runs of one period"):
        fedmerit.account({"One": spring, "Two": again})
