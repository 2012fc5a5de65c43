"""The trainer's parts that need PyTorch."""
