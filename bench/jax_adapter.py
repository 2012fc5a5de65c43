"""libddp.jax against JAX's own psum over Gloo and against mpi4jax."""

import importlib.metadata
import socket
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from bench.contenders import MPICH_COMMON, OPEN_MPI_COMMON, OPEN_MPI_FLAGS
from bench.report import KIB, MIB, Section, Target, number, size_name, table
from bench.workshop import Command, Workshop, figures, progress, run

SIZES = (8, 4 * KIB, 64 * KIB, MIB, 4 * MIB, 25 * MIB)
GLOO_SIZES = (4 * KIB, 25 * MIB)
TREE_SIZES = (64 * KIB, MIB, 25 * MIB)
PROBE_SIZES = TREE_SIZES[:2]
ROUNDS = 7
PARAMETERS = 25_000_000
MPI4JAX = "0.9.1.post2"
MPI_VARIABLES = {"openmpi": OPEN_MPI_COMMON, "mpich": MPICH_COMMON}
TITLES = {
    "libddp": "libddp",
    "tree": "libddp, 200 leaves",
    "copy": "probe",
    "copy-tree": "probe, 200 leaves",
    "ordered": "the same and a barrier",
    "gloo": "Gloo",
    "mpi4jax": "mpi4jax",
}
WAYS = {"loop": "in a jitted loop", "call": "one jit call each", "sealed": "with its own jit"}


def install_mpi4jax(shop: Workshop, family: str) -> dict[str, str]:
    """It is compiled for one MPI. Returns the variables that select this build."""
    prefix = shop.mpi_prefix(family)
    folder = shop.tools / f"mpi4jax-{MPI4JAX}-{prefix.name}"
    variables = {"LD_LIBRARY_PATH": str(prefix / "lib"), "MPI4JAX_NO_WARN_JAX_VERSION": "1"}
    if not (folder / "installed").exists():
        progress(f"Building mpi4jax into {folder}")
        pip: Command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir"]
        compiler = {"MPI4JAX_BUILD_MPICC": str(prefix / "bin" / "mpicc")}
        run([*pip, "--target", folder, "mpi4py", f"mpi4jax=={MPI4JAX}"], variables | compiler)
        (folder / "installed").touch()
    return variables | {"PYTHONPATH": str(folder)}


def free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def run_job(
    shop: Workshop, probe: Path, family: str, with_gloo: bool, pin: bool
) -> dict[str, float]:
    variables = {
        "LIBDDP_LIBRARY": str(shop.build / "lib" / "libddp.so.1"),
        "JAX_PLATFORMS": "cpu",
        "BENCH_PIN": "1" * pin,
    }
    launcher: Sequence[str | Path] = [shop.ddp, "run", "-n", "2"]
    if family:
        variables |= install_mpi4jax(shop, family) | MPI_VARIABLES[family]
        flags = OPEN_MPI_FLAGS if family == "openmpi" else []
        launcher = [shop.mpi_prefix(family) / "bin" / "mpiexec", "-n", "2", *flags]
    peers = ",".join(["gloo"] * with_gloo + ["mpi4jax"] * bool(family))
    program = [sys.executable, "-m", "bench.ranks.jax_psum", free_address(), str(probe)]
    output = run([*launcher, *program, str(ROUNDS), peers, *map(str, SIZES)], variables)
    # Gloo prints there too.
    lines = [line[len("figure ") :] for line in output.splitlines() if line.startswith("figure ")]
    return figures("\n".join(lines))


def case_of(way: str, name: str, size: int) -> str:
    """Only libddp has a jit of its own. The others' calls take JAX's."""
    is_ours = name in ("libddp", "tree")
    return f"{'call' if way == 'sealed' and not is_ours else way}/{name}/{size}"


def targets_for(best: dict[str, float], way: str) -> list[Target]:
    def ratio(name: str, size: int) -> float | None:
        theirs = best.get(case_of(way, name, size))
        return theirs and theirs / best[f"{way}/libddp/{size}"]

    def case(what: str, size: int) -> str:
        return f"JAX, {WAYS[way]}: {what}, {size_name(size)}"

    closest = min(SIZES, key=lambda size: ratio("mpi4jax", size) or 0)
    return [
        *(Target(case("Gloo / libddp", s), ratio("gloo", s), "at least", 3) for s in GLOO_SIZES),
        Target(
            case("mpi4jax / libddp at worst", closest), ratio("mpi4jax", closest), "at least", 1
        ),
        *(
            Target(case("200 leaves / one", s), ratio("tree", s), "at most", 1.3)
            for s in TREE_SIZES
        ),
    ]


def floors(best: dict[str, float]) -> str:
    def cell(way: str, size: int) -> str:
        one, tree, copy, copies = (
            best[case_of(way, name, size)] for name in ("libddp", "tree", "copy", "copy-tree")
        )
        return f"{number(tree / one)}x ({number((one + copies - copy) / one)}x)"

    rows = [[title, *(cell(way, size) for size in PROBE_SIZES)] for way, title in WAYS.items()]
    return (
        "200 leaves over one. In brackets, if they added only what they add to the probe.\n\n"
        + table(["", *map(size_name, PROBE_SIZES)], rows)
    )


def measure_psum(shop: Workshop, peers: Collection[str]) -> Section:
    families = [family for family in MPI_VARIABLES if family in peers] or [""]
    probe = shop.compile("xla_copy.so", ["xla_copy.c"], "-shared", "-fPIC")
    runs = [
        run_job(shop, probe, f, "gloo" in peers, pin) for f in families for pin in (True, False)
    ]
    best = {case: min(found[case] for found in runs) for case in runs[0]}

    def cell(case: str) -> str:
        return number(best[case] * 1e6 if case in best else None)

    rows = [
        [f"{title}, {WAYS[way]}", *(cell(f"{way}/{name}/{size}") for size in SIZES)]
        for way in WAYS
        for name, title in TITLES.items()
        if (way, name) != ("loop", "ordered") and case_of(way, name, 0).startswith(way)
    ]
    return Section(
        "## JAX\n\n"
        f"Microseconds for a float32 psum on 2 ranks, with JAX {importlib.metadata.version('jax')}."
        f"\nThe slower rank's median of {ROUNDS} turns; for each the best of pinned and unpinned, "
        "and of the MPIs.\n"
        "The probe is a custom call that only copies its leaves, without libddp. It takes every "
        "third turn.\n\n" + table(["", *map(size_name, SIZES)], rows) + f"\n\n{floors(best)}",
        best,
        [target for way in WAYS for target in targets_for(best, way)],
    )


def measure_memory(shop: Workshop) -> Section:
    found = {k: value / MIB for k, value in shop.run_two_python_ranks("jax_memory").items()}
    extra = found["xla"] + found["shared"]
    return Section(
        "## Memory in JAX\n\n"
        f"With {found['gradients']:.1f} MiB of gradients, averaging adds {found['shared']:.2f} MiB "
        f"of shared memory to value_and_grad, and {found['xla']:.2f} MiB of XLA's buffers.",
        found,
        [
            Target(
                "JAX: extra memory / gradients", round(extra / found["gradients"], 2), "at most", 1
            )
        ],
    )


def measure_strategies(shop: Workshop) -> Section:
    found = shop.run_two_python_ranks("jax_strategies", str(PARAMETERS), "16")
    seconds = {k.removeprefix("seconds/"): v for k, v in found.items() if k.startswith("seconds/")}
    rows = [
        [*case.split("/"), number(value * 1e3), number(seconds["allreduce/optax"] / value)]
        for case, value in seconds.items()
    ]
    share = found["bytes/sharded/optax"] / found["bytes/allreduce/optax"]
    return Section(
        "## Strategies in JAX\n\n"
        f"The reduction and an AdamW update of {PARAMETERS:,} parameters, on 2 pinned ranks.\n\n"
        + table(["strategy", "optimizer", "ms", "speed"], rows),
        found,
        [Target("JAX: a rank's sharded state / the whole", share, "at most", 0.525)],
    )
