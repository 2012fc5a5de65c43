"""Whether cost grows faster than the job: ten times the tensors, bytes and communicators, and
joining with many processes."""

import statistics
from collections.abc import Callable

from bench.report import MIB, Section, Target, number, table
from bench.workshop import Workshop, figures, run

FACTOR = 10
# Ten times the data no longer fits the caches that the usual amount does.
MOST_GROWTH = 1.5 * FACTOR
USUAL = {"tensors": 10_000, "bytes": 100 * MIB, "communicators": 100}
PHASES = {
    "commit": "declare and commit",
    "step": "step",
    "sharded_step": "sharded step and update",
    "split": "split all",
    "allreduce_on_each": "an allreduce on each",
    "destroy": "destroy all",
    "torch_set_up": "`sync_gradients` and its first step",
    "torch_step": "added to a step by `sync_gradients`",
}
JOINING = (16, 64, 128)
RANKS_OF_A_HOST = 8
REPEATS = 3

Times = dict[str, float]


def median_of(measure: Callable[[], Times]) -> Times:
    runs = [measure() for _ in range(REPEATS)]
    return {name: statistics.median(each[name] for each in runs) for name in runs[0]}


def measure_amount(shop: Workshop, what: str, amount: int) -> Times:
    program = shop.compile_with_libddp("growth", "growth.c")
    times = median_of(lambda: shop.run_two_ranks(program, what, str(amount)))
    if what == "tensors":
        times |= shop.run_two_python_ranks("many_tensors", str(amount))
    return times


def measure_join(shop: Workshop, ranks: int, host_ranks: int) -> Times:
    program = shop.compile_with_libddp("growth", "growth.c")
    command = [shop.ddp, "run", "-n", str(ranks), program, "join"]
    variables = {"LIBDDP_HOST_RANKS": str(host_ranks), "LIBDDP_INTERFACE": "lo"}
    return median_of(lambda: figures(run([str(word) for word in command], variables)))


def measure_growth(shop: Workshop) -> Section:
    amounts = {
        what: [measure_amount(shop, what, amount) for amount in (usual, FACTOR * usual)]
        for what, usual in USUAL.items()
    }
    rows, targets = [], []
    for what, (usual, tenfold) in amounts.items():
        for phase, seconds in usual.items():
            growth = tenfold[phase] / seconds
            times = (number(seconds * 1e3), number(tenfold[phase] * 1e3))
            rows.append([what, PHASES[phase], *times, number(growth)])
            targets.append(
                Target(f"10x the {what}: {PHASES[phase]}", growth, "at most", MOST_GROWTH)
            )

    layouts = {"one host": max(JOINING), f"hosts of {RANKS_OF_A_HOST}": RANKS_OF_A_HOST}
    joins = {
        layout: {ranks: measure_join(shop, ranks, host_ranks) for ranks in JOINING}
        for layout, host_ranks in layouts.items()
    }
    join_rows = []
    for layout, found in joins.items():
        cells = [
            f"{number(t['join'] * 1e3)} / {number(t['cpu_per_rank'] * 1e3)}" for t in found.values()
        ]
        join_rows.append([layout, *cells])
        growth = found[JOINING[-1]]["cpu_per_rank"] / found[JOINING[0]]["cpu_per_rank"]
        more = JOINING[-1] / JOINING[0]
        targets.append(
            Target(f"a rank's CPU to join {more:g}x the ranks, {layout}", growth, "at most", more)
        )
    return Section(
        "## Growth\n\n"
        f"Milliseconds on two ranks with {USUAL['tensors']:,} tensors of 64 values, "
        f"{USUAL['bytes'] // MIB} MiB of gradients or {USUAL['communicators']} communicators,\n"
        "and with ten times as many.\n\n"
        + table(["ten times the", "phase", "usual", "tenfold", "growth"], rows)
        + "\n\nMilliseconds from `ddp_comm_create` to the end of a first allreduce, at the slowest "
        "rank / CPU\nmilliseconds of a rank. All processes share this machine's "
        f"{len(shop.cpus)} CPUs, and hosts talk over loopback.\n\n"
        + table(["layout", *(f"{ranks} ranks" for ranks in JOINING)], join_rows),
        {"amounts": amounts, "joins": joins},
        targets,
    )
