"""The queries that any study may ask. A family or an analysis declares its own in its folder."""
