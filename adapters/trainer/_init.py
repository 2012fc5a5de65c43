"""Joins the job, and picks this rank's device."""

import os
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import libddp
from libddp import Communicator

from ._config import Config
from ._failure import print_tracebacks_once
from ._randomness import seed_everything

if TYPE_CHECKING:
    import torch

_default_config: Config | None = None


@dataclass(frozen=True)
class Job:
    """This rank's place in the job."""

    comm: Communicator
    config: Config

    @property
    def rank(self) -> int:
        return self.comm.rank

    @property
    def size(self) -> int:
        return self.comm.size

    @property
    def local_rank(self) -> int:
        return local_rank(self.comm)

    @property
    def device(self) -> "torch.device":
        return choose_device(self.comm, self.config.device)


def init(config: Config | None = None, **settings: Any) -> Job:
    """Joins the launcher's ranks, picks the device, and seeds Python, NumPy and torch.

    All ranks call it. The config, with `settings` in place of its keys, becomes the default for
    each Trainer and operator. All ranks get the same seed, so that they split data alike.
    """
    global _default_config
    config = resolve_config(Config() if config is None else config, settings)
    os.environ.update(config.launcher_variables())
    job = Job(libddp.world(), config)
    _default_config = config
    print_tracebacks_once()
    seed_everything(config.seed, None)
    if "torch" in sys.modules:
        _prepare_torch(job)
    return job


def resolve_config(config: Config | None, settings: dict[str, Any]) -> Config:
    if config is None:
        config = _default_config or Config()
    elif not isinstance(config, Config):
        raise libddp.ArgumentError(
            f"The config is a {type(config).__name__}. Pass a libddp.trainer.Config, such as "
            "Config.load(path) or Config(**keys)."
        )
    return config.replace(**settings) if settings else config


def local_rank(comm: Communicator) -> int:
    return sum(comm.host(rank) == comm.host() for rank in range(comm.rank))


def choose_device(comm: Communicator, name: str | None) -> "torch.device":
    """The ranks of a host take its GPUs in turn, and share them if there are too few."""
    import torch

    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = torch.device("meta")
    if device.type == "cpu":
        return device
    count = torch.cuda.device_count()
    if device.type != "cuda" or (device.index or 0) >= count:
        raise libddp.ArgumentError(
            f"The device is {name!r}, but torch sees {count} GPUs here. Choose 'cpu', 'cuda' or "
            "a GPU such as 'cuda:0', or leave it out."
        )
    if device.index is None:
        device = torch.device("cuda", local_rank(comm) % count)
    torch.cuda.set_device(device)
    return device


def _prepare_torch(job: Job) -> None:
    import torch

    choose_device(job.comm, job.config.device)
    comm = job.comm
    neighbours = sum(comm.host(rank) == comm.host() for rank in range(comm.size))
    if neighbours > 1 and "OMP_NUM_THREADS" not in os.environ:
        # mpirun and srun do not set it, and each rank would start a thread on every core.
        share = max(1, (os.cpu_count() or 1) // neighbours)
        torch.set_num_threads(min(torch.get_num_threads(), share))
