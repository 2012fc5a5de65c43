"""The pattern of PyTorch's DDP tutorial, once for each backend. Prints the losses as JSON."""

import json
import os
import socket
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def train(backend, port, rank, size):
    os.environ["MASTER_ADDR"] = "localhost"
    os.environ["MASTER_PORT"] = str(port)
    dist.init_process_group(backend, rank=rank, world_size=size)
    torch.manual_seed(rank)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 5)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(10):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(torch.randn(20, 10)), torch.randn(20, 5))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    loaded = "libddp" in sys.modules
    read = sys.modules["libddp.torch"].communicator().counters().bytes_read if loaded else 0
    dist.destroy_process_group()
    return {"losses": losses, "bytes": read}


def worker(rank, size, ports):
    found = {backend: train(backend, port, rank, size) for backend, port in ports.items()}
    os.write(1, f"{json.dumps(found)}\n".encode())


if __name__ == "__main__":
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as other,
    ):
        ports = {"gloo": one.getsockname()[1], "ddp": other.getsockname()[1]}
    mp.spawn(worker, args=(2, ports), nprocs=2)
