"""The fused pass, loss unscaling, clipping, and compression on a slow link."""

import sys

from bench.network import two_hosts
from bench.report import Section, Target, number, table
from bench.workshop import Workshop, figures, run

ROUNDS, SLOW_ROUNDS, MEGABITS = 16, 3, 1000
TITLES = {
    "plain": "plain allreduce of the buckets",
    "fused": "fused pass over the same buckets",
    "buckets-within": "reduce, unscale, check, clip not needed: Buckets",
    "libddp-within": "the same: libddp.torch, with its hooks",
    "gloo-within": "the same: Gloo, unscale_, clip_grad_norm_",
    "buckets-clipped": "the clip takes effect: Buckets",
    "libddp-clipped": "the same: libddp.torch, with its hooks",
    "gloo-clipped": "the same: Gloo, unscale_, clip_grad_norm_",
    "two-passes": "probe: the plain allreduce, and one multiplication in place",
    "alone": "scale_tensors alone: unscale, check, norm",
    "foreach": "torch's foreach operations for the same",
}
WIRES = {
    "plain": "float32",
    "bfloat16": "bfloat16",
    "float16": "float16",
    "feedback": "bfloat16 with error feedback",
}


def measure_passes(shop: Workshop, with_gloo: bool) -> Section:
    seconds = shop.run_two_python_ranks("precision", str(ROUNDS), "gloo" if with_gloo else "none")

    def ratio(way: str, other: str) -> float | None:
        return seconds[way] / seconds[other] if way in seconds else None

    rows = [[title, number(seconds[way] * 1e3)] for way, title in TITLES.items() if way in seconds]
    return Section(
        "## Mixed precision\n\n"
        "25.2M float32 gradients in 48 tensors, 2 ranks of one thread.\n"
        f"The slower rank's median over {ROUNDS} rounds, with the ways taking turns.\n\n"
        + table(["way", "ms"], rows),
        seconds,
        [
            Target("fused pass / plain allreduce", ratio("fused", "plain"), "at most", 1.15),
            *(
                Target(
                    f"{api} over Gloo, {title}",
                    ratio(f"gloo-{case}", f"{way}-{case}"),
                    "at least",
                    bound,
                )
                for way, api in (("buckets", "Buckets"), ("libddp", "libddp.torch"))
                for case, title, bound in (("within", "no clip", 10), ("clipped", "clipping", 6))
            ),
            Target("unscale to norm, over foreach", ratio("foreach", "alone"), "at least", 1.5),
        ],
    )


def measure_compression(shop: Workshop, loopback: bool) -> Section:
    case = "compression at 1 Gbit/s"
    with two_hosts(loopback) as network:
        if not network.hosts:  # there is no link of our own to limit
            return Section("", None, [Target(case, None, "at least", 1.8)])
        for host in network.hosts:
            host.limit(network.interface, MEGABITS)
        program = [sys.executable, "-m", "bench.ranks.compression", str(SLOW_ROUNDS)]
        variables = {
            "LIBDDP_LIBRARY": str(shop.build / "lib" / "libddp.so.1"),
            "MALLOC_MMAP_THRESHOLD_": "1048576",  # or freed temporaries would count as memory
        }
        found = figures(run([*network.launcher(shop, 1), *program], variables))
    gains = {way: found["plain"] / found[way] for way in WIRES}
    rows = [
        [title, number(found[way] * 1e3), number(gains[way]), f"{found[f'{way}-memory']:.2f}"]
        for way, title in WIRES.items()
    ]
    return Section(
        "## Compression\n\n"
        "A step of 25.2M float32 gradients between 2 network namespaces at 1 Gbit/s each way.\n"
        "Memory is a rank's, besides the gradients, in copies of them.\n\n"
        + table(["on the wire", "ms", "gain", "memory"], rows),
        found,
        [Target(case, min(gains[way] for way in WIRES if way != "plain"), "at least", 1.8)],
    )
