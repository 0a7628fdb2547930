"""Results in Python: mappings with Polars views, which a notebook shows as escaped HTML."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fedmerit.core.errors import InputError, quoted, suggestion
from fedmerit.core.options import validated
from fedmerit.models.regression.coefficients import FIELDS
from fedmerit.payouts import books
from fedmerit.payouts.analysis import added_columns
from fedmerit.runs.describe import table as description
from fedmerit.runs.describe.table import COUNTS, TEXTS
from fedmerit.valuation import settings
from fedmerit.valuation.settings import ContributionSettings, Normalisation

_MOST_ROWS, _MOST_NOTES = 30, 12
_LEFT = ' style="text-align:left"'


def fragment(title: str, tables: Mapping[str, pl.DataFrame], notes: Iterable[str] = ()) -> str:
    """Empty tables and empty columns are left out."""
    parts, notes = [f"<p><b>{escape(title)}</b></p>"], list(dict.fromkeys(notes))
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"And {len(notes) - _MOST_NOTES:,} more."]
    if notes:
        items = "".join(f"<li>{escape(note)}</li>" for note in notes)
        parts.append(f"<p><b>What needs attention</b></p><ul>{items}</ul>")
    parts += [_table(name, table) for name, table in tables.items() if table.height]
    # The classes keep a dollar sign in someone's text from starting a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _table(caption: str, table: pl.DataFrame) -> str:
    columns = [column for column in table if column.null_count() < table.height]
    sides = ["" if column.dtype.is_numeric() else _LEFT for column in columns]
    head = "".join(
        f"<th{side}>{escape(column.name)}</th>" for column, side in zip(columns, sides, strict=True)
    )
    body = "".join(
        "<tr>"
        + "".join(f"<td{side}>{_cell(cell)}</td>" for cell, side in zip(row, sides, strict=True))
        + "</tr>"
        for row in pl.DataFrame(columns).head(_MOST_ROWS).iter_rows()
    )
    if table.height > _MOST_ROWS:
        caption += f": the first {_MOST_ROWS} of {table.height:,} rows"
    return (
        f"<p><b>{escape(caption)}</b></p>"
        f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    )


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
    return "" if value is None else f"<bdi>{escape(str(value))}</bdi>"


class _Document(Mapping[str, Any]):
    """
    Attributes:
        folder: Where it is stored, or None if it was kept in memory.
        digest: The hash that `verify` prints, or None if there is no run folder.
    """

    def __init__(
        self, data: dict[str, Any], folder: Path | None = None, digest: str | None = None
    ) -> None:
        self._data, self.folder, self.digest = data, folder, digest

    def __getitem__(self, key: str) -> Any:
        return self._data[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._data)

    def __len__(self) -> int:
        return len(self._data)


class Results(_Document):
    """The content of `results.json`, by key, with Polars views of its tables, `folder` and `digest`."""

    def __init__(
        self,
        data: dict[str, Any],
        folder: Path | None = None,
        digest: str | None = None,
        model: Callable[[], Any] | None = None,
    ) -> None:
        super().__init__(data, folder, digest)
        self._open_model = model

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "model"}

    def _repr_html_(self) -> str:
        scores = [
            (name, value, self["chance"][name])
            for name, value in self["model"].items()
            if name != "utility" and name in self["chance"]
        ]
        columns = {"metric": pl.String, "model": pl.Float64, "chance": pl.Float64}
        tables = {
            "Scores": pl.DataFrame(scores, schema=columns, orient="row"),
            "Sites": self.sites,
            "Contributions": self.contributions,
            "Payouts": self.payouts,
            "Coefficients": self.coefficients,
            "Fairness": self.fairness.filter(pl.col("site").is_null()),
        }
        notes = [warning["detail"] for warning in self["warnings"] if warning["caution"]]
        notes += [f"{flag['site']}: {flag['detail']}" for flag in self["flags"]]
        name = self["model"].get("name", "A model")
        title = f"{name} for {self['label']}, across {len(self['sites']):,} sites"
        return fragment(title, tables, notes)

    @cached_property
    def model(self) -> Any:
        """The model, with `predict`, `score` and, for classes, `predict_proba`. `["model"]` is its scores."""
        if self._open_model is None:
            raise InputError(
                "Another framework trained this run's model. Predict with that framework."
            )
        return self._open_model()

    def __repr__(self) -> str:
        score = f"{self['utility']} {self['model'][self['utility']]:.4f}"
        return f"<Results of {len(self['sites'])} sites, {score}>\n{self.contributions}"

    @property
    def sites(self) -> pl.DataFrame:
        """A row for each site: its rows, and its score together and alone."""
        rows = [{"site": site, **found} for site, found in self["sites"].items()]
        scores = dict.fromkeys(("utility", "utility_alone", "gain_margin"), pl.Float64)
        return pl.DataFrame(rows, schema_overrides=scores, infer_schema_length=None)

    @property
    def contributions(self) -> pl.DataFrame:
        """A row for each measure and site: its value and share, with their 95% intervals."""
        numbers = dict.fromkeys(
            ("value", "share", "low", "high", "share_low", "share_high"), pl.Float64
        )
        rows = [
            {"measure": measure, "site": site, **found}
            for measure, sites in self.get("contributions", {}).items()
            for site, found in sites.items()
        ]
        return pl.DataFrame(rows, schema={"measure": pl.String, "site": pl.String, **numbers})

    @property
    def coefficients(self) -> pl.DataFrame:
        """A row for each term of a glm: its estimate, standard error, 95% interval and p-value."""
        rows = [{"term": term, **found} for term, found in self.get("coefficients", {}).items()]
        return pl.DataFrame(rows, schema={"term": pl.String, **dict.fromkeys(FIELDS, pl.Float64)})

    @property
    def importance(self) -> pl.DataFrame:
        """A row for each column of a model of trees: its share of the splits' gain, and its splits."""
        rows = [{"column": name, **found} for name, found in self.get("importance", {}).items()]
        schema = {"column": pl.String, "share": pl.Float64, "splits": pl.Int64}
        return pl.DataFrame(rows, schema=schema)

    @property
    def peers(self) -> pl.DataFrame:
        """A row for each measure, viewer and site: what the site adds on the viewer's rows."""
        rows = [
            (measure, viewer, site, value)
            for measure, viewers in self.get("peers", {}).items()
            for viewer, sites in viewers.items()
            for site, value in sites.items()
        ]
        names = dict.fromkeys(("measure", "viewer", "site"), pl.String)
        return pl.DataFrame(rows, schema={**names, "value": pl.Float64}, orient="row")

    @property
    def payouts(self) -> pl.DataFrame:
        """A row for each site, as in payouts.csv; empty if nothing was paid."""
        return _payout_table(self.get("payment", {}))

    @property
    def fairness(self) -> pl.DataFrame:
        """A row for each sensitive column and criterion, overall and then for each site."""
        return _gap_table(self.get("fairness", {}))

    def history(
        self,
        measure: str | None = None,
        *,
        cumulative: bool = False,
        smooth: str | None = None,
        normalise: Normalisation | None = None,
        temperature: float | None = None,
    ) -> pl.DataFrame:
        """A row for each round and site. The keywords work as the options of the same names."""
        histories = self["history"].get("contributions", {})
        measure = measure or self.get("measure", "shapley")
        if measure not in histories:
            choices = suggestion(measure, histories) if histories else "Run it with a --measure."
            raise InputError(f"This run did not measure {quoted(measure)}. {choices}")
        shown = {"smooth": smooth, "normalise": normalise, "temperature": temperature}
        validated(ContributionSettings, shown)
        raw = np.array(list(histories[measure].values())).T
        values = settings.view(raw, cumulative, smooth, normalise, temperature)
        return pl.DataFrame(
            {
                "round": np.arange(1, len(raw) + 1).repeat(raw.shape[1]),
                "site": list(histories[measure]) * len(raw),
                "value": pl.Series(values.ravel(), nan_to_null=True),
            }
        )


class Evaluation(_Document):
    """The content of `evaluation.json`."""

    def __repr__(self) -> str:
        return f"<Evaluation on {self['rows']:,} rows>\n{self.metrics}"

    def _repr_html_(self) -> str:
        fit = {name: own for name, own in self["calibration"].items() if isinstance(own, float)}
        tables = {
            "Scores": self.metrics,
            "Calibration": pl.DataFrame([fit] * bool(fit)),
            "Thresholds": self.thresholds.select(pl.exclude("^.*_(low|high)$")),
        }
        return fragment(f"{self['label']}, on {self['rows']:,} rows", tables, self["warnings"])

    @property
    def metrics(self) -> pl.DataFrame:
        """A row for each metric: its value and 95% interval, and the run's own and that of guessing."""
        run = self.get("run", {}).get("model", {})
        rows = [
            {"metric": name, **own, "run": run.get(name)} for name, own in self["metrics"].items()
        ]
        numbers = dict.fromkeys(("value", "low", "high", "run", "chance"), pl.Float64)
        return pl.DataFrame(rows, schema={"metric": pl.String, **numbers})

    @property
    def thresholds(self) -> pl.DataFrame:
        """For two classes, a row for each threshold: its counts, rates and net benefit."""
        return pl.DataFrame(self.get("thresholds", []), infer_schema_length=None)


class FairnessAudit(_Document):
    """The content of an audit's `results.json`."""

    def __repr__(self) -> str:
        return f"<FairnessAudit of {len(self['sites'])} sites>\n{self.fairness}"

    def _repr_html_(self) -> str:
        return fragment(f"An audit of {len(self['sites']):,} sites", {"Gaps": self.fairness})

    @property
    def fairness(self) -> pl.DataFrame:
        """A row for each sensitive column and criterion, overall and then for each site."""
        return _gap_table(self["fairness"])


class Description(_Document):
    """The content of a baseline table's `results.json`."""

    def __repr__(self) -> str:
        return f"<Description of {len(self['sites'])} sites>\n{self.table}"

    @property
    def table(self) -> pl.DataFrame:
        """As in baseline.csv, with dates as days since 1970. The lines without a site are overall."""
        types = dict.fromkeys(TEXTS, pl.String)
        kinds = {**types, **dict.fromkeys(COUNTS, pl.Int64)}
        schema = {name: kinds.get(name, pl.Float64) for name in description.FIELDS}
        return pl.DataFrame(self["table"], schema=schema)


class Payouts(_Document):
    """The `payouts` and `payment` keys of a payment."""

    def __repr__(self) -> str:
        return f"<Payouts of {self['payment']['paid']}>\n{self.payouts}"

    def _repr_html_(self) -> str:
        return fragment(f"{self['payment']['paid']} paid", {"Payouts": self.payouts})

    @property
    def payouts(self) -> pl.DataFrame:
        """A row for each site, as in payouts.csv."""
        return _payout_table(self["payment"])


class Account(_Document):
    """The content of `account.json`: the books over several runs."""

    def __repr__(self) -> str:
        return f"<Account of {len(self['periods'])} periods>\n{self.balances}"

    def _repr_html_(self) -> str:
        tables = {"Balances": self.balances, "Entries": self.entries}
        return fragment(f"{self['owed']} still owed", tables, self["notes"])

    @property
    def balances(self) -> pl.DataFrame:
        """A row for each site, as in balances.csv."""
        return _books_table(books.balance_rows(self), books.BALANCE_FIELDS)

    @property
    def entries(self) -> pl.DataFrame:
        """A row for each site and period, as in account.csv."""
        return _books_table(self["entries"], books.ENTRY_FIELDS)


def _books_table(rows: list[dict[str, Any]], fields: tuple[str, ...]) -> pl.DataFrame:
    schema = {name: pl.Float64 if name.startswith("share") else pl.String for name in fields}
    amounts = pl.all().exclude("site", "period", "date", "status", "share", "share_change")
    return pl.DataFrame(rows, schema=schema).with_columns(amounts.cast(pl.Decimal(scale=2)))


class PayoutComparison(_Document):
    """The `pool` and `currency`, each rule's `payouts`, why a rule is `missing`, and `notes`."""

    def __repr__(self) -> str:
        return f"<PayoutComparison of {self['pool']}>\n{self.table}"

    def _repr_html_(self) -> str:
        return fragment(f"A pool of {self['pool']}", {"Payouts by rule": self.table}, self["notes"])

    @property
    def table(self) -> pl.DataFrame:
        """A row for each site, and a column for each rule. A missing rule's is null."""
        columns = {
            rule: pl.Series([found and found[site] for site in self["sites"]], dtype=pl.String)
            for rule, found in self["payouts"].items()
        }
        table = pl.DataFrame({"site": self["sites"], **columns})
        return table.cast(dict.fromkeys(columns, pl.Decimal(scale=2)))


class Comparison(_Document):
    """The content of `comparison.json`."""

    def __repr__(self) -> str:
        return f"<Comparison that recommends {self['recommended']!r}>\n{self.table}"

    def _repr_html_(self) -> str:
        return fragment(
            f"Recommended: {self['recommended']}", {"Candidates": self.table}, self["warnings"]
        )

    @property
    def table(self) -> pl.DataFrame:
        """A row for each candidate, and for training alone and pooled, on the reporting rows."""
        rows = {name: stages["report"] for name, stages in self["candidates"].items()}
        rows |= {f"({name})": found for name, found in self["references"].items()}
        fields = ("mean", "worst", "spread", "mean_deviation", "worst_deviation")
        return pl.DataFrame(
            [
                (name, *(found[field] for field in fields), len(found.get("worse_than_alone", ())))
                for name, found in rows.items()
            ],
            schema={
                "candidate": pl.String,
                **dict.fromkeys(fields, pl.Float64),
                "worse_than_alone": pl.Int64,
            },
            orient="row",
        )


def _gap_table(columns: Mapping[str, Any]) -> pl.DataFrame:
    rows = [
        (column, site, name, found[name], *(ends or (None, None)))
        for column, overall in columns.items()
        for site, found in {None: overall, **overall["sites"]}.items()
        for name, ends in found["intervals"].items()
    ]
    names = dict.fromkeys(("column", "site", "criterion"), pl.String)
    numbers = dict.fromkeys(("value", "low", "high"), pl.Float64)
    return pl.DataFrame(rows, schema={**names, **numbers}, orient="row")


def _payout_table(payment: Mapping[str, Any]) -> pl.DataFrame:
    sites, added = payment.get("sites", {}), added_columns(payment)
    fields = ("amount", "low", "high", "contribution", "share", "cost", "status")
    rows = [(site, *(found[name] for name in fields)) for site, found in sites.items()]
    schema = dict.fromkeys(("site", "payout", *fields[1:]), pl.String)
    numbers = dict.fromkeys(("contribution", "share"), pl.Float64)
    table = pl.DataFrame(rows, schema={**schema, **numbers}, orient="row")
    table = table.with_columns(pl.Series(name, cells) for name, cells in added.items())
    amounts = ("payout", "low", "high", "cost", *(added.keys() - {"currency"}))
    return table.cast(dict.fromkeys(amounts, pl.Decimal(scale=2)))
