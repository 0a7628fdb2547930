"""Each pair of options is accepted or refused as the table says, and what is accepted runs."""

import json
import random
import re
from itertools import combinations_with_replacement

import expected_combinations as expected
import polars as pl
import pytest
from helpers import already_read, people, run_network, stopped_after, write

import fedmerit
from fedmerit.core.options import Need, needing
from fedmerit.core.registry import fits
from fedmerit.fairness.settings import MITIGATIONS
from fedmerit.models.network.family import NetworkFamily
from fedmerit.models.registry import FAMILIES
from fedmerit.models.training.algorithms import ALGORITHMS
from fedmerit.payouts.settings import REWARDS
from fedmerit.runs.study.build import make_study
from fedmerit.runs.study.choices import choices
from fedmerit.runs.study.vertical import PROTOCOLS
from fedmerit.valuation.measures import MEASURES, SHAPLEY_ESTIMATORS
from fedmerit.valuation.settings import ContributionSettings

ROWS = people(450, 0).with_row_index("id")
SITES = already_read(
    {site: people(450, seed).with_row_index("id") for seed, site in enumerate("abc")}
)
PARTIES = already_read(
    {"a": ROWS.select("id", "hired", "sex"), "b": ROWS.select("id", "skill", "town")}
)
TIMED = already_read(
    {
        site: people(450, seed)
        .with_columns(months=(12 - 3 * pl.col("skill")).abs() * pl.col("age") // 40)
        .with_row_index("id")
        for seed, site in enumerate("abc")
    }
)
VALIDATION = already_read({"v": people(200, 9)})["v"]


def option_of(choice):
    return choice.partition(" ")[0]


def completed(pair):
    """The pair with its companions and a model, or None if that gives an option two values."""
    chosen = {*pair, *(more for choice in pair for more in expected.COMPANIONS.get(choice, ()))}
    chosen |= set() if chosen & expected.MODELS else {"model mlp"}
    return frozenset(chosen) if len(set(map(option_of, chosen))) == len(chosen) else None


def options_of(chosen):
    options = {}
    for choice in chosen:
        name, _, value = choice.partition(" ")
        options[name.replace("-", "_")] = value or True
        if name == "vertical":
            options["id"] = "id"
        if name == "sensitive" and "model cox" in chosen:
            options.setdefault("horizon", 6)
        if name == "mitigation":
            options["fair"] = "equal-opportunity" if value == "fedfair" else "statistical-parity"
        if choice in expected.MONEY:
            options |= {"pool": 5000} | ({} if value == "contract" else {"cost": 10})
    return options


def refusal(options):
    has_validation = bool(options.get("validation"))
    try:
        make_study(options | {"validation": None}, has_validation)
    except fedmerit.InputError as error:
        return str(error)
    return None


def names(message, choice):
    """A mitigation is asked for with --fair, and a model can be named bare."""
    name, _, value = choice.partition(" ")
    written = {"mitigation": "--fair", "model": value}.get(name, f"--{name}")
    return f"--{name}" in message or written in message


PAIRS = sorted(
    set(map(completed, combinations_with_replacement(expected.CHOICES, 2))) - {None}, key=sorted
)


def test_the_table_covers_every_method():
    registries = {
        "measure": MEASURES, "estimator": SHAPLEY_ESTIMATORS, "algorithm": ALGORITHMS,
        "reward": REWARDS, "mitigation": MITIGATIONS, "model": FAMILIES, "protocol": PROTOCOLS,
    }  # fmt: skip
    methods = {f"{option} {name}" for option, found in registries.items() for name in found}
    defaults = {"estimator auto", "algorithm fedavg", "protocol split"}
    assert methods - set(expected.CHOICES) == defaults
    estimators = ContributionSettings.model_fields["estimator"].annotation.__args__
    assert set(estimators) == set(SHAPLEY_ESTIMATORS)


def test_every_pair_has_its_expected_outcome_and_a_refusal_names_both_options():
    wrong = []
    for chosen in PAIRS:
        message, conflicts = refusal(options_of(chosen)), expected.conflicts(chosen)
        if message is None:
            right = not conflicts
        else:
            right = any(names(message, a) and names(message, b) for a, b in conflicts)
        wrong += [] if right else [(sorted(chosen), message)]
    assert not wrong


def test_no_refusal_mentions_an_algorithm_that_was_not_named():
    unnamed = [c for c in PAIRS if expected.conflicts(c) and not c & expected.ALGORITHMS]
    for options in [*map(options_of, random.Random(0).sample(unnamed, 300)), {"set": "mu=1"}]:
        assert not re.search("--algorithm|fednova|fedavg", refusal(options)), options


@pytest.mark.parametrize(
    ("change", "blamed"), [({"model": "glm"}, "--model"), ({"topology": "ring"}, "--topology")]
)
def test_a_changed_resume_blames_the_change_and_not_the_algorithm(change, blamed, tmp_path):
    files = write(tmp_path, {site: people(200, seed) for seed, site in enumerate("ab")})
    options = {"label": "hired", "rounds": 2, "model": "linear", "skip_pooled": True}
    stopped_after(1, files, **options, measure="none", out=tmp_path / "run")
    change = change | {"measure": "none", "out": tmp_path / "run", "resume": True}
    for arguments in ({"files": None}, {"files": files, **options}):
        with pytest.raises(fedmerit.InputError, match=f"Cannot resume: {blamed} was"):
            run_network(**arguments | change)


@pytest.mark.parametrize("choice", sorted(expected.COMPANIONS))
def test_an_option_without_its_companion_is_refused(choice):
    companion, *others = expected.COMPANIONS[choice]
    instead = ["model linear"] * (companion == "model mlp")
    assert f"--{option_of(companion)}" in refusal(options_of([choice, *others, *instead]))


def test_validation_lifts_the_refusals_that_are_for_want_of_it():
    for left, right in expected.REFUSED_WITHOUT_VALIDATION:
        for pair in ({a, b} for a in left for b in right):
            assert refusal(options_of(pair)) and not refusal(options_of(pair | {"validation"}))


def test_every_alternative_that_a_refusal_offers_is_accepted():
    offers = 0
    for chosen in random.Random(0).sample(
        [c for c in PAIRS if len(expected.conflicts(c)) == 1], 150
    ):
        options = options_of(chosen)
        for name, values in re.findall(
            r"[Uu]se --(\w+) ([\w, -]+?)(?=, or |\.| \()", refusal(options)
        ):
            for value in re.split(", | or ", values):
                offers += 1
                after = refusal(options | {name: value})
                # An option that only some models or topologies take may have to go too.
                assert after is None or " needs " not in after, (sorted(chosen), name, value)
    assert offers > 150


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"algorithm": "scaffold", "secure_aggregation": True},
            "--algorithm scaffold needs each site's own update, but --secure-aggregation shows the "
            "server only totals. Use --algorithm fedavg, fednova or fedprox, or remove "
            "--secure-aggregation.",
        ),
        (
            {"model": "glm", "sensitive": "sex", "drop": "sex", "fair": "equalized-odds"},
            "Use --mitigation hardt or gaussian-process, or use --model mlp or linear.",
        ),
        ({"holdout": 0}, "Use --model glm, or raise --holdout."),
        ({"model": "glm", "set": "family=poisson", "task": "binary"}, "not --task binary"),
        ({"model": "glm", "set": "family=multinomial", "positive": "a"}, "--positive a binary"),
    ],
)
def test_a_refusal_gives_the_reason_and_the_remedy(options, message):
    assert message in refusal(options)


@pytest.mark.parametrize(
    ("family", "task"),
    [
        ("binomial", "binary"),
        ("multinomial", "multiclass"),
        ("gaussian", "regression"),
        ("poisson", "regression"),
    ],
)
def test_a_family_decides_the_task_and_survives_storage(family, task):
    study = make_study({"model": "glm", "set": f"family={family}"})
    assert (study.data.task, study.training.rounds) == (task, 50)
    assert make_study(study.settings) == study


def test_a_glm_has_no_default_task_and_no_measure_of_updates_under_masks():
    study = make_study({"model": "glm", "secure_aggregation": True, "rounds": 9})
    assert (study.data.task, study.training.rounds) == (None, 9)
    assert not any(fits(MEASURES[name], choices(study)) for name in ("path-own", "fair-private"))


def test_many_sites_do_not_give_a_glm_a_measure_of_updates():
    sites = {f"s{seed}": people(60, seed).select("skill", "hired") for seed in range(61)}
    results = fedmerit.run(sites, label="hired", model="glm", skip_pooled=True)
    assert list(results["contributions"]) == ["aumann-shapley"] and results["utility"] == "auroc"


def test_a_glm_under_masks_pays_by_volume_or_by_the_default_measure():
    options = {"label": "hired", "model": "glm", "secure_aggregation": True, "pool": 30}
    volumes = run_network(SITES, **options, measure="volume")["contributions"]["volume"]
    assert [found["value"] for found in volumes.values()] == [315] * 3
    assert run_network(SITES, **options)["measure"] == "aumann-shapley"


def test_check_takes_holdout_0_and_compare_refuses_it_and_a_glm():
    assert fedmerit.check(SITES, label="hired", holdout=0)["task"] == "binary"
    for options, message in [
        ({"model": "glm"}, "compare needs local training by SGD, but --model glm"),
        ({"candidate": ["fedavg", "model=glm"]}, "compare needs local training by SGD"),
        ({"holdout": 0}, "Raise --holdout"),
    ]:
        with pytest.raises(fedmerit.InputError, match=message):
            fedmerit.compare(SITES, label="hired", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "median"}, "three sites, but the study has 2. Use --algorithm fedavg"),
        (
            {"reward": "sim", "model": "linear", "label": "town"},
            "sim needs a number or two classes",
        ),
        ({"reward": "credibility", "label": "skill", "files": SITES}, "needs classes to predict"),
    ],
)
def test_what_the_files_withhold_is_refused_before_training(options, message, tmp_path):
    study = {"files": {site: SITES[site] for site in "ab"}, "label": "hired"}
    with pytest.raises(fedmerit.InputError, match=message):
        run_network(**study | options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_new_model_is_refused_and_offered_by_its_declaration_alone(monkeypatch):
    rules_out = {Need.LOCAL_SGD: "grows trees"}
    entry = NetworkFamily("Forest", "", "", needs=needing(Need.SERVER), rules_out=rules_out)
    monkeypatch.setitem(FAMILIES.built_in, "forest", entry)
    assert refusal({"model": "forest", "measure": "loo"}) is None
    assert "but --model forest grows trees" in refusal({"model": "forest", "epochs": 2})
    assert re.search("Use --model glm.* forest", refusal({"holdout": 0}))


def runnable(chosen):
    """An own model needs PyTorch, and --site-column another file; Paillier keys take long."""
    elsewhere = {
        "model own:factory",
        "site-column town",
        "protocol paillier",
        "protocol secureboost",
    }
    # These estimators take only some measures, which the plan checks.
    planned = chosen & expected.PER_ROUND_ESTIMATORS and chosen & expected.MEASURES
    unkept = {"keep skill", "reference town=north"} <= chosen
    return not (expected.conflicts(chosen) or chosen & elsewhere or planned or unkept)


def sample(count, having=frozenset()):
    return random.Random(0).sample([c for c in PAIRS if having <= c and runnable(c)], count)


@pytest.mark.slow
@pytest.mark.parametrize(
    "chosen",
    [
        *sample(24),
        *sample(8, {"model glm"}),
        *sample(8, {"model cox"}),
        *sample(6, {"model trees"}),
    ],
    ids=lambda chosen: ", ".join(sorted(chosen)),
)
def test_an_accepted_pair_runs_and_verifies(chosen, tmp_path):
    options = {"label": "hired", "rounds": 2, "skip_pooled": True} | options_of(chosen)
    if "validation" in chosen:
        options["validation"] = VALIDATION
    if "estimator gradient-path" in chosen:
        options["utility"] = "loss"
    tables = PARTIES if "vertical" in chosen else SITES
    if "model cox" in chosen:
        tables, options["validation"] = TIMED, TIMED["a"] if "validation" in chosen else None
    results = run_network(tables, **options, out=tmp_path)
    json.dumps(dict(results), allow_nan=False)
    assert fedmerit.verify(tmp_path) == results.digest
