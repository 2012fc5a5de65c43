"""Sorts the parameters that are given to a scaler or to clipping by their synchronised models."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ._reduced import Reduced
from ._replica import Replica, replicas


class Share(NamedTuple):
    parameters: dict[str, Tensor]
    device: torch.device
    replica: Replica | None = None
    reduced: Reduced | None = None
    is_unchanged: bool = False  # all of its gradients are as the fused pass left them

    @property
    def is_whole(self) -> bool:
        return self.reduced is not None and len(self.parameters) == len(self.reduced.records)


def shares_of(parameters: Iterable[Tensor]) -> list[Share]:
    """In an order that is the same on all ranks. The last shares may belong to no model."""
    Reduced.is_wanted = True
    rest = {id(parameter): (place, parameter) for place, parameter in enumerate(parameters)}
    shares = []
    for replica in sorted(replicas, key=lambda replica: replica.order):
        if (reduced := replica.reduced) is None:
            continue
        own = {r.name: rest.pop(key)[1] for key, r in reduced.records.items() if key in rest}
        if own:
            shares.append(
                Share(
                    own,
                    reduced.device,
                    replica,
                    reduced,
                    all(map(reduced.is_unchanged, own.values())),
                )
            )
    others: dict[torch.device, dict[str, Tensor]] = {}
    for place, parameter in rest.values():
        if parameter.grad is not None:
            others.setdefault(parameter.device, {})[f"parameter {place}"] = parameter
    return shares + [Share(parameters, device) for device, parameters in others.items()]
