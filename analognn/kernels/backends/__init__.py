"""Compiling a loop for a CPU or a GPU, and launching it."""
