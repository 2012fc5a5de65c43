"""The model and the statistics that the PyTorch measurements share."""

import ctypes
import statistics

import torch
import torch.distributed as dist

LAYERS, WIDTH, BATCH = 24, 1024, 16
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Or the way that others are compared with may fault in its gradients anew in each step."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
    libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)


def make_model() -> torch.nn.Module:
    """25.2 million parameters, the same on every rank and in every call."""
    torch.manual_seed(0)
    model = torch.nn.Sequential()
    for _ in range(LAYERS):
        layer = torch.nn.Linear(WIDTH, WIDTH)
        # The default scale lets gradients vanish into denormal numbers, which are slow.
        torch.nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
        model.extend([layer, torch.nn.ReLU()])
    return model


def make_batch(rank: int) -> torch.Tensor:
    return torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(rank))


def train_step(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor
) -> None:
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def make_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=1e-4)


def greatest_over_ranks(values: list[float]) -> list[float]:
    greatest = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(greatest, dist.ReduceOp.MAX)
    return greatest.tolist()


def median_of_slowest_rank(seconds: list[float]) -> float:
    return statistics.median(greatest_over_ranks(seconds))


def report(name: object, value: float) -> None:
    if dist.get_rank() == 0:
        print(name, value, flush=True)
