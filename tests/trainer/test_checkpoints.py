"""A folder of checkpoints on real ranks: keeping, damage, full disks and hosts. Needs no torch."""

import binascii
import ctypes
import itertools
import json
import math
import os
import random
import resource
import shutil
import signal
import sys
import time

import numpy as np
import pytest

import libddp
from libddp import ArgumentError, MismatchError
from libddp.trainer import CheckpointError, Checkpoints, seed_everything
from libddp.trainer.checkpoint import _saving


@pytest.fixture
def run(run_ranks):
    preload = ("numpy", "libddp.trainer.checkpoint")
    return lambda *arguments, **options: run_ranks(*arguments, preload=preload, **options)


def state_at(step, count=1000):
    return {"weights": np.arange(count, dtype=np.float32) + step, "progress": {"step": step}}


def loaded_step(checkpoints, which="latest"):
    state = state_at(-1)
    found = checkpoints.load(state, which)
    assert state["progress"]["step"] == found.step
    np.testing.assert_array_equal(state["weights"], state_at(found.step)["weights"])
    return found.step


def steps_in(folder):
    return [int(name.split("-")[-1]) for name in sorted(os.listdir(folder))]


def checksum(data):
    return f"{binascii.crc32(data):08x} {len(data)}"


def keep_some(folder):
    checkpoints = Checkpoints(folder / "min", keep=2)
    assert checkpoints.load(state_at(0)) is None and checkpoints.list() == []
    for step, metric in enumerate([5, 0.0, math.nan, 0, None, -math.inf, np.float32(3)]):
        saved = checkpoints.save(state_at(step), step, metric)
        assert (saved.path / "weights.safetensors").exists()  # as soon as any rank returns
        assert len(os.listdir(saved.path.parent)) <= 4  # a faster rank may have begun the next
    assert [(c.step, c.metric) for c in checkpoints.list()] == [(1, 0), (5, None), (6, 3)]
    assert [loaded_step(checkpoints, which) for which in ("latest", "best", 5)] == [6, 1, 5]
    with pytest.raises(CheckpointError, match=r"has steps \[1, 5, 6\], but no step 2"):
        checkpoints.load({}, 2)
    checkpoints.save(state_at(2), 2)  # training has gone back to the best
    checkpoints.save(state_at(2), 2)
    assert loaded_step(checkpoints) == 2

    highest = Checkpoints(folder / "max", keep=1, best="max")
    everything = Checkpoints(folder / "all", keep=None)
    for step, metric in enumerate([1, 9, 2, 3]):
        highest.save(state_at(step), step, metric - 10 * step * libddp.world().rank)
        everything.save(state_at(step), step)
    with pytest.raises(CheckpointError, match="has a metric"):
        everything.load({}, "best")


def test_the_last_few_and_the_best_are_kept(run, tmp_path):
    (tmp_path / "max").mkdir()
    (tmp_path / "max" / "notes-0").write_text("a user's file")
    run(3, keep_some, tmp_path)
    assert steps_in(tmp_path / "min") == [1, 6, 2]
    assert steps_in(tmp_path / "max") == [1, 3, 0]
    assert steps_in(tmp_path / "all") == [0, 1, 2, 3]
    latest = max((tmp_path / "all").iterdir())
    others = sorted(path for path in latest.iterdir() if path.name != "checksums.txt")
    lines = [f"{checksum(path.read_bytes())} {path.name}" for path in others]
    assert (latest / "checksums.txt").read_text().splitlines() == lines
    assert {path.stat().st_mode for path in latest.iterdir()} == {
        (tmp_path / "max" / "notes-0").stat().st_mode
    }


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


def cut_in_half(path):
    os.truncate(path, path.stat().st_size // 2)


def damage_each_file(folder):
    comm, checkpoints = libddp.world(), Checkpoints(folder)
    checkpoints.save(state_at(1), 1)
    path = checkpoints.save(state_at(2), 2).path
    files = sorted(path.iterdir())
    assert len(files) == 6
    for file in files:
        whole = file.read_bytes()
        for damage in flip_a_bit, cut_in_half, os.unlink, lambda path: os.truncate(path, 0):
            comm.barrier()
            if comm.rank == 0:
                damage(file)
            comm.barrier()
            state = state_at(-1)
            message = "step-2.*(damaged|cannot be read).*back to checkpoint-000001-step-1"
            with pytest.raises(CheckpointError, match=message):
                checkpoints.load(state)
            assert state["weights"][0] == state["progress"]["step"] == -1
            assert loaded_step(checkpoints, 1) == 1
            if comm.rank == 0:
                file.write_bytes(whole)
        comm.barrier()
    assert loaded_step(checkpoints) == 2


def test_damage_is_an_error_on_all_ranks_and_the_one_before_loads(run, tmp_path):
    run(2, damage_each_file, tmp_path)


def test_a_newer_version_is_refused_and_never_pruned(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep=1)
    path = checkpoints.save(state_at(1), 1).path
    old = (path / "checkpoint.json").read_bytes()
    new = json.dumps({**json.loads(old), "version": 2}).encode()
    (path / "checkpoint.json").write_bytes(new)
    digests = checksum(old), checksum(new)
    (path / "checksums.txt").write_text((path / "checksums.txt").read_text().replace(*digests))
    with pytest.raises(CheckpointError, match=r"version 2.*Upgrade libddp"):
        checkpoints.load(state_at(0))
    checkpoints.save(state_at(2), 2)
    assert steps_in(tmp_path) == [1, 2]


def mount_small_disk(folder):
    """Seen by this process alone. False where a process may not have namespaces."""
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    new_user, new_mounts = 0x10000000, 0x20000
    if libc.unshare(new_user | new_mounts) != 0:
        return False
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    return libc.mount(b"tmpfs", bytes(folder), b"tmpfs", 0, b"size=256k") == 0


def fill_the_disk(root, full_rank):
    rank = int(os.environ["RANK"])
    folder = root / str(rank)
    folder.mkdir()
    has_disk = rank == full_rank and mount_small_disk(folder)
    checkpoints = Checkpoints(folder, keep=1)
    checkpoints.save(state_at(1), 1)
    if rank == full_rank and not has_disk:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 18, resource.RLIM_INFINITY))
    _saving._CHUNK_BYTES = 100_000
    message = f"step 2.*earlier checkpoints are whole. On rank {full_rank}.*(No space|too large)"
    with pytest.raises(CheckpointError, match=message) as caught:
        checkpoints.save(state_at(2, count=200_000), 2)
    assert steps_in(folder) == [1] and loaded_step(checkpoints) == 1
    checkpoints.save(state_at(3), 3)
    assert steps_in(folder) == [3]
    print(caught.value)


@pytest.mark.parametrize("full_rank", [0, 1])
def test_a_full_disk_is_an_error_on_all_ranks_and_loses_nothing(run, tmp_path, full_rank):
    run(2, fill_the_disk, tmp_path, full_rank)


def save_and_die(folder, step, operations):
    """Kills this process before that many more file operations are done."""
    left = itertools.count(operations, -1)

    def count(event, arguments):
        if event.startswith(("open", "os.")) and next(left) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    with libddp.Communicator(rank=0, size=1) as comm:
        sys.addaudithook(count)
        Checkpoints(folder, keep=1, comm=comm).save(state_at(step), step)


def die_at_each_file_operation(root):
    Checkpoints(root / "start").save(state_at(1), 1)
    found = []
    for operations in itertools.count():
        folder = shutil.copytree(root / "start", root / str(operations))
        if (child := os.fork()) == 0:
            try:
                save_and_die(folder, 2, operations)
            finally:
                os._exit(sys.exception() is not None)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        checkpoints = Checkpoints(folder)
        found.append([loaded_step(checkpoints, each.step) for each in checkpoints.list()])
        if code != -signal.SIGKILL:
            return code, [steps for steps, _ in itertools.groupby(found)]


def test_a_kill_at_any_point_of_a_save_leaves_only_whole_checkpoints(run, tmp_path):
    assert run(1, die_at_each_file_operation, tmp_path) == [(0, [[1], [1, 2], [2]])]


def draws():
    return random.random(), random.gauss(0, 1), np.random.randn()


def save_on_hosts(root, hosts):
    rank = libddp.world().rank
    seed_everything(0, rank)
    _saving._CHUNK_BYTES = 1000
    checkpoints = Checkpoints(root / hosts[rank], keep=2)
    for step in range(4):
        draws()
        checkpoints.save(state_at(step), step, per_rank={"own": [rank, step]})
    return draws()


def resume_on_hosts(root, hosts):
    checkpoints, own = Checkpoints(root / hosts[libddp.world().rank]), {"own": "fresh"}
    assert checkpoints.load({}, per_rank=own).world_size == 4
    return draws(), own["own"], loaded_step(checkpoints)


def test_hosts_with_no_shared_folder_agree_on_one_checkpoint(run, tmp_path):
    expected = run(4, save_on_hosts, tmp_path, "aabb")
    assert len(set(expected)) == 4
    assert steps_in(tmp_path / "a") == steps_in(tmp_path / "b") == [2, 3]
    resumed = [(expected[rank], [rank, 3], 3) for rank in range(4)]
    assert run(4, resume_on_hosts, tmp_path, "bbaa") == resumed
    assert run(1, resume_on_hosts, tmp_path, "b") == resumed[:1]

    # Host a was killed before its last rename, c is new, and d has a damaged copy.
    shutil.copytree(tmp_path / "b", tmp_path / "d")
    flip_a_bit(max((tmp_path / "d").iterdir()) / "weights.safetensors")
    shutil.rmtree(max((tmp_path / "a").iterdir()))
    larger = run(6, resume_on_hosts, tmp_path, "cadbac")
    assert larger[:4] == resumed and [found[1:] for found in larger[4:]] == [("fresh", 3)] * 2
    assert len({found[0] for found in larger}) == 6


class Slow:
    """Its state is collective, and only rank 0 gets it."""

    def __init__(self, comm, seconds=0):
        self.comm, self.seconds, self.loaded = comm, seconds, None

    def state_dict(self):
        total = np.ones(1)
        self.comm.allreduce(total)
        if self.comm.rank != 0:
            return object()
        time.sleep(self.seconds)
        return total

    def load_state_dict(self, state):
        self.comm.barrier()
        self.loaded = state.tolist()


class Broken:
    def __init__(self, rank):
        self.fails = libddp.world().rank == rank

    def state_dict(self):
        return 1 / (not self.fails)

    def load_state_dict(self, state):
        self.state_dict()


def misuse(folder):
    comm, checkpoints = libddp.world(), Checkpoints(folder)
    slow = Slow(comm)
    with pytest.raises(CheckpointError, match="On rank 1: ZeroDivisionError"):
        checkpoints.save({"broken": Broken(1), "slow": slow}, 1)
    with pytest.raises(CheckpointError, match=r"odd\['f'\]\[0\] is a function"):
        checkpoints.save({"odd": {"f": [misuse]}}, 1)
    with pytest.raises(MismatchError, match="Rank 0 passed step 0, but rank 1 passed 1"):
        checkpoints.save({}, comm.rank)
    assert checkpoints.list() == [] == os.listdir(folder)
    comm.barrier()
    checkpoints.save({"broken": Broken(None), "slow": slow, "scaler": None}, 1)
    with pytest.raises(CheckpointError, match=r"Cannot load 'broken'.*On rank 1: ZeroDivision"):
        checkpoints.load({"broken": Broken(1), "slow": slow})
    with pytest.raises(CheckpointError, match="It has no 'ema'"):
        checkpoints.load({"slow": slow, "ema": {}})
    with pytest.raises(CheckpointError, match="It has no 'own' for each rank"):
        checkpoints.load({"slow": slow}, per_rank={"own": 0})
    assert slow.loaded is None
    state = {"slow": slow, "scaler": None, "broken": None}
    checkpoints.load(state)
    assert slow.loaded == [2] and state == {"slow": slow, "scaler": None, "broken": 1}
    with pytest.raises(MismatchError, match="libddp checkpoint save"):
        checkpoints.save({}, 2) if comm.rank == 0 else comm.barrier()


def test_one_ranks_failure_reaches_all(run, tmp_path):
    run(2, misuse, tmp_path)


def save_slowly(folder):
    libddp.world().barrier()
    with libddp.Communicator(timeout=2) as comm:
        Checkpoints(folder, comm=comm).save({"slow": Slow(comm, 2.5)}, 1)


def test_writing_may_take_longer_than_the_timeout(run, tmp_path):
    run(2, save_slowly, tmp_path)


def count_until_told(folder, number):
    comm, checkpoints = libddp.world(), Checkpoints(folder)
    comm.stop_on_signal(*([] if number == signal.SIGTERM else [number]))
    with pytest.raises(SystemExit, match="75"):
        for step in range(10):
            if (comm.rank, step) == (2, 4):
                os.kill(os.getpid(), number)
            if comm.should_stop():
                checkpoints.save_and_exit(state_at(step), step, status=75)
    return loaded_step(checkpoints)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2])
def test_a_signal_to_one_rank_makes_all_save_and_exit(run, tmp_path, number):
    assert run(3, count_until_told, tmp_path, number) == [4] * 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: Checkpoints(None), "Pass a path"),
        (lambda c: Checkpoints("s3://bucket/run"), "Pass a path"),
        (lambda c: Checkpoints("x", keep=0), "keep is 0"),
        (lambda c: Checkpoints("x", best="lowest"), "'min' or 'max'"),
        (lambda c: c.save([1], 0), "Pass a dict"),
        (lambda c: c.save({"../model": 1}, 0), "Names become file names"),
        (lambda c: c.save({}, -1), "step is -1"),
        (lambda c: c.save({}, 1, "0.5"), "one number"),
        (lambda c: c.save({}, 1, np.zeros(2)), "one number"),
        (lambda c: c.load({}, "last"), "'latest', 'best' or a step"),
    ],
)
def test_bad_arguments_are_named(tmp_path, call, message):
    with pytest.raises(ArgumentError, match=message):
        call(Checkpoints(tmp_path))
    assert os.listdir(tmp_path) == []


def test_a_wrong_folder_is_not_taken_for_an_empty_one(tmp_path):
    path = Checkpoints(tmp_path).save({}, 1).path
    with pytest.raises(CheckpointError, match="is one checkpoint"):
        Checkpoints(path).load({})
    with pytest.raises(CheckpointError, match="Not a directory"):
        Checkpoints(path / "checksums.txt").load({})
