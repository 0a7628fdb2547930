"""Masks, secret sharing, Paillier and envelopes, on library primitives."""
