"""What the user asked for, as one settings object a topic."""
