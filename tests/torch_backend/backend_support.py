"""What the backend's tests share. It imports no libddp: torch must find the backend by itself."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

ROOT = Path(__file__).parents[2]
OFFLINE = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def start(backend="ddp", **options):
    dist.init_process_group(backend, **options)
    return dist.get_rank(), dist.get_world_size()


def communicator(group=None):
    import libddp.torch

    return libddp.torch.communicator(group)


def store():
    """For ranks to wait for each other without the backend."""
    return dist.group.WORLD.get_group_store()


def assert_close(actual, expected):
    """For float64, in which any error beyond rounding stands out."""
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)


def mlp(seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 4)
    return nn.Sequential(*layers).double()


def batch(step):
    return torch.randn(12, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(step))


def share(data):
    return data.chunk(dist.get_world_size())[dist.get_rank()]


def train(model, select=lambda data: data, optimizer=None, steps=range(4)):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in steps:
        optimizer.zero_grad()
        model(select(batch(step))).square().mean().backward()
        optimizer.step()
    return model


def run_python(*arguments, folders=()):
    """A real interpreter, which also ends as one. Returns its output and its errors."""
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **OFFLINE, "OMP_NUM_THREADS": "1", "PYTHONPATH": ":".join(folders)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, output + errors
    return output, errors
