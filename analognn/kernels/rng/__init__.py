"""Noise as a function of a key and an element's index."""
