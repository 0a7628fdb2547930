"""A real site's side: its policy, the plans that it approves, and its log."""
