"""The keys from which sites make the masks of an ordinary study."""

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from fedmerit.holdings.site_data import SiteData
from fedmerit.protocol import Routed
from fedmerit.queries.base import NOBODY, Query, are_envelopes, registered


@registered
class ExchangeKeys(Query):
    """Seal your public key for these `sites`. As the lead, answer their `greetings` with the blind."""

    name = "keys"
    permission = "summarise"
    reply = Routed
    only_in = ("exact",)
    leaves = "Keys for masks, sealed for other sites."
    behind = "They do not depend on any row."
    session: str = Field(max_length=64)
    sites: tuple[str, ...] = ()
    greetings: dict[str, np.ndarray] = Field(default_factory=dict)

    def compute(self, site: SiteData) -> Routed:
        masks = site.ring_masks
        sealed = masks.greetings(self.session, self.sites) | masks.blinds(
            self.session, self.greetings
        )
        return Routed(mail={"keys": sealed}, clear={})

    def people(self, reply: Routed, site: SiteData) -> ArrayLike:
        return NOBODY

    def accepts(self, reply: Routed) -> bool:
        wanted = {*self.sites, *self.greetings}
        return reply.mail.get("keys", {}).keys() == wanted and are_envelopes(reply.mail)

    @property
    def hides_own_part(self) -> bool:
        return True
