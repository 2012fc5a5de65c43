"""The process's global random generators: Python's, NumPy's and, once it is imported, torch's."""

import contextlib
import hashlib
import random
import struct
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from libddp._sampler import whole_number

_default_seed = 0


def default_seed() -> int:
    return _default_seed


def derive_seed(*parts: int | str | None) -> bytes:
    """Unrelated seeds for different parts, and the same on every machine."""
    return hashlib.sha256(repr(parts).encode()).digest()


def seed_everything(seed: int, rank: int | None = None) -> None:
    """Seeds Python, NumPy and torch, and makes `seed` the default of `get_loader`.

    With a rank, each rank gets a stream of its own. torch is seeded only if it is imported.
    """
    global _default_seed
    _default_seed = whole_number(seed, "seed")
    own = None if rank is None else whole_number(rank, "rank")
    seed_process(derive_seed("process", _default_seed, own))


def seed_process(seed: bytes) -> None:
    if torch := sys.modules.get("torch"):
        torch.manual_seed(int.from_bytes(seed[:8], "little"))  # for the GPUs
    _seed_host(seed)


def _seed_host(seed: bytes) -> None:
    # All three are Mersenne Twisters, so one number would give them the same stream.
    for_python, for_numpy, for_torch = struct.unpack_from("<QIQ", seed, 8)
    random.seed(for_python)
    np.random.seed(for_numpy)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(for_torch)


def _host_state() -> tuple[Any, Any, Any]:
    torch = sys.modules.get("torch")
    return (
        random.getstate(),
        np.random.get_state(legacy=False),
        torch.default_generator.get_state() if torch else None,
    )


def _set_host_state(state: tuple[Any, Any, Any]) -> None:
    of_python, of_numpy, of_torch = state
    random.setstate(of_python)
    if of_numpy["bit_generator"] == "MT19937":  # NumPy reads a list 15 times as fast as an array
        twister = of_numpy["state"]
        of_numpy = {**of_numpy, "state": {**twister, "key": twister["key"].tolist()}}
    np.random.set_state(of_numpy)
    if of_torch is not None and (torch := sys.modules.get("torch")):
        torch.default_generator.set_state(of_torch)


@contextlib.contextmanager
def seeded(seed: bytes) -> Iterator[None]:
    """The block draws from this seed, and the code around it does not notice."""
    outside = _host_state()
    _seed_host(seed)
    try:
        yield
    finally:
        _set_host_state(outside)


class RandomStream:
    """As `seeded`, but each block goes on where the last one ended."""

    def __init__(self, seed: bytes) -> None:
        with seeded(seed):
            self._other = _host_state()

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *exception: object) -> None:
        self._swap()

    def _swap(self) -> None:
        current = _host_state()
        _set_host_state(self._other)
        self._other = current


def random_state() -> dict[str, Any]:
    """For a checkpoint."""
    (version, words, gaussian), of_numpy, of_torch = _host_state()
    state = {"python": (version, np.array(words, np.uint32), gaussian), "numpy": of_numpy}
    if torch := sys.modules.get("torch"):
        state["torch"] = of_torch
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(state: Mapping[str, Any]) -> None:
    version, words, gaussian = state["python"]
    _set_host_state(
        ((version, tuple(words.tolist()), gaussian), state["numpy"], state.get("torch"))
    )
    torch = sys.modules.get("torch")
    if torch and "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
