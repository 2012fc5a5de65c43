"""Messages of any shape from one stage to its neighbour, received before their shape is known.

A parcel is a header and some arrays. On the host, both ends remember how large each array was in
the last batch, and the receiver offers that much room along with the header's receive. An array
that does not fit leaves its room empty, and is received once the header has told its size.
Arrays that are small all together follow the header in its message, since a message costs more
than their copy.

NCCL needs the exact size, and the schedule's order. So a stage on a GPU waits for the header when
it starts a receive. That holds up only its host, and only until the sender's has queued the pass.
"""

import itertools
import json
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from libddp._errors import UnsupportedError
from libddp._ext import Communicator, Work

_ON_DEVICE, _HEADER, _IN_ROOM, _LATE = range(4)  # tags; NCCL carries only 0
_HEADER_BYTES = 64 << 10
_ENCLOSED_BYTES = 16 << 10
_END_OF_HEADER = b"\n"  # which JSON escapes
_SMALL_BYTES = 32 << 10  # which leave at once
_HELPING_SECONDS_PER_BYTE, _MOST_HELPING_SECONDS = 4e-9, 4e-3
_encode = json.JSONEncoder(separators=(",", ":")).encode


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

    def wrap(self, memory: memoryview) -> Any:
        """An array of these bytes, which are at least one."""


def _sizes_of(blocks: Sequence[Block]) -> list[tuple[int, bool]]:
    return [(block.nbytes, block.is_on_device) for block in blocks]


def pack_header(note: Any, parcel: Parcel) -> bytes:
    header = _encode([note, parcel.description, _sizes_of(parcel.blocks)]).encode()
    if len(header) > _HEADER_BYTES:
        raise UnsupportedError(
            f"What passes between two stages takes {len(header)} bytes to describe, and the limit "
            f"is {_HEADER_BYTES}. Put long lists into tensors, and stack small tensors."
        )
    return header + _END_OF_HEADER


class _End:
    def __init__(self, comm: Communicator, peer: int, allocator: Allocator) -> None:
        self._comm = comm
        self._peer = peer
        self._allocator = allocator
        self._rooms: list[int] = []
        self._largest: list[int] | None = None  # until the batch has had a parcel

    def _are_enclosed(self, sizes: Sequence[tuple[int, bool]]) -> bool:
        if self._allocator.has_device or any(is_on_device for _, is_on_device in sizes):
            return False
        return sum(nbytes for nbytes, _ in sizes) <= _ENCLOSED_BYTES

    def _places(
        self, message: bytearray, start: int, blocks: Sequence[Block]
    ) -> Iterator[tuple[Any, Any]]:
        """Each enclosed array that is not empty, and its part of the message."""
        for array, nbytes, _ in blocks:
            if nbytes:
                yield array, self._allocator.wrap(memoryview(message)[start : start + nbytes])
            start += nbytes

    def _note_sizes(self, sizes: Sequence[int]) -> None:
        if not self._allocator.has_device:
            pairs = itertools.zip_longest(self._largest or (), sizes, fillvalue=0)
            self._largest = list(map(max, pairs))

    def end_batch(self) -> None:
        if self._largest is not None:
            self._rooms, self._largest = self._largest, None


class Sender(_End):
    def __init__(self, comm: Communicator, peer: int, allocator: Allocator) -> None:
        super().__init__(comm, peer, allocator)
        self._started: deque[Work] = deque()

    def start(self, header: bytes, blocks: Sequence[Block]) -> None:
        while self._started and self._started[0].test():
            self._started.popleft()  # and with it the array
        if self._are_enclosed(_sizes_of(blocks)):
            self._send(self._enclose(header, blocks), _HEADER)
            blocks = ()
        else:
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

    def _enclose(self, header: bytes, blocks: Sequence[Block]) -> bytearray:
        message = bytearray(header).ljust(len(header) + sum(block.nbytes for block in blocks))
        for array, place in self._places(message, len(header), blocks):
            place[:] = array
        return message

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
        most = _HEADER_BYTES + len(_END_OF_HEADER) + _ENCLOSED_BYTES
        header = self._spare_headers.pop() if self._spare_headers else bytearray(most)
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
        length = arrival.header.index(_END_OF_HEADER) + len(_END_OF_HEADER)
        note, description, sizes = json.loads(arrival.header[:length].decode())
        if self._are_enclosed(sizes):
            blocks = [Block(self._allocator.allocate(nbytes, False), nbytes) for nbytes, _ in sizes]
            for array, place in self._places(arrival.header, length, blocks):
                array[:] = place
            self._note_sizes(())
        else:
            blocks = self._receive_separate(arrival, sizes)
            self._note_sizes([block.nbytes for block in blocks])
        self._spare_headers.append(arrival.header)
        return note, Parcel(description, blocks)

    def _receive_separate(self, arrival: _Arrival, sizes: Sequence[Any]) -> list[Block]:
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
        return blocks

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
