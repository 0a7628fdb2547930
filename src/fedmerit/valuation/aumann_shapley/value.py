"""The coordinator's steps: weigh the rows, score the label, follow the path and record the values."""

import math
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from fedmerit.analysis import Session
from fedmerit.core.errors import InputError
from fedmerit.data.design import DesignMatrix
from fedmerit.federation.coordinator.server import Federation
from fedmerit.federation.messages import COORDINATOR, Sums
from fedmerit.models.training.records import BasisSize, first_of
from fedmerit.valuation.aumann_shapley.basis import GROUPS, SKETCH_BUCKETS, BasisShape, PathPoint
from fedmerit.valuation.aumann_shapley.outlook import best_kinds, draw_probes
from fedmerit.valuation.aumann_shapley.overlaps import find_overlaps, row_weights
from fedmerit.valuation.aumann_shapley.own_fit import Fit, OwnFit
from fedmerit.valuation.aumann_shapley.path import Node, Path, own_values, weights_to_peak
from fedmerit.valuation.aumann_shapley.periods import sketch_cells, sketched_columns
from fedmerit.valuation.aumann_shapley.planning import TOO_FEW, choose_folds, choose_inputs
from fedmerit.valuation.aumann_shapley.queries import (
    HEAD,
    FoldGradients,
    LabelCounts,
    RowSketch,
    SketchHead,
)
from fedmerit.valuation.aumann_shapley.records import (
    FileRows,
    RowValues,
    ValuedInputs,
    ValuedSite,
)
from fedmerit.valuation.aumann_shapley.validation_file import Likeness

_LEVELS, _REFINEMENTS = ndtr(np.linspace(-2.3, 2.3, 15)), 5
# Nodes lie evenly in log(t + t0), this far apart. t0 is _START over the number of rows.
_SPACING, _START, _LAST_TIME = 0.9, 0.3, 30
_MOST_IN_MATRIX = 60


def normal_scores(federation: Federation) -> tuple[np.ndarray, np.ndarray]:
    """Cuts of the standardised label, and a score of unit variance for each bin between them.

    On the label's own scale, a few large values would decide.
    """
    # The outermost cuts hold all but a billionth of any distribution (Chebyshev).
    asked, found = np.sinh(np.linspace(-11, 11, 23)), dict[float, float]()
    for _ in range(_REFINEMENTS):
        counts = federation.total(LabelCounts(shape=asked.shape, cuts=asked))
        found |= dict(zip(asked.tolist(), counts.tolist(), strict=True))
        cuts, below = np.array(sorted(found.items())).T
        # A site that leaves between two requests would otherwise make the counts fall.
        below = np.maximum.accumulate(below) / max(1, below.max())
        asked = np.interp(_LEVELS, below, cuts)
    edges = np.concatenate([[0], below, [1]])
    scores, shares = ndtri(((edges[:-1] + edges[1:]) / 2).clip(0.005, 0.995)), np.diff(edges)
    scores -= shares @ scores
    return cuts, scores / max(1e-9, (shares @ scores**2) ** 0.5)


def value_rows_once(run: Session) -> None:
    """If the plan asks for it, and the ledger does not have it yet."""
    if (
        (size := run.plan.basis)
        and not run.federation.budget
        and not first_of(run.loop.records, RowValues)
    ):
        run.loop.status("Valuing the sites' rows.")
        run.loop.commit(run.loop.attempt(lambda: _value_rows(run, size)))


def _value_rows(run: Session, size: BasisSize) -> RowValues:
    federation, schema, target = run.federation, run.stored.table, run.stored.table.target
    sites = [site for site in federation.sites if site not in federation.lost]
    request = RowSketch(shape=(HEAD if federation.totals else HEAD + 1 + SKETCH_BUCKETS,))
    # Validation rows have no site. With intercepts by site, nobody could teach their subgroups' rates.
    is_shared = federation.has_validator and target.time is None

    def choose() -> tuple[int, tuple[int, ...], BasisShape]:
        unsafe = run.family.unsafe_columns(federation, run.model)
        if (chosen := choose_folds(federation, schema)) is None:
            raise InputError(f"aumann-shapley {TOO_FEW}. Start again with another --measure.")
        return *chosen, choose_inputs(federation, schema, size, chosen[0], is_shared, unsafe)

    # The cells come first, as sites then let go of their tables.
    cells, replies, (folds, rare_classes, basis) = federation.together(
        dict if federation.totals else partial(sketch_cells, federation, run.plan),
        partial(federation.ask, dict.fromkeys(sites, request), Sums),
        choose,
    )
    sketches = {site: reply.sums for site, reply in replies.items()}
    heads = {site: SketchHead(*sketches[site][:HEAD].tolist()) for site in sites}
    units, overlaps = {site: int(heads[site].units) for site in sites}, find_overlaps(sketches)
    weights = {s: own / heads[s].design_effect for s, own in row_weights(units, overlaps).items()}
    cuts, scores = (np.zeros(0), np.zeros(1)) if target.classes else normal_scores(federation)
    point = PathPoint(
        model=np.zeros((target.outputs, basis.width)),
        basis=basis,
        own_intercept=not is_shared,
        folds=folds,
        cuts=cuts,
        scores=scores,
        rare_classes=rare_classes,
    )
    path = Path(federation, weights, {site: units[site] * weights[site] for site in sites})
    start = _START / sum(path.rows.values())
    places = start * np.exp(np.arange(0, math.log(_LAST_TIME / start), _SPACING))
    path.follow(point, places - start)
    places = places[: len(path.nodes)]
    parts, end = weights_to_peak(np.array([node.total for node in path.nodes]) * places[:, None])
    steps = parts * places[:, None] * _SPACING
    is_small = federation.rule.is_few(list(units.values()))
    values, unexplained, corrected = own_values(path, steps, is_small)
    errors = (values[:, 1:] - values[:, :1]) * math.sqrt(GROUPS / (GROUPS - 1))
    # A number's normal scores have a variance of one, of which the model explains twice its gain.
    dispersion = 1 if target.classes else min(1, max(0.01, 1 - 2 * values[:, 0].sum()))
    node, key = path.nodes[round(end)], sum(int(own.fingerprint) for own in heads.values())
    probes = draw_probes(node, dispersion, key)
    has_judges = (
        not (federation.totals or federation.has_validator) and len(sites) <= _MOST_IN_MATRIX
    )
    (figures, file), kinds, by_judge = federation.together(
        partial(_own_fits, path, node, probes, DesignMatrix(schema)),
        partial(best_kinds, path, node, probes, schema),
        partial(_by_judge, path, steps[:, 0], values[:, 0]) if has_judges else dict,
    )
    return RowValues(
        number=0,
        lost=tuple(sorted(federation.lost)),
        sites={
            site: ValuedSite(
                units=units[site],
                copies=int(heads[site].copies),
                near_copies=int(heads[site].near),
                design_effect=heads[site].design_effect,
                weight=round(weights[site], 9),
                value=_rounded(values[i, 0]),
                errors=tuple(_rounded(error, 5) for error in errors[i]),
                cells=cells.get(site, ()),
                **figures.get(site, {}),
                by_judge={judge: _rounded(own[i]) for judge, own in by_judge.items()},
            )
            for i, site in enumerate(sites)
        },
        overlaps=tuple(overlaps),
        folds=point.folds,
        penalty=_rounded(1 / (start * math.exp(end * _SPACING)), 3),
        unexplained=round(unexplained, 6),
        corrected=tuple(corrected),
        file=file,
        kinds=kinds,
        sketched=sketched_columns(schema),
        inputs=ValuedInputs(
            linear=basis.linear,
            features=basis.features - len(basis.idle),
            merged=DesignMatrix(schema).left_out(basis.withheld),
            rare_classes=tuple(target.classes[place].name for place in rare_classes),
        ),
    )


def _own_fits(
    path: Path, node: Node, probes: np.ndarray, design: DesignMatrix
) -> tuple[dict[str, dict[str, Any]], FileRows | None]:
    """Each site's fields of `ValuedSite`, and how any validation file compares."""
    federation, last = path.federation, path.nodes[-1]
    likeness = Likeness.of(path) if federation.has_validator else None
    query = OwnFit(
        point=node.point,
        models=node.point.model + node.shifts[..., 0],
        last=last.point.model,
        shifts=last.shifts if likeness else np.zeros(0),
        directions=last.directions if likeness else np.zeros(0),
        start=path.nodes[0].gradients,
        counted=sum(path.rows.values()),
        penalty=1 / node.time,
        probes=probes,
        likeness=likeness.weights if likeness else np.zeros(0),
    )

    def read(sums: np.ndarray) -> Fit:
        return Fit(*(_rounded(figure, 5) for figure in sums))

    fits = {site: read(own) for site, own in path.openly(path.to_sites(query)).items()}
    file, needs = None, dict[str, float]()
    if likeness:
        own = read(federation.sums({COORDINATOR: query})[COORDINATOR])
        file, needs = likeness.compared(path, fits, own, design)
    pairs = ("slope", "bend", "agreement", "scatter")
    return {
        site: {name: fit[2 * i : 2 * i + 2] for i, name in enumerate(pairs) if fit[2 * i + 1] > 0}
        | {
            "strength": fit.strength,
            "leverage": fit.leverage or None,
            "need": round(needs.get(site, 1), 3),
        }
        for site, fit in fits.items()
    }, file


def _by_judge(path: Path, steps: np.ndarray, values: np.ndarray) -> dict[str, np.ndarray]:
    """Every site's value as each judge's rows see it. Weighted by those rows, they add up to `values`."""
    nodes, steps = list(compress(path.nodes, steps)), steps[steps != 0]
    shifts = np.array([node.shifts[..., 0] for node in nodes])
    if not shifts.size:
        return {}
    query = FoldGradients(
        shape=(len(nodes), 2, *shifts.shape[1:]),
        point=nodes[0].point,
        models=np.array([node.point.model for node in nodes]),
        shifts=shifts,
    )
    own = np.array(list(path.federation.sums(path.to_sites(query)).values()))
    rows, inside = np.array(list(path.rows.values())), np.moveaxis(own[:, :, 1], 0, -1)
    judged = [node.inverse @ inside[n] * steps[n] for n, node in enumerate(nodes)]
    matrix = own[:, :, 0].reshape(len(own), -1) @ np.reshape(judged, (-1, len(own))) / rows
    if not (judges := np.count_nonzero(own.reshape(len(own), -1), axis=1) > 0).any():
        return {}
    matrix += (values - matrix[:, judges] @ rows[judges] / rows[judges].sum())[:, None]
    return {site: matrix[:, place] for place, site in enumerate(path.rows) if judges[place]}


def _rounded(number: float, digits: int = 9) -> float:
    """Without the last bits, which depend on how a machine's libraries order their sums."""
    return float(f"{number:.{digits}g}") + 0.0
