"""From a file, data frame or dataset to a table whose every cell has a known meaning."""
