"""Tensors in libddp's shared memory, which collectives use where it lies."""

import collections
import mmap
import threading
import weakref

import torch
from torch import Tensor

from libddp import Communicator, Memory


class Arena:
    """Keeps freed blocks, since FSDP2 allocates for each collective and new pages are slow."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.lock = threading.Lock()
        # Finalizers may run anywhere, even under the lock, so they only append here.
        self.returned: collections.deque[tuple[int, Memory]] = collections.deque()
        self.spare: list[Memory] = []  # the oldest first
        self.in_use: dict[int, int] = {}  # bytes by address
        self.peak_bytes = 0

    def holds(self, storage: torch.UntypedStorage) -> bool:
        with self.lock:
            self.take_back()
            return storage.data_ptr() in self.in_use

    def empty(self, count: int, dtype: torch.dtype) -> Tensor:
        if count == 0:
            return torch.empty(0, dtype=dtype, device="cpu")
        needed = count * dtype.itemsize
        with self.lock:
            self.take_back()
            block = self.find_block(-(-needed // mmap.PAGESIZE) * mmap.PAGESIZE)
            lease = memoryview(block)[:needed]
            tensor = torch.frombuffer(lease, dtype=dtype)
            self.in_use[tensor.data_ptr()] = len(block)
            self.peak_bytes = max(self.peak_bytes, sum(self.in_use.values()))
            while sum(map(len, self.spare)) > 2 * self.peak_bytes:
                del self.spare[0]
        weakref.finalize(lease, self.returned.append, (tensor.data_ptr(), block)).atexit = False
        return tensor

    def take_back(self) -> None:
        while self.returned:
            address, block = self.returned.popleft()
            del self.in_use[address]
            self.spare.append(block)

    def find_block(self, size: int) -> Memory:
        fitting = [block for block in self.spare if size <= len(block) <= 2 * size]
        if not fitting:
            return self.comm.alloc(size)
        best = min(fitting, key=len)
        self.spare.remove(best)
        return best

    def trim(self) -> None:
        """Gives the blocks that are not in use back to the system."""
        with self.lock:
            self.take_back()
            self.spare.clear()
