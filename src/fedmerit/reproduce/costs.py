"""Table 2: what each measure costs in a round, counted from real runs."""

from typing import Any

from fedmerit.demo import adult
from fedmerit.models.training.records import Round, RoundRecord
from fedmerit.reproduce.adult import SYMBOLS
from fedmerit.runs.commands.train import run_study
from fedmerit.runs.inputs import gather
from fedmerit.runs.loop import ProgressListener

_ROWS = 100
_OPTIONS = {"label": "income", "model": "linear", "algorithm": "fedavg", "rounds": 1}


class _LastRound(ProgressListener):
    def round_done(self, record: RoundRecord) -> None:
        if isinstance(record, Round):
            self.record = record


def table_2(symbol: str, users: int) -> tuple[int, int]:
    """The paper's models trained by each user, and aggregations on the server."""
    models = {"SV": 2 ** (users - 1), "ML": users}.get(symbol, 1)
    return models, 2**users - users - 1 if "SV" in symbol else 1 if users == 2 else users + 1


def count_costs() -> list[dict[str, Any]]:
    # Without categories, all runs share one compiled model.
    table, rows = adult().select("age", "hours-per-week", "income"), []
    for users in (2, 3, 4, 5):
        tables = {f"u{i + 1}": table.slice(i * _ROWS, _ROWS) for i in range(users)}
        for measure, symbol in SYMBOLS.items():
            last = _LastRound()
            run_study(gather(tables, _OPTIONS | {"measure": measure}), last)
            (game,) = last.record.games.values()
            aggregations = sum(coalition.count("1") > 1 for coalition in game.coalitions)
            rows.append(
                {
                    "measure": symbol,
                    "users": users,
                    "counted": (max(last.record.models_trained.values()), aggregations),
                    "paper": table_2(symbol, users),
                    "scored": len(game.coalitions),
                }
            )
    return rows


def page(rows: list[dict[str, Any]]) -> str:
    lines = [
        "## Table 2\n",
        "| Measure | Users | Models a user, aggregations | Paper | Coalition values |",
        "|---|---|---|---|---|",
    ]
    lines += [
        f"| {r['measure']} | {r['users']} | {r['counted']} | {r['paper']} | {r['scored']} |"
        for r in rows
    ]
    return "\n".join(lines) + "\n"
