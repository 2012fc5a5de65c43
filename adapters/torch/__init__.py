"""Data-parallel training for PyTorch: call `sync_gradients(model)`, and train as usual."""

from libddp._extras import needing_extra

with needing_extra("torch"):
    from ._batch_norm import SyncBatchNorm
    from ._clip import clip_grad_norm_, clip_grad_value_
    from ._grad_scaler import GradScaler
    from ._pipeline import Pipeline, count_flops, split_sequential
    from ._replica import DroppedStepWarning, Step
    from ._state import broadcast_state
    from ._sync import GradientSync, sync_gradients
    from ._tensors import copy_tensors
    from .backend import arena_hook, communicator

__all__ = [
    "DroppedStepWarning",
    "GradScaler",
    "GradientSync",
    "Pipeline",
    "Step",
    "SyncBatchNorm",
    "arena_hook",
    "broadcast_state",
    "clip_grad_norm_",
    "clip_grad_value_",
    "communicator",
    "copy_tensors",
    "count_flops",
    "split_sequential",
    "sync_gradients",
]
