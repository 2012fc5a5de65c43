"""libddp.pipeline's functions. tests/strategies simulates every schedule."""

import numpy as np
import pytest

import libddp
from libddp.pipeline import Action, schedule, split_batch, split_layers
from libddp.pipeline._channel import Block, Parcel, Receiver, Sender, pack_header

INPUTS = np.linspace(-2, 2, 11 * 9000).reshape(11, -1)  # too large to be sent without a receive
WEIGHTS = np.array([0.9, -1.2, 0.7])


def train_with_blocking_calls(kind):
    """Each stage multiplies by its weight. The loss is half the mean square."""
    comm = libddp.world()
    stage, weight = comm.rank, WEIGHTS[comm.rank]
    parts = split_batch(len(INPUTS), 4)
    for _ in range(5):
        inputs, seeds, gradient = INPUTS * (stage == 0), np.zeros_like(INPUTS), 0
        for action, index in schedule(kind, comm.size, stage, len(parts)):
            rows = parts[index]
            match action:
                case Action.RECV_ACTIVATION:
                    comm.recv(inputs[rows], stage - 1)
                case Action.FORWARD:
                    outputs = weight * inputs[rows]
                    if stage == comm.size - 1:
                        seeds[rows] = outputs / INPUTS.size
                case Action.SEND_ACTIVATION:
                    comm.send(outputs, stage + 1)
                case Action.RECV_GRADIENT:
                    comm.recv(seeds[rows], stage + 1)
                case Action.BACKWARD:
                    gradient += (seeds[rows] * inputs[rows]).sum()
                case Action.SEND_GRADIENT:
                    comm.send(weight * seeds[rows], stage - 1)
        weight -= 0.1 * gradient
    return weight


@pytest.mark.parametrize("kind", ["1f1b", "gpipe"])
def test_a_pipeline_trains_even_with_blocking_calls(run_ranks, kind):
    expected = WEIGHTS.copy()
    for _ in range(5):
        expected -= 0.1 * np.square(INPUTS * expected.prod()).mean() / expected
    assert run_ranks(3, train_with_blocking_calls, kind) == pytest.approx(expected)


class ByteAllocator:
    has_device = False
    wrap = memoryview

    def allocate(self, nbytes, is_on_device):
        return bytearray(nbytes)

    def lend(self, array):
        return array


def pass_parcels():
    """Sizes on both sides of what travels with a header, and of the last batch's rooms."""
    comm, random = libddp.world(), np.random.default_rng(0)
    end = (Receiver if comm.rank else Sender)(comm, 1 - comm.rank, ByteAllocator())
    for _ in range(200):
        for _ in range(random.integers(3)):
            sizes = random.choice([0, 1, 8192, 16384, 50000], random.integers(4))
            arrays = [random.bytes(size) for size in sizes]
            text = "two\nlines" * int(random.choice([1, 6500]))
            if comm.rank == 0:
                parcel = Parcel(text, [Block(array, len(array)) for array in arrays])
                end.start(pack_header("note", parcel), parcel.blocks)
                continue
            end.start()
            note, parcel = end.take()
            assert (note, parcel.description) == ("note", text)
            assert [block.array[: block.nbytes] for block in parcel.blocks] == arrays
        end.end_batch()


def test_parcels_of_changing_sizes_arrive_whole(run_ranks):
    run_ranks(2, pass_parcels, timeout=30)


def test_the_splits_are_slices():
    assert split_batch(7, 3) == [slice(0, 3), slice(3, 6), slice(6, 7)]
    assert split_batch(0, 3) == []
    assert split_layers(np.array([4, 1, 1, 2]), 2) == [slice(0, 1), slice(1, 4)]
    assert schedule("forward", 1, 0, 2) == [(Action.FORWARD, 0), (Action.FORWARD, 1)]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (schedule, ("zigzag", 1, 0, 1), "schedule is 'zigzag'"),
        (schedule, ("gpipe", 2, 2, 1), "from 0 to 1"),
        (schedule, ("gpipe", 2, 0, 2**40), "fits in 32 bits"),
        (split_batch, (-1, 2), "samples is -1"),
        (split_batch, (4, -2), "micro-batches is -2"),
        (split_batch, (4, 1.5), "micro_batches is 1.5"),
        (split_layers, ([1, 2], 3), "3 stages but only 2 layers"),
        (split_layers, ([1, "2"], 1), "A cost is '2'"),
    ],
)
def test_what_cannot_be_is_refused(function, arguments, message):
    with pytest.raises(libddp.ArgumentError, match=message):
        function(*arguments)
