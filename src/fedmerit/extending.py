"""What another package needs in order to add a family, an analysis, a measure or a payout rule.

It names its object in an entry point of `fedmerit.families`, `fedmerit.analyses`,
`fedmerit.measures` or `fedmerit.payout_rules`.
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
