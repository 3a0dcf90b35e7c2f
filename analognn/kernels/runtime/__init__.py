"""Calling a chain of effects: which of them fuse, and their forward and backward launches."""
