"""A replica whose parameters lie in its bucket set, and whose optimizer is spread."""

import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from libddp import ArgumentError, Error, MismatchError, Statistics, UnsupportedError

from .._backward import BackwardPass
from .._device import Scale
from .._inventory import Spec, parameters_of
from .._replica import Replica, Status
from .._team import Role, Team
from .._wire import broadcast_tensors
from . import _hooks
from ._holding import By, HoldingBuckets, Outcome, flat, require_holdable
from ._leftovers import Leftovers
from ._optimizer import GroupOf, SpreadOptimizer, as_plain, needs_shards, require_fitting
from ._placeholder import SpreadGradient
from ._probe import scalars_of
from ._send import send
from ._stand_in import Group, State, settings_of

# What the ranks announce. Each is worded for the error about a rank that does not come.
_CLIP = "clipping"
_UPDATE = "optimizer.step()"
_GATHER = "optimizer.state_dict()"
_LOAD = "optimizer.load_state_dict()"
_REMOVE = "remove()"


class SpreadReplica(Replica):
    spread: SpreadOptimizer

    def __init__(self, model: nn.Module, team: Team, optimizer: Optimizer, **options: Any) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._holding: HoldingBuckets | None = None
        self._scalars: dict[str, bool] | None = None
        self._leftovers = Leftovers()
        super().__init__(model, team, **options)
        _hooks.attach(optimizer, self)

    @property
    def _unscales(self) -> bool:
        return True  # nobody can look at the gradients before a scaler does

    # ---- Setting up, and following the model

    def _check_start(self, parameters: dict[str, Tensor]) -> None:
        optimizer = self._optimizer()
        assert optimizer is not None
        given = {id(p) for group in optimizer.param_groups for p in group["params"]}
        if not any(id(parameter) in given for parameter in parameters.values()):
            raise ArgumentError(
                "The optimizer has none of the model's parameters. Build it from "
                "model.parameters(), after any conversion that replaces them."
            )
        if self._needs_shards(optimizer):
            self._scalars = scalars_of(optimizer)
        for name, parameter in parameters.items():
            require_fitting(optimizer, name, parameter.shape, optimizer.state.get(parameter, {}))

    def _needs_shards(self, optimizer: Optimizer) -> bool:
        has_servers = self._options.strategy == "parameter_server"
        is_on_gpu = any(spec.is_cuda and spec.grad_dtype for spec in self._specs)
        return needs_shards(optimizer, optimizer.param_groups, has_servers) or is_on_gpu

    def scan(self) -> dict[str, Tensor]:
        parameters = super().scan()
        if self._holding is None or not self._fits(parameters):
            require_holdable(self._specs, parameters)
        else:
            self.spread.changes.note(self._holding.reclaim())
        return parameters

    def _fits(self, parameters: dict[str, Tensor]) -> bool:
        holding = self._holding
        return holding is not None and super()._fits(parameters) and holding.are_for(parameters)

    def _make_buckets(self, specs: list[Spec]) -> None:
        old = None if self._holding is None else self.spread
        optimizer = old.optimizer if old else self._optimizer()
        assert optimizer is not None
        parameters = parameters_of(self.model.modules())
        holding = HoldingBuckets(self.comm, specs, self._options, self.team.gpu, parameters)
        scalars = old.scalars if old else self._scalars
        if old and scalars is None and self._needs_shards(optimizer):
            scalars = scalars_of(optimizer)
        self.spread = SpreadOptimizer(optimizer, holding, scalars)
        self._buckets = self._holding = holding
        if old:
            self._move_state(old, parameters)
            return
        # As with the parameters, rank 0's counts.
        states = {name: optimizer.state.get(parameters[name], {}) for name in holding.held}
        states, on_shards = send(self.comm, (states, scalars is not None), 0)
        if any(states.values()) or on_shards != (scalars is not None):
            self.spread.load(states, on_shards)
        for name in holding.held:
            optimizer.state.pop(parameters[name], None)

    def _move_state(self, old: SpreadOptimizer, parameters: dict[str, Tensor]) -> None:
        """A tensor at a time, so that no rank holds it all. Torch keeps a frozen one's."""
        optimizer, groups = old.optimizer, old.groups_by_name()
        names = {id(parameter): name for name, parameter in parameters.items()}
        for old_name, number in groups.items():
            parameter = old.buckets.held[old_name].parameter()
            assert parameter is not None
            if not (state := old.gather([old_name])[old_name]):
                continue
            if (name := names.get(id(parameter))) is None:
                state = as_plain(state, parameter, optimizer.param_groups[number])
            if name in self.spread.buckets.held:
                self._adopt(name, state)
            else:
                optimizer.state[parameter] = state
        for name in self.spread.buckets.held:
            if state := optimizer.state.pop(parameters[name], {}):
                self._adopt(name, state)
        old.buckets.close()
        self._leftovers.lose_parts()

    def _adopt(self, name: str, state: State) -> None:
        shape = self.spread.buckets.held[name].spec.shape
        require_fitting(self.spread.optimizer, name, shape, state)
        self.spread.load_one(name, state)

    def remove(self) -> None:
        """Collective, unless the communicator has failed."""
        try:
            if self._holding is not None and _hooks.is_spread(self._optimizer()):
                self._give_state_back()
        finally:
            _hooks.detach(self)
            super().remove()

    def _give_state_back(self) -> None:
        if self.comm.failure() is not None:
            warnings.warn(
                "The optimizer's state was spread over a job that has failed, so it starts afresh. "
                "Load a checkpoint.",
                RuntimeWarning,
                stacklevel=4,
            )
            return
        optimizer, states = self.spread.optimizer, self._gather(_REMOVE)
        _hooks.detach(self)
        names = {id(held.parameter()): name for name, held in self.spread.buckets.held.items()}
        own = set(map(id, parameters_of(self.model.modules()).values()))
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                frozen = optimizer.state.get(parameter) if id(parameter) in own else None
                if state := states.pop(names.get(id(parameter), ""), frozen):
                    optimizer.state[parameter] = as_plain(state, parameter, group)

    # ---- A step

    def _on_gradient(self, parameter: Tensor) -> None:
        if type(parameter.grad) is SpreadGradient:
            self._leftovers.collect(self.spread.buckets)
        super()._on_gradient(parameter)

    def _enter(self, backward: BackwardPass, arriving: Tensor) -> bool:
        self._leftovers.collect(self.spread.buckets)
        return super()._enter(backward, arriving)

    def _may_launch(self) -> bool:
        return super()._may_launch() and not self.spread.changes.found()

    def end_step(self, roles: Sequence[Role]) -> Error | Warning | None:
        try:
            self._leftovers.collect(self.spread.buckets)
            return super().end_step(roles)
        finally:
            self._leftovers = Leftovers()

    def _loose_gradients(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        for parameter in parameters.values():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        return {}

    def _status(
        self, role: Role, parameters: dict[str, Tensor], buffers: dict[str, Tensor]
    ) -> tuple[Status, dict[str, Tensor]]:
        status, loose = super()._status(role, parameters, buffers)
        if self.weight.was_cleared:
            self._leftovers = Leftovers()
        left, changed = self._leftovers, self.spread.changes.found()
        return status._replace(spread=[list(left.kept), left.stale, changed]), loose

    def _check_models(
        self, statuses: Sequence[Status], present: Sequence[int], buffers: dict[str, Tensor]
    ) -> Error | None:
        if found := super()._check_models(statuses, present, buffers):
            return found
        changed = [rank for rank in present if statuses[rank].changed]
        if changed and len(present) < len(statuses):
            return UnsupportedError(
                "The model has changed while a rank that has run out of data holds a part of the "
                "optimizer's state. Change it outside of join()."
            )
        if 0 < len(changed) < len(present):
            return MismatchError(
                f"Rank {changed[0]} has replaced a parameter, and another rank has not. All ranks "
                "must change the model at the same step."
            )
        if len({str(status.spread[:2]) for status in statuses if status.weight}) > 1:
            return MismatchError(
                "Some ranks have cleared gradients that others still add to. All ranks must call "
                "zero_grad() at the same steps."
            )
        return None

    def _reduce(
        self,
        role: Role,
        parameters: dict[str, Tensor],
        loose: dict[str, Tensor],
        statuses: Sequence[Status],
    ) -> None:
        buckets, left = self.spread.buckets, self._leftovers
        if not any(status.changed for status in statuses):
            self._send_changes(statuses)
            kept, stale, _ = next((s.spread for s in statuses if s.weight), ((), (), ()))
            left.adopt(buckets, kept, stale)
        if statuses[self.comm.rank].weight:
            for name in (*left.zeroed, *left.kept):
                slot, parameter = buckets.slots.get(name), parameters.get(name)
                if slot and parameter is not None and parameter.grad is None and not slot.ready:
                    parameter.grad = slot.tensor().zero_()
        super()._reduce(role, parameters, loose, statuses)

    def _send_changes(self, statuses: Sequence[Status]) -> None:
        """What only some ranks wrote is either undone by now, or drift, which is reported."""
        if not any(status.spread[2] for status in statuses):
            return
        counting = [rank for rank, status in enumerate(statuses) if status.weight]
        ranks = counting or [rank for rank, status in enumerate(statuses) if status.spread[2]]
        changes = [statuses[rank].spread[2] for rank in ranks]
        if all(changes):
            names = sorted({name for found in changes for name in found})
            self._update_joined(names, ranks[0])
            self.spread.send_parameters(names)
        self.spread.changes.forget()

    def _update_joined(self, names: Iterable[str], source: int) -> None:
        """A rank that has joined lacks what the loop writes to parameters, such as a clamp."""
        if self.team.missed:
            places = [flat(self.spread.buckets.held[name].place.tensor()) for name in names]
            broadcast_tensors(self.comm, "libddp.torch parameters", places, source)

    def _show(
        self,
        role: Role,
        parameters: dict[str, Tensor],
        unfilled: set[int],
        means: dict[str, Tensor],
        unscaled_by: Scale,
    ) -> list[str]:
        buckets, left = self.spread.buckets, self._leftovers
        unused = [name for name, held in buckets.held.items() if held.index in unfilled]
        absent = set(unused).difference(left.stale)
        shown = [name for name in buckets.held if name not in absent]
        buckets.outcome = Outcome(unscaled_by, False, not buckets.held, shown, left.stale)
        if left.kept:
            buckets.add(left.kept)
        if role is not Role.JOINED:
            for name, held in buckets.held.items():
                held.placeholder.note.is_zeroed = False
                parameters[name].grad = None if name in absent else held.placeholder
        return unused

    # ---- What follows a step. Ranks that have joined learn of each from a request.

    def _request(self, task: str, details: Any = None) -> list[int]:
        return self.team.request(self.number, task, details)

    def serve(self, task: str, details: Any, ranks: Sequence[int]) -> None:
        with torch.no_grad():
            if task == _CLIP:
                self.spread.buckets.clip(details[0], Statistics(*details[1]), details[2])
            elif task == _UPDATE:
                self._update_joined(self._sharded_names(), ranks[0])
                self.spread.follow_update(*details)
            elif task == _LOAD:
                self.spread.load(send(self.comm, None, ranks[0]), details)
            else:
                for name in details:
                    self.spread.gather([name])

    def clip(self, limit: float, found: Statistics, by: By) -> None:
        if self.team.missed:
            self._request(_CLIP, [limit, found, by])
        self.spread.buckets.clip(limit, found, by)

    def announce_update(self, group_of: GroupOf) -> None:
        """The library compares the settings of its own optimizers, but does not see torch's."""
        if self.team.missed or self.spread.scalars is not None:
            groups = self.spread.optimizer.param_groups
            ranks = self._request(_UPDATE, [[_as_json(group) for group in groups], group_of])
            self._update_joined(self._sharded_names(), ranks[0])

    def _sharded_names(self) -> Iterable[str]:
        buckets = self.spread.buckets
        return () if buckets.has_servers else buckets.held

    def gather_state(self) -> dict[str, State]:
        return self._gather(_GATHER)

    def _gather(self, task: str) -> dict[str, State]:
        names = list(self.spread.groups_by_name())
        self._request(task, names)
        with self.team.abort_on_error():
            return self.spread.gather(names)

    def load_state(self, states: Mapping[str, State]) -> None:
        on_shards = self._needs_shards(self.spread.optimizer)
        ranks = self._request(_LOAD, on_shards)
        with self.team.abort_on_error():
            if len(ranks) < self.comm.size:
                states = send(self.comm, dict(states), ranks[0])
            self.spread.load(states, on_shards)


def _as_json(group: Group) -> Group:
    """Leaves out what is no plain setting, such as a function."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [plain(item) for item in value]
        if getattr(value, "shape", None) in ((), (1,)):
            return value.item()
        if value is None or isinstance(value, int | float | str):
            return value
        raise TypeError

    settings = {}
    for key, value in settings_of(group).items():
        try:
            settings[key] = plain(value)
        except TypeError:
            continue
    return settings
