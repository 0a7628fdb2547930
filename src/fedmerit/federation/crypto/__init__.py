"""Masks, secret sharing, envelopes and fixed-point numbers, on library primitives."""
