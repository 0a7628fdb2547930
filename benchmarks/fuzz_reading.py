"""Damaged and random files must be read or refused, with no other error and no hang.

Usage: fuzz_reading.py [SECONDS [SEED]]
"""

import faulthandler
import random
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

from fedmerit import InputError
from fedmerit.data.agreeing import summarising
from fedmerit.data.reading.identities import split_by_site
from fedmerit.data.reading.table import read_table
from fedmerit.data.settings import Dialect
from fedmerit.federation.disclosure import Rule
from fedmerit.federation.queries.summaries import Summarise
from fedmerit.federation.site.site_data import SiteData

SAMPLES = [path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("tests/cases/*/*"))]
CELLS = (
    '|1|0|-1|999|042|42|1.234|1,234|"2,5"|1.234,5|(3)|5-|1e400|1e-400|$5|5 kg|>89|90+|<|1:02:03|'
    "NA|unknown|.a|Total|Sum|yes|N|V45|"
    "2020-01-01|31/12/99|02/01/2020 24:00|9999-12-31|0000-00-00|3 sept 2020|é|٣|²|\0|1\0002|"
    '"|""|" "|sep=;|{"ImportId":1}|--|\ufeff|\x1a|\u2028|' + "9" * 400
).split("|")


def damaged(rng):
    content = bytearray(rng.choice(SAMPLES))
    for _ in range(rng.choice((1, 2, 5, 20))):
        at = rng.randrange(len(content) + 1)
        piece = rng.choice(
            [rng.randbytes(1), rng.choice(CELLS).encode(), *(bytes([c]) for c in b'",;\n\r ')]
        )
        content[at : at + rng.choice((0, len(piece), 30))] = piece
    return bytes(content)


def made_up(rng):
    columns = [rng.sample(CELLS, rng.choice((1, 2, 4, 12))) for _ in range(rng.randint(1, 5))]
    rows = [["code", "y", "a", "b", "c"][: len(columns)]] * rng.randint(0, 2)
    rows += [list(map(rng.choice, columns)) for _ in range(rng.choice((0, 1, 3, 15, 40)))]
    text = rng.choice(["\n", "\r\n", "\r"]).join(map(rng.choice(",;\t| ").join, rows))
    return text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]), "replace")


def attempts(path, rng):
    choices = {"decimal": "comma", "century": ("1900",), "missing": ("999",), "by_cell": True}
    choices |= {"columns": ("a", "y"), "keep_empty_rows": True, "separator": "space"}
    dialect = Dialect(**{name: value for name, value in choices.items() if rng.random() < 0.1})
    table = read_table(path, dialect, "site", ["y"], every_row=rng.random() < 0.2)
    site = SiteData("site", None, None, None, b"")
    site.hold(table, None)
    site.rule = Rule(2)
    for key, column in rng.sample(list(table.columns.items()), min(2, len(table.columns))):
        summarising.profile_column(column)
        yield lambda key=key: (split_by_site(table, key), summarising.labelled_rows(table, key))
        for kind in ("number", "date", "category"):
            request = Summarise(kinds={key: kind}, without_wild=True)
            yield lambda request=request: request.suppress(request.compute(site), site)


def main(seconds=600, seed=0):
    warnings.simplefilter("error", RuntimeWarning)
    end, outcomes, folder = time.monotonic() + seconds, Counter(), Path(tempfile.mkdtemp())
    while time.monotonic() < end:
        rng, path = random.Random(seed := seed + 1), folder / "file"
        path.write_bytes(rng.choice((damaged, made_up))(rng))
        faulthandler.dump_traceback_later(60, exit=True)
        try:
            for attempt in attempts(path, rng):
                with suppress(InputError):
                    attempt()
            outcomes["read"] += 1
        except InputError:
            outcomes["refused"] += 1
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                raise
            place = [
                frame
                for frame in traceback.extract_tb(error.__traceback__)
                if "fedmerit" in frame.filename
            ][-1]
            fault = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
            outcomes[fault] += 1
            if outcomes[fault] == 1:
                print(fault, str(error)[:150], path.rename(folder / f"seed-{seed}"), flush=True)
    print(dict(outcomes))
    return len(outcomes.keys() - {"read", "refused"})


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
