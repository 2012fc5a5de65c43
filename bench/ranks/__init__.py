"""Programs that run on each rank. Rank 0 prints one "name value" line for each figure."""
