"""Prints the seconds that libddp.torch adds to a model of many small parameters."""

import sys
import time

import torch

import libddp
import libddp.torch


def time_backward(model: torch.nn.ParameterList) -> float:
    model.zero_grad()
    loss = torch.cat(list(model)).sum() * (1 + 2 * libddp.world().rank)
    libddp.world().barrier()
    start = time.perf_counter()
    loss.backward()  # type: ignore[no-untyped-call]
    return time.perf_counter() - start


def main(count: int) -> None:
    model = torch.nn.ParameterList(torch.zeros(64) for _ in range(count))
    alone = min(time_backward(model) for _ in range(2))
    start = time.perf_counter()
    libddp.torch.sync_gradients(model)
    set_up = time.perf_counter() - start + time_backward(model) - alone
    step = min(time_backward(model) for _ in range(2)) - alone
    if not all(parameter.grad[0] == 2 for parameter in model):
        sys.exit("A gradient is wrong.")
    if libddp.world().rank == 0:
        print("torch_set_up", set_up)
        print("torch_step", step)


if __name__ == "__main__":
    main(int(sys.argv[1]))
