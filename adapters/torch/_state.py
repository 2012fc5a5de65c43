"""Sends the state of models, optimizers and schedulers from one rank to all."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor, nn
from torch.optim import Optimizer

import libddp
from libddp import ArgumentError, Communicator, MismatchError

from . import _codec, _spread
from ._inventory import (
    NamedModules,
    Spec,
    buffers_of,
    dtype_named,
    first_difference,
    parameters_of,
    value_specs,
    walk,
)
from ._replica import owners
from ._team import team_of
from ._wire import broadcast_tensors, exchange

_LABEL = "libddp.torch.broadcast_state"


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Model(NamedTuple):
    modules: NamedModules
    with_buffers: bool = True

    def parameters(self) -> list[Tensor]:
        return list(parameters_of(self.modules).values())

    def tensors(self) -> dict[str, Tensor]:
        return parameters_of(self.modules) | (buffers_of(self.modules) if self.with_buffers else {})


def broadcast_state(
    *objects: Stateful | dict[Any, Any], root: int = 0, comm: Communicator | None = None
) -> None:
    """Gives every rank the root's state. All ranks call it, with the same kinds of object.

    An object is a module, a dict, or anything with `state_dict` and `load_state_dict`, such as an
    optimizer or a scheduler. Each is updated in place.
    """
    comm = libddp.world() if comm is None else comm
    if any(map(_spread.is_spread, objects)):
        team_of(comm).wait_for_all()  # the root may still be loading, for which it needs the others
    send_state(comm, root, objects)


def require_stateful(objects: Sequence[object]) -> None:
    for found in objects:
        if not isinstance(found, Stateful | dict):
            raise ArgumentError(
                f"A {type(found).__name__} has no state to send. Pass modules, dicts, or objects "
                "with state_dict() and load_state_dict()."
            )


def send_state(
    comm: Communicator, root: int, objects: Sequence[Any], followed: Sequence[Model] = ()
) -> None:
    """Models in `followed` also take on the root's dtypes and frozen parameters."""
    models = [*followed, *(Model(walk([("", m)])) for m in objects if isinstance(m, nn.Module))]
    parameters = [parameter for model in models for parameter in model.parameters()]
    others = [found for found in objects if not isinstance(found, nn.Module)]
    tensors: list[Tensor] = []
    offer: dict[str, Any] = {"root": repr(root), "kinds": [type(o).__name__ for o in objects]}
    refusal = None
    try:
        require_stateful(objects)
        if type(root) is not int or not 0 <= root < comm.size:
            raise ArgumentError(f"The root is {root!r}, but the ranks are 0 to {comm.size - 1}.")
        offer["models"] = [value_specs(model.tensors()) for model in models]
        if comm.rank == root:
            states = [_state_of(found) for found in others]
            offer["states"] = [
                _codec.encode(state, f"The state of {type(found).__name__}", tensors)
                for found, state in zip(others, states, strict=True)
            ]
            offer["extra"] = [
                _codec.encode(module.get_extra_state(), f"The extra state of '{name}'", tensors)
                for name, module in _with_extra_state(models)
            ]
            offer["tensors"] = _codec.layouts(tensors)
            offer["trainable"] = [parameter.requires_grad for parameter in parameters]
            offer["groups"] = [_group_members(found, parameters) for found in others]
    except Exception as error:  # whatever it is, the other ranks must hear of it
        refusal = error
        offer["refusal"] = str(error) or type(error).__name__
    offers = exchange(comm, _LABEL, offer)
    if refusal is not None:
        raise refusal
    _check_offers(offers, len(followed))
    sent = offers[root]
    if comm.size == 1:
        return

    trainable = iter(sent["trainable"])
    for model, specs in zip(followed, sent["models"], strict=False):
        for tensor, fields in zip(model.tensors().values(), specs, strict=True):
            dtype = dtype_named(Spec.from_json(fields).dtype)
            if tensor.dtype != dtype:
                tensor.grad = None
                tensor.data = tensor.data.to(dtype)
        for parameter in model.parameters():
            parameter.requires_grad_(next(trainable))
    in_place = [tensor for model in models for tensor in model.tensors().values()]
    if comm.rank != root:
        groups = [g for found in others if isinstance(found, Optimizer) for g in found.param_groups]
        own = in_place + [parameter for group in groups for parameter in group["params"]]
        gpu = next((tensor.device for tensor in own if tensor.is_cuda), team_of(comm).gpu)
        tensors = _codec.allocate(sent["tensors"], gpu)
    broadcast_tensors(comm, _LABEL, in_place + tensors, root)
    for replica in {owners.get(module) for model in models for _, module in model.modules}:
        if isinstance(replica, _spread.SpreadReplica):
            replica.spread.changes.note(replica.spread.buckets.held)  # for a parameter server

    # The root loads too. Loading may convert values, and all ranks must end with the same.
    for (_, module), state in zip(_with_extra_state(models), sent["extra"], strict=True):
        module.set_extra_state(_codec.decode(state, tensors))
    for found, state, groups in zip(others, sent["states"], sent["groups"], strict=True):
        if groups is not None and groups != _group_members(found, parameters):
            found.param_groups = [{"params": [parameters[i] for i in group]} for group in groups]
        _load(found, _codec.decode(state, tensors))


def _check_offers(offers: Sequence[Any], followed: int) -> None:
    for rank, offer in enumerate(offers):
        if "refusal" in offer:
            raise MismatchError(
                f"Rank {rank} cannot take part in sending state: {offer['refusal']}"
            )
    first = offers[0]
    for rank, offer in enumerate(offers):
        if (offer["root"], offer["kinds"]) != (first["root"], first["kinds"]):
            raise MismatchError(
                f"Rank 0 passed ({', '.join(first['kinds'])}) with root {first['root']}, but rank "
                f"{rank} passed ({', '.join(offer['kinds'])}) with root {offer['root']}. "
                "All ranks must pass the same."
            )
    for index in range(len(first["models"])):
        described = {}
        for rank, offer in enumerate(offers):
            specs = list(map(Spec.from_json, offer["models"][index]))
            described[rank] = [s._replace(dtype="") for s in specs] if index < followed else specs
        if difference := first_difference(described):
            remedy = "Add layers outside of join()." if index < followed else "Build the same one."
            raise MismatchError(f"The ranks' models differ: {difference}. {remedy}")


def _with_extra_state(models: Sequence[Model]) -> NamedModules:
    return [
        (prefix[:-1], module)
        for model in models
        for prefix, module in model.modules
        if type(module).get_extra_state is not nn.Module.get_extra_state
    ]


def _group_members(found: object, parameters: Sequence[Tensor]) -> list[list[int]] | None:
    """An optimizer's groups as places in `parameters`, so that others can add those they lack."""
    if not isinstance(found, Optimizer):
        return None
    places = {id(parameter): place for place, parameter in enumerate(parameters)}
    groups = [[places.get(id(p), -1) for p in group["params"]] for group in found.param_groups]
    return None if any(-1 in group for group in groups) else groups


def _state_of(found: Any) -> Any:
    with _spread.only_local_state(found):
        return found if isinstance(found, dict) else found.state_dict()


def _load(found: Any, state: Any) -> None:
    if isinstance(found, dict):
        found.clear()
        found.update(state)
    else:
        with _spread.only_local_state(found):
            found.load_state_dict(state)
