"""From one run of a model to a tree of its module calls and operations."""
