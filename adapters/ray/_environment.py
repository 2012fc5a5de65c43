"""Makes one job of Ray's processes, by the variables that `ddp run` would give them."""

import os
import secrets
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import ray

_OF_ONE_JOB = ("LIBDDP_ADDRESS", "LIBDDP_GENERATION", "LIBDDP_JOB")
# Otherwise loading UCX takes signals and rewrites libc's mmap family under Ray's threads.
_UCX_DEFAULTS = {"UCX_MEM_EVENTS": "n", "UCX_HANDLE_ERRORS": "none", "UCX_DEBUG_SIGNO": "0"}


class Site(NamedTuple):
    """Where Ray has put a process."""

    node: str
    ip: str
    free_port: int
    gpus: list[str]


def find_site() -> Site:
    ip: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET) as probe:
        probe.bind(("", 0))
        port = probe.getsockname()[1]
    gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
    return Site(ray.get_runtime_context().get_node_id(), ip, port, gpus)


def callers_settings() -> dict[str, str]:
    """Ray's processes do not inherit the driver's environment."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith("LIBDDP_") and name not in _OF_ONE_JOB and value
    }


def job_variables(settings: Mapping[str, str], generation: int = 0) -> dict[str, str]:
    return {
        "LIBDDP_TOKEN": secrets.token_hex(16),
        **settings,
        "LIBDDP_JOB": secrets.token_hex(16),
        "LIBDDP_GENERATION": str(generation),
    }


def rank_variables(sites: Sequence[Site]) -> list[dict[str, str]]:
    """`sites` is in the order of the ranks."""
    nodes: dict[str, list[int]] = {}
    for rank, site in enumerate(sites):
        nodes.setdefault(site.node, []).append(rank)
    found: list[dict[str, str]] = [{} for _ in sites]
    for node_rank, ranks in enumerate(nodes.values()):
        # NCCL wants a host's GPUs visible to all its ranks. In this order, number LOCAL_RANK is
        # a rank's own.
        gpus = [gpu for rank in ranks for gpu in sites[rank].gpus[:1]]
        gpus += [gpu for rank in ranks for gpu in sites[rank].gpus[1:]]
        for local_rank, rank in enumerate(ranks):
            found[rank] = {
                "RANK": str(rank),
                "WORLD_SIZE": str(len(sites)),
                "LOCAL_RANK": str(local_rank),
                "LOCAL_WORLD_SIZE": str(len(ranks)),
                "GROUP_RANK": str(node_rank),
                "GROUP_WORLD_SIZE": str(len(nodes)),
                "MASTER_ADDR": sites[0].ip,
                "MASTER_PORT": str(sites[0].free_port),
                # Left alone, a rank that asked for no GPU might see and take another's.
                "CUDA_VISIBLE_DEVICES": ",".join(gpus),
            }
    return found


def set_variables(variables: Mapping[str, str]) -> None:
    for name in list(os.environ):
        if name == "LIBDDP_ADDRESS" or name.startswith("TORCHELASTIC_"):
            del os.environ[name]  # of a launcher that started Ray itself
    os.environ.update({**_UCX_DEFAULTS, **os.environ, **variables})
