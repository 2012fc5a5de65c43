"""An optimizer's double, which runs its step on other tensors."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

Group = dict[str, Any]
State = dict[str, Any]

_MEMBERS = ("params", "param_names")


def settings_of(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in _MEMBERS}


def _attributes(optimizer: Optimizer) -> dict[str, Any]:
    """A scheduler puts a `step` on the object itself."""
    return {
        key: value
        for key, value in vars(optimizer).items()
        if key not in ("param_groups", "state", "step") and not _is_hook_table(key)
    }


def _is_hook_table(key: str) -> bool:
    return key.startswith("_optimizer_") and key.endswith("_hooks")


def stand_in(optimizer: Optimizer, groups: list[Group], state: Mapping[Tensor, State]) -> Optimizer:
    """The optimizer itself stays as it is, so a step that raises leaves nothing to repair."""
    double = object.__new__(type(optimizer))
    vars(double).update(_attributes(optimizer))
    vars(double).update({key: OrderedDict() for key in vars(optimizer) if _is_hook_table(key)})
    double.param_groups, double.state = groups, defaultdict(dict, state)
    return double


def run_step(double: Optimizer) -> None:
    """Without the wrapper that runs torch's process-wide hooks."""
    step: Any = type(double).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(double)


def write_back(double: Optimizer, optimizer: Optimizer) -> None:
    """Some optimizers count their steps in a group, or in an attribute."""
    vars(optimizer).update(_attributes(double))
    for stepped, group in zip(double.param_groups, optimizer.param_groups, strict=False):
        group.update(settings_of(stepped))
