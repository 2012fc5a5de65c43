"""Messages of any shape from one stage to its neighbour, received before their shape is known.

A parcel is a header and some arrays. On the host, both ends remember how large each array was in
the last batch, and the receiver offers that much room along with the header's receive. An array
that does not fit leaves its room empty, and is received once the header has told its size.

NCCL needs the exact size, and the schedule's order. So a stage on a GPU waits for the header when
it starts a receive. That holds up only its host, and only until the sender's has queued the pass.
"""

import itertools
import json
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from libddp._errors import UnsupportedError
from libddp._ext import Communicator, Work

_ON_DEVICE, _HEADER, _IN_ROOM, _LATE = range(4)  # tags; NCCL carries only 0
_HEADER_BYTES = 64 << 10
_SMALL_BYTES = 32 << 10  # which leave at once
_HELPING_SECONDS_PER_BYTE, _MOST_HELPING_SECONDS = 4e-9, 4e-3


class Block(NamedTuple):
    """Bytes in one of the framework's arrays. A received one may be longer than `nbytes`."""

    array: Any
    nbytes: int
    is_on_device: bool = False


class Parcel(NamedTuple):
    description: Any
    """Whatever JSON can hold."""
    blocks: Sequence[Block] = ()


class Allocator(Protocol):
    @property
    def has_device(self) -> bool: ...
    def stream(self) -> int | None: ...
    def allocate(self, nbytes: int, is_on_device: bool) -> Any: ...
    def lend(self, array: Any) -> Any:
        """The form in which a communicator takes the array."""


def pack_header(note: Any, parcel: Parcel) -> bytes:
    sizes = [(block.nbytes, block.is_on_device) for block in parcel.blocks]
    header = json.dumps([note, parcel.description, sizes], separators=(",", ":")).encode()
    if len(header) > _HEADER_BYTES:
        raise UnsupportedError(
            f"What passes between two stages takes {len(header)} bytes to describe, and the limit "
            f"is {_HEADER_BYTES}. Put long lists into tensors, and stack small tensors."
        )
    return header


class _End:
    def __init__(self, comm: Communicator, peer: int, allocator: Allocator) -> None:
        self._comm = comm
        self._peer = peer
        self._allocator = allocator
        self._rooms: list[int] = []
        self._largest: list[int] = []

    def _note_sizes(self, sizes: Sequence[int]) -> None:
        if not self._allocator.has_device:
            self._largest = list(map(max, itertools.zip_longest(self._largest, sizes, fillvalue=0)))

    def end_batch(self) -> None:
        self._rooms, self._largest = self._largest or self._rooms, []


class Sender(_End):
    def __init__(self, comm: Communicator, peer: int, allocator: Allocator) -> None:
        super().__init__(comm, peer, allocator)
        self._started: deque[Work] = deque()

    def start(self, header: bytes, blocks: Sequence[Block]) -> None:
        while self._started and self._started[0].test():
            self._started.popleft()  # and with it the array
        self._send(header, _HEADER)
        for block, room in itertools.zip_longest(blocks, self._rooms):
            fits = block is not None and room is not None and block.nbytes <= room
            if room is not None and not (fits and block.nbytes):
                self._send(b"", _IN_ROOM)
            if block is None or not block.nbytes:
                continue
            array = self._allocator.lend(block.array)
            if block.is_on_device:
                self._send(array, _ON_DEVICE, self._allocator.stream())
            else:
                self._send(array, _IN_ROOM if fits else _LATE)
        self._note_sizes([block.nbytes for block in blocks])
        self._help(sum(block.nbytes for block in blocks))

    def _help(self, nbytes: int) -> None:
        """A large send moves in turns, for each of which the library's thread would have to win a
        CPU from the next pass. So this thread drives it, unless that takes long."""
        if nbytes > _SMALL_BYTES and not self._allocator.has_device:
            self._started[-1].wait(min(nbytes * _HELPING_SECONDS_PER_BYTE, _MOST_HELPING_SECONDS))

    def _send(self, array: Any, tag: int, stream: int | None = None) -> None:
        self._started.append(self._comm.send(array, self._peer, tag, async_op=True, stream=stream))

    def end_batch(self) -> None:
        while self._started:
            self._started.popleft().wait()
        super().end_batch()


class _Arrival:
    def __init__(self, header: bytearray, header_work: Work, rooms: list[tuple[Any, Work]]) -> None:
        self.header = header
        self.header_work = header_work
        self.rooms = rooms
        self.works = [work for _, work in rooms]
        self.device_works: list[Work] = []
        self.opened: tuple[Any, Parcel] | None = None


class Receiver(_End):
    def __init__(self, comm: Communicator, peer: int, allocator: Allocator) -> None:
        super().__init__(comm, peer, allocator)
        self._arrivals: deque[_Arrival] = deque()
        self._spare_headers: list[bytearray] = []

    def start(self) -> None:
        header = self._spare_headers.pop() if self._spare_headers else bytearray(_HEADER_BYTES)
        work = self._comm.recv(header, self._peer, _HEADER, allow_fewer=True, async_op=True)
        arrival = _Arrival(header, work, [self._receive(room, _IN_ROOM) for room in self._rooms])
        self._arrivals.append(arrival)
        if self._allocator.has_device:
            arrival.opened = self._open(arrival)

    def take(self) -> tuple[Any, Parcel]:
        """The oldest parcel that was started, and its header's note."""
        arrival = self._arrivals.popleft()
        opened = arrival.opened or self._open(arrival)
        for work in arrival.works:
            work.wait()
        for work in arrival.device_works:
            work.wait_on_stream(self._allocator.stream())
        return opened

    def _open(self, arrival: _Arrival) -> tuple[Any, Parcel]:
        arrival.header_work.wait()
        length = arrival.header_work.messages[0].size
        note, description, sizes = json.loads(arrival.header[:length])
        self._spare_headers.append(arrival.header)
        blocks = []
        for place, (nbytes, is_on_device) in enumerate(sizes):
            if place < len(self._rooms) and nbytes <= self._rooms[place]:
                array = arrival.rooms[place][0]
            elif nbytes:
                array, work = self._receive(nbytes, _ON_DEVICE if is_on_device else _LATE)
                (arrival.device_works if is_on_device else arrival.works).append(work)
            else:
                array = self._allocator.allocate(0, is_on_device)
            blocks.append(Block(array, nbytes, is_on_device))
        self._note_sizes([block.nbytes for block in blocks])
        return note, Parcel(description, blocks)

    def _receive(self, nbytes: int, tag: int) -> tuple[Any, Work]:
        array = self._allocator.allocate(nbytes, tag == _ON_DEVICE)
        work = self._comm.recv(
            self._allocator.lend(array) if nbytes else bytearray(),
            self._peer,
            tag,
            allow_fewer=tag == _IN_ROOM,
            async_op=True,
            stream=self._allocator.stream() if tag == _ON_DEVICE else None,
        )
        return array, work
