"""Checkpoints that all ranks save and load together, for PyTorch, JAX and NumPy."""

from ._checkpoints import Checkpoints
from ._errors import CheckpointError
from ._folder import Checkpoint
from ._local import dumps, load_weights, loads

__all__ = ["Checkpoint", "CheckpointError", "Checkpoints", "dumps", "load_weights", "loads"]
