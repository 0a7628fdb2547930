"""The options of a vertical study: how its parties are matched, and which protocol trains which model."""

from typing import Literal, NamedTuple

from fedmerit.core.frozen import Frozen
from fedmerit.core.options import Need, Several, by_site, needing, option
from fedmerit.core.registry import Method, setting
from fedmerit.models.stored import Protocol


class SplitFamily(NamedTuple):
    """How parties share a family's model. The module `code` has its `party_part` and `combined`."""

    code: str
    prior_precision: float = 0
    is_boosted: bool = False


SPLIT_FAMILIES = {
    "linear": SplitFamily("fedmerit.vertical.split_network", prior_precision=1),
    "mlp": SplitFamily("fedmerit.vertical.split_network", prior_precision=20),
    "trees": SplitFamily("fedmerit.vertical.split_trees", is_boosted=True),
}
# Those in which no party sees a training row's score or error, and those that need Paillier's extra.
ENCRYPTED, BY_PAILLIER = ("paillier", "secureml"), ("paillier", "secureboost")
_GRADIENT = setting(
    "sgd",
    "sgd, or svrg or saga, which remove the batches' noise and so reach the exact optimum.",
    kind=Literal["sgd", "svrg", "saga"],
)
# Every step costs exchanges, so batches are large.
PROTOCOLS = {
    "split": Method(
        "Split training",
        "Parties send the label holder embeddings or, for trees, sums by split. They get each person's "
        "gradient, which reveals the label.",
        "Hu et al. 2019",
        defaults={"batch_size": 2048},
    ),
    "vfb2": Method(
        "VFB2",
        "Partial scores of two or more other parties are summed under masks, and no party waits for "
        "the label holder's gradients. Those gradients reveal the labels.",
        "Zhang, Gu et al. 2021",
        {"gradient": _GRADIENT},
        needs=needing(Need.LINEAR_MODEL),
        defaults={"model": "linear", "batch_size": 256, "staleness": 3},
    ),
    "paillier": Method(
        "Paillier encryption",
        "Scores and errors travel encrypted. The analyst holds the key, and decrypts only masked gradients.",
        "Yang et al. 2019",
        needs=needing(Need.LINEAR_MODEL),
        rules_out={Need.CLEAR_OUTPUTS: "encrypts them"},
        defaults={"model": "linear", "batch_size": 1024},
    ),
    "secureml": Method(
        "Secret sharing",
        "Two parties compute the gradients on random shares, with triples that the analyst deals.",
        "Mohassel and Zhang 2017",
        needs=needing(Need.LINEAR_MODEL),
        rules_out={Need.CLEAR_OUTPUTS: "splits them into random shares"},
        defaults={"model": "linear", "batch_size": 1024},
    ),
    "secureboost": Method(
        "SecureBoost",
        "Boosted trees. The label holder encrypts each person's gradient, and decrypts only sums.",
        "Cheng et al. 2021",
        needs=needing(Need.TREES),
        defaults={"model": "trees"},
    ),
}


class VerticalSettings(Frozen):
    # fmt: off
    enabled: bool = option(
        False, "Vertical", "", "The files hold different columns about the same people.", alias="vertical",
        needs=(Need.HELD_OUT_ROWS, Need.SITE_SCORES),
        rules_out={Need.HORIZONTAL: "joins parties that hold columns about the same people"})
    id: Several = option((), "Vertical", "[SITE=]COLUMN", "The column that identifies a person in each file.",
        only_with="vertical", title="Id column")
    id_match: Literal["text", "number"] | None = option(
        None, "Vertical", "RULE", "text or number: whether 007 differs from 7, where the files disagree.",
        only_with="vertical")
    protocol: Protocol = option("split", "Vertical", "NAME",
        "split, vfb2, paillier, secureml or secureboost.", only_with="vertical")
    staleness: int = option(
        0, "Vertical", "N",
        "Let parties work at the same time, on embeddings up to N updates old. Under vfb2 it is 3.",
        ge=0, le=1000, needs=(Need.CLEAR_OUTPUTS, Need.LOCAL_SGD), only_with="vertical")
    label_epsilon: float | None = option(
        None, "Vertical", "BUDGET",
        "Under paillier or secureml, randomise the training labels, so that other parties learn "
        "each only with this differential privacy.", ge=0.1, le=20, only_with="vertical",
        title="Label privacy ε")
    # fmt: on

    def id_column(self, party: str) -> str:
        given = dict(by_site(self.id))
        return given.get(party, given.get(None, ""))
