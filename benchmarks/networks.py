"""Studies of the network, where the default would try several models."""

import fedmerit


def run_network(files=None, **options):
    """A run of the MLP, unless the options or a stored study call for another model."""
    is_stored = (files is None and options.get("resume")) or getattr(files, "suffix", "") == ".toml"
    is_other = is_stored or options.get("time") or options.get("vertical")
    # Many of these studies plant the very faults that stop a run.
    options = {"accept": "all"} | options
    return fedmerit.run(files, **options if is_other else {"model": "mlp"} | options)
