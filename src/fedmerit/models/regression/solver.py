"""Newton steps for several coalitions at once, on gradients and Hessians that are summed over sites.

Sums over rows do not depend on where the rows lie, so each fit equals the fit on pooled rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedmerit.core.errors import RunError
from fedmerit.core.limits import chunks
from fedmerit.data.design import Block, DesignMatrix
from fedmerit.federation.coordinator.server import Federation
from fedmerit.models.likelihood import Likelihood
from fedmerit.models.regression.descent import DONE, RUNNING, Descent
from fedmerit.models.regression.estimate import Estimate, by_the_model, inverse_of
from fedmerit.models.regression.model import NO_FOLD, Regression
from fedmerit.models.regression.queries import NewtonSums
from fedmerit.models.training.records import State

# A fit on some of the rows often lacks a level, or separates one. This keeps it finite.
LEAST_PENALTY = 1e-4
# The share of a column's length, squared, that earlier columns may leave unexplained.
_ALIASED = 1e-10


@dataclass(frozen=True)
class Withheld:
    """The design's columns that a fit leaves out, as too few people would stand behind their sums.

    Attributes:
        folds: From the fits of all sites without a fold, which differ by that fold.
        own: From every other coalition's, which need each site's own sums. None if none are asked for.
        merged: From every fit, as in `AtFit`, where another fit less this one would give the sums of
            the held-out rows, or of the harmful sites.
    """

    folds: tuple[int, ...] = ()
    own: tuple[int, ...] | None = None
    merged: tuple[int, ...] = ()

    @property
    def from_folds(self) -> tuple[int, ...]:
        """Where the sites give whole sums of their own, the folds' fits lack nothing."""
        return () if self.own == () else self.folds

    @property
    def signature(self) -> np.ndarray:
        return np.array(
            [*self.folds, -1, *(self.own or ()), *(-column - 1 for column in self.merged)]
        )


@dataclass(frozen=True)
class NewtonSolver:
    """Each coalition has a fit for each of the model's. If `reports`, the very first is the run's model.

    The state holds "models" and, for each fit, the last point that lowered its loss. For the
    reported fit it also holds what inference needs.
    """

    federation: Federation
    model: Regression
    coalitions: Sequence[Sequence[str]]
    penalty: float
    references: Mapping[int, int]
    withheld: Withheld = Withheld()
    reports: bool = True

    def start(self) -> State:
        models = np.tile(self.model.initial(), (len(self.coalitions), 1))
        return {
            "models": models,
            "newton.accepted": models.reshape(-1, self.model.parameters).copy(),
            "newton.lost": np.array([len(self.federation.lost)]),
            "newton.withheld": self.withheld.signature,
            **self._afresh(),
        }

    def is_done(self, state: State) -> bool:
        return bool((state["newton.stage"] == DONE).all())

    def has_converged(self, state: State) -> bool:
        return bool(state["newton.stage"][0] == DONE)

    def step(self, state: State, only_reported: bool = False) -> tuple[State, set[str]]:
        """The next state, and the sites whose sums covered no row."""
        own = {name: array.copy() for name, array in state.items()}
        fits, idle = own["models"].reshape(-1, self.model.parameters), set[str]()
        lost = len(self.federation.lost)
        if lost != own["newton.lost"][0]:
            own |= self._afresh() | {"newton.lost": np.array([lost])}
        running = np.flatnonzero(own["newton.stage"] != DONE)[: 1 if only_reported else None]
        for part in chunks(len(running), 32 * self.model.parameters**2):
            found = self.likelihoods(fits, running[part], idle)
            if len(self.federation.lost) != lost:
                # A secure sum went on without a site, so this loss cannot be held against the last.
                own["newton.losses"][:] = np.inf
            for row, index in enumerate(running[part]):
                self._advance(own, fits, index, found, row)
        if len(self.federation.lost) != lost:
            own["newton.stage"] = self._afresh()["newton.stage"]
        return own, idle

    def estimate(self, state: State) -> Estimate:
        """The reported fit, with the variance that the model implies."""
        model, (rows, pearson) = self.model, state["newton.totals"]
        penalised = state["newton.hessian"] + np.diag(model.penalties(self.penalty))
        found = Estimate(
            fit=state["newton.accepted"][0],
            free=state["newton.free"],
            bases=state["newton.references"],
            null=state["newton.null"],
            hessian=state["newton.hessian"],
            gradient=state["newton.gradient"],
            covariance=inverse_of(penalised, np.tile(state["newton.free"], model.equations)),
            rows=round(rows),
            penalty=self.penalty,
            has_converged=self.has_converged(state),
        )
        return by_the_model(found, model, float(pearson))

    def _afresh(self) -> State:
        """As if no fit had been tried. Under cross-validation, only the run's model needs all rows."""
        stages = np.full((len(self.coalitions), self.model.fits), RUNNING)
        stages[int(self.reports) :, 0] = DONE if self.model.fits > 1 else RUNNING
        return {"newton.stage": stages.ravel(), "newton.losses": np.full(stages.size, np.inf)}

    def likelihoods(self, fits: np.ndarray, chosen: np.ndarray, idle: set[str]) -> Likelihood:
        """At the `chosen` among all the fits. A site whose sums covered no row joins the `idle`."""
        total = np.zeros((len(chosen), Likelihood.length(self.model.parameters)))
        # Where the sites give whole sums of their own anyway, masks on the total would hide nothing.
        is_masked = (chosen < self.model.fits) & self.reports & (self.withheld.own != ())
        groups = (is_masked & (chosen == 0), ()), (is_masked & (chosen > 0), self.withheld.folds)
        places_of = dict[str, list[int]]()
        for place in np.flatnonzero(~is_masked).tolist():
            for site in self.coalitions[chosen[place] // self.model.fits]:
                places_of.setdefault(site, []).append(place)

        def add_masked(places: np.ndarray, withheld: tuple[int, ...]) -> None:
            if places.any():
                query = self.query(fits, chosen[places], withheld)
                total[places] = self.federation.total(dict.fromkeys(self.coalitions[0], query))

        def add_own() -> None:
            sites, own = sorted(places_of.keys() - self.federation.lost), self.withheld.own or ()
            for part in chunks(len(sites), total.nbytes):
                asked = {s: self.query(fits, chosen[places_of[s]], own) for s in sites[part]}
                for site, sums in self.federation.sums(asked).items():
                    total[places_of[site]] += sums
                    if not sums.any():
                        idle.add(site)

        masked = groups if self.withheld.folds else [(is_masked, ())]
        self.federation.together(*(partial(add_masked, *own) for own in masked), add_own)
        return Likelihood.unpacked(total, self.model.parameters)

    def query(self, fits: np.ndarray, chosen: np.ndarray, withheld: tuple[int, ...]) -> NewtonSums:
        return NewtonSums(
            fits=fits[chosen],
            left_out=tuple((chosen % self.model.fits + NO_FOLD).tolist()),
            free_parameters=self.model.free_parameters,
            withheld=withheld,
            merged=self.withheld.merged,
            shape=(len(chosen), Likelihood.length(self.model.parameters)),
        )

    def _advance(
        self, state: State, fits: np.ndarray, index: int, found: Likelihood, row: int
    ) -> None:
        descent = Descent(
            fits, *(state[f"newton.{own}"] for own in ("accepted", "losses", "stage"))
        )
        reported = bool(self.reports and index == 0)
        penalties = self.model.penalties(self.penalty, 0 if reported else LEAST_PENALTY)
        sums = found.penalised(row, penalties, fits[index] - self.model.null)
        if descent.has_overshot(index, sums[0]):
            return
        free = np.ones(self.model.parameters, bool)
        free[0] = self.model.has_intercept
        if reported:
            if np.isinf(descent.losses[index]):
                self._identify(state, found.hessian[row])
            free = np.tile(state["newton.free"], self.model.equations)
            state["newton.hessian"], state["newton.gradient"] = found.hessian[row].copy(), sums[1]
            state["newton.totals"] = np.array([found.rows[row], found.pearson[row]])
        descent.advance(index, sums, free, closes=reported)

    def _identify(self, state: State, hessian: np.ndarray) -> None:
        state.setdefault("newton.null", hessian.copy())
        free, bases = identify(
            self.model, hessian, self.references, self.penalty, state.get("newton.references")
        )
        state["newton.references"] = bases
        state["newton.free"] = free if self.penalty else free & state.get("newton.free", True)


def identify(
    model: Regression,
    hessian: np.ndarray,
    references: Mapping[int, int],
    penalty: float,
    bases: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The columns that can be fitted, and those of the reference levels, from the Hessian without inputs."""
    gram = hessian[: model.design.width, : model.design.width]
    if not gram[0, 0] > 0:
        raise RunError("No site gave any row to fit on. Check the sites' files and any --plant.")
    bases = reference_columns(model.design, gram, references) if bases is None else bases
    free = gram.diagonal() > 0
    free[0] = model.has_intercept
    if not penalty:
        free[bases] = False
        free = independent_columns(gram, free)
    return free, bases


def level_blocks(design: DesignMatrix) -> list[Block]:
    """Those that have a reference level."""
    return [
        block for block in design.blocks if block.kind in ("site", "category") and block.is_fitted
    ]


def reference_columns(
    design: DesignMatrix, gram: np.ndarray, asked: Mapping[int, int]
) -> np.ndarray:
    """For each block of levels, the one asked for or else the first, among those that have rows."""
    orders = ([asked.get(b.start, b.start), *b.columns] for b in level_blocks(design))
    return np.array([next((c for c in own if gram[c, c] > 0), own[0]) for own in orders], int)


def independent_columns(gram: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """The candidates that earlier ones do not determine, by Cholesky's method on X'WX."""
    kept: list[int] = []
    factor = np.zeros_like(gram)
    for column in np.flatnonzero(candidates):
        earlier = factor[: len(kept), column:]
        left = gram[column, column:] - earlier[:, 0] @ earlier
        if left[0] > _ALIASED * gram[column, column]:
            factor[len(kept), column:] = left / np.sqrt(left[0])
            kept.append(int(column))
    return np.isin(np.arange(len(gram)), kept)
