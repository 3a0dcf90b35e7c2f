"""Read-only pictures of a program: the two networkx graphs, the schedule and the summary."""
