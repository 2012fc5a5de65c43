"""Measures libddp against its peers and its targets. `bench/run` starts it."""
