"""The rows that two periods of an account both paid for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product

from fedmerit.core.errors import listed, quoted
from fedmerit.data.harmonising import name_key
from fedmerit.payouts.analysis import earlier_of
from fedmerit.payouts.since import Holdings, holdings
from fedmerit.runs.ledger.sealed import SealedRun

# Of the smaller file: a difference of estimates below this is noise.
_NEGLIGIBLE = 0.02


@dataclass(frozen=True)
class _Paid:
    """The rows that a run `held`, less those of any run that it paid `since`."""

    run: SealedRun
    held: Holdings
    since: Holdings | None

    def parts(self, site: str) -> list[Holdings]:
        return [own for own in (self.held, self.since) if own and site in own.sites]


def overlaps(runs: Mapping[str, SealedRun], same: Sequence[Sequence[str]]) -> Iterator[str]:
    """`runs` are in the order of their dates, and those in each of `same` had the same files."""
    paid = {
        n: _Paid(run, holdings(run.records), earlier_of(run.records)) for n, run in runs.items()
    }
    names = {run.digests[0]: name for name, run in runs.items()}

    def follows(name: str | None, other: str) -> bool:
        since = name and paid[name].since
        return name == other or bool(since and follows(names.get(since.digest), other))

    found, unchecked = dict[tuple[str, str], dict[str, float]](), dict[str, None]()
    for pair in combinations(runs, 2):
        one, other = (paid[name] for name in pair)
        is_known = follows(*pair) or follows(*pair[::-1]) or any({*pair} <= {*s} for s in same)
        if is_known or name_key(one.held.label) != name_key(other.held.label):
            continue
        sites = sorted(one.held.sites.keys() & other.held.sites.keys())
        twice = {site: _paid_twice(one, other, site) for site in sites}
        unchecked |= {site: None for site, rows in twice.items() if rows is None}
        if shared := {site: rows for site, rows in twice.items() if rows}:
            found[pair] = shared
    for (first, second), shared in found.items():
        yield (
            f"{quoted(first)} and {quoted(second)} overlap: about {sum(shared.values()):,.0f} rows of "
            f"{listed(shared)} are paid for in both."
        )
    if found:
        yield "To pay for each row once, pay each period again, with the one just before it as --since."
    if unchecked:
        yield f"Some periods could not be checked for rows that they share, at {listed(unchecked)}."


def _paid_twice(one: _Paid, other: _Paid, site: str) -> float | None:
    """By inclusion and exclusion. It is exact where any two files are nested or apart."""
    both = {}
    for (i, first), (j, second) in product(*(enumerate(own.parts(site)) for own in (one, other))):
        both[i, j] = first.rows_in_both(second, site, expects_all=False)
    if None in both.values():
        files = {own.run.manifest.inputs[site].sha256 for own in (one, other)}
        is_same = len(both) == len(files) == 1 and all(files)
        return one.held.sites[site].counted if is_same else None
    shared = both[0, 0] or 0
    twice = sum((-1) ** (i + j) * min(shared, rows or 0) for (i, j), rows in both.items())
    return twice if twice > _NEGLIGIBLE * shared else 0
