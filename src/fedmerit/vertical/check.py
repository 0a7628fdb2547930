"""`fedmerit check` of a vertical study."""

from fedmerit.vertical.setup import check_parties as check_parties
from fedmerit.vertical.setup import describe as describe
