"""Sharing money by an agreed rule. It needs only figures, so a site can check its own payout."""
