"""Which columns of a design would show a few people, in sums of products over a set of rows.

Row j of X'X is the sum of the rows that have column j. So it shows whoever is alone in a level, or
dominates a number. A difference of rows shows whoever alone breaks a relation between columns, as
where two columns are missing together for everyone else.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fedmerit.core.special import solve_triangular
from fedmerit.data.design import DesignMatrix
from fedmerit.federation.disclosure import (
    Rule,
    Tails,
    dominating,
    largest,
    people_by,
    people_in,
    people_in_each,
)
from fedmerit.federation.model import Model
from fedmerit.models.likelihood import triangle_places

if TYPE_CHECKING:
    from fedmerit.data.sparse_inputs import SparseInputs

# A column is related to the earlier ones if they leave less than this share of its variance.
_RELATED = 0.25
_JITTER, _ROUNDING = 1e-9, 1e-6
# With fewer people a column, any one of them could be told from the rest by some mix of columns.
PEOPLE_A_COLUMN = 3
UNRELATED = -1


class DesignedModel(Model):
    """A model whose sums are over a design of its own, and not the schema's plain one."""

    design: DesignMatrix


@dataclass(frozen=True)
class Part:
    """Rows that are summed apart from the others, such as a fold. The first input is a constant.

    Attributes:
        classes: The people in each of the label's classes.
        measured: The columns that are numbers. The others mark people by not being zero.
    """

    inputs: "SparseInputs"
    owners: np.ndarray | None
    classes: np.ndarray
    measured: range
    rule: Rule
    _found: dict[bytes, np.ndarray] = field(default_factory=dict, init=False)
    _tails: dict[int, Tails] = field(default_factory=dict, init=False)

    @property
    def width(self) -> int:
        return self.inputs.indicators + self.inputs.numbers.shape[1]

    @cached_property
    def people(self) -> int:
        return people_in(np.ones(len(self.inputs.ones), bool), self.owners)

    @cached_property
    def holders(self) -> np.ndarray:
        """The people whom each column marks. A number marks everyone."""
        indicators, ones, numbers = self.inputs
        found, places = np.full(self.width, self.people), np.minimum(ones, indicators, dtype=int)
        found[:indicators] = people_by(places, indicators + 1, self.owners)[:-1]
        marks = np.array([j for j in range(indicators, self.width) if j not in self.measured], int)
        found[marks] = people_in_each(numbers[:, marks - indicators] != 0, self.owners)
        return found

    def tails(self, place: int) -> Tails:
        """Of the number at this place among the `measured`."""
        if place not in self._tails:
            values = self.inputs.numbers[:, self.measured[place] - self.inputs.indicators]
            self._tails[place] = Tails.of(np.ascontiguousarray(values), self.owners, self.rule)
        return self._tails[place]

    @cached_property
    def fewest(self) -> np.ndarray:
        """For each column, the smaller side that it parts the people into, or those who dominate it."""
        found = np.minimum(self.holders, self.people - self.holders)
        found[self.measured] = 0
        for place in np.flatnonzero(self._may_be_dominated()).tolist():
            found[self.measured[place]] = self.tails(place).dominating()
        return found

    def _may_be_dominated(self) -> np.ndarray:
        """Nobody is farther from the middle than the range, which seldom outweighs all the squares."""
        if not (len(self.measured) and len(self.inputs.ones)):
            return np.zeros(len(self.measured), bool)
        start, rows = self.measured.start - self.inputs.indicators, len(self.inputs.ones)
        numbers = self.inputs.numbers[:, start : start + len(self.measured)]
        squares, sums = np.einsum("ij,ij->j", numbers, numbers), np.ones(rows) @ numbers
        most_rows = 1 if self.owners is None else np.bincount(self.owners).max()
        allowed = (squares * (1 - _ROUNDING) - sums**2 / rows) / (self.rule.least * most_rows)
        # The range of all columns together is quicker to find, and usually does.
        if (are_safe := allowed > np.ptp(self.inputs.numbers) ** 2).all():
            return ~are_safe
        return ~(allowed > np.ptp(numbers, axis=0) ** 2)

    @property
    def most_columns(self) -> int:
        return self.people // PEOPLE_A_COLUMN

    def exceptions(self, kept: np.ndarray) -> np.ndarray:
        """For each column, the people who keep the earlier `kept` ones from determining it.

        It is `UNRELATED` where those are far from doing so, and the rule's least where they are many.
        """
        if (key := kept.tobytes()) not in self._found:
            self._found[key] = self._exceptions(kept)
        return self._found[key]

    def _exceptions(self, kept: np.ndarray) -> np.ndarray:
        gram, found = self._gram, np.full(self.width, UNRELATED)
        (used,) = np.nonzero(kept & (gram.diagonal() > 0))
        if not len(used):
            return found
        lengths = np.sqrt(gram.diagonal()[used])
        balanced = gram[np.ix_(used, used)] / lengths / lengths[:, None]
        factor = np.linalg.cholesky(balanced + _JITTER * np.eye(len(used)))
        (related,) = np.nonzero(factor.diagonal() ** 2 < _RELATED * (1 - balanced[0] ** 2))
        mixes = np.zeros((len(related), self.width))
        inverse = solve_triangular(factor, np.eye(len(used)), lower=True)[related]
        mixes[:, used] = inverse / lengths * (factor.diagonal() * lengths)[related, None]
        left = self.inputs.times(mixes)
        squares = np.square(left, out=left)
        if self.owners is not None:
            squares = np.zeros((self.owners.max() + 1, len(mixes)))
            np.add.at(squares, self.owners, left)
        peaks, totals, least = squares.max(axis=0), squares.sum(axis=0), self.rule.least
        found[used[related]] = least * (peaks > _ROUNDING)
        # Only there can a few outweigh the rest.
        for place in np.flatnonzero((peaks > _ROUNDING) & (least * peaks > totals)):
            far = squares[largest(squares[:, place], least), place]
            few = dominating(far, totals[place] - far.sum(), self.rule, 1)
            found[used[related[place]]] = few or least
        return found

    def differing(self, columns: np.ndarray) -> np.ndarray:
        """For each two of these marking columns, the people who have just one of them."""
        both = (
            self._gram[np.ix_(columns, columns)]
            if self.owners is None
            else self._shared(columns, self.owners)
        )
        return people_apart(both)

    def _shared(self, columns: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """The people who have both of two columns. A person's rows count as one between them."""
        from scipy import sparse

        indicators, ones, numbers = self.inputs
        rows, places = np.nonzero(ones < indicators)
        cells = rows, ones[rows, places]
        levels = sparse.csr_array((np.ones(len(rows)), cells), (len(ones), indicators))
        marks = sparse.hstack([levels, sparse.csr_array(numbers != 0)], format="csc")[:, columns]
        marks = sparse.diags_array(np.bincount(owners)[owners] ** -0.5) @ marks
        return np.asarray((marks.T @ marks).toarray())

    @cached_property
    def _gram(self) -> np.ndarray:
        rows, sums = len(self.inputs.ones), np.zeros((1, self.width * (self.width + 1) // 2))
        self.inputs.add_products(sums, np.ones(rows), np.zeros(rows, int), self.width)
        return sums[0].take(triangle_places(self.width))


def people_apart(both: np.ndarray) -> np.ndarray:
    """`[..., pairs]`, from the `[..., columns, columns]` people who have both of two."""
    one, other = np.triu_indices(both.shape[-1], 1)
    apart = both[..., other, other] + both[..., one, one] - 2 * both[..., one, other]
    return np.asarray(np.ceil(apart - _ROUNDING).clip(0))


def own_withheld(parts: list[Part], design: DesignMatrix) -> np.ndarray:
    """The columns that a site must leave out of sums that are seen to be its own."""
    withheld = np.zeros(design.width, bool)
    parts = [part for part in parts if part.people and not part.rule.is_off]
    for part in parts:
        withheld |= part.rule.is_few(part.fewest)
    withheld = with_commonest(withheld, design)
    for part in parts:
        (used,) = np.nonzero(~withheld & (part.holders > 0))
        withheld[used[max(2, part.most_columns) :]] = True
        while (few := part.rule.is_few(part.exceptions(~withheld))).any():
            withheld[few.argmax()] = True
    return withheld


def with_commonest(withheld: np.ndarray, design: DesignMatrix) -> np.ndarray:
    """The constant less the other levels would give a withheld one back, so it joins the commonest."""
    closed = withheld.copy()
    for block, commonest in design.commonest_levels:
        closed[commonest] |= withheld[block.columns].any()
    return closed
