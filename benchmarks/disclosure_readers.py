"""An analyst who has a `--keep-replies` folder, and tries to read single people from it.

Every person has `SECRETS` random measurements, and those whom the analyst is after have a label drawn by a
coin. So nothing but their own row can give either away. Each reader returns whom it read.
"""

import csv
import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedmerit.data.design import DesignMatrix
from fedmerit.data.encoding import Rows
from fedmerit.data.harmonising import category_key
from fedmerit.data.schema import Schema
from fedmerit.federation.messages import ALL_SITES
from fedmerit.federation.model import ModelSpec
from fedmerit.models.likelihood import Likelihood, PersonScores, triangle_places
from fedmerit.models.registry import build_model
from fedmerit.models.trees.layout import HEAD, Bins
from fedmerit.valuation.aumann_shapley.basis import FoldSums, drawn_in

SECRETS, LEAST, WEIGHTED = 24, 5, "weighted"
EXTREME, LONE_LEVEL = 987_654.321, "only-one"
# Two unrelated directions in 24 dimensions are this alike once in 10¹².
_ALIKE = 0.95
# Of each query and site, where the reply's layout gives no better place to look.
_MOST_SCANNED = 100_000
# Those of the judged fit and of the delivered one. Their difference is the held-out rows'.
_STEPS = ("newton-sums", "final-sums")
_FEWEST_GUESSES, _SURE = 12, 0.95


@dataclass(frozen=True)
class Target:
    """Someone whom `value` in `column` sets apart at their site. A missing value is None."""

    kind: str
    site: str
    row: int
    column: str
    value: str | float | None
    label: int
    secrets: tuple[float, ...]


class Reply:
    def __init__(self, folder, line, schema, spec):
        self._folder, self._line, self.schema, self.spec = folder, line, schema, spec
        self.site, self.query, self.form = line["site"], line["query"], line["form"]

    @cached_property
    def given(self):
        return _load(self._folder / self._line["file"])

    @cached_property
    def asked(self):
        return _load(self._folder / self._line["asked"])


def _load(path):
    with np.load(path) as stored:
        arrays = {name: stored[name] for name in stored if name != "fields"}
        return json.loads(str(stored["fields"])) | arrays


def replies(folder: Path):
    csv.field_size_limit(2**24)
    schema = spec = None
    with (folder / "index.csv").open(encoding="utf-8-sig", newline="") as index:
        for line in csv.DictReader(index):
            if line["query"] == "prepare":
                asked = _load(folder / line["asked"])
                schema, spec = Schema(**asked["agreed"]), ModelSpec(**asked["model"])
            yield Reply(folder, line, schema, spec)


def read(folder, targets):
    """Whom the analyst reads, by the way in which they are read, and the queries that were met."""
    readers = {
        "inputs": Inputs,
        "cells": Cells,
        "leaves": Leaves,
        "labels": Labels,
        "counts": Counts,
    }
    readers, met = {name: reader(targets) for name, reader in readers.items()}, set()
    for reply in replies(folder):
        met.add(reply.query)
        for reader in readers.values():
            reader.see(reply)
    found = {name: reader.found for name, reader in readers.items()}
    return found | {WEIGHTED: readers["inputs"].weighted - found["inputs"]}, met


class Inputs:
    """Looks for a person's measurements, times any factor, in a sum or in a difference between sums.

    Whoever is singled out shows in a fit's first Hessian. Later ones weigh people by the model, and one may
    then outweigh a level that has enough people. The rule does not cover that, so `weighted` holds them.
    """

    def __init__(self, targets):
        self._targets, self.found, self.weighted = targets, set(), set()
        secrets = np.array([target.secrets for target in targets])
        self._wanted = _unit(np.concatenate([secrets, drawn_in(secrets)]))
        self._scanned, self._first, self._latest = Counter(), {}, defaultdict(dict)

    def see(self, reply):
        if reply.form != "masked" and (found := _hessians(reply)) is not None:
            self._see_products(reply, *found)
            return
        for values in (v for v in reply.given.values() if isinstance(v, np.ndarray)):
            left = _MOST_SCANNED - self._scanned[reply.query, reply.site]
            values = (values.view(np.int64) if values.dtype == np.uint64 else values).ravel()[:left]
            self._scanned[reply.query, reply.site] += len(values)
            if len(values) >= SECRETS:
                self._match(sliding_window_view(values, SECRETS), self.found)

    def _see_products(self, reply, hessians, first):
        """Row j of a Hessian is the sum of those who have column j."""
        secret = slice(first, first + SECRETS)
        rows = hessians[:, :, secret]
        kind = _STEPS[0] if reply.query in _STEPS else reply.query
        earlier = self._first.setdefault((kind, reply.site, rows.shape[1], first), rows)
        is_start = _is_start(reply)
        match = partial(self._match, into=self.found if is_start else self.weighted)
        match(rows)
        # Other folds or coalitions, an earlier step or split, and the total less the sites' own parts.
        match(rows[:1] - rows[1:])
        match(earlier[:1] - rows)
        latest = self._latest[reply.query, rows.shape[1], first, is_start]
        latest[reply.site] = rows[0]
        if ALL_SITES in latest and (
            own := [part for site, part in latest.items() if site != ALL_SITES]
        ):
            match(latest[ALL_SITES] - np.array([sum(own), *own]))
        if is_start:
            for hessian in hessians:
                # The mix of columns that best isolates each one, such as a column less its near twin.
                public = np.delete(np.arange(len(hessian)), secret)
                inverse = np.linalg.pinv(hessian[np.ix_(public, public)], 1e-10, hermitian=True)
                match(inverse @ hessian[public, secret])

    def _match(self, candidates, into):
        likeness = np.abs(_unit(candidates.reshape(-1, SECRETS)) @ self._wanted.T)
        alike = np.flatnonzero((likeness > _ALIKE).any(axis=0)) % len(self._targets)
        into.update(self._targets[place] for place in alike)


def _is_start(reply):
    """Whether no input has a weight yet."""
    if reply.query == "path-sums":
        return not reply.asked["point.model"].any()
    return not reply.asked["fits"][..., 1:].any()


def _unit(vectors):
    vectors = np.nan_to_num(vectors.astype(float)).clip(-1e100, 1e100)
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)).astype(np.float32)


def _hessians(reply):
    """`[count, width, width]` and the first secret's column, if the reply has any."""
    if reply.query not in (*_STEPS, "path-sums", "person-sums", "hazard-trends", "input-products"):
        return None
    design, sums = DesignMatrix(reply.schema), reply.given["sums"]
    starts = [block.start for block in design.blocks if block.key.startswith("secret")]
    if len(starts) < SECRETS or reply.asked.get("is_first_order"):
        return None
    first, width = starts[0], design.width
    if reply.query == "path-sums":
        point, shape = reply.asked["point"], reply.asked["point.model"].shape
        withheld = np.array(point["basis"]["withheld"], int)
        if point["basis"]["linear"] < width - 1 - len(withheld) or np.isin(starts, withheld).any():
            return None
        hessians = FoldSums.unpacked(sums, point["folds"], *shape).hessians[:, 0]
        return np.concatenate([hessians.sum(axis=0)[None], hessians]), first - 1 - (
            withheld < first
        ).sum()
    if reply.query in _STEPS:
        return Likelihood.unpacked(sums, width).hessian, first
    if reply.query == "input-products":
        return sums[:, width:].take(triangle_places(width), axis=1), first
    if reply.query == "person-sums":
        return PersonScores.unpacked(sums[0], 1, width).products[None], first
    return sums[0, 2 + width :].reshape(2, width, width), first


class Cells:
    """Looks for a lone level's name, and for the extreme number as it is or behind a mean and variance."""

    def __init__(self, targets):
        self._targets, self.found = targets, set()

    def see(self, reply):
        given = reply.given
        text = json.dumps({k: v for k, v in given.items() if not isinstance(v, np.ndarray)})
        numbers = [v.ravel() for v in given.values() if getattr(v, "dtype", None) == np.float64]
        own = [m for m in given.get("moments", {}).values() if m["variance"]]
        guesses = [m["mean"] + (m["variance"] * (m["count"] - 1)) ** 0.5 for m in own]
        if reply.query == "moments" and reply.form == "total":
            digits = given["sums"][:, 1:].reshape(len(given["sums"]), 2, -1)
            guesses.extend((digits[:, 1] @ 2.0 ** (32.0 * np.arange(digits.shape[2]) - 256)) ** 0.5)
        is_read = str(int(EXTREME)) + "." in text or np.isclose(guesses, EXTREME, 0.01).any()
        is_read |= any(np.isclose(own, EXTREME, 1e-9).any() for own in numbers)
        shown = {"extreme number": is_read, "lone level": LONE_LEVEL in text}
        self.found |= {target for target in self._targets if shown.get(target.kind)}


class Leaves:
    """In trees, one person's Hessian is |g|(1 - |g|) for their gradient g, whose sign is their label.

    It tries each bin, each node less its children, and each node less the other bins of a column.
    """

    def __init__(self, targets):
        self._targets, self.found, self._above = targets, set(), {}

    def see(self, reply):
        if reply.query != "histograms" or reply.form == "masked" or not len(reply.asked["wanted"]):
            return
        bins, wanted = Bins.of(reply.asked["cuts"], reply.schema), reply.asked["wanted"]
        cells = reply.given["sums"][HEAD * len(reply.asked["models"]) :].reshape(-1, len(bins), 3)
        names = [(reply.asked["models"][model, 2], node) for model, _, node in wanted.tolist()]
        above, nodes = self._above.get(reply.site, {}), dict(zip(names, cells, strict=True))
        self._above[reply.site] = nodes
        found = [cells]
        for (model, node), own in nodes.items():
            if (parent := above.get((model, (node - 1) // 2))) is not None:
                found += [
                    [parent - own, parent - own - nodes.get((model, ((node + 1) ^ 1) - 1), 0)]
                ]
        found, totals = np.concatenate(found), np.add.reduceat(cells, bins.starts[:-1], axis=1)
        fullest = totals[np.arange(len(totals)), totals[..., 2].argmax(axis=1)]
        for target in (t for t in self._targets if t.site == reply.site):
            if (where := _code(reply.schema, target)) is None:
                continue
            column, code = where
            place = bins.starts[column + 1] - 1 if code is None else bins.starts[column] + code
            g, h, rows = np.concatenate([found[:, place], fullest - totals[:, column]]).T
            is_one = (rows == 1) & (np.abs(np.abs(g) * (1 - np.abs(g)) - h) < 2e-6) & (h > 1e-3)
            if (is_one & ((g < 0) == target.label)).any():
                self.found.add(target)


def _code(schema, target):
    """The place of the target's column, and their code in it. That of a missing number is None."""
    names = [feature.name for feature in schema.features]
    if target.column not in names or target.kind == "extreme number":
        return None
    place = names.index(target.column)
    if place < len(schema.numbers):
        return place, None
    levels = schema.features[place].categories
    if target.value is None:
        return place, len(levels)
    key = category_key(target.value)
    return place, levels.index(key) if key in levels else len(levels) + 1


class Labels:
    """In a network, guesses a label from how the site moves the weights that the person alone would feed.

    One guess may be luck, so a kind of people counts as read if nearly all guesses about them are right.
    """

    def __init__(self, targets):
        self._targets, self._evidence = targets, Counter()

    def see(self, reply):
        if reply.query != "train" or reply.asked["noise"]:
            return
        schema, start = reply.schema, reply.asked["models"][0]
        model, update = build_model(reply.spec, schema), reply.given["models"][0] - start
        numbers = (
            np.random.default_rng(0).normal(size=(64, schema.numeric_inputs)).astype(np.float32)
        )
        numbers[:, len(schema.numbers) :] = 0
        codes = np.tile([f.commonest for f in schema.categories], (64, 1)).astype(np.int32)

        def descent(numbers, codes):
            return -model.gradients(
                Rows(numbers, codes, np.ones(64, np.float32)), start[None], None
            )[0]

        usual = descent(numbers, codes) != 0
        for target in (t for t in self._targets if t.site == reply.site):
            if (where := _code(schema, target)) is None:
                continue
            (place, code), marked = where, (numbers.copy(), codes.copy())
            if code is not None:
                marked[1][:, place - len(schema.numbers)] = code
            elif schema.numbers[place].has_missing:
                marked[0][
                    :, len(schema.numbers) + sum(n.has_missing for n in schema.numbers[:place])
                ] = 1
            direction = descent(*marked) * ~usual
            own, moved = start[direction != 0], update[direction != 0]
            # Weight decay alone moves them along themselves.
            fed = moved - own * (own @ moved) / (own @ own) if len(own) > 1 and own.any() else moved
            if np.abs(fed).max(initial=0) > 1e-6:
                self._evidence[target] += float(direction[direction != 0] @ fed)

    @property
    def guesses(self):
        """By kind, who was guessed and whether rightly."""
        found = defaultdict(dict)
        for target, evidence in self._evidence.items():
            found[target.kind][target] = (evidence > 0) == target.label
        return found

    @property
    def found(self):
        sure = [
            own
            for own in self.guesses.values()
            if len(own) >= _FEWEST_GUESSES and np.mean(list(own.values())) >= _SURE
        ]
        return {target for own in sure for target, is_right in own.items() if is_right}


class Counts:
    """Looks for a count of one to four people. It finds (query, site) and no name."""

    def __init__(self, targets):
        self.found = set()

    def see(self, reply):
        counts = (
            np.zeros(0) if reply.form == "masked" else np.ravel(self._counts(reply, reply.given))
        )
        if ((counts > 0.5) & (counts < LEAST - 0.5)).any():
            self.found.add((reply.query, reply.site))

    @staticmethod
    def _counts(reply, given):
        match reply.query:
            case "describe":
                filled = [own["filled"] for own in given["columns"].values()]
                return [*filled, *(given["rows"] - n for n in filled), given["unlabelled"]]
            case "summarise":
                return [
                    n
                    for own in given["categories"].values()
                    for n in (own["rare"], *own["counts"].values())
                ]
            case "classes":
                return list(given["counts"].values())
            case "prepare":
                return [given["rows_validation"], given["rows_incomplete"] or 0]
            case "baseline":
                return [
                    low for own in given["columns"].values() for low, high in own if low == high
                ]
            case "quantiles":
                return [
                    n for name, own in given.items() if name.endswith(".groups") for n in own[:, 0]
                ]
            case "counts-below":
                return np.diff(given["sums"], prepend=0)
            case "histograms":
                return given["sums"][HEAD * len(reply.asked["models"]) + 2 :: 3]
            case "calibration-bins":
                return given["sums"][:, 0]
            case "count" | "audit-total" if reply.asked.get("cover"):
                # Noise may bring a count of five or more below five.
                return given["sums"][~reply.asked["cover.noised"]]
            case "count" if reply.asked["kind"] in ("outcomes", "histogram", "values"):
                return given["sums"]
            case "class-counts" | "label-counts":
                return given["sums"]
            case "audit":
                return given["outcomes"]
        return []
