"""Shards a model's parameters, gradients and optimizer state over the ranks, with FSDP2.

torchrun --nproc-per-node 2 examples/fsdp2.py
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

STEPS = 10


def make_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16))


def make_batch(step: int) -> Tensor:
    return torch.randn(24, 16, generator=torch.Generator().manual_seed(step))


def main() -> None:
    dist.init_process_group("ddp")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    model = make_model()
    for module in model[0], model[2], model:
        sharded = fully_shard(module, mesh=mesh)
        # Optional: communicate from libddp's shared memory, which saves a copy.
        sharded.set_allocate_memory_from_process_group_for_comm(True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    for step in range(STEPS):
        share = make_batch(step).chunk(mesh.size())[dist.get_rank()]
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(share), share)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        mean = loss.detach()
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {mean:.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
