"""Real sites: kits and members, plans and their approval, and the link over NVIDIA FLARE."""
