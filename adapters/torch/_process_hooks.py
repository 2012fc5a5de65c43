"""Process-wide hooks of torch, which show what hooks on a model's parameters cannot."""

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from . import _backward, _internals, _spread
from ._inventory import parameters_of, walk
from ._replica import end_steps, owners, replicas

_installed: list[RemovableHandle] = []


def install() -> None:
    if not _installed:
        _installed.append(module_hooks.register_module_module_registration_hook(_on_new_module))
        _installed.append(module_hooks.register_module_parameter_registration_hook(_on_parameter))
        _installed.append(register_optimizer_step_pre_hook(_on_optimizer_step))


def uninstall_if_unused() -> None:
    while _installed and not replicas:
        _installed.pop().remove()


# A new layer is hooked at once, because it may be the only one that gets a gradient.


def _on_new_module(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if torch.compiler.is_compiling() or module is None or not _is_owned(parent):
        return
    replica = owners[parent]
    modules = walk([("", module)])
    for _, part in modules:
        owners.setdefault(part, replica)
    for parameter in parameters_of(modules).values():
        replica.model.hook(parameter)


def _on_parameter(parent: nn.Module, name: str, parameter: Tensor | None) -> None:
    if not torch.compiler.is_compiling() and parameter is not None and _is_owned(parent):
        owners[parent].model.hook(parameter)


def _is_owned(module: nn.Module) -> bool:
    try:
        return module in owners
    except (
        TypeError,
        AttributeError,
    ):  # anyone's module, half built, perhaps with its own __hash__
        return False


@_internals.never_compiled
def _on_optimizer_step(optimizer: Optimizer, *_: object) -> None:
    """Ends a step that no hook saw: Sequential.insert, for one, registers nothing."""
    _spread.restore_hook_order(optimizer)
    if _internals.backward_id() != -1:
        return
    _backward.settle()
    missed = []
    for replica in replicas:
        if replica.team.join_objects:
            replica.team.join_optimizers[id(optimizer)] = optimizer
        if not replica.saw_backward and any(
            p.requires_grad and p.grad is not None and not replica.model.is_hooked(p)
            for p in parameters_of(replica.model.modules()).values()
        ):
            missed.append(replica)
        replica.saw_backward = False
    end_steps(missed, raised=False)
    for replica in replicas:
        replica.team.note_update()
