"""The search for settings of each layer that give the most accuracy for their energy."""
