"""Models, as the rest of the package sees them: stacks of flat vectors."""
