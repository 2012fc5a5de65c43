"""Peak memory in training steps, above that of the model without gradients. Argument: WAY."""

import ctypes
import sys
from pathlib import Path

import torch.distributed as dist

from bench.ranks import common
from bench.ranks.synchronisers import synchronise

STEPS = 4


def proportional_bytes() -> int:
    """Leaves out mapped files, whose share changes with whatever else runs on the machine."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(
        int(line.split()[1]) * 1024 for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem"))
    )


def release_freed_memory() -> None:
    ctypes.CDLL(None).malloc_trim(0)


def main(way: str) -> None:
    dist.init_process_group("gloo")
    batch, model = common.make_batch(dist.get_rank()), common.make_model()
    optimizer = common.make_optimizer(model)
    sizes = [parameter.nbytes for parameter in model.parameters()]

    # What torch sets up in a first step is not the gradients' cost.
    common.train_step(model, optimizer, batch)
    optimizer.zero_grad()
    release_freed_memory()
    baseline = proportional_bytes()

    samples: dict[str, list[int]] = {"peak": [], "in-use": []}
    kind = "peak"

    def sample(_: object) -> None:
        if kind == "in-use":
            release_freed_memory()
        samples[kind].append(proportional_bytes())

    # These run while autograd's own copy of a gradient is alive.
    for parameter in model.parameters():
        parameter.register_hook(sample)  # type: ignore[no-untyped-call]
    synchronised = synchronise(model, way)
    for step in range(STEPS + 1):
        kind = "peak" if step < STEPS else "in-use"
        common.train_step(synchronised, optimizer, batch)
        sample(None)

    for name, found in samples.items():
        common.report(name, common.greatest_over_ranks([max(found) - baseline])[0])
    common.report("gradients", sum(sizes))
    common.report("largest", max(sizes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
