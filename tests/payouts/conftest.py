from collections import Counter, defaultdict
from fractions import Fraction

import pytest

from fedmerit.payouts.claims import Claims, Period, exact
from fedmerit.payouts.settlement import settle
from fedmerit.runs.study.build import make_study


@pytest.fixture
def settled():
    """What `pay` gives for these rows, without the time that it takes to read them as a table."""

    def settle_rows(rows, columns, **options):
        by_period, totals, sizes = defaultdict(dict), defaultdict(Fraction), defaultdict(Fraction)
        for row in sorted(rows):
            own = dict(zip(columns.split(), row, strict=True))
            own |= {name: exact(float(own[name])) for name in own.keys() - {"period", "site"}}
            by_period[str(own["period"])][own["site"]] = own
            totals[own["site"]] += own["contribution"]
            sizes[own["site"]] += own.get("rows", 0)
        periods = tuple(
            Period(
                name,
                {site: own["contribution"] for site, own in sites.items()},
                {site: int(100 * own["cost"]) for site, own in sites.items()},
                dict.fromkeys(sites, Fraction(1)),
                {site: own["rows"] for site, own in sites.items() if "rows" in own},
            )
            for name, sites in by_period.items()
        )
        totals, listed = dict(sorted(totals.items())), Counter(row[1] for row in rows)
        claims = Claims(
            totals,
            totals,
            periods,
            rows={site: size for site, size in sizes.items() if size},
            presence={site: Fraction(count, len(periods)) for site, count in listed.items()},
        )
        return settle(claims, make_study({"reward": "proportional", **options}).money_terms.dated())

    return settle_rows
