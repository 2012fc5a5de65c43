"""Programs that run on each rank. Rank 0 prints the figures."""
