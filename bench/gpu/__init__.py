"""The benchmark for a machine with a GPU: `python -m bench.gpu`."""
