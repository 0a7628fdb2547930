"""Measuring rounds that another framework trains, into the usual ledger and report."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from fedmerit.core.errors import InputError, Notice, RunError, listed, quoted
from fedmerit.core.files import json_bytes
from fedmerit.data.scoring.tasks import Metric
from fedmerit.federation.averaging import LocalModels
from fedmerit.federation.messages import COORDINATOR
from fedmerit.models.training.records import Alone, GameName, GameScores, Plan, Round, SiteRows
from fedmerit.runs.base import close_run
from fedmerit.runs.documents import Results
from fedmerit.runs.ledger.journal import Journal, open_folder
from fedmerit.runs.ledger.manifest import MANIFEST, make_manifest
from fedmerit.runs.study.build import make_study
from fedmerit.valuation.designs import Designer
from fedmerit.valuation.measures import HORIZONTAL_MEASURES, MEASURES
from fedmerit.valuation.measuring import play
from fedmerit.valuation.planning import choose_budget

_RANGES = {"auroc": (0, 1), "accuracy": (0, 1), "r2": (-math.inf, 1), "loss": (0, math.inf)}


class ExternalRounds:
    def __init__(
        self, score: Callable[[np.ndarray], float], options: Mapping[str, Any], out: Path | None
    ) -> None:
        if options["utility"] not in _RANGES:
            raise InputError(f"Say what the score is with `utility`: one of {listed(_RANGES)}.")
        self._score, self._out = score, out
        self._study = make_study({"algorithm": "fedavg", **options})
        self._asked = self._study.contribution
        per_round = [name for name in HORIZONTAL_MEASURES if MEASURES[name].per_round]
        if not self._asked.measure or set(self._asked.measure) - set(per_round):
            raise InputError(
                f"Only per-round measures leave training untouched: choose from {listed(per_round)}."
            )
        if out is not None and out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"`out`: {quoted(str(out), 300)} already exists. Name a new folder.")
        self._utility: Metric = options["utility"]
        self._rounds: list[Round] = []
        self._rows: dict[str, int] = {}
        self._averages, self._parameters = True, 0

    def begin(self, initial: np.ndarray) -> None:
        """Score the first model, so that a mistake in `score` costs no training."""
        try:
            self._rounds = [Round(number=0, model=self._metrics(initial))]
        except RunError:
            raise
        except Exception as error:
            raise InputError(
                f"`score` failed on the initial model ({error}). It must take one ArrayRecord and "
                "return one number."
            ) from error

    def watch_round(
        self,
        before: np.ndarray,
        local: Mapping[str, np.ndarray],
        weights: Mapping[str, float],
        after: np.ndarray,
    ) -> None:
        if not self._rounds:
            self.begin(before)
        number, local = len(self._rounds), dict(sorted(local.items()))
        self._rows |= {site: round(weight) for site, weight in weights.items()}
        self._parameters = len(before)
        updates = LocalModels(number, before, local, weights)
        games = self._games(updates, after) if local else {}
        model, unchanged = self._metrics(after), updates.unchanged
        self._rounds.append(
            Round(number=number, attended=(*local,), unchanged=unchanged, model=model, games=games)
        )

    def _games(self, updates: LocalModels, after: np.ndarray) -> dict[GameName, GameScores]:
        average, sites, games = updates.average(), len(updates.local), {}
        self._averages &= bool(np.allclose(average, after, rtol=1e-3, atol=1e-4))
        ends = self._signed(np.array([updates.start, average]))
        budget = choose_budget(self._asked.measure, self._asked.evaluations, sites, sites, 1)
        designer = Designer(budget.measures, budget.estimator, self._study.training.seed)
        for game, count in budget.coalitions.items():
            if updates.players(game):
                design, rows = play(updates, game, designer, count, ends, self._signed, [1])
                games[game] = GameScores(**dict(design), scores=rows.tolist())
        return games

    def finish(self, trainer: str, nodes: int = 0, more: Sequence[Notice] = ()) -> Results:
        if not self._rows:
            raise RunError("No node returned a model in any round, so there is nothing to measure.")
        settings = {"algorithm": trainer, "rounds": len(self._rounds) - 1, "utility": self._utility}
        rows = dict(sorted(self._rows.items()))
        plan = Plan(
            settings=settings,
            schema_sha256="",
            label="",
            task=None,
            classes=(),
            columns=(),
            parameters=self._parameters,
            epochs=None,
            sites={site: SiteRows(rows_train=n, rows_validation=0) for site, n in rows.items()},
            validation_rows={COORDINATOR: 1},
            chance=self._rounds[0].model,
            utility=self._utility,
            scorers={COORDINATOR: 1.0},
            measures=self._asked.measure,
            evaluations={},
            notices=(*more, *self._notices(trainer, nodes)),
        )
        out, manifest = self._out, make_manifest(self._study, {}, {}, self._out).model_dump()
        with open_folder(out, resume=False) if out else nullcontext(Journal()) as journal:
            journal.begin({MANIFEST: json_bytes(manifest | {"settings": settings})})
            for record in (plan, *self._rounds, Alone(utilities={})):
                journal.commit(record)
            return close_run(journal, {})

    def _notices(self, trainer: str, nodes: int) -> Iterator[Notice]:
        if not self._averages:
            yield Notice(
                kind="other-aggregate",
                detail=f"{trainer} does not take the weighted mean of the nodes' models. The values "
                "describe that mean in each round, so they do not sum to the model's gain. No noise that "
                "it adds protects them.",
            )
        if (unseen := nodes - len(self._rows)) > 0:
            detail = f"{unseen:,} of the {nodes:,} nodes never trained, and are not listed."
            yield Notice(kind="never-drawn", detail=detail)
        if any(site.isdigit() and len(site) > 9 for site in self._rows):
            yield Notice(
                kind="unnamed-nodes",
                detail="Nodes are named by Flower's ids. To name one, add to its reply a ConfigRecord "
                "with a `site` entry.",
            )

    def _metrics(self, model: np.ndarray) -> dict[str, dict[Metric, float]]:
        if not math.isfinite(score := self._score(model)):
            number = len(self._rounds)
            raise RunError(f"`score` gave {score} in round {number}. It must give a finite number.")
        least, most = _RANGES[self._utility]
        if not least - 1e-6 <= score <= most + 1e-6:
            raise RunError(
                f"`score` gave {score:.4g}, and {self._utility} lies between {least} and {most}. Return it "
                "plainly: not in percent, and a loss without turning its sign."
            )
        return {COORDINATOR: {self._utility: score}}

    def _signed(self, models: np.ndarray) -> np.ndarray:
        scores = np.array([[self._metrics(model)[COORDINATOR][self._utility]] for model in models])
        return -scores if self._utility == "loss" else scores
