"""What each command does, step by step."""

TOPICS = (
    "Data",
    "Reading",
    "Harmonising",
    "Model",
    "Network",
    "Training",
    "Running",
    "Real sites",
    "utility",
    "plant",
    "threshold",
)
NOT_COMPARED = ("algorithm", "set", "repeats", "second_phase")
