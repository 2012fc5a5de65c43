"""Seconds per call of each torch.distributed operation, with the backends taking turns.

Arguments: the bytes in a block, which is what one rank gives one other. For two ranks.
"""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from bench.ranks import common

BURSTS = 3
# A name, the call on a group, and whether its result is right.
Case = tuple[str, Callable[[Any], Any], Callable[[], Any]]


def cases(rank: int, own: torch.Tensor, pair: torch.Tensor, out: torch.Tensor) -> Iterator[Case]:
    """Before each call `own` and `pair` are filled with rank + 1."""
    mine, outs, peer = list(pair.chunk(2)), list(out.chunk(2)), 1 - rank
    is_root, parts = rank == 0, list(own.tensor_split(min(16, len(own))))

    def own_is(value: int) -> Callable[[], Any]:
        return lambda: own.eq(value).all()

    def has_both() -> Any:
        return outs[0].eq(1).all() and outs[1].eq(2).all()

    def exchange(group: Any) -> None:
        calls = [
            dist.P2POp(dist.isend, own, peer, group),
            dist.P2POp(dist.irecv, outs[0], peer, group),
        ]
        for work in dist.batch_isend_irecv(calls):
            work.wait()

    def started(group: Any) -> Any:
        return dist.all_reduce(own, group=group, async_op=True)

    yield "all_reduce", lambda g: dist.all_reduce(own, group=g), own_is(3)
    yield "all_reduce:async", lambda g: started(g).wait(), own_is(3)
    yield "all_reduce:future", lambda g: started(g).get_future().wait(), own_is(3)
    yield "all_reduce_coalesced", lambda g: dist.all_reduce_coalesced(parts, group=g), own_is(3)
    yield "reduce", lambda g: dist.reduce(own, 0, group=g), lambda: rank or own_is(3)()
    yield "broadcast", lambda g: dist.broadcast(own, 0, g), own_is(1)
    yield "all_gather", lambda g: dist.all_gather(outs, own, g), has_both
    yield "all_gather_single", lambda g: dist.all_gather_single(out, own, g), has_both
    yield "reduce_scatter", lambda g: dist.reduce_scatter(own, mine, group=g), own_is(3)
    yield (
        "reduce_scatter_single",
        lambda g: dist.reduce_scatter_single(own, pair, group=g),
        own_is(3),
    )
    yield "gather", lambda g: dist.gather(own, outs * is_root, 0, g), lambda: rank or has_both()
    yield "scatter", lambda g: dist.scatter(own, mine * is_root, 0, g), own_is(1)
    yield "all_to_all", lambda g: dist.all_to_all(outs, mine, g), has_both
    yield "all_to_all_single", lambda g: dist.all_to_all_single(out, pair, group=g), has_both
    yield "send", lambda g: (dist.send if is_root else dist.recv)(own, peer, g), own_is(1)
    yield "batch_isend_irecv", exchange, lambda: outs[0].eq(peer + 1).all()


def measure(case: Case, size: int, groups: dict[str, Any], reset: Callable[[], None]) -> None:
    name, call, is_right = case
    calls = 30 if size <= 1 << 16 else 10 if size <= 1 << 20 else 2
    seconds: dict[str, list[float]] = {backend: [] for backend in groups}
    for _ in range(BURSTS):
        for backend, group in groups.items():
            for index in range(calls + 1):
                reset()
                dist.barrier()
                start = time.perf_counter()
                call(group)
                if index > 0:
                    seconds[backend].append(time.perf_counter() - start)
            if not is_right():
                sys.exit(f"{name} of {size} bytes gave a wrong result on {backend}.")
    for backend, found in seconds.items():
        common.report(f"{name}/{size}/{backend}", common.median_of_slowest_rank(found))


def measure_size(size: int, groups: dict[str, Any]) -> None:
    rank, count = dist.get_rank(), size // 4
    own, pair, out = torch.empty(count), torch.empty(2 * count), torch.empty(2 * count)
    sparse: list[torch.Tensor] = []
    # Half of a sparse tensor's rows are shared with the other rank.
    width = min(count, 64)
    rows = torch.arange(count // width).unsqueeze(0) * (rank + 1)

    def reset() -> None:
        own.fill_(rank + 1)
        pair.fill_(rank + 1)
        out.zero_()

    def reset_sparse() -> None:
        values = torch.ones(rows.numel(), width)
        shape = (2 * rows.numel(), width)
        sparse[:] = [torch.sparse_coo_tensor(rows, values, shape, check_invariants=False)]

    for case in cases(rank, own, pair, out):
        measure(case, size, groups, reset)
    reduce_sparse: Case = (
        "all_reduce:sparse",
        lambda group: dist.all_reduce(sparse[0], group=group),
        lambda: sparse[0].to_dense().double().sum() == 2 * rows.numel() * width,
    )
    measure(reduce_sparse, size, groups, reset_sparse)


def main(*sizes: str) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    dist.init_process_group("ddp")
    groups = {"ddp": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    for size in sizes:
        measure_size(int(size), groups)
    measure(("barrier", dist.barrier, lambda: True), int(sizes[0]), groups, lambda: None)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
