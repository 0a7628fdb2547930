"""The paper's closed forms against real runs: Table 2's costs, and the two users of Section 5.3."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import polars as pl

from fedmerit import demo
from fedmerit.api import run
from fedmerit.models.training.records import Round, RoundRecord
from fedmerit.reproduce.adult import SYMBOLS, markdown
from fedmerit.runs.commands.train import run_study
from fedmerit.runs.inputs import gather
from fedmerit.runs.loop import ProgressListener

CORRELATION = 0.6
STEPS = (0.1, 0.25, 0.5, 0.75)
_ROWS = 100
_LINEAR = {"model": "linear", "algorithm": "fedavg"}


class _LastRound(ProgressListener):
    def round_done(self, record: RoundRecord) -> None:
        if isinstance(record, Round):
            self.record = record


def table_2(symbol: str, users: int) -> tuple[int, int]:
    """The paper's models trained by each user, and aggregations on the server."""
    models = {"SV": 2 ** (users - 1), "ML": users}.get(symbol, 1)
    return models, 2**users - users - 1 if "SV" in symbol else 1 if users == 2 else users + 1


def count_costs() -> Iterator[dict[str, Any]]:
    """What each measure costs in a round."""
    # Without categories, all runs share one compiled model.
    table = demo.adult().select("age", "hours-per-week", "income")
    for users, (measure, symbol) in product((2, 3, 4, 5), SYMBOLS.items()):
        tables = {f"u{i + 1}": table.slice(i * _ROWS, _ROWS) for i in range(users)}
        last = _LastRound()
        run_study(
            gather(tables, _LINEAR | {"label": "income", "rounds": 1, "measure": measure}), last
        )
        (game,) = last.record.games.values()
        aggregations = sum(coalition.count("1") > 1 for coalition in game.coalitions)
        yield {
            "measure": symbol,
            "users": users,
            "counted": (max(last.record.models_trained.values()), aggregations),
            "paper": table_2(symbol, users),
            "scored": len(game.coalitions),
        }


def costs_page(rows: list[dict[str, Any]]) -> str:
    header = "Measure", "Users", "Models a user, aggregations", "Paper", "Coalition values"
    return markdown("Table 2", header, (row.values() for row in rows))


def user_table(sign: int) -> pl.DataFrame:
    """Rows whose moments are exactly the paper's: unit variances, and this correlation."""
    x, noise = np.tile([1.0, 1, -1, -1], 4), np.tile([1.0, -1, 1, -1], 4)
    y = sign * CORRELATION * x + math.sqrt(1 - CORRELATION**2) * noise
    return pl.DataFrame({"x": x, "y": y})


def compare(step: float, rounds: int) -> dict[str, Any]:
    """Two users with opposite slopes, who take one full-batch step in each round."""
    users = {"u1": user_table(-1), "u2": user_table(1)}
    data = {"label": "y", "task": "regression", "validation": pl.concat(users.values())}
    steps = {"epochs": 1, "batch_size": len(users["u1"]), "learning_rate": step, "rounds": rounds}
    options: dict[str, Any] = {**data, **steps, **_LINEAR}
    results = run(users, utility="loss", measure="loo,loo-round", **options)
    found = results["history"]["contributions"]
    expected = {
        "loo": CORRELATION**2 * (1 - (1 - 2 * step) ** np.arange(1, rounds + 1)) ** 2,
        "loo-round": np.full(rounds, 4 * step**2 * CORRELATION**2),
    }
    errors = [line - expected[name] for name, lines in found.items() for line in lines.values()]
    return {
        "step": step,
        "ML": found["loo"]["u1"],
        "MLa": found["loo-round"]["u1"],
        "largest_error": float(np.abs(errors).max()),
        "ratio": found["loo"]["u1"][-1] / found["loo-round"]["u1"][-1],
        "limit": 1 / (4 * step**2),
    }


def paths(step: float, rounds: int) -> dict[str, np.ndarray]:
    """The article's recursions, for models (slope, intercept) that start at (0, 1).

    "alone" and "local" are `[users, rounds, 2]`: each user without the other, and before each average.
    """
    optima = np.array([[-CORRELATION, 0], [CORRELATION, 0]])[:, None]
    left = (1 - 2 * step) ** np.arange(rounds + 1)[:, None]
    shared = left * [0, 1]
    return {
        "optima": optima[:, 0],
        "shared": shared,
        "alone": optima + left * (shared[0] - optima),
        "local": shared[:-1] - 2 * step * (shared[:-1] - optima),
    }


def two_users_page(rows: list[dict[str, Any]]) -> str:
    header = "Step", "Final ML / MLa", "1 / (4 step²)", "Largest error in any round"
    forms = {"step": "", "ratio": ".4f", "limit": ".4f", "largest_error": ".0e"}
    cells = ([format(row[key], form) for key, form in forms.items()] for row in rows)
    return markdown("Section 5.3", header, cells)
