"""PyTorch's own torch.distributed.pipelining over the "ddp" backend, with two stages.

torchrun --nproc-per-node 2 examples/torch_pipelining.py
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

STEPS = 10


def make_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16))


def make_batch(step: int) -> Tensor:
    return torch.randn(24, 16, generator=torch.Generator().manual_seed(step))


def main() -> None:
    dist.init_process_group("ddp")
    if dist.get_world_size() != 2:
        raise SystemExit("The model has two stages. Start two ranks.")
    rank = dist.get_rank()

    half = make_model()[:2] if rank == 0 else make_model()[2:]
    stage = PipelineStage(half, rank, num_stages=2, device=torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.SGD(half.parameters(), lr=0.1)

    for step in range(STEPS):
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(make_batch(step))
        else:
            losses: list[Tensor] = []
            schedule.step(target=make_batch(step), losses=losses)
            print(f"step {step}: loss {torch.stack(losses).mean().item():.6f}")
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
