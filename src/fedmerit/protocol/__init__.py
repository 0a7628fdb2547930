"""The plain data that crosses the boundary between the coordinator and a site, and its form as bytes.

Only envelopes sealed for another party grow with a site's rows.
"""

from fedmerit.protocol.base import Failure, Mail, Metric, Noise, Request, Ring, Routed, Sums
from fedmerit.protocol.groups import Audited, CountKind
from fedmerit.protocol.learning import Gradients, Scores, Step, Trained
from fedmerit.protocol.peers import Mixed, Revealed, Shared
from fedmerit.protocol.secure_sums import SelfReported
from fedmerit.protocol.setup import Among, Prepared, Spreads, Trial
from fedmerit.protocol.vertical import Protocol, Roles

# The address of the --validation file's holder. No site can have an empty name.
COORDINATOR = ""
