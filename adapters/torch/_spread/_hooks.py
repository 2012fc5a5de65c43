"""The hooks through which a torch optimizer's own methods reach the spread state."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from libddp import StateError

from .. import _internals
from ._on_shards import OnShards
from ._optimizer import GroupOf, SpreadOptimizer, needs_shards, require_fitting
from ._stand_in import State, settings_of, stand_in, write_back

Arguments = tuple[Any, ...]


class Member(Protocol):
    """A model whose parameters the optimizer updates."""

    spread: SpreadOptimizer

    def announce_update(self, group_of: GroupOf) -> None: ...
    def gather_state(self) -> dict[str, State]: ...
    def load_state(self, states: Mapping[str, State]) -> None: ...


class _LocalState(defaultdict[Tensor, State]):
    """`optimizer.state`, which lacks what is spread, and so must not pass for the whole."""

    def __init__(self, hooks: "Hooks", state: Mapping[Tensor, State]) -> None:
        super().__init__(dict, state)
        self._hooks = hooks

    def __setitem__(self, parameter: Tensor, state: State) -> None:
        if id(parameter) in self._hooks.held_ids():
            _refuse_state("optimizer.state lacks this parameter's")
        super().__setitem__(parameter, state)

    def clear(self) -> NoReturn:
        _refuse_state("optimizer.state cannot be cleared")

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        _refuse_state("the optimizer cannot be copied or pickled")


def _refuse_state(consequence: str) -> NoReturn:
    raise StateError(
        f"The optimizer's state is spread over the ranks or servers, so {consequence}. Call "
        "state_dict() and load_state_dict() on all ranks."
    )


class Hooks:
    def __init__(self, optimizer: Optimizer) -> None:
        self.members: list[Member] = []
        self.is_local = False
        self._plans: list[tuple[Member, GroupOf]] = []
        self._loaded: list[dict[str, State]] = []
        self.before_step = optimizer.register_step_pre_hook(self._before_step)
        after_step = optimizer.register_step_post_hook(self._after_step)
        _internals.move_hook(after_step, last=False)
        self._handles = [
            self.before_step,
            after_step,
            optimizer.register_state_dict_post_hook(self._add_state, prepend=True),
            optimizer.register_load_state_dict_pre_hook(self._set_state_aside),
            optimizer.register_load_state_dict_post_hook(self._load_state, prepend=True),
        ]
        optimizer.state = _LocalState(self, optimizer.state)

    def remove(self, optimizer: Optimizer) -> None:
        for handle in self._handles:
            handle.remove()
        optimizer.state = defaultdict(dict, optimizer.state)

    def held_ids(self) -> set[int]:
        return {id(h.parameter()) for m in self.members for h in m.spread.buckets.held.values()}

    @_internals.never_compiled
    def _before_step(
        self, optimizer: Optimizer, args: Arguments, kwargs: dict[str, Any]
    ) -> tuple[Arguments, dict[str, Any]]:
        """Has the step run on a stand-in, in which parts take the place of the held parameters."""
        if not isinstance(optimizer.state, _LocalState):
            _refuse_state("optimizer.state cannot be replaced")
        args, kwargs = _run_closure(args, kwargs)
        plans = [(member, member.spread.plan()) for member in self.members]
        self._plans = [(member, plan) for member, plan in plans if plan is not None]
        held = self.held_ids()
        groups = [
            settings_of(group) | {"params": [p for p in group["params"] if id(p) not in held]}
            for group in optimizer.param_groups
        ]
        double = stand_in(optimizer, groups, optimizer.state)
        for member, group_of in self._plans:
            member.announce_update(group_of)
            if isinstance(updater := member.spread.updater, OnShards):
                updater.lend(group_of, groups, double.state)
        return (double, *args[1:]), kwargs

    @_internals.never_compiled
    def _after_step(self, optimizer: Optimizer, args: Arguments, _: dict[str, Any]) -> None:
        double, plans, self._plans = args[0], self._plans, []
        for member, group_of in plans:
            member.spread.update(optimizer.param_groups, group_of, double)
        write_back(double, optimizer)
        optimizer.state.update(double.state)

    def _add_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        if self.is_local:
            return
        keys = _keys_by_parameter(optimizer, saved)
        for member in self.members:
            held = member.spread.buckets.held
            for name, state in member.gather_state().items():
                if state:
                    saved["state"][keys[id(held[name].parameter())]] = state

    def _set_state_aside(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """Torch would give each rank all of it, and round it to the parameters' dtype."""
        sizes = [len(group["params"]) for group in saved["param_groups"]]
        if self.is_local or sizes != [len(group["params"]) for group in optimizer.param_groups]:
            return  # torch refuses the second
        keys, rest = _keys_by_parameter(optimizer, saved), dict(saved["state"])
        loaded = []
        for member in self.members:
            buckets, states = member.spread.buckets, {}
            needs_shards(optimizer, saved["param_groups"], buckets.has_servers)
            for name, held in buckets.held.items():
                states[name] = rest.pop(keys.get(id(held.parameter())), {})
                require_fitting(optimizer, name, held.spec.shape, states[name])
            loaded.append(states)
        saved["state"], self._loaded = rest, loaded

    def _load_state(self, optimizer: Optimizer) -> None:
        optimizer.state = _LocalState(self, optimizer.state)
        loaded, self._loaded = self._loaded, []
        for member, states in zip(self.members, loaded, strict=False):
            member.load_state(states)


def _keys_by_parameter(optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[int, Any]:
    return {
        id(parameter): key
        for group, packed in zip(optimizer.param_groups, saved["param_groups"], strict=True)
        for parameter, key in zip(group["params"], packed["params"], strict=True)
    }


def _run_closure(args: Arguments, kwargs: dict[str, Any]) -> tuple[Arguments, dict[str, Any]]:
    """The stand-in needs the gradients, so the optimizer is left a closure that only reports."""
    is_positional = len(args) > 1 and callable(args[1])
    closure = args[1] if is_positional else kwargs.get("closure")
    if closure is None:
        return args, kwargs
    with torch.enable_grad():
        loss = closure()
    if is_positional:
        return (args[0], lambda: loss, *args[2:]), kwargs
    return args, kwargs | {"closure": lambda: loss}


_hooks: weakref.WeakKeyDictionary[Optimizer, Hooks] = weakref.WeakKeyDictionary()


def attach(optimizer: Optimizer, member: Member) -> None:
    if optimizer not in _hooks:
        _hooks[optimizer] = Hooks(optimizer)
    _hooks[optimizer].members.append(member)


def detach(member: Member) -> None:
    for optimizer, hooks in list(_hooks.items()):
        if member in hooks.members:
            hooks.members.remove(member)
            if not hooks.members:
                _hooks.pop(optimizer).remove(optimizer)


def is_spread(optimizer: object) -> bool:
    return isinstance(optimizer, Optimizer) and optimizer in _hooks


def restore_hook_order(optimizer: Optimizer) -> None:
    """A hook of the user's that clips must come before the stand-in is made."""
    if _hooks and optimizer in _hooks:
        _internals.move_hook(_hooks[optimizer].before_step, last=True)


@contextlib.contextmanager
def only_local_state(found: object) -> Iterator[None]:
    """In this block an optimizer saves and loads without what is spread, and so by itself."""
    hooks = _hooks.get(found) if isinstance(found, Optimizer) else None
    if hooks is not None:
        hooks.is_local = True
    try:
        yield
    finally:
        if hooks is not None:
            hooks.is_local = False
