"""Reserves a group's resources."""

import math
from collections.abc import Mapping
from typing import Any

import ray
from libddp import ArgumentError, ResourceError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

Bundle = dict[str, float]


def make_bundle(role: str, cpus: float, gpus: int, others: Mapping[str, float] | None) -> Bundle:
    if not isinstance(cpus, int | float) or not 0 < cpus < math.inf:
        raise ArgumentError(
            f"cpus_per_{role} is {cpus!r}. Pass a number above 0, such as 1 or 0.5."
        )
    if {"CPU", "GPU"} & set(others or {}):
        raise ArgumentError(
            f"resources_per_{role} names CPU or GPU. Use cpus_per_{role} or gpus_per_worker."
        )
    return {"CPU": cpus, **({"GPU": gpus} if gpus else {}), **(others or {})}


class Placement:
    """A placement group with one bundle for each of `count` actors. It outlives them."""

    def __init__(self, name: str, count: int, bundle: Bundle, strategy: str) -> None:
        self._name, self._count, self._bundle = name, count, bundle
        try:
            self._group = ray.util.placement_group([bundle] * count, strategy, name)
        except ray.exceptions.RaySystemError as error:
            if "already exists" not in str(error):
                raise
            raise ArgumentError(
                f"Ray has a placement group {name!r} already. Shut its group down, or choose "
                "another name."
            ) from None

    def wait(self, timeout: float) -> None:
        if not self._group.wait(timeout):
            free = {name: ray.available_resources().get(name, 0) for name in self._bundle}
            raise ResourceError(
                f"Ray found no room within {timeout:g} s for {self._name}: {self._count} times "
                f"{self._bundle}. Free on all nodes together: {free}. Ask for less, add nodes, "
                "or raise start_timeout."
            )

    def start(self, kind: type) -> list[Any]:
        others = dict(self._bundle)
        actor: Any = ray.remote(
            num_cpus=others.pop("CPU"), num_gpus=others.pop("GPU", 0), resources=others
        )(kind)
        return [
            actor.options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index)
            ).remote()
            for index in range(self._count)
        ]

    def remove(self) -> None:
        ray.util.remove_placement_group(self._group)
