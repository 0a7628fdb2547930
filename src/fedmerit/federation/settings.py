"""The options that say where a study runs, and which protections it asks for."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from fedmerit.core.frozen import Frozen
from fedmerit.core.options import Names, Need, option

LONGEST_NAME, LONGEST_PURPOSE = 200, 2000


class EngineSettings(Frozen):
    # fmt: off
    name: Literal["local", "ray", "flare"] = option(
        "local", "Running", "NAME",
        "local simulates the sites here, and ray on a cluster; flare reaches real ones.", alias="engine",
        is_stored=False)
    address: str | None = option(
        None, "Running", "HOST:PORT", "A Ray cluster to use. Default: start one on this machine.",
        is_stored=False)
    workers: int | None = option(
        None, "Running", "N",
        "Threads, or Ray workers, that train and score. Default: one a core.", ge=1, le=1024,
        is_stored=False)
    resume: bool = option(False, "Running", "", "Continue the unfinished run in --out.", is_stored=False)
    keep_replies: Annotated[str | None, BeforeValidator(str)] = option(
        None, "Running", "DIR",
        "Store every reply as the analyst receives it, with an index. With it, one file is enough for a run.",
        is_stored=False)
    kit: Annotated[str | None, BeforeValidator(str)] = option(
        None, "Real sites", "DIR", "The analyst's kit, from `fedmerit provision`.", is_stored=False)
    sites: Names = option((), "Real sites", "A,B", "The sites to invite. Default: all in the kit.")
    analyst: str | None = option(
        None, "Real sites", "NAME", "Who asks, for the plan that sites approve.",
        max_length=LONGEST_NAME, is_stored=False, title="Who asks")
    purpose: str | None = option(
        None, "Real sites", "TEXT", "Why, for that plan.", max_length=LONGEST_PURPOSE, is_stored=False,
        title="Why")
    approval_timeout: float | None = option(
        None, "Real sites", "SECONDS",
        "The longest wait for the sites to decide on the plan. Default: --timeout.", gt=0, is_stored=False)
    timeout: float = option(
        600.0, "Real sites", "SECONDS",
        "The longest wait for a reply, or for a lost site, server or Ray worker to return.", gt=0,
        is_stored=False)
    absent: Literal["stop", "continue"] = option(
        "stop", "Real sites", "CHOICE",
        "After either wait: stop, to resume later, or continue without the site.",
        needs=(Need.HORIZONTAL,), with_value=True, is_stored=False, title="An absent site")
    # fmt: on


class PrivacySettings(Frozen):
    # fmt: off
    secure_aggregation: bool = option(
        False, "Privacy", "", "Let the coordinator see only totals over the sites. It needs three.",
        needs=(Need.HORIZONTAL, Need.SERVER, Need.EVERY_SITE, Need.EXACT_SCORES),
        rules_out={ Need.SITE_UPDATES: "shows the server only totals",
            Need.SITE_STATISTICS: "shows the server only totals",
            Need.COALITION_MODELS: "hides each site's own update, which two coalitions' sums would reveal"})
    epsilon: float | None = option(
        None, "Privacy", "BUDGET",
        "Train with differential privacy for each row or --person, at this budget for each site.",
        gt=0, le=1000,
        needs=(Need.HORIZONTAL, Need.SERVER, Need.GRADIENT_STEPS),
        rules_out={ Need.EXACT_STATISTICS: "lets nothing about them leave a site without noise",
            Need.FURTHER_MODELS: "spends the whole budget on the first"}, title="Privacy budget ε",
        hint="Adds noise, so that little can be learnt of any one person. Lower is safer, and costs "
        "accuracy: 1 is strict, and 8 is mild.")
    delta: float = option(
        1e-5, "Privacy", "CHANCE", "The chance that the guarantee fails.", ge=1e-15, le=0.01,
        only_with="epsilon", title="Privacy δ")
    row_clip: float = option(1.0, "Privacy", "NORM", "The longest gradient of one row.", gt=0, le=1e6,
        only_with="epsilon")
    # fmt: on
