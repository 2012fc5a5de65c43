"""What `.grad` still held when a step began, to which one process would add."""

from collections.abc import Sequence

from torch import Tensor

from ._holding import HoldingBuckets


class Leftovers:
    def __init__(self) -> None:
        self.zeroed: list[str] = []  # by zero_grad(set_to_none=False), so they count as used
        self.stale: list[str] = []  # their values are out of reach
        self.kept: dict[str, Tensor] = {}  # this rank's parts

    def collect(self, buckets: HoldingBuckets) -> None:
        """Takes the placeholders out of `.grad`, before a step overwrites what they stand for."""
        is_in_reach = not buckets.outcome.is_spent and not buckets.has_servers
        for name, held in buckets.held.items():
            parameter, note = held.parameter(), held.placeholder.note
            if parameter is None or getattr(parameter.grad, "note", None) is not note:
                continue
            if note.is_zeroed:
                self.zeroed.append(name)
            elif is_in_reach and name not in buckets.outcome.stale:
                self.keep(buckets, [name])
            else:
                self.stale.append(name)
            parameter.grad, note.arrived = note.arrived, None
        buckets.outcome.is_spent = True

    def keep(self, buckets: HoldingBuckets, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.kept:
                self.kept[name] = buckets.part(buckets.held[name]).gradient.clone()

    def adopt(self, buckets: HoldingBuckets, kept: Sequence[str], stale: Sequence[str]) -> None:
        """A rank that adds nothing to a step follows those that do."""
        self.keep(buckets, kept)
        self.kept, self.stale = {name: self.kept[name] for name in kept}, list(stale)

    def lose_parts(self) -> None:
        self.stale += self.kept
        self.kept = {}
