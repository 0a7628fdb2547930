"""Games among the sites, and estimators of their values."""
