"""Everything that a site can be asked. Importing this package registers every query."""

from fedmerit.protocol import Request
from fedmerit.protocol.consent import Deliver, Propose

# In the order in which a study asks them.
# isort: off
from fedmerit.queries.base import QUERIES, Poll, Query, Statistic
from fedmerit.queries.reading import CountCells, CountRows, Describe, Prepare
from fedmerit.queries.keys import ExchangeKeys
from fedmerit.queries.summaries import NameClasses, NoisedSummary, Summarise
from fedmerit.queries.numbers import PooledMoments
from fedmerit.queries.baseline import CountBaseline, Quantiles
from fedmerit.queries.census import ColumnCensus
from fedmerit.queries.learning import Differentiate, Score, Train
from fedmerit.queries.regression import NewtonSums, NoisedNewtonSums
from fedmerit.queries.valuation import PathSums
from fedmerit.queries.trees import CountsBelow, Histograms
from fedmerit.queries.calibration import SiteValidation
from fedmerit.queries.fairness import Count
from fedmerit.queries.audit import Audit, Auditing
from fedmerit.queries.rewards import Multiply, Tabulate
from fedmerit.queries.secure_sums import Addend, SelfReport, Sum
from fedmerit.queries.vertical import Align, Join, PartyOperation, Predict
from fedmerit.queries.peers import Mix, Reveal, Share
# isort: on

PEER_QUERIES: tuple[type[Query], ...] = (Share, Mix, Reveal)
# A real site answers these only if its policy lists them.
OPT_IN = ("quantiles", "tabulate", "multiply", "count", "audit", "histogram", "predict")
PERMISSIONS = (
    *("describe", "summarise", "prepare", "train", "score", "differentiate", "sum", "appraise"),
    *("align", "join", "move", "share", "mix", "reveal", "count", "tabulate", "multiply"),
    *("histogram", "audit", "quantiles", "predict"),
)
# The last two read no row for the analyst, and so need no permission.
REQUESTS: tuple[type[Request], ...] = (*QUERIES.values(), Propose, Deliver)
