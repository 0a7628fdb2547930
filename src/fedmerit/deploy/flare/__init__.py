"""NVIDIA FLARE as the transport. Its processes import from here against a deadline: keep that light."""
