"""torch.optim's SGD, Adam and AdamW as the library's own optimizers."""

from collections.abc import Sequence

import torch
from torch import Tensor

import libddp

from ._holding import Held, HoldingBuckets, flat, follow
from ._stand_in import Group, State

MASTER = "master"
_KINDS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


def obstacle(kind: type[torch.optim.Optimizer], groups: Sequence[Group]) -> str | None:
    """What the library's kernels lack for this optimizer, if anything."""
    if kind not in _KINDS:
        return kind.__name__
    lacking = (key for group in groups for key in ("amsgrad", "maximize") if group.get(key))
    return next((f"{kind.__name__} with {key}" for key in lacking), None)


def has_foreign_state(kind: type[torch.optim.Optimizer], state: State) -> bool:
    keys = state.keys() - {MASTER}
    if kind is torch.optim.SGD:
        return not keys <= {"momentum_buffer"}
    return kind in _KINDS and bool(keys) and not keys >= {"step", "exp_avg", "exp_avg_sq"}


class BuiltIn:
    """The state lies in the set, or on its servers."""

    def __init__(self, buckets: HoldingBuckets, kind: type[torch.optim.Optimizer]) -> None:
        self._buckets = buckets
        self._is_sgd = kind is torch.optim.SGD

    @property
    def state_bytes(self) -> int:
        return self._buckets.set.state_bytes if self._buckets.held else 0

    def update(self, groups: Sequence[Group], group_of: Sequence[int | None]) -> None:
        self._buckets.update([self._translate(group) for group in groups], group_of)

    def _translate(self, group: Group) -> libddp.Optimizer:
        rate, decay = float(group["lr"]), float(group["weight_decay"])
        if self._is_sgd:
            momentum, dampening = float(group["momentum"]), float(group["dampening"])
            # Torch ignores both without momentum.
            rest = (dampening, bool(group["nesterov"])) if momentum else (0.0, False)
            return libddp.Optimizer("sgd", rate, decay, momentum, *rest)
        beta1, beta2 = map(float, group["betas"])
        return libddp.Optimizer(
            "adamw" if group["decoupled_weight_decay"] else "adam",
            rate,
            decay,
            beta1=beta1,
            beta2=beta2,
            epsilon=float(group["eps"]),
        )

    def gather(self, held: Held) -> State:
        first = held.new_state()
        second = None if self._is_sgd else held.new_state()
        master = held.new_state() if held.has_master else None
        updates = self._buckets.set.gather_state(
            held.index, master=_flat(master), first_moment=flat(first), second_moment=_flat(second)
        )
        if not updates:
            return {}
        state: State = {}
        if second is not None:
            step = torch.tensor(float(updates), device="cpu")
            state = {"step": step, "exp_avg": first, "exp_avg_sq": second}
        elif first.any():
            state = {"momentum_buffer": first}
        if master is not None:
            state[MASTER] = follow(master, held.place.tensor())
        return state

    def load(self, held: Held, state: State) -> bool:
        """Leaves the parameter as it is. True if the servers then have another."""

        def array(key: str) -> Tensor | None:
            return None if state.get(key) is None else held.flat_state(state[key])

        first = array("momentum_buffer" if self._is_sgd else "exp_avg")
        master = array(MASTER) if held.has_master else None
        updates = int(state.get("step", first is not None or master is not None))
        parameter = held.place.tensor()
        before = parameter if master is None else parameter.clone()
        self._buckets.set.load_state(
            held.index,
            updates,
            master=master,
            first_moment=first,
            second_moment=array("exp_avg_sq"),
        )
        if master is None or torch.equal(before, parameter):
            return False
        parameter.copy_(before)  # the master fits once the model is loaded too
        return True


def _flat(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else flat(tensor)
