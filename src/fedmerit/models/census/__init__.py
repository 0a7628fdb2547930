"""Which of a model's inputs too few people stand behind, found without any small count."""
