"""Delivering the model without a site that harms it, and keeping the other model too."""
