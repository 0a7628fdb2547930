"""What another package needs in order to add a family, an analysis, a measure or a payout rule.

It names its object in an entry point of `fedmerit.families`, `fedmerit.analyses`,
`fedmerit.measures` or `fedmerit.payout_rules`.
"""
