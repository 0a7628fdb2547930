"""The only code that trains or scores on rows. It answers the requests in `protocol`."""
