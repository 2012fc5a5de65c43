"""The history, the counters, and the timeline as a strict JSON parser reads it."""

import ctypes
import json
import time

import numpy as np
import pytest

import libddp

LABELS = [
    b'a "quoted" back\\slash',
    b"line\nbreak\ttab\x01\x1f\x7f",
    b"\xff\xfe lone \x80 cut \xe2\x82",
    b"overlong \xc0\xaf surrogate \xed\xa0\x80 beyond \xf4\x90\x80\x80",
    "€".encode() * 30,  # cut at 63 bytes
    b"x" + "€".encode() * 30,  # cut in mid-character
]


def events_of(path):
    """Checks what the Trace Event format asks of each event."""
    events = json.loads(path.read_bytes().decode(), parse_constant=pytest.fail)
    for event in events:
        assert isinstance(event["name"], str) and isinstance(event["pid"], int)
        assert event["ph"] in ("M", "X", "b", "e")
        if event["ph"] != "M":
            assert isinstance(event["tid"], int)
            assert abs(event["ts"] / 1e6 - time.time()) < 3600
            assert event["dur"] >= 0 if event["ph"] == "X" else event["id2"]
    ids = {phase: [event["id2"] for event in events if event["ph"] == phase] for phase in "be"}
    assert ids["b"] == ids["e"]
    return [event for event in events if event["ph"] != "M"]


class CallOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("device", ctypes.c_int64),
        ("stream", ctypes.c_void_p),
        ("timeout_seconds", ctypes.c_double),
        ("label", ctypes.c_char_p),
    )


def label_with_bytes(path):
    """Through the C ABI, since a str cannot hold invalid UTF-8."""
    library, comm = ctypes.CDLL(libddp.library_path()), ctypes.c_void_p()
    assert library.ddp_comm_create(None, ctypes.byref(comm)) == 0
    for label in LABELS:
        options = CallOptions(ctypes.sizeof(CallOptions), label=label)
        assert library.ddp_barrier(comm, ctypes.byref(options), None) == 0
    if library.ddp_comm_rank(comm) == 0:
        assert library.ddp_comm_write_timeline(comm, bytes(path)) == 0
    library.ddp_comm_destroy(comm)


def test_the_timeline_is_valid_for_any_label(run_ranks, tmp_path):
    run_ranks(2, label_with_bytes, tmp_path / "timeline.json")
    events = events_of(tmp_path / "timeline.json")
    labels = [event["args"]["label"] for event in events if event["name"] == "barrier"]
    assert len(labels) == len(LABELS)
    assert labels[0] == LABELS[0].decode()
    assert labels[1].startswith("line") and "break" in labels[1]
    assert labels[4] == "€" * 21


def working(folder):
    comm = libddp.world()
    comm.allreduce(np.ones(5, np.float32), "max", label="loss")
    with comm.group() as group:
        group.send(np.ones(2), 1 - comm.rank, tag=7)
        group.recv(np.ones(2))
    if comm.rank == 1:
        time.sleep(0.5)
    comm.barrier()
    comm.barrier()
    comm.write_timeline(folder / f"{comm.rank}.json")
    with pytest.raises(libddp.Error, match="Cannot write the timeline"):
        comm.write_timeline(folder / "missing" / "timeline.json")
    return comm.history(), comm.counters()


def test_history_counters_and_timeline_tell_the_same(run_ranks, tmp_path):
    (history, counters), _ = run_ranks(2, working, tmp_path)
    reduction = next(entry for entry in history if entry.label == "loss")
    assert (reduction.name, reduction.size, reduction.status) == ("allreduce", 5, 0)
    assert (reduction.dtype, reduction.op) == ("float32", "max")
    assert [(e.peer, e.tag, e.op) for e in history if e.name == "send"] == [(1, 7, None)]
    assert counters.seconds_waiting > 0 and counters.running == 0
    names = [event["name"] for event in events_of(tmp_path / "0.json") if event["ph"] != "e"]
    assert names == [entry.name for entry in history]


def failing(folder):
    comm = libddp.world()
    with pytest.raises(libddp.MismatchError):
        comm.allreduce(np.ones(1 + comm.rank))
    deadline = time.monotonic() + 30
    while not any(path.read_text().endswith("]\n") for path in folder.glob(f"rank-{comm.rank}.*")):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return events_of(*folder.glob(f"rank-{comm.rank}.*"))[-1]["args"]["status"]


def ending():
    libddp.world().barrier(label="the last")


def test_a_timeline_is_written_after_a_failure(run_ranks, tmp_path):
    statuses = run_ranks(2, failing, tmp_path, env={"LIBDDP_TIMELINE": tmp_path})
    assert statuses == ["DDP_ERROR_MISMATCH"] * 2


def test_a_timeline_is_written_at_the_end(run_ranks, tmp_path):
    run_ranks(2, ending, env={"LIBDDP_TIMELINE": tmp_path})
    assert [events_of(path)[-1]["args"]["label"] for path in tmp_path.iterdir()] == ["the last"] * 2
