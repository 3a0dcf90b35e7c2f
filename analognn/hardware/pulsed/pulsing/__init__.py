"""Sending a step's pulses: by a compiled loop on the CPU, and by a reference in plain torch anywhere.

Both are given a `Job`, take the same formulas and the same random numbers, and so leave the same bits.
"""
