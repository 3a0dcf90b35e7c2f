"""The energy, latency and area of one call of a network."""
