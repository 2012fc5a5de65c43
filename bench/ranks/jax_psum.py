"""Times psum inside jit: libddp's, JAX's own over Gloo and mpi4jax's, in turns in one job.

Arguments: the address for jax.distributed, the library of xla_copy.c, the number of rounds, the
peers, then sizes in bytes.
"""

import ctypes
import functools
import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import libddp
import libddp.jax
from bench.jax_adapter import PROBE_SIZES, TREE_SIZES

LEAVES = 200
SECONDS_A_TURN = 0.02
PROBES, ROUNDS_A_PROBE = ("copy", "copy-tree", "ordered"), 3
Program = Callable[[int], Any]  # makes about that many sums, and waits for them


def as_it_is(function: Any, _: int) -> Any:
    return function


def call_each(single: Callable[[Any], Any], x: Any, count: int) -> None:
    for _ in range(count):
        jax.block_until_ready(single(x))


def programs(
    name: str,
    psum: Callable[[Any], Any],
    x: Any,
    wrap: Any = as_it_is,
    after_one_and_four: tuple[int, int] = (3, 24),
    is_ours: bool = False,
) -> dict[str, Program]:
    """With many sums in one call, and with a call for each. Both are checked first."""

    def many(x: Any, pairs: Any) -> Any:
        # In pairs, or XLA would copy each sum back to where the loop keeps it.
        return jax.lax.fori_loop(0, pairs, lambda _, y: psum(psum(y)), x)

    looped, single = jax.jit(wrap(many, 2)), jax.jit(wrap(psum, 1))
    singles = {"call": single} | ({"sealed": libddp.jax.jit(psum)} if is_ours else {})
    after_one, after_four = after_one_and_four
    checks = [(each(x), after_one) for each in singles.values()] + [(looped(x, 2), after_four)]
    for found, expected in checks:
        for leaf in jax.tree.leaves(found):
            if not (np.asarray(leaf.addressable_data(0)) == expected).all():
                sys.exit(f"{name} gave a wrong sum.")

    return {
        f"loop/{name}": lambda count: jax.block_until_ready(looped(x, count // 2)),
        **{f"{way}/{name}": functools.partial(call_each, each, x) for way, each in singles.items()},
    }


def copied(leaves: list[jax.Array]) -> Any:
    """The probe: a custom call without libddp, and without the effect that keeps calls in order."""
    shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
    sizes = np.array([leaf.nbytes for leaf in leaves], np.int64)
    return list(jax.ffi.ffi_call("copy_leaves", shapes)(*leaves, bytes=sizes))


def ordered_copies(leaves: list[jax.Array]) -> Program:
    """The probe with that effect, for which jit takes its slow way to dispatch a call."""

    @jax.jit
    def single(leaves: list[jax.Array]) -> Any:
        libddp.jax.barrier(comm=libddp.world())
        return copied(leaves)

    call_each(single, leaves, 1)  # compiles it
    return functools.partial(call_each, single, leaves)


def contenders(peers: list[str], size: int, rank: int) -> dict[str, Program]:
    own = np.full(size // 4, rank + 1, np.float32)
    local = jax.device_put(own, jax.local_devices()[0])

    psum = functools.partial(libddp.jax.psum, comm=libddp.world())
    found = programs("libddp", psum, local, is_ours=True)
    if size in TREE_SIZES:
        tree = jax.device_put(np.array_split(own, LEAVES), jax.local_devices()[0])
        found |= programs("tree", psum, tree, is_ours=True)
    if size in PROBE_SIZES:
        for name, leaves in (("copy", [local]), ("copy-tree", tree)):
            found |= programs(name, copied, leaves, after_one_and_four=(rank + 1, rank + 1))
        if size == PROBE_SIZES[0]:
            found["call/ordered"] = ordered_copies(tree)
    if "mpi4jax" in peers:
        mpi4jax, mpi = map(importlib.import_module, ("mpi4jax", "mpi4py.MPI"))
        found |= programs("mpi4jax", lambda x: mpi4jax.allreduce(x, mpi.SUM), local)
    if "gloo" in peers:
        mesh, split = Mesh(np.array(jax.devices()), "ranks"), PartitionSpec("ranks")

        def over_mesh(function: Any, arguments: int) -> Any:
            specs = (split, PartitionSpec())[:arguments]
            return jax.shard_map(
                function, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False
            )

        whole = jax.make_array_from_process_local_data(NamedSharding(mesh, split), own)
        found |= programs("gloo", lambda x: jax.lax.psum(x, "ranks"), whole, over_mesh)
    return found


def seconds_for(comm: libddp.Communicator, program: Program, count: int) -> float:
    """The slower rank's."""
    comm.barrier()
    start = time.perf_counter()
    program(count)
    seconds = np.array([time.perf_counter() - start])
    comm.allreduce(seconds, "max")
    return float(seconds[0])


def seconds_each(comm: libddp.Communicator, program: Program, count: int) -> float:
    """Without what a loop costs once: its dispatch, and the first touch of its buffers."""
    return (seconds_for(comm, program, count + 2) - seconds_for(comm, program, 2)) / count


def count_for_a_turn(comm: libddp.Communicator, program: Program) -> int:
    enough = max(SECONDS_A_TURN, 2 * seconds_for(comm, program, 2))
    count = 4
    while seconds_for(comm, program, count) < enough:
        count *= 2
    return count


def main(address: str, probe: str, rounds: int, peers: list[str], sizes: list[int]) -> None:
    comm = libddp.world()
    cpus = sorted(os.sched_getaffinity(0))
    if os.environ.get("BENCH_PIN"):
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), cpus[comm.rank :: 2])
    # JAX has no setting for Gloo's interface.
    native = vars(importlib.import_module("jaxlib._jax"))
    name = "make_gloo_tcp_collectives"
    native[name] = functools.partial(native[name], interface="lo")
    jax.distributed.initialize(address, 2, comm.rank, coordinator_bind_address=address)
    jax.ffi.register_ffi_target("copy_leaves", jax.ffi.pycapsule(ctypes.CDLL(probe).copy_leaves))
    for size in sizes:
        found = contenders(peers, size, comm.rank)
        counts = {name: count_for_a_turn(comm, program) for name, program in found.items()}
        times: dict[str, list[float]] = {name: [] for name in found}
        for turn in range(rounds):
            for name, program in found.items():
                if turn % ROUNDS_A_PROBE == 0 or name.split("/")[1] not in PROBES:
                    times[name].append(seconds_each(comm, program, counts[name]))
        for name, seconds in times.items():
            if comm.rank == 0:
                print(f"figure {name}/{size} {statistics.median(seconds)}", flush=True)


if __name__ == "__main__":
    address, probe, rounds, peers, *sizes = sys.argv[1:]
    main(address, probe, int(rounds), peers.split(","), list(map(int, sizes)))
