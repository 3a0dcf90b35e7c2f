"""Fitting trained weights to a chip, from typical inputs and without training."""
