"""What a model's outputs mean for each task, and how they are scored."""
