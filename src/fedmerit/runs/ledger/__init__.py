"""The run folder: its manifest, records, checkpoint and seal."""
