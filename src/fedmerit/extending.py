"""What another package needs in order to add a family, an analysis, a measure or a payout rule.

It names its object in an entry point of `fedmerit.families`, `fedmerit.analyses`,
`fedmerit.measures` or `fedmerit.payout_rules`.

The object is an instance, and `examples/plugin` has one of each. A run that used an added family, measure
or rule needs the package to be reported, verified, paid or applied. So does a real site, which must also
list an added family under `models` in its policy. Each method declares its `--set` values with `setting`,
and what it `needs` and `rules_out`. The help and the refusals follow from that.

- A `Family` has `build`, which gives a `Model` with one flat vector of parameters; `trainer`; `cost`; and
  the `queries`, `traits` and `permission` that it uses. Sites are valued if its `Trainer` hands each
  round's models to the context's `observer`. A subclass of `SgdFamily` already has FedAvg and its
  relatives. `spec`, `prepare`, `plan`, `finish`, `add_results`, `files`, `sections`, `show` and
  `portable` are optional.
- An `Analysis` takes part in every horizontal run. It has `plan`, the steps `before_training`,
  `after_training` and `after_baselines`, its `records`, `add_results` and the report's `sections`. A step
  may come again after a resume, so it first looks for its record in `run.loop.records`, and ends with
  `run.loop.commit`.
- A `Statistic` is a query whose reply adds up over sites. `registered` refuses one without `leaves` and
  `behind`, the sentences that a site approves. `permission` allows it in a policy, `suppress` and
  `people` keep it to `--min-count`, `parameters` is what a site's ratio limits, and `is_plausible` checks
  a reply. Without `sensitivity`, `noise_multiplier`, `is_private` and `event`, it is refused under
  `--epsilon`. `Federation.total` gives the masked total, and `Federation.sums` each site's own array. No
  site can tell whether a total is safe, so first ask a `Poll`.
- A `Measure` has either a `game`, a `rule` and a `reduction`, or `code` that takes a `RoundView` and
  returns each site's number. Its `needs` must cover what that function reads.
- A `PayoutRule`'s `code` takes the `Claims`, the pool in cents and its settings, and returns an `Award`
  of whole cents that does not overspend. `verify` runs it again, so it must always give the same amounts.
  It pays once, with no split, floor or cap.
"""

from fedmerit.analysis import Analysis as Analysis
from fedmerit.analysis import Session as Session
from fedmerit.core.options import Need as Need
from fedmerit.core.options import needing as needing
from fedmerit.core.registry import setting as setting
from fedmerit.federation.averaging import LocalModels as LocalModels
from fedmerit.federation.model import Model as Model
from fedmerit.federation.model import SgdModel as SgdModel
from fedmerit.federation.query import Statistic as Statistic
from fedmerit.federation.query import registered as registered
from fedmerit.models.family import Family as Family
from fedmerit.models.family import Setup as Setup
from fedmerit.models.sgd.family import SgdFamily as SgdFamily
from fedmerit.models.training.records import Record as Record
from fedmerit.models.training.records import Round as Round
from fedmerit.models.training.records import first_of as first_of
from fedmerit.models.training.scoring import ModelStack as ModelStack
from fedmerit.models.training.trainer import Trainer as Trainer
from fedmerit.models.training.trainer import TrainingContext as TrainingContext
from fedmerit.payouts.claims import Award as Award
from fedmerit.payouts.claims import Claims as Claims
from fedmerit.payouts.claims import share_out as share_out
from fedmerit.payouts.terms import PayoutRule as PayoutRule
from fedmerit.valuation.measures import Measure as Measure
from fedmerit.valuation.observed import RoundView as RoundView
