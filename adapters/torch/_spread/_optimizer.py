"""One model's share in an optimizer: its updates, and its state wherever that lies."""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from libddp import ArgumentError, StateError, UnsupportedError

from . import _built_in
from ._built_in import MASTER, BuiltIn
from ._changes import Changes
from ._holding import Held, HoldingBuckets
from ._on_shards import OnShards
from ._placeholder import SpreadGradient
from ._probe import scalars_of
from ._stand_in import Group, State, run_step, settings_of, stand_in, write_back

GroupOf = list[int | None]


def needs_shards(optimizer: Optimizer, groups: Sequence[Group], has_servers: bool) -> bool:
    """Whether the optimizer itself must run, since the library's kernels cannot stand for it."""
    if any(group.get("differentiable") for group in groups):
        raise UnsupportedError("A differentiable optimizer needs strategy='allreduce'.")
    lacking = _built_in.obstacle(type(optimizer), groups)
    if lacking and has_servers:
        raise UnsupportedError(
            f"A parameter server cannot run {lacking}. It has torch.optim's SGD, Adam and AdamW, "
            "without amsgrad and maximize. Use one of those, or strategy='sharded' or 'byteps'."
        )
    return lacking is not None


def require_fitting(optimizer: Optimizer, name: str, shape: Sequence[int], state: State) -> None:
    remedy = "Load what was saved with the same model and the same kind of optimizer."
    if _built_in.has_foreign_state(type(optimizer), state):
        raise ArgumentError(
            f"The state of '{name}' has {', '.join(sorted(state))}, which is not what "
            f"{type(optimizer).__name__} keeps. {remedy}"
        )
    for key, value in state.items():
        if isinstance(value, Tensor) and value.numel() > 1 and value.shape != tuple(shape):
            raise ArgumentError(
                f"'{name}' has the shape {list(shape)}, but its {key} has {list(value.shape)}. "
                f"{remedy}"
            )


def as_plain(state: State, parameter: Tensor, group: Group) -> State:
    """As the optimizer keeps it by itself."""

    def convert(key: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if key != "step" and value.shape == parameter.shape:
            return value.to(parameter.device, parameter.dtype)
        if group.get("fused") or group.get("capturable"):
            return value.to(parameter.device, value.float().dtype)
        return value

    return {key: convert(key, value) for key, value in state.items() if key != MASTER}


class SpreadOptimizer:
    def __init__(
        self, optimizer: Optimizer, buckets: HoldingBuckets, scalars: dict[str, bool] | None
    ) -> None:
        """`scalars` is from the probe, or None for the built-in kernels."""
        self.buckets = buckets
        self.scalars = scalars
        self.changes = Changes(buckets)
        self._optimizer = weakref.ref(optimizer)
        self._kind = type(optimizer)
        self.updater = self._new_updater()

    def _new_updater(self) -> BuiltIn | OnShards:
        if self.scalars is None:
            return BuiltIn(self.buckets, self._kind)
        return OnShards(self.buckets, self.scalars)

    @property
    def optimizer(self) -> Optimizer:
        if (optimizer := self._optimizer()) is None:
            raise StateError(
                "The optimizer that sync_gradients was given has been deleted. To change it, call "
                "remove() on the handle, and then sync_gradients again."
            )
        return optimizer

    def groups_by_name(self) -> dict[str, int]:
        groups = self.optimizer.param_groups
        numbers = {id(p): number for number, group in enumerate(groups) for p in group["params"]}
        found = ((name, numbers.get(id(h.parameter()))) for name, h in self.buckets.held.items())
        return {name: number for name, number in found if number is not None}

    # ---- Updates

    def plan(self) -> GroupOf | None:
        """Each tensor's group in this update, or None if there is none to make."""
        buckets, groups = self.buckets, self.groups_by_name()
        group_of: GroupOf = [None] * len(buckets.held)
        for name, number in groups.items():
            held = buckets.held[name]
            if self.require_current(held):
                group_of[held.index] = number
        if buckets.outcome.is_spent:
            return None
        self.changes.note(buckets.reclaim())
        if changed := self.changes.found():
            raise StateError(
                f"'{changed[0]}' was changed between backward() and step(), where a parameter "
                "server cannot take that. Change it after step(), or use strategy='sharded'."
            )
        optimizer = self.optimizer
        on_shards = needs_shards(optimizer, optimizer.param_groups, buckets.has_servers)
        if on_shards and self.scalars is None:
            raise UnsupportedError(
                "A group has turned on amsgrad or maximize since sync_gradients. After such a "
                "change, call optimizer.load_state_dict(optimizer.state_dict())."
            )
        return group_of

    def require_current(self, held: Held) -> bool:
        """False if the parameter has no gradient."""
        parameter, outcome = held.parameter(), self.buckets.outcome
        if parameter is None or (gradient := parameter.grad) is None:
            return False
        if not isinstance(gradient, SpreadGradient):
            problem = (
                "has not been averaged. Run the last backward pass outside of no_sync(), and "
                "assign nothing but None to .grad"
            )
        elif gradient.note.is_zeroed:
            problem = "has been zeroed. To leave a parameter out, set its .grad to None"
        elif outcome.is_spent:
            problem = "has been applied. Call step() once for each backward pass"
        elif held.spec.name in outcome.stale:
            problem = (
                "was added to an earlier step's, which is gone. Call zero_grad() between steps, "
                "and accumulate under no_sync()"
            )
        else:
            return True
        raise StateError(f"The gradient of '{held.spec.name}' {problem}.")

    def update(self, groups: Sequence[Group], group_of: GroupOf, double: Optimizer) -> None:
        """Collective. On shards, `double` has just stepped them."""
        if isinstance(self.updater, OnShards):
            self.updater.publish(double)
        else:
            self.updater.update(groups, group_of)
        self.changes.forget()

    def follow_update(self, settings: Sequence[Group], group_of: GroupOf) -> None:
        """For a rank that has joined: its shard still takes the others' steps."""
        optimizer = self.optimizer
        own = itertools.chain(optimizer.param_groups, itertools.repeat(optimizer.defaults))
        groups: list[Group] = [settings_of(next(own)) | sent | {"params": []} for sent in settings]
        double = stand_in(optimizer, groups, {})
        if isinstance(self.updater, OnShards):
            self.updater.lend(group_of, groups, double.state)
            run_step(double)
            write_back(double, optimizer)
        self.update(groups, group_of, double)

    # ---- State

    def gather(self, names: Sequence[str]) -> dict[str, State]:
        """Collective."""
        return {name: self.updater.gather(self.buckets.held[name]) for name in names}

    def load(self, states: Mapping[str, State], on_shards: bool) -> None:
        """Collective. Replaces all state."""
        if on_shards and self.scalars is None:
            for held in self.buckets.held.values():
                self.updater.load(held, {})
        if on_shards != (self.scalars is not None):
            self.scalars = scalars_of(self.optimizer) if on_shards else None
            self.updater = self._new_updater()
        for name in self.buckets.held:
            self.load_one(name, states.get(name, {}))

    def load_one(self, name: str, state: State) -> None:
        if self.updater.load(self.buckets.held[name], state):
            self.changes.note([name])

    def send_parameters(self, names: Sequence[str]) -> None:
        """Collective. Gives the servers these parameters as they lie, and keeps their state."""
        for name in names:
            self.load_one(name, self.updater.gather(self.buckets.held[name]))
        self.changes.forget()
