"""A real site's smallest cell in counts by group, and what the results then say."""

import numpy as np
import polars as pl
import pytest
from helpers import parties, people
from scipy.optimize import linprog

import fedmerit
from fedmerit.deploy import messages as wire
from fedmerit.deploy.site.policy import TEMPLATE
from fedmerit.fairness.audit_queries import Audit, Audited
from fedmerit.fairness.queries import Count, CountCensus
from fedmerit.fairness.small_cells import Cover, SmallCells, count_bounds, total_bounds
from fedmerit.federation.coordinator.server import Verdict
from fedmerit.federation.disclosure import Rule
from fedmerit.federation.messages import Sums

POLICY = TEMPLATE.replace('"reveal"]', '"reveal", "count", "audit"]')


def consenting(link, tables, policy=POLICY):
    link.save(tables)
    for site in tables:
        link.set_policy(site, policy)


def possible(table, low, high, cell):
    """A cell's range, given the totals by group and label and by label and decision."""
    units = np.eye(table.size).reshape(-1, *table.shape)
    margins = np.hstack([units.sum(axis=axis).reshape(table.size, -1) for axis in (1, 3)]).T
    known = {"A_eq": margins, "b_eq": margins @ table.ravel()}
    known["bounds"] = list(zip(low.ravel(), high.ravel(), strict=True))
    return [round(sign * linprog(sign * units[cell].ravel(), **known).fun) for sign in (1, -1)]


def test_margins_leave_every_small_cell_in_doubt():
    random, guard = np.random.default_rng(0), SmallCells(Rule(5), b"secret")
    for trial in range(60):
        table = random.integers(5, 12 if trial % 2 else 90, (2 + trial % 3, 2, 2)).astype(float)
        assert guard.table(table, str(trial)) == (pytest.approx(table), 0)
        table.flat[cell := random.integers(table.size)] = random.integers(1, 5)
        shown, step = guard.table(table, str(trial))
        low, high = count_bounds(shown, step)
        assert shown.flat[cell] == 0 and (low <= table).all() and (table <= high).all()
        least, most = possible(table, low, high, cell)
        assert max(1, least) < most
        assert (SmallCells(Rule(5), b"secret").table(table, str(trial))[0] == shown).all()


def test_an_audit_hides_small_cells_and_bounds_the_true_gaps(link, tmp_path):
    decided = pl.when(pl.col("skill") > 1.6).then(pl.lit("yes")).otherwise(pl.lit("no"))
    consenting(link, {s: people(400, i).with_columns(offer=decided) for i, s in enumerate("abc")})
    heard = []

    def meddle(site, request, reply):
        if isinstance(request, Audit):
            heard.append(wire.decode(reply, Audited).outcomes)
        return reply

    link.meddle = meddle
    options = {"prediction": "offer", "label": "hired", "sensitive": ["sex", "town"]}
    found = fedmerit.audit(engine="flare", **options, out=tmp_path / "audit")
    assert found["fairness"] == fedmerit.audit(link.files, **options)["fairness"]
    exact = fedmerit.audit(link.files, **options, min_count=1)
    assert len(heard) == 3 and not any(((own > 0) & (own < 5)).any() for own in heard)
    assert set(found["audit"]["rounded_by_site"]) == set("abc") and "rounded" not in exact["audit"]
    for column in ("sex", "town"):
        own, true = found["fairness"][column], exact["fairness"][column]
        for name, span in own["rounding"].items():
            if span:
                assert own["intervals"][name][0] <= span[0] <= true[name] <= span[1]
        assert own["rounding"]["statistical_parity"]
    page = (tmp_path / "audit" / "report.html").read_text()
    assert "are not exact" in page and "exact sums" not in page


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["constraint", "agnostic-fair", "feldman", "hardt", "fairfed", "gaussian-process"]
)
def test_no_mitigation_gets_a_small_cell(link, method, tmp_path):
    tables = {site: people(300, seed) for seed, site in enumerate("abc")}
    odd = pl.when(pl.int_range(300) < 7).then(pl.lit("x")).otherwise("sex").alias("sex")
    consenting(link, tables | {"c": tables["c"].with_columns(odd)})
    counts = []

    def meddle(site, request, reply):
        if isinstance(request, Count) and request.ring is None:
            sums = wire.decode(reply, Sums).sums
            if request.kind in ("outcomes", "histogram", "values"):
                counts.extend(sums.ravel())
            if request.kind == "scores" and request.treatment is None:
                counts.extend(sums[..., 0].ravel().round(6))
        return reply

    link.meddle = meddle
    options = {"label": "hired", "sensitive": "sex", "fair": "statistical-parity", "rounds": 2}
    options |= {"mitigation": method, "measure": "loo", "model": "linear"}
    results = link.run(**options, out=tmp_path / "run")
    assert min(filter(None, counts)) >= 5 and fedmerit.verify(tmp_path / "run")
    done = results["mitigation"]
    low, high = done["after"].get("rounding") or [done["after"]["gap"]] * 2
    assert (done["met"] is None) == (low <= done["tolerance"] < high)
    assert done["after"]["accuracy"] == pytest.approx(results["model"]["accuracy"])
    assert results["fairness"]["sex"]["contributions"]["loo"]
    assert "Each site rounds its own counts" in (tmp_path / "run" / "report.html").read_text()


def test_hundreds_of_tiny_sites_give_the_pooled_figures():
    rows = people(3000, 0).with_columns(offer=pl.col("skill") > 0, site=pl.int_range(3000) % 466)
    options = {"prediction": "offer", "label": "hired", "sensitive": "sex"}
    pooled = fedmerit.audit([rows.drop("site")], **options)["fairness"]["sex"]
    found = fedmerit.audit([rows], **options, site_column="site")["fairness"]["sex"]
    assert found | {"sites": 0} == pooled | {"sites": 0}


def test_a_total_hides_its_small_cells_from_its_margins_and_leaves_large_groups_exact():
    random, rule = np.random.default_rng(0), Rule(5)
    poll = CountCensus.model_construct(small=(False,) * 3, needed=5)
    for trial in range(40):
        table = np.stack([random.integers(n, 2 * n, (2, 2)) for n in (900, 100, 10)]).astype(float)
        table.flat[cell := 8 + random.integers(4)] = random.integers(1, 5)
        polled = poll.of_table(table[None], has_persons=False)
        cover = Cover.of(np.array([5, 3, 1]), Verdict(polled > 0, polled >= 5), (1, 3, 2, 2))
        (shown,) = cover.estimate(cover.applied(table[None], rule, b"secret", str(trial)), rule)
        assert cover.blurred == (1, 2) and (shown[0] == table[0]).all()
        low, high = np.where(np.arange(3)[:, None, None] > 0, total_bounds(shown, 5), shown)
        assert shown.flat[cell] == 2 and (low <= table).all() and (table <= high).all()
        assert (shown[1] != table[1]).any()


def test_a_label_holder_hides_small_cells_too(link):
    consenting(link, parties(150), POLICY.replace("vertical = []", 'vertical = ["split"]'))
    options = {"vertical": True, "id": "id", "rounds": 1, "model": "linear", "measure": "none"}
    results = link.run(**options, sensitive="ward")
    assert results["audit"]["rounded"]
    assert all(group["rows"] % 5 == 0 for group in results["fairness"]["ward"]["groups"].values())


def test_nothing_shows_the_label_decision_or_other_group_of_a_group_of_two():
    def audited(sex, hired, offer):
        rows = people(900, 0).with_columns(offer=pl.col("skill") > 0)
        two = rows[:2].with_columns(
            town=pl.lit("hamlet"), sex=pl.lit(sex), hired=pl.lit(hired), offer=offer
        )
        options = {"prediction": "offer", "label": "hired", "sensitive": "sex,town"}
        return fedmerit.audit([pl.concat([rows[:450], two]), rows[450:]], **options)

    one, other = audited("m", "yes", False), audited("f", "no", True)
    assert "(rare)" not in one["fairness"]["town"]["groups"]
    assert "under 5 people is in no figure" in one["audit"]["notes"][0]["detail"]
    for name, own in one["fairness"].items():
        assert own["groups"].keys() == other["fairness"][name]["groups"].keys()
        assert own["statistical_parity"] == pytest.approx(
            other["fairness"][name]["statistical_parity"], abs=0.1
        )
