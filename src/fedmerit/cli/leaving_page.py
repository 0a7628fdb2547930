"""Rewrites the list of queries: `python -m fedmerit.cli.leaving_page docs/what-leaves.md`."""

import sys
from itertools import groupby
from pathlib import Path

from fedmerit.queries import PERMISSIONS, QUERIES

_STUDIES = {
    "epsilon": "with `--epsilon`",
    "exact": "no `--epsilon`",
    "open": "no `--secure-aggregation`",
    "horizontal": "horizontal",
    "regression": "`glm` or `cox`",
    "cox": "`cox`",
    "sgd": "networks",
    "person": "with `--person`",
    "table": "`describe`",
}
_HEADING = "## The queries\n"
_LEAD = "A real site's [policy](deployment.md#a-sites-policy) allows them by the permissions in the headings."


def with_queries(page: str) -> str:
    """The page, with all that follows its heading written from the queries' own declarations."""
    lines = [page.partition(_HEADING)[0] + _HEADING, _LEAD, ""]
    ordered = sorted(QUERIES.values(), key=lambda query: PERMISSIONS.index(query.permission))
    for permission, queries in groupby(ordered, lambda query: query.permission):
        lines += [f"### `{permission}`", "", "| Query | Only | What leaves |", "|---|---|---|"]
        for query in queries:
            studies = ", ".join(_STUDIES[trait] for trait in query.only_in)
            lines.append(f"| `{query.name}` | {studies} | {query.sentence()} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_queries(path.read_text("utf-8")), "utf-8")
