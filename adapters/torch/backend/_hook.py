"""A comm hook that has DistributedDataParallel's buckets reduced where they lie."""

import torch
import torch.distributed as dist
from torch import Tensor

from . import _planners
from ._arena import Arena
from ._group import channel_of
from ._internals import CAN_SWAP_MEMORY, GradBucket, swap_memory
from ._work import PendingWork


def _move(tensor: Tensor, arena: Arena) -> None:
    storage = tensor.untyped_storage()
    if storage.nbytes() == 0 or arena.holds(storage):
        return
    shared = arena.empty(storage.nbytes(), torch.uint8).untyped_storage()
    shared.copy_(storage)
    swap_memory(storage, shared)
    # DDP rebuilds its buckets once, and never asks for the old sizes again.
    arena.trim()


def arena_hook(group: dist.ProcessGroup | None, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    """Averages gradients in libddp's shared memory: `model.register_comm_hook(group, arena_hook)`.

    The group may have any backend, and None means the default group. On a GPU it only averages.
    """
    channel, gradients = channel_of(group), bucket.buffer()
    if CAN_SWAP_MEMORY and gradients.is_cpu and not gradients.is_sparse:
        _move(gradients, channel.arena)
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.AVG
    work = channel.collective(_planners.allreduce, [gradients], options)
    assert isinstance(work, PendingWork)
    return work.future_of(gradients)
