"""Further published ways to close a gap between groups. `fairness.settings` registers them."""
