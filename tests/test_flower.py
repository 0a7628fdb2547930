import random
import sys

import numpy as np
import pytest
from helpers import ROOT, values, warnings_of

import fedmerit
from fedmerit.contrib.external_rounds import ExternalRounds


def test_the_example_runs_a_real_simulation(sandbox, tmp_path):
    example = [sys.executable, ROOT / "examples" / "flower_wrapper.py", tmp_path / "run"]
    code, output = (
        sandbox.start(example, tmp_path / "log").wait(400),
        (tmp_path / "log").read_text(),
    )
    assert code == 0, output
    assert "Same model as without the wrapper: True" in output
    results = fedmerit.load(tmp_path / "run")
    paid = values(results, "shapley-additive")
    assert min(paid, key=paid.get) == "east"
    assert sum(paid.values()) == pytest.approx(
        results["model"]["utility"] - results["chance"]["utility"]
    )
    assert fedmerit.verify(tmp_path / "run") in output
    assert "Share of merit" in (tmp_path / "run" / "report.html").read_text()
    with pytest.raises(fedmerit.InputError, match="Another framework"):
        fedmerit.predict(tmp_path / "run", "rows.csv")


def test_an_onlooker_values_changing_nodes_by_hand_and_reports_another_aggregate(tmp_path):
    options = {"utility": "loss", "measure": "shapley-additive"}
    onlooker = ExternalRounds(lambda model: 10 - float(model[0]), options, tmp_path)
    zero, two, four, six = np.array([[0], [2], [4], [6]], np.float32)
    onlooker.watch_round(zero, {"a": two, "b": six}, {"a": 1, "b": 1}, four)
    onlooker.watch_round(four, {}, {}, four)
    onlooker.watch_round(four, {"c": four, "a": six}, {"a": 3, "c": 1}, six)
    results = onlooker.finish("median")
    assert values(results, "shapley-additive") == pytest.approx({"a": 1 + 1.5, "b": 3, "c": 0})
    assert results.sites["rounds_attended"].to_list() == [2, 1, 1]
    assert warnings_of(results, "other-aggregate")


def test_an_onlooker_refuses_retraining_and_a_failed_score():
    with pytest.raises(fedmerit.InputError, match="per-round"):
        ExternalRounds(float, {"utility": "loss", "measure": "shapley"}, None)
    onlooker = ExternalRounds(
        lambda model: float("nan"), {"utility": "loss", "measure": "loo-round"}, None
    )
    with pytest.raises(fedmerit.RunError, match="finite"):
        onlooker.watch_round(np.zeros(1), {}, {}, np.zeros(1))


@pytest.mark.parametrize(("utility", "score"), [("loss", -0.7), ("accuracy", 91.0)])
def test_a_turned_loss_and_a_percentage_are_refused(utility, score):
    onlooker = ExternalRounds(
        lambda model: score, {"utility": utility, "measure": "loo-round"}, None
    )
    with pytest.raises(fedmerit.RunError, match="not in percent"):
        onlooker.begin(np.zeros(1))


def test_a_lucky_draw_a_setback_and_unseen_nodes_are_pointed_out():
    options = {"utility": "loss", "measure": "shapley-additive"}
    onlooker = ExternalRounds(lambda model: 10 - float(model[0]), options, None)
    zero, eight, nine, five, seven = np.array([[0], [8], [9], [5], [7]], np.float32)
    onlooker.watch_round(zero, {"a": eight}, {"a": 1}, eight)
    onlooker.watch_round(eight, {"b": nine, "c": five}, {"b": 1, "c": 1}, seven)
    results = onlooker.finish("FedAvg", nodes=4)
    assert "Round 1 earned 94%" in warnings_of(results, "luck-of-the-draw")[0]["detail"]
    assert (
        "'c' set the model back, by up to 1.5"
        in warnings_of(results, "negative-value")[0]["detail"]
    )
    assert "1 of the 4 nodes" in warnings_of(results, "never-drawn")[0]["detail"]


def test_scoring_leaves_the_generators_that_choose_nodes_alone():
    from fedmerit.flower import _random_states_kept

    random.seed(0)
    with _random_states_kept():
        inside = random.random()
    assert random.random() == inside


def test_a_bad_score_stops_the_start_but_a_later_failure_lets_training_finish():
    from flwr.app import ArrayRecord
    from flwr.serverapp.strategy import FedAvg

    from fedmerit.flower import WithContributions

    class NoNodes:
        def get_node_ids(self):
            return []

        def send_and_receive(self, messages, timeout):
            return []

    wrapper = WithContributions(FedAvg(0.0, 0.0), lambda arrays: 1 / 0, utility="loss")
    with pytest.raises(fedmerit.InputError, match="`score` failed on the initial model"):
        wrapper.start(NoNodes(), ArrayRecord([np.zeros(2)]), 3, evaluate_fn=None)
    evaluated, scores = [], [1.0]
    wrapper = WithContributions(FedAvg(0.0, 0.0), lambda arrays: scores.pop(), utility="loss")
    with pytest.raises(
        fedmerit.RunError, match="Training finished, but measuring failed"
    ) as failure:
        wrapper.start(
            NoNodes(), ArrayRecord([np.zeros(2)]), 3, evaluate_fn=lambda n, _: evaluated.append(n)
        )
    assert evaluated == [0, 1, 2, 3]
    assert failure.value.result is not None


@pytest.mark.parametrize("noised", [False, True])
def test_values_from_before_a_strategys_noise_are_said_to_be_unprotected(noised):
    from flwr.app import ArrayRecord, Message, Metadata, MetricRecord, RecordDict
    from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg

    from fedmerit.flower import WithContributions

    class TwoNodes:
        def get_node_ids(self):
            return [1, 2]

        def send_and_receive(self, messages, timeout):
            return [
                Message(
                    RecordDict(
                        {
                            "arrays": ArrayRecord([np.full(1, 2.0 * node)]),
                            "m": MetricRecord({"n": 5}),
                        }
                    ),
                    metadata=Metadata(0, "", node, 0, "", "", 0, 60, "train"),
                )
                for node in self.get_node_ids()
            ]

    class Asked(FedAvg):
        def configure_train(self, *arguments):
            return []

        def aggregate_evaluate(self, *arguments):
            return None

    strategy = Asked(fraction_evaluate=0.0, weighted_by_key="n")
    if noised:
        strategy = DifferentialPrivacyServerSideFixedClipping(strategy, 0.01, 0.1, 2)
    wrapper = WithContributions(strategy, lambda a: 10 - a["0"].numpy()[0], utility="loss")
    wrapper.start(TwoNodes(), ArrayRecord([np.zeros(1)]), 1)
    assert values(wrapper.results, "shapley-additive") == pytest.approx({"1": 1, "2": 2})
    assert len(warnings_of(wrapper.results, "before-noise")) == noised
