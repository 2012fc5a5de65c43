"""The `torch.distributed` backend "ddp", a comm hook for DDP, and `torch.ops.libddp`."""

import torch.distributed as dist

from libddp import Communicator

from . import _ops  # noqa: F401 (defines the operators)
from ._group import NAME, channel_of, create
from ._hook import arena_hook

__all__ = ["arena_hook", "communicator", "register"]


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """The one that libddp uses for a process group, by default torch's default group.

    For a group of another backend the first call makes one, and so is collective.
    """
    return channel_of(group).comm


def register() -> None:
    """torch calls this through an entry point when a program first names the backend."""
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "cuda"])


register()
