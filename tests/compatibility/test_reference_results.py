"""Seeded studies still give the results of the first release."""

import json
from pathlib import Path

import pytest
from scipy.stats import entropy

import fedmerit
from fedmerit.payouts import terms
from fedmerit.runs import planning

STORED = Path(__file__).parent.parent / "fixtures" / "format-1"
STUDIES = json.loads((STORED / "reference.json").read_text())
# docs/upgrading.md lists the corrected methods, and what gives their earlier form.
EARLIER_SETTINGS = {
    "apfl": "rate-scale=1",
    "ditto": "rate-scale=1",
    "zafar": "score=logit",
    "agnostic-fair": "score=logit,covariance=0.05",
}
REDEFINED_MITIGATIONS = ("fedfair", "vfb2-fair", "synthetic", "gaussian-process")


@pytest.mark.parametrize("name", STUDIES)
@pytest.mark.slow
def test_a_study_gives_the_released_results(name, assert_as_stored, monkeypatch, exact_tables):
    # docs/upgrading.md promises the released training and payouts under these options.
    options = {"algorithm": "fedavg"} | STUDIES[name]["options"]
    if name == "default-measure":
        options["measure"] = ["shapley", "loo"]
    if name in EARLIER_SETTINGS:
        options["set"] = ",".join(filter(None, [options.get("set"), EARLIER_SETTINGS[name]]))
    if name in ("other-measures", "afl-rate"):
        # As when a stored run resumes, or is verified.
        monkeypatch.setattr(planning, "REVISION", 1)
        monkeypatch.setattr(terms, "REVISION", 1)
    files = [STORED / file for file in options.pop("files")]
    released = STUDIES[name]["results"]
    if name in REDEFINED_MITIGATIONS:
        before = {"before": released["mitigation"]["before"]}
        released = {"contributions": released["contributions"], "mitigation": before}
    if "validation" in options:
        options["validation"] = STORED / options["validation"]
        # Guessing now knows the file's own base rate, so its loss is that rate's entropy.
        rate = released["chance"]["accuracy"]
        loss = float(entropy([rate, 1 - rate]))
        released = released | {"chance": released["chance"] | {"loss": loss}}
    assert_as_stored(fedmerit.run(files, **options), released)
