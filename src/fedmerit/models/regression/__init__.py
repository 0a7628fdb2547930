"""Exact fits by Newton's method on summed gradients and Hessians."""
