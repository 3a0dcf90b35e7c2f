"""The Numba back end.

Numba compiles one flat loop for each formula, and one driver that feeds those loops in blocks whatever the shapes.
Their machine code is cached on disk and loaded through llvmlite, so a warm start never imports Numba.
"""
