"""Unscale, non-finite check and norm: in one pass, by torch's foreach operations, and as a copy."""

import math
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from bench.gpu.tensor_abi import FusedPass
from bench.report import MIB, Section, Target, number, table

SCALE = 1024.0
ROUNDS, CALLS = 9, 10
# About 30 ms, in which the host queues a burst.
HEAD_START_CYCLES = 60_000_000


def gpt2_counts(width: int = 768, layers: int = 12) -> list[int]:
    """The parameters of GPT-2 with 124 million of them."""
    with torch.device("meta"):
        layer = nn.TransformerEncoderLayer(width, 12, 4 * width)
    block = [each.numel() for each in layer.parameters()]
    return [50257 * width, 1024 * width, *block * layers, width, width]


def transformer_counts() -> list[int]:
    model = nn.Transformer(batch_first=True, device="meta")
    return [each.numel() for each in model.parameters()]


def foreach_pass(tensors: list[Tensor], inverse_scale: Tensor, found: Tensor) -> Tensor:
    """The calls behind GradScaler.unscale_ and clip_grad_norm_, without their Python."""
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, inverse_scale)
    norm: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))
    return norm


def check_results(tensors: list[Tensor]) -> None:
    theirs = [each.clone() for each in tensors]
    foreach_pass(theirs, torch.tensor(1 / SCALE, device="cuda"), torch.zeros((), device="cuda"))
    ours = FusedPass(tensors, 1, SCALE)
    ours()
    norm = math.sqrt(sum(float(each.double().square().sum()) for each in theirs))
    if not all(map(torch.equal, tensors, theirs)) or not math.isclose(ours.norm, norm):
        raise AssertionError("the fused pass and torch disagree")


def time_burst(call: Callable[[], object]) -> tuple[float, float]:
    """Microseconds a call on the device, which never waits for the host, and on the host."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(HEAD_START_CYCLES)  # type: ignore[no-untyped-call]
    start.record()
    began = time.perf_counter()
    for _ in range(CALLS):
        call()
    on_host = time.perf_counter() - began
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / CALLS, on_host * 1e6 / CALLS


def compare(counts: list[int], dtype: torch.dtype) -> dict[str, float]:
    tensors = [torch.randn(count, dtype=dtype, device="cuda") * 8 for count in counts]
    check_results(tensors)
    source = torch.cat(tensors)
    target = torch.empty_like(source)
    # Both multiply by -1, so that the values stay what they are.
    inverse_scale, found = torch.tensor(-1.0, device="cuda"), torch.zeros((), device="cuda")
    contenders: dict[str, Callable[[], object]] = {
        "libddp": FusedPass(tensors, -SCALE, SCALE),
        "copy": lambda: target.copy_(source),
        "foreach": lambda: foreach_pass(tensors, inverse_scale, found),
    }
    rounds = [{name: time_burst(call) for name, call in contenders.items()} for _ in range(ROUNDS)]
    figures = {"bytes": float(source.nbytes)}
    for name in contenders:
        figures[name] = statistics.median(each[name][0] for each in rounds)
        figures[f"{name} on the host"] = statistics.median(each[name][1] for each in rounds)
    return figures


def measure() -> Section:
    cases = {
        "one float32 tensor": ([256 * MIB], torch.float32),
        "one float16 tensor": ([256 * MIB], torch.float16),
        "GPT-2, float32": (gpt2_counts(), torch.float32),
        "GPT-2, float16": (gpt2_counts(), torch.float16),
        "nn.Transformer, float32": (transformer_counts(), torch.float32),
    }
    results = {name: compare(*case) for name, case in cases.items()}
    rows, targets = [], []
    for name, found in results.items():
        share, speedup = 100 * found["copy"] / found["libddp"], found["foreach"] / found["libddp"]
        figures = [found[each] for each in ("libddp", "copy", "foreach")]
        figures += [2 * found["bytes"] / found["libddp"] / 1e3]
        figures += [found["libddp on the host"], found["foreach on the host"]]
        size = [str(len(cases[name][0])), f"{found['bytes'] / MIB:.0f}"]
        rows.append([name, *size, *map(number, figures)])
        targets += [
            Target(f"fused pass, {name}: bandwidth of a copy", share, "at least", 90, "%"),
            Target(f"fused pass, {name}: speed over foreach", speedup, "at least", 1.5),
        ]
    header = ["case", "tensors", "MiB", "libddp", "copy", "foreach", "libddp, GB/s"]
    header += ["host: libddp", "host: foreach"]
    introduction = (
        "## The fused pass\n\nMicroseconds a call on the device, and to queue it on the host: "
        f"medians of {ROUNDS} bursts of {CALLS}.\nlibddp is called through its C ABI. The copy is "
        "of one buffer with as many bytes.\n\n"
    )
    return Section(introduction + table(header, rows), results, targets)
