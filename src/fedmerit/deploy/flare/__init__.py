"""Real sites on NVIDIA FLARE, with mutual TLS. FLARE only carries our messages."""
