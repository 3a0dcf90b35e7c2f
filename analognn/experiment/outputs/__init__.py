"""What a run shows of itself: TensorBoard logs, its own analysis and its report."""
