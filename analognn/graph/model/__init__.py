"""Reading a torch model, and changing it for the length of one call."""
