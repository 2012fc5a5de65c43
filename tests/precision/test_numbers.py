"""The binding's scaler and passes, against torch.amp.GradScaler, torch's casts and float64."""

import math
import pickle
import random
import struct

import numpy as np
import pytest
import torch

import libddp
from libddp import LossScaler, Statistics


def torch_step(scaler, overflows):
    parameter = torch.nn.Parameter(torch.zeros(1))
    scaler.scale(parameter)
    parameter.grad = torch.tensor([math.inf if overflows else 0.0])
    scaler.step(torch.optim.SGD([parameter]))
    scaler.update()


@pytest.mark.parametrize(
    ("scale", "growth", "backoff", "interval"),
    [(65536, 2, 0.5, 5), (1000.1, 1.7, 0.31, 3), (2.0**120, 3, 0.9, 1)],
)
def test_the_scale_follows_torchs_step_for_step_across_exchanges_of_state(
    scale, growth, backoff, interval
):
    theirs = torch.amp.GradScaler("cpu", scale, growth, backoff, interval)
    ours = LossScaler(scale, growth_factor=growth, backoff_factor=backoff, growth_interval=interval)
    draws = random.Random(6)
    for step in range(400):
        overflows = draws.random() < 0.15
        torch_step(theirs, overflows)
        assert ours.update(Statistics(not_finite=overflows)) is not overflows
        assert ours.state_dict().items() >= theirs.state_dict().items()
        if step % 37 == 0:
            states = ours.state_dict(), theirs.state_dict()
            ours, theirs = LossScaler(), torch.amp.GradScaler("cpu")
            theirs.load_state_dict(states[0])
            ours.load_state_dict(states[1])


def test_the_saved_form_is_the_documented_one():
    state = libddp.ScalerState(8, 4, 0.25, 2, 64, 10, 3, 1, 2, True)
    form = struct.pack("<4sI5d3q2i", b"DDPS", 1, *state)
    checksum = 0xCBF29CE484222325
    for byte in form:
        checksum = (checksum ^ byte) * 0x100000001B3 % 2**64
    form += struct.pack("<Q", checksum)
    scaler = LossScaler()
    assert scaler.state == libddp.ScalerState()
    scaler.load(form)
    assert (scaler.state, scaler.save()) == (state, form)
    assert pickle.loads(pickle.dumps(scaler)).state == state
    other = LossScaler()
    other.load_state_dict(scaler.state_dict())
    assert other.state == state


@pytest.mark.parametrize("key", LossScaler().state_dict())
def test_a_damaged_state_is_refused_with_the_fields_name_and_changes_nothing(key):
    scaler, state = LossScaler(4), LossScaler(8, growth_interval=7).state_dict()
    before = scaler.state
    zero = [] if key in ("_growth_tracker", "overflows", "is_static") else [0]
    damaged = [state | {key: value} for value in (-1, math.nan, "2", None, *zero)]
    if key != "version":
        damaged.append({name: value for name, value in state.items() if name != key})
    for each in damaged:
        with pytest.raises(libddp.ArgumentError, match=rf"\b{key}\b"):
            scaler.load_state_dict(each)
    assert scaler.state == before


def test_casts_are_torchs_for_all_16_bit_values_and_random_float32_bits():
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    words = torch.randint(-(2**31), 2**31, (10**6,), generator=torch.Generator().manual_seed(6))
    for source in (
        halves.view(torch.float16),
        halves.view(torch.bfloat16),
        words.int().view(torch.float32),
    ):
        for dtype in torch.float32, torch.float16, torch.bfloat16:
            cast, expected = torch.empty_like(source, dtype=dtype), source.to(dtype)
            libddp.copy_tensors([source], [cast])
            numbers = ~expected.isnan()
            assert torch.equal(cast.isnan(), ~numbers)
            assert torch.equal(cast[numbers].view(torch.uint8), expected[numbers].view(torch.uint8))


def norms_of(repeats, size):
    """The oracle sums one block in float64 exactly; the gradient repeats that block."""
    block = (np.random.default_rng(6).standard_normal(10**5) * size).astype(np.float32)
    expected = math.sqrt(repeats * math.fsum(block.astype(np.float64) ** 2))
    with libddp.Buckets(libddp.world()) as buckets:
        buckets.declare("gradient", repeats * len(block), "float32")
        buckets.commit()
        gradient = np.frombuffer(buckets.gradient(0), np.float32)
        buckets.begin()
        gradient.reshape(repeats, -1)[:] = block
        buckets.ready(0)
        buckets.finish()
        for found in buckets.statistics(), libddp.scale_tensors([gradient]):
            assert found.norm == pytest.approx(expected, rel=1e-11, abs=0)
            assert (found.max_abs, found.not_finite) == (abs(block).max(), False)
        buckets.clip(0.5)
        clipped = np.linalg.norm(gradient[-len(block) :].astype(np.float64)) * math.sqrt(repeats)
        assert clipped == pytest.approx(min(expected, 0.5), rel=1e-6, abs=0)


@pytest.mark.parametrize(("repeats", "size"), [(1000, 1), (3, 1e30), (3, 1e-30)])
def test_norms_match_float64_for_100m_values_and_squares_beyond_float32(run_ranks, repeats, size):
    run_ranks(2, norms_of, repeats, size)


def accumulating():
    """Each token has a gradient. Groups are of three micro-batches, and the last is shorter."""
    comm, draws = libddp.world(), np.random.default_rng(6)
    lengths = [[7, 300, 1, 40, 2], [90, 5, 33, 1]]
    tokens = [[draws.standard_normal((n, 50)) for n in of_rank] for of_rank in lengths]
    with libddp.Buckets(comm) as buckets:
        buckets.declare("gradient", 50, "float32")
        buckets.commit()
        total = np.frombuffer(buckets.gradient(0), np.float32)
        for group in slice(0, 3), slice(3, 6):
            own, total[:] = tokens[comm.rank][group], 0
            for batch in own:
                scaled = (1024 * batch.mean(0)).astype(np.float32)
                libddp.add_tensors([scaled], [total], len(batch))
            buckets.begin(sum(map(len, own)), multiplier=1, loss_scale=1024)
            buckets.ready(0)
            buckets.finish()
            whole = np.concatenate([batch for of_rank in tokens for batch in of_rank[group]])
            np.testing.assert_allclose(total, whole.mean(0), atol=1e-6)


def test_weighted_micro_batches_equal_one_large_batch(run_ranks):
    run_ranks(2, accumulating)


def reducing_in_python():
    comm = libddp.world()
    side, gradient = comm.split(0), np.zeros(3, np.float32)

    def reduce(bucket, memory):
        if fails and comm.rank == 1:
            raise KeyError("no such codebook")
        side.allreduce(memory, "max")

    with libddp.Buckets(comm, reduce=reduce, reduce_comm=side) as buckets:
        buckets.register("gradient", gradient)
        buckets.commit()
        fails, gradient[:] = False, 2 * comm.rank + 2
        buckets.begin()
        buckets.ready(0)
        buckets.finish()
        assert list(gradient) == [2, 2, 2]
        shard = libddp.scale_tensors({"shard": gradient[: comm.rank + 1]})
        assert comm.combine_statistics(shard) == Statistics(12, 2)
        fails = True
        with pytest.raises(libddp.Error, match="user's reduction") as caught:
            buckets.begin()
            buckets.finish()
    return repr(caught.value.__cause__)


def test_a_python_reduction_and_its_exception(run_ranks):
    assert run_ranks(2, reducing_in_python)[1] == "KeyError('no such codebook')"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: libddp.scale_tensors(np.ones(2)), "a list of arrays"),
        (lambda: libddp.scale_tensors([b"1234"], 2, dtype="float32"), "read-only"),
        (lambda: libddp.copy_tensors([np.ones(2)], []), "one output for each"),
        (lambda: libddp.clip_tensors([], 1, 2.0), "a libddp.Statistics"),
        (lambda: libddp.clip_tensors([], 1, Statistics(), by=1), "by is 1"),
        (lambda: LossScaler(0), "scale is 0"),
        (lambda: LossScaler(floor=1), "has no floor"),
        (lambda: LossScaler().load("text"), "what save"),
    ],
)
def test_bad_arguments_name_cause_and_remedy(call, message):
    with pytest.raises(libddp.ArgumentError, match=message):
        call()
