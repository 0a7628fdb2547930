"""The analyst's side: asking the sites, reading masked totals, and spending a privacy budget."""
