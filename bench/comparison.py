"""The parts that time collectives against the peers: where the ranks are, and what they run."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from bench.contenders import Layout, gather
from bench.contest import Contest, Rules
from bench.network import two_hosts
from bench.report import KIB, MIB
from bench.timings import COLLECTIVES, Case, Problem, Survey
from bench.workshop import BenchError, Workshop

SIZES = (8, 512, 4 * KIB, 64 * KIB, MIB, 4 * MIB, 25 * MIB, 256 * MIB, 1024 * MIB)
ALLREDUCE_SIZES = tuple(sorted((*SIZES, 64, 16 * KIB, 256 * KIB, 100 * MIB)))
MEGABITS = 1000


@dataclass(frozen=True)
class Setting:
    title: str
    seconds_per_byte: float  # a first guess at what a contender's turn costs
    collectives: Sequence[str] = COLLECTIVES
    ranks: int = 2
    spans_hosts: bool = False
    is_limited: bool = False


SETTINGS = {
    "allreduce": Setting("Allreduce on one host", 5e-9, COLLECTIVES[:1]),
    "collectives": Setting("The other collectives on one host", 5e-9, COLLECTIVES[1:]),
    "hosts": Setting("Between two hosts", 8e-9, spans_hosts=True),
    "limited": Setting("On a limited link", 40e-9, spans_hosts=True, is_limited=True),
    "4-ranks": Setting("4 ranks on 2 CPUs", 15e-9, ranks=4),
    "8-ranks": Setting("8 ranks on 2 CPUs", 30e-9, ranks=8),
}


@dataclass(frozen=True)
class Choice:
    """What the user asked for."""

    peers: Collection[str]
    collectives: Collection[str]
    dtypes: Sequence[str]
    sizes: Sequence[int] | None
    rounds: int
    loopback: bool

    def cases(self, setting: Setting) -> Iterator[Case]:
        for name in (name for name in setting.collectives if name in self.collectives):
            sizes = self.sizes or (ALLREDUCE_SIZES if name == "allreduce" else SIZES)
            if name == "barrier":
                yield Case(name, "float32", SIZES[0])
            else:
                yield from (Case(name, dtype, size) for dtype in self.dtypes for size in sizes)


@contextmanager
def laid_out(setting: Setting, loopback: bool) -> Iterator[tuple[Layout, str]]:
    if not setting.spans_hosts:
        manner = "with a CPU each" if setting.ranks == 2 else "that share 2 CPUs"
        yield Layout(setting.ranks), f"{setting.ranks} ranks {manner}"
        return
    with two_hosts(loopback) as network:
        place = f"2 ranks over TCP {network.description}"
        if setting.is_limited:
            if not network.hosts:
                raise BenchError("A limited link needs network namespaces, and here are none.")
            for host in network.hosts:
                host.limit(network.interface, MEGABITS)
            place += f", at {MEGABITS} Mbit/s each way"
        yield Layout(2, network), place


def measure(shop: Workshop, part: str, choice: Choice, seconds: float) -> Survey:
    setting = SETTINGS[part]
    if not (cases := list(choice.cases(setting))):
        raise BenchError(f"--collectives names none of those that the part {part} times.")
    with laid_out(setting, choice.loopback) as (layout, place):
        field, absent = gather(shop, choice.peers, layout)
        wire = layout.network.bytes_on_wire if layout.network and layout.network.hosts else None
        rules = Rules(
            ranks=setting.ranks,
            cpu_pair=shop.cpu_pair,
            rounds=choice.rounds,
            seconds=seconds,
            seconds_per_byte=setting.seconds_per_byte,
            bytes_on_wire=wire,
            link_bytes_per_second=MEGABITS * 1e6 / 8 if setting.is_limited else math.inf,
        )
        survey = Contest(field, cases, rules).play()
    survey.place = place
    survey.problems += [Problem(peer, "installing", reason) for peer, reason in absent.items()]
    return survey
