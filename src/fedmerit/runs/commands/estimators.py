"""`results.model`: a run's model with the methods of a fitted scikit-learn estimator."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import polars as pl

from fedmerit.core.errors import InputError, listed
from fedmerit.data.reading.frames import is_frame
from fedmerit.models.family import Factory
from fedmerit.models.stored import StoredSchema
from fedmerit.models.survival import PROBABILITY
from fedmerit.runs.commands.predict import (
    Predictor,
    one_table,
    predict_table,
    require_reading_options,
)
from fedmerit.runs.ledger.sealed import ModelFiles, open_model

_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")


@dataclass(frozen=True)
class ModelSource:
    """Where a run's model is: in a folder, which is read on first use, or in memory."""

    place: Path | ModelFiles
    factory: str | Factory | None = None

    def __call__(self) -> "Estimator":
        files = open_model(self.place) if isinstance(self.place, Path) else self.place
        kind = Survival if files.target.time else Classifier if files.target.classes else Regressor
        return kind(files, self.factory)

    def __reduce__(self) -> tuple[Any, ...]:
        # A lambda or a local function cannot be pickled, and must not keep the results from it.
        is_local = "<" in getattr(self.factory, "__qualname__", "")
        return ModelSource, (self.place, None if is_local else self.factory)


@dataclass(frozen=True, eq=False, repr=False)
class Estimator:
    """It takes raw columns by name, from a pandas or Polars frame or a path."""

    files: ModelFiles
    factory: str | Factory | None = None
    site: str | None = None
    horizon: float | None = None
    reading: Mapping[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        name, label = self.files.stored.model.name, self.files.target.name
        return f"<{type(self).__name__} {name} for {label!r}>"

    def using(
        self,
        *,
        site: str | None = None,
        horizon: float | None = None,
        model: str | Factory | None = None,
        **reading: Any,
    ) -> Self:
        """A copy with these keywords of `fedmerit.predict`. `columns` also names those of an array."""
        require_reading_options("The model", reading)
        if "columns" in reading and not isinstance(reading["columns"], str):
            reading["columns"] = list(reading["columns"])
        return replace(
            self,
            site=self.site if site is None else site,
            horizon=self.horizon if horizon is None else horizon,
            factory=model or self.factory,
            reading={**self.reading, **reading},
        )

    def fit(self, X: Any, y: Any = None) -> NoReturn:
        """scikit-learn asks for this method. Doing nothing would let cross-validation score known rows."""
        raise InputError(
            "This model is already fitted, across the sites. Train another with fedmerit.run, or wrap "
            "it in sklearn.frozen.FrozenEstimator."
        )

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Any:
        # Only scikit-learn calls this.
        from sklearn.utils import ClassifierTags, InputTags, RegressorTags, Tags, TargetTags

        classifies = isinstance(self, Classifier)
        return Tags(
            estimator_type="classifier" if classifies else "regressor",
            target_tags=TargetTags(required=True),
            classifier_tags=ClassifierTags() if classifies else None,
            regressor_tags=None if classifies else RegressorTags(),
            input_tags=InputTags(categorical=True, string=True, allow_nan=True),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.files, self.factory, self.site, self.horizon, self.reading)

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.files, self.factory, self.site, self.horizon)

    def _table(self, source: Any) -> pl.DataFrame:
        reading = dict(self.reading)
        if not isinstance(self.files.stored, StoredSchema):
            found, doubts = predict_table(self.files, source, reading, horizon=self.horizon)
        else:
            if isinstance(source, np.ndarray) and self.files.stored.table.example_shape is None:
                source = _named(source, reading.pop("columns", None))
            found, doubts = self._predictor.predict(one_table(source), reading)
        if lacking := found["score"].null_count():
            raise InputError(
                f"{lacking:,} rows have no prediction. {' '.join(doubts)} Remove them, or use "
                "fedmerit.predict, which leaves them empty."
            )
        for doubt in doubts:
            warnings.warn(doubt, stacklevel=3)
        return found


class Classifier(Estimator):
    _estimator_type = "classifier"

    @property
    def classes_(self) -> np.ndarray:
        """Sorted, as scikit-learn expects. Where `positive` joined several values, 0 and 1."""
        return np.sort(self._labels)

    def predict(self, X: Any) -> np.ndarray:
        """Each row's class, decided at the model's threshold."""
        names = pl.Enum([group.name for group in self.files.target.classes])
        return np.asarray(self._labels[self._table(X)["prediction"].cast(names).to_physical()])

    def predict_proba(self, X: Any) -> np.ndarray:
        """`[rows, classes]`, in the order of `classes_`."""
        found, target = self._table(X), self.files.target
        if target.task == "multiclass":
            chances = np.column_stack([found[PROBABILITY + own.name] for own in target.classes])
        else:
            chances = np.column_stack([1 - found["score"].to_numpy(), found["score"]])
        return chances[:, np.argsort(self._labels)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy."""
        predicted = self.predict(X)
        labels, classes = _labels_for(predicted, y), self.classes_.tolist()
        if strange := set(labels.tolist()) - set(classes):
            raise InputError(
                f"y has {listed(sorted(map(str, strange)), 4)}, and the model's classes are {classes}. "
                "Write the labels so, or use fedmerit.evaluate, which reads them as the run did."
            )
        return float(np.average(predicted == labels, weights=sample_weight))

    @cached_property
    def _labels(self) -> np.ndarray:
        """In the schema's order, and of the type that a data frame would give them."""
        classes = self.files.target.classes
        names = [group.name for group in classes]
        if any(len(group.keys) > 1 for group in classes):
            return np.arange(len(classes))
        if {name.lower() for name in names} == {"true", "false"}:
            return np.array([name.lower() == "true" for name in names])
        if all(map(_NUMBER.fullmatch, names)):
            return np.array([float(name) if "." in name else int(name) for name in names])
        return np.array(names, object)


class Survival(Classifier):
    """The second class is the event by the horizon."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> NoReturn:
        raise InputError(
            "An accuracy would count the censored as free of the event. Use fedmerit.evaluate, which "
            "gives the concordance."
        )


class Regressor(Estimator):
    _estimator_type = "regressor"

    def predict(self, X: Any) -> np.ndarray:
        """In the label's units."""
        return self._table(X)["prediction"].to_numpy(writable=True)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R squared."""
        predicted = self.predict(X)
        labels = _labels_for(predicted, y).astype(float)
        guess = np.average(labels, weights=sample_weight)
        left = np.average((labels - predicted) ** 2, weights=sample_weight)
        return float(1 - left / np.average((labels - guess) ** 2, weights=sample_weight))


def _labels_for(predicted: np.ndarray, labels: Any) -> np.ndarray:
    found = np.asarray(labels.to_numpy() if is_frame(labels) else labels).ravel()
    if len(found) != len(predicted):
        raise InputError(f"X has {len(predicted):,} rows, and y has {len(found):,} labels.")
    return found


def _named(array: np.ndarray, names: str | list[str] | None) -> pl.DataFrame:
    """An array's columns are never guessed: the model keeps no order of them."""
    names = names.split(",") if isinstance(names, str) else names
    if names is None or array.ndim != 2 or array.shape[1] != len(names):
        raise InputError(
            "The model takes columns by name, and an array has none. Give a data frame, or name every "
            "column of the array with model.using(columns=[...]). scikit-learn's permutation_importance "
            "turns a Polars frame into an array."
        )
    pairs = zip(names, array.T.tolist(), strict=True)
    return pl.DataFrame(pl.Series(name, cells, strict=False) for name, cells in pairs)
