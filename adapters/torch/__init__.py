"""Data-parallel training for PyTorch: call `sync_gradients(model)`, and train as usual."""

from ._batch_norm import SyncBatchNorm
from ._replica import DroppedStepWarning, Step
from ._state import broadcast_state
from ._sync import GradientSync, sync_gradients
from .backend import arena_hook, communicator

__all__ = [
    "DroppedStepWarning",
    "GradientSync",
    "Step",
    "SyncBatchNorm",
    "arena_hook",
    "broadcast_state",
    "communicator",
    "sync_gradients",
]
