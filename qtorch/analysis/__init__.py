"""What is computed from the states of many runs: overlaps and the metric."""
