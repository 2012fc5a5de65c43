"""Time and memory that synchronisation adds to a PyTorch training step."""

from bench.report import MIB, Lead, Section, Target, number, table
from bench.workshop import BenchError, Workshop

TITLES = {
    "none": "no synchronisation",
    "libddp": "libddp.torch.sync_gradients",
    "gloo": "DistributedDataParallel, Gloo",
    "gloo-bucket-view": "DistributedDataParallel, Gloo, gradient_as_bucket_view",
}
PROBE = "probe: one copy and one pass in place, by torch"


def ways_for(with_gloo: bool) -> list[str]:
    return [way for way in TITLES if with_gloo or not way.startswith("gloo")]


def gloo_leads(case: str, figures: dict[str, float], unit: str) -> list[Lead]:
    return [
        Lead(case, TITLES[way], value, figures["libddp"], None, unit)
        for way, value in figures.items()
        if way.startswith("gloo") and value < figures["libddp"]
    ]


def measure_step(shop: Workshop, with_gloo: bool, steps: int, budget: float) -> Section:
    titles = {way: TITLES[way] for way in ways_for(with_gloo)} | {"probe": PROBE}
    found = shop.run_two_python_ranks("step_time", str(steps), str(budget), *titles)
    steps = int(found["steps"])
    seconds = {way: found[way] for way in titles}
    added = {way: found[f"{way}/added"] for way in titles}
    rows = [[titles[way], number(seconds[way] * 1e3), number(added[way] * 1e3)] for way in titles]
    section = Section(
        "## Training step\n\n"
        "25.2M parameters (24 layers of 1024 x 1024), batch 16, SGD, 2 ranks of one thread.\n"
        f"The slower rank's median over {steps} steps, with the ways taking turns.\n"
        "The time added is the median of the differences within each round.\n"
        "malloc keeps what is freed, so that no way pays for page faults.\n\n"
        + table(["way", "step, ms", "added, ms"], rows),
        seconds,
        leads=gloo_leads("training step", {way: 1e3 * s for way, s in seconds.items()}, "ms"),
    )
    if with_gloo:
        gloo = min(added["gloo"], added["gloo-bucket-view"])
        if gloo <= 0:
            raise BenchError("Gloo added no time to the step: the machine is too noisy to measure.")
        case = "training step: time added by libddp / by Gloo"
        section.targets.append(Target(case, added["libddp"] / gloo, "at most", 0.25))
    return section


def measure_drift(shop: Workshop) -> Section:
    found = shop.run_two_python_ranks("drift_time")
    step, added = found["step"], found["added"]
    return Section(
        "## The check for drift\n\n"
        f"It adds {added * 1e6:.1f} microseconds to a step of {step * 1e6:.0f}, with 265,000 "
        "parameters. Its cost does not grow with the model.",
        found,
        [
            Target(
                "the check for drift, in a small model's step", 100 * added / step, "under", 1, "%"
            )
        ],
    )


def measure_memory(shop: Workshop, with_gloo: bool) -> Section:
    found = {way: shop.run_two_python_ranks("step_memory", way) for way in ways_for(with_gloo)}
    own = found["libddp"]
    rows = [
        [TITLES[way], number(of["peak"] / MIB), number(of["in-use"] / MIB)]
        for way, of in found.items()
    ]
    allowed = (own["gradients"] + own["largest"]) / MIB + 16
    return Section(
        "## Memory per rank\n\n"
        "Peak proportional set size in a training step, above the model without gradients.\n"
        f"The gradients take {own['gradients'] / MIB:.1f} MiB, the largest of them "
        f"{own['largest'] / MIB:.1f} MiB. Activations count too.\n"
        "The second figure is of a further step, in which malloc gives back what is freed.\n\n"
        + table(["way", "MiB", "in use, MiB"], rows),
        found,
        [Target("memory per rank", own["peak"] / MIB, "at most", allowed, " MiB")],
        gloo_leads("memory in a step", {way: of["peak"] / MIB for way, of in found.items()}, "MiB"),
    )
