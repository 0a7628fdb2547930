"""`fedmerit compare`: several ways to train one study, chosen on one split and reported on another."""

TOPICS = (
    "Data",
    "Reading",
    "Model",
    "Training",
    "Running",
    "Real sites",
    "utility",
    "plant",
    "threshold",
)
NOT_COMPARED = ("algorithm", "set", "repeats", "second_phase")
