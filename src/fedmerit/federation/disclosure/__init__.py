"""The smallest count: who stands behind a number, and how a site hides what too few do."""
