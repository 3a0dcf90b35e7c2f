"""The last calls of a network, kept so that they can be replayed."""
