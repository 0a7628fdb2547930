"""The fit that is delivered and published: on every row, with imputation, subgroups and joint tests."""
