"""How a network is trained for its chip: what is chosen, and how a training loop follows it."""
