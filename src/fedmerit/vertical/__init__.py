"""Studies whose parties hold different columns about the same people."""
