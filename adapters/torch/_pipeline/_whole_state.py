"""The state of the whole model and its optimizer, under the plain model's names."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from libddp import ArgumentError, MismatchError
from libddp.pipeline._grid import Grid

from .._state import send_state
from ._batches import map_tensors


def _gather(grid: Grid, call: str, own: Callable[[], Any], root: int | None) -> list[Any]:
    """Each stage's state on the CPU, from the first replica. Ranks but the root keep nothing."""

    def prepare() -> tuple[Any, dict[str, Any], None]:
        if root is not None and root not in range(grid.comm.size):
            raise ArgumentError(f"root is {root!r}, but the ranks are 0 to {grid.comm.size - 1}.")
        return own(), {"call": call, "root": root}, None

    state, _ = grid.agree(prepare)
    states = []
    for stage in range(grid.stages):
        source, held = grid.rank_of(stage, 0), {}
        if source == grid.comm.rank:
            held["state"] = map_tensors(lambda t: t.detach().to("cpu", copy=True), state)
        send_state(grid.comm, source, [held])
        if root in (None, grid.comm.rank):
            states.append(held["state"])
    return states


class WholeState:
    def __init__(self, grid: Grid, parts: Sequence[nn.Sequential]) -> None:
        self._grid = grid
        self._module = parts[grid.stage]
        self._keys = [key for part in parts for key in part.state_dict()]
        first_names: dict[int, str] = {}
        for part in parts:
            for name, parameter in part.named_parameters():
                first_names.setdefault(id(parameter), name)
        self._order = {name: place for place, name in enumerate(first_names.values())}
        # From this stage's name to the model's, which differ if an earlier stage has it too.
        self._names = {name: first_names[id(p)] for name, p in self._module.named_parameters()}

    def gather_model(self, root: int | None) -> dict[str, Any]:
        def own() -> list[Any]:
            state = self._module.state_dict()
            return [state, getattr(state, "_metadata", {})]

        whole: OrderedDict[str, Any] = OrderedDict()
        versions = vars(whole)["_metadata"] = OrderedDict()
        for state, metadata in _gather(self._grid, "state_dict", own, root):
            whole.update(state)
            versions.update(metadata)
        return whole

    def load_model(self, state: Mapping[str, Any]) -> None:
        expected = set(self._keys)
        missing = [f"lacks '{key}'" for key in self._keys if key not in state]
        extra = [f"has '{key}', which the model does not" for key in state if key not in expected]
        if missing or extra:
            raise ArgumentError(f"The state {(missing + extra)[0]}. Pass the whole model's.")
        own = OrderedDict((key, state[key]) for key in self._module.state_dict())
        vars(own)["_metadata"] = getattr(state, "_metadata", None)
        self._module.load_state_dict(own)

    def _name_members(self, optimizer: Optimizer) -> list[dict[int, str]]:
        """For each group: this stage's parameters, by their numbers in the optimizer's state."""
        names = {id(p): self._names[name] for name, p in self._module.named_parameters()}
        groups, start = [], 0
        for group in optimizer.param_groups:
            members: list[Tensor] = group["params"]
            groups.append({n: names[id(p)] for n, p in enumerate(members, start) if id(p) in names})
            start += len(members)
        return groups

    def gather_optimizer(self, optimizer: Optimizer, root: int | None) -> dict[str, Any]:
        def own() -> dict[str, Any]:
            saved, members = optimizer.state_dict(), self._name_members(optimizer)
            names = {number: name for group in members for number, name in group.items()}
            return {
                "state": {names[n]: state for n, state in saved["state"].items() if n in names},
                "param_groups": [
                    _settings_of(group) | {"params": list(named.values())}
                    for group, named in zip(saved["param_groups"], members, strict=True)
                ],
            }

        call = f"optimizer_state_dict of {len(optimizer.param_groups)} groups"
        stages = _gather(self._grid, call, own, root)
        if not stages:
            return {}
        state = {name: found for stage in stages for name, found in stage["state"].items()}
        return {
            "state": {name: state[name] for name in self._order if name in state},
            "param_groups": [
                self._merge(groups)
                for groups in zip(*(stage["param_groups"] for stage in stages), strict=True)
            ],
        }

    def _merge(self, groups: Sequence[dict[str, Any]]) -> dict[str, Any]:
        used = [group for group in groups if group["params"]] or [groups[0]]
        for group in used:
            if repr(_settings_of(group)) != repr(_settings_of(used[0])):
                raise MismatchError(
                    f"'{used[0]['params'][0]}' and '{group['params'][0]}' are in the same group of "
                    "their stages' optimizers, but with different settings. Give every stage the "
                    "same groups, even if some are empty."
                )
        names = {name for group in used for name in group["params"]}
        return used[0] | {"params": sorted(names, key=self._order.__getitem__)}

    def load_optimizer(self, optimizer: Optimizer, whole: Mapping[str, Any]) -> None:
        members, groups = self._name_members(optimizer), optimizer.state_dict()["param_groups"]
        if len(whole["param_groups"]) != len(groups):
            raise ArgumentError(
                f"The state has {len(whole['param_groups'])} parameter groups, and the optimizer "
                f"has {len(groups)}. Give every stage all the groups, even if some are empty."
            )
        state = {}
        for group, named, saved in zip(groups, members, whole["param_groups"], strict=True):
            listed = set(saved["params"])
            for number, name in named.items():
                if name not in listed:
                    raise ArgumentError(
                        f"The state does not have '{name}' in the same group as the optimizer "
                        "does. Pass what optimizer_state_dict() gave for the same groups."
                    )
                if name in whole["state"]:
                    state[number] = map_tensors(Tensor.clone, whole["state"][name])
            group.update(_settings_of(saved))
        optimizer.load_state_dict({"state": state, "param_groups": groups})


def _settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}
