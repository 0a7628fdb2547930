"""A site as a party of a vertical study. What it sends to other parties is sealed."""
