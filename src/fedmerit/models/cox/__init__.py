"""Cox regression, with survival curves and a check of proportional hazards."""
