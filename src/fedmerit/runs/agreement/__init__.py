"""The exchanges before training, in which the sites' summaries become one schema."""
