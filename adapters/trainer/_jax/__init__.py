"""The trainer's JAX half."""
