"""Many tiny sites answer at once, and each reply or total is what they give one by one."""

import numpy as np
import polars as pl
import pytest
from helpers import table

import fedmerit
from fedmerit.data.settings import Dialect
from fedmerit.federation.coordinator.server import MaskedSums
from fedmerit.federation.disclosure import Rule, Tails
from fedmerit.federation.engines import local
from fedmerit.federation.engines.local import LocalEngine
from fedmerit.federation.many_tails import ManyTails
from fedmerit.federation.queries.reading import Describe
from fedmerit.federation.queries.summaries import ClassSizes
from fedmerit.federation.query import POLL_GRAIN, QUERIES, Poll, Query, Statistic
from fedmerit.runs.connect import connect
from fedmerit.runs.inputs import gather
from fedmerit.runs.registry import analyses
from fedmerit.valuation.aumann_shapley.basis import SKETCH_BUCKETS
from fedmerit.valuation.aumann_shapley.overlaps import find_overlaps
from fedmerit.valuation.aumann_shapley.queries import HEAD

# Some are too small to hold rows out, or for any figure of their own. The last joins no crowd.
SIZES = 3, 7, 11, 24, 40, 41, 66, 68, 130, 130, 300
# The test's own threshold, so that few sites make a crowd.
CROWD = 5


def site(place, rows, task):
    random, found = np.random.default_rng(place), table(rows, place, task)
    return found.with_columns(
        visits=random.poisson(0.3, rows),
        cost=pl.Series(np.where(random.random(rows) < 0.1, np.nan, random.lognormal(0, 2, rows)))
        .round(2)
        .fill_nan(None),
    )


def assert_close(found, wanted, name):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys(), name
        for key in wanted:
            assert_close(found[key], wanted[key], name)
    elif isinstance(wanted, np.ndarray):
        assert found.dtype == wanted.dtype, name
        slack = 1e-6 * (name in ("path-sums", "own-fit")) + 1e-9 * np.abs(wanted).max(initial=0)
        np.testing.assert_allclose(found * 1.0, wanted * 1.0, 1e-6, slack, err_msg=name)
    else:
        assert found == wanted, name


@pytest.fixture
def compared(monkeypatch):
    """The queries whose form for a crowd was used. Each is also asked site by site, under masks."""
    used, exchange, total = set(), LocalEngine.exchange, MaskedSums.total

    def noting(form):
        def noted(query, crowd):
            if (found := form(query, crowd)) is not None:
                used.add(query.name)
                if isinstance(query, Poll):
                    # A verdict would hide a wrong count.
                    own = sum(np.floor(POLL_GRAIN * query.sums(one) + 1e-9) for one in crowd.sites)
                    slack = 0.5 + len(crowd.sites) * (query.name == "column-reach")
                    np.testing.assert_allclose(POLL_GRAIN * found, own, 0, slack)
            return found

        return noted

    def both_exchanges(engine, requests, announce):
        replies = exchange(engine, requests, announce)
        for name, query in requests.items():
            if query.name in used:
                alone = engine._site(name).answer(query)
                assert_close(replies[name].model_dump(), alone.model_dump(), query.name)
        return replies

    def both_totals(masked, queries, witness=None):
        found = total(masked, queries, witness)
        with monkeypatch.context() as patch:
            patch.setattr(LocalEngine, "total", lambda *_: None)
            assert_close(found, total(masked, queries), next(iter(queries.values())).name)
        return found

    analyses()  # They register their queries.
    for kind in QUERIES.values():
        for form in {"compute_all", "total_of"} & vars(kind).keys():
            monkeypatch.setattr(kind, form, noting(getattr(kind, form)))
    monkeypatch.setattr(local, "_CROWD", CROWD)
    monkeypatch.setattr("fedmerit.federation.site.crowd._MOST_SITES", 8)
    monkeypatch.setattr(LocalEngine, "exchange", both_exchanges)
    monkeypatch.setattr(MaskedSums, "total", both_totals)
    return used


def run(task="binary", **options):
    tables = {f"s{place:02}": site(place, rows, task) for place, rows in enumerate(SIZES)}
    given = {"model": "mlp", "rounds": 2, "accept": "all", "skip_pooled": True} | options
    return fedmerit.run(tables, label="outcome", **given)


def test_every_form_for_a_crowd_gives_what_its_sites_give(compared):
    run(utility="loss", measure="aumann-shapley")
    has_form = {
        name
        for name, kind in QUERIES.items()
        if kind.compute_all is not Query.compute_all
        or getattr(kind, "total_of", Statistic.total_of) is not Statistic.total_of
    }
    assert compared == has_form


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("multiclass", {"min_count": 3, "utility": "loss"}),
        ("regression", {"min_count": 1}),
        ("binary", {"validation": site(99, 200, "binary")}),
        ("binary", {"model": "glm", "rounds": None}),
    ],
)
def test_so_it_does_in_other_studies(compared, task, options):
    run(task, measure="aumann-shapley", **options)
    assert {"path-sums", "own-value"} <= compared


def test_kept_replies_are_still_each_site_s_and_masked(monkeypatch, tmp_path):
    monkeypatch.setattr(local, "_CROWD", CROWD)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    tables = {f"s{place}": table(30, place) for place in range(CROWD + 1)}
    fedmerit.check(tables, label="outcome", keep_replies=tmp_path / "kept")
    index = pl.read_csv(tmp_path / "kept" / "index.csv").filter(query="moments")
    assert set(index.filter(form="masked")["site"]) == tables.keys()
    words = np.load(tmp_path / "kept" / index["file"][0])["sums"]
    assert np.median(np.abs(words.view(np.int64))) > 2**55


@pytest.mark.parametrize("least", [1, 2, 5])
def test_the_tails_of_many_columns_are_those_of_each(least):
    random, reaches = np.random.default_rng(least), np.array([0.1, 1, 30])
    for people in (1, 2, 4, 5, 6, 14, 15, 40):
        wild = random.standard_cauchy((30, people)) ** 3
        values = np.vstack([wild, random.poisson(0.3, wild.shape), np.full((1, people), 0.1)])
        many, each = ManyTails.of(values, least), [Tails.of(v, None, Rule(least)) for v in values]
        centres = np.full(len(values), 0.25)
        assert many.dominating().tolist() == [own.dominating() for own in each]
        assert many.beyond(centres, centres).tolist() == [own.beyond(0.25, 0.25) for own in each]
        wanted = [own.sharing(0.25, reaches) for own in each]
        np.testing.assert_allclose(many.sharing(centres, reaches), wanted, 1e-9)


def test_overlaps_are_found_across_the_blocks_in_which_sketches_are_compared():
    sketches = np.random.default_rng(0).normal(size=(600, HEAD + 1 + SKETCH_BUCKETS))
    sketches[:, : HEAD + 1] = 100, 0, 0, 1, 0, 100
    sketches[[300, 599]] = sketches[[7, 598]]
    found = find_overlaps({f"{place:03}": own for place, own in enumerate(sketches)})
    assert [(own.sites, own.rows) for own in found] == [
        (("007", "300"), 100),
        (("598", "599"), 100),
    ]


def test_a_crowd_s_poll_is_blinded_and_planted_sites_are_asked_one_by_one(monkeypatch):
    monkeypatch.setattr(local, "_CROWD", CROWD)
    tables = {f"s{place}": table(30, place) for place in range(CROWD + 1)}
    describe = Describe(label="outcome", dialect=Dialect(), min_count=5)
    poll = ClassSizes(numeric=False, classes=("yes",), shape=(1,), needed=5)
    with connect(gather(tables, {"label": "outcome"})) as federation:
        federation.described(federation.to_all(describe))
        totals = [federation.summed(federation.to_all(poll)).view(np.int64)[1] for _ in range(30)]
    assert min(totals) > 0 and max(totals) > 1000 * min(totals)
    with connect(gather(tables, {"label": "outcome", "plant": "s0=label-noise:0.2"})) as federation:
        assert federation.summed(federation.to_all(poll)) is None
