"""What each site tells of its table, and how those summaries become one schema."""
