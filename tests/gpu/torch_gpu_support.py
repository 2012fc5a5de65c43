"""Runs many cases in one job, since a rank on a GPU takes seconds to start."""

import contextlib
import gc
import os
import time
import traceback

import pytest
import torch

import libddp

GPU = torch.device("cuda", 0)
LAYOUTS = [pytest.param(2, "nccl", id="nccl"), pytest.param(2, "staged", id="staged")]
ALL_LAYOUTS = [*LAYOUTS, pytest.param(1, "alone", id="alone")]
_CYCLES = 1_000_000_000  # about half a second


def share_the_card(transport):
    """NCCL takes two ranks on one card only if it believes them to be on two hosts."""
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", LIBDDP_TIMEOUT="60")
    os.environ.pop("NCCL_HOSTID", None)
    if transport == "nccl":
        os.environ["NCCL_HOSTID"] = f"host-{os.environ['RANK']}"
    torch.cuda.set_device(GPU)
    torch.backends.cudnn.enabled = False  # it takes seconds to load


def run_cases(cases, connect):
    """`connect()` gives the cases' argument and its communicator, anew after a case has failed."""
    referee = libddp.Communicator()
    argument, comm = connect()
    failures = []
    for case in cases:
        started, failed = time.monotonic(), bytearray(1)
        try:
            case(argument)
            torch.cuda.synchronize()
        except (Exception, pytest.fail.Exception):
            failed[0] = 1
            failures.append(f"{case.__name__}: {traceback.format_exc()}")
            print(failures[-1])
            comm.abort(f"{case.__name__} failed")
        print(f"{case.__name__}: {time.monotonic() - started:.1f} s")
        referee.allreduce(failed, "max")
        if failed[0]:
            comm.close()
            argument, comm = connect()
    assert not failures, f"{len(failures)} of the cases above failed"


def keep_busy(share=1.0):
    """Enqueues a long kernel in the current stream, and returns an event for its end."""
    torch.cuda._sleep(int(share * _CYCLES))
    return torch.cuda.current_stream().record_event()


@contextlib.contextmanager
def never_waiting(applies=True):
    """Fails if the block waits for the current stream, through torch or in any other way."""
    if not applies:
        yield
        return
    gc.collect()  # freeing an earlier case's buckets would wait
    busy = keep_busy(2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not busy.query(), "the host waited for the device"


def assert_equal(actual, expected):
    assert actual.is_cuda
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0)
