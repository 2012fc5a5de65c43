"""Bad arguments, ranks that disagree, and ranks that are lost."""

import builtins
import os
import pickle
import re
import signal
from pathlib import Path

import numpy as np
import pytest

import libddp


def refuse_on_every_rank():
    comm = libddp.world()
    good = np.ones(4, "float32")
    cases = {
        "array is of <class 'list'>": lambda: comm.allreduce([1.0]),
        "array is not C-contiguous": lambda: comm.allreduce(np.ones(8)[::2]),
        "out is not C-contiguous": lambda: comm.allgather(good, np.ones((4, 2), "float32").T),
        "array is read-only": lambda: comm.allreduce(bytes(4)),
        "out is read-only": lambda: comm.broadcast(bytearray(4), out=bytes(4)),
        "byte order. Convert": lambda: comm.allreduce(np.ones(4, ">f4")),
        "machine's byte order": lambda: comm.broadcast(np.ones(4, ">M8[s]")),
        "holds bool": lambda: comm.allreduce(np.ones(4, bool)),
        "holds uint32": lambda: comm.allreduce(np.ones(4, "uint32")),
        "holds complex128": lambda: comm.allreduce(np.ones(4, complex)),
        "references to objects": lambda: comm.broadcast(np.ones(4, object)),
        "holds references": lambda: comm.broadcast(np.zeros(4, "M8[s],O"), dtype="uint8"),
        "in another process": lambda: comm.broadcast(np.array(["a"], "T")),
        "out must have 4, but it has 5": lambda: comm.allreduce(good, out=np.ones(5, "float32")),
        "out must have 8, but it has 9": lambda: comm.allgather(good, np.ones(9, "float32")),
        "float32 but out holds int32": lambda: comm.allreduce(good, out=good.astype("int32")),
        "3 bytes.*whole number of int32": lambda: comm.allreduce(bytearray(3), dtype="int32"),
        "dtype is 'float'": lambda: comm.allreduce(good, dtype="float"),
        "op is 'mean'.*'avg'": lambda: comm.allreduce(good, "mean", async_op=True),
        "op is 1": lambda: comm.allreduce(good, 1),
        "root is 1099511627776": lambda: comm.broadcast(good, 2**40),
        "root": lambda: comm.broadcast(good, 2),
        "overlap": lambda: comm.allreduce(good[:3], out=good[1:]),
        "timeout is 0": lambda: comm.barrier(timeout=0),
        "timeout is nan": lambda: comm.barrier(timeout=float("nan")),
        "timeout is 'soon'": lambda: comm.barrier(timeout="soon"),
        "label is 3": lambda: comm.barrier(label=3),
        "null characters": lambda: comm.barrier(label="a\0b"),
        "nbytes is -1": lambda: comm.alloc(-1),
    }
    for message, call in cases.items():
        with pytest.raises(libddp.ArgumentError, match=message):
            call()
    for message, call in {
        "no argument 'opp'": lambda: comm.allreduce(good, opp="sum"),
        "two values for 'op'": lambda: comm.allreduce(good, "sum", op="sum"),
        "needs the argument 'out'": lambda: comm.allgather(good),
        "at most 0 positional": lambda: comm.barrier(True),
    }.items():
        with pytest.raises(TypeError, match=message):
            call()
    with pytest.raises(libddp.ResourceError):
        comm.alloc(2**62)
    comm.allreduce(good, timeout=float("inf"))
    assert good.tolist() == [2] * 4
    assert comm.failure() is None


def test_a_call_refused_everywhere_harms_nothing(run_ranks):
    run_ranks(2, refuse_on_every_rank)


def refuse_on_one_rank():
    comm = libddp.world()
    if comm.rank == 1:
        with pytest.raises(libddp.ArgumentError):
            comm.allreduce(np.ones(8)[::2])
    with pytest.raises(libddp.MismatchError, match="not C-contiguous"):
        comm.allreduce(np.ones(4))


def test_a_refused_call_takes_its_number(run_ranks):
    run_ranks(2, refuse_on_one_rank)


def disagree(about):
    comm = libddp.world()
    with pytest.raises(libddp.MismatchError) as caught:
        if about == "length":
            comm.allreduce(np.ones(1000 + 24 * comm.rank))
        else:
            comm.barrier(label=["één", "twee"][comm.rank], async_op=True).wait()
    failure = comm.failure()
    assert (failure.status, failure.number) == (caught.value.status, 1)
    assert failure.message in str(caught.value)
    return failure


def test_mismatched_lengths(run_ranks):
    for failure in run_ranks(2, disagree, "length"):
        assert failure.operation == "allreduce"
        assert "1000" in failure.message
        assert "1024" in failure.message


def test_mismatched_labels(run_ranks):
    assert all("twee" in failure.message for failure in run_ranks(2, disagree, "label"))


def lose_rank_one():
    comm = libddp.world()
    comm.barrier()
    if comm.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(libddp.PeerLostError, match="ank 1"):
        comm.allreduce(np.ones(4))
    return comm.failure().rank


def test_a_killed_peer(run_ranks):
    assert run_ranks(2, lose_rank_one, killed=[1]) == [1, None]


def time_out():
    comm, side = libddp.Communicator(), libddp.Communicator()
    if comm.rank == 0:
        with pytest.raises(libddp.TimeoutError, match="ank 1"):
            comm.barrier(timeout=0.1)
    side.barrier()


def test_a_timeout_names_the_late_rank(run_ranks):
    run_ranks(2, time_out)


def abort_on_rank_one():
    comm = libddp.world()
    if comm.rank == 1:
        comm.abort("the data is bad %s\0in \udc80")  # as an exception may say
    with pytest.raises(libddp.AbortedError, match=r"the data is bad %s in \\udc80"):
        comm.barrier()


def test_abort(run_ranks):
    run_ranks(2, abort_on_rank_one)


def test_each_status_has_its_exception():
    header = Path(libddp.header_path()).read_text()
    statuses = dict(re.findall(r"DDP_ERROR_(\w+) = (\d+)", header))
    assert len(statuses) >= 12
    for name, status in statuses.items():
        stem = "SystemCall" if name == "SYSTEM" else name.title().replace("_", "")
        kind = getattr(libddp, stem + "Error")
        copy = pickle.loads(pickle.dumps(kind("why")))
        assert (type(copy), copy.status, str(copy)) == (kind, int(status), "why")
        assert isinstance(copy, libddp.Error)
    assert f"DDP_CANCELLED = {libddp.StepCancelled.status}," in header
    assert issubclass(libddp.Error, RuntimeError)
    assert issubclass(libddp.ArgumentError, ValueError)
    assert issubclass(libddp.TimeoutError, builtins.TimeoutError)


def refuse_for_an_adapter():
    comm = libddp.world()
    comm.refuse("all ranks dislike this")
    comm.barrier()
    if comm.rank == 0:
        comm.refuse("the tensor is sparse")
    with pytest.raises(libddp.MismatchError, match="the tensor is sparse"):
        comm.barrier()


def test_an_adapters_refusal_takes_the_place_of_a_collective(run_ranks):
    run_ranks(2, refuse_for_an_adapter)
