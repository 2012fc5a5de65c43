"""torch.amp.GradScaler's interface over the library's loss scaler and fused pass."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from libddp import ArgumentError, Communicator, LossScaler, MismatchError, StateError, Statistics

from . import _internals, _tensors
from ._reduced import Reduced, gradients_of
from ._replica import begin_scaled_backward
from ._shares import Share, shares_of
from ._team import Team, team_of


class GradScaler(torch.amp.GradScaler):
    """As torch.amp.GradScaler, and all ranks always take the same decision to skip a step.

    Once it has seen that nothing touches a model's gradients between `backward()` and `unscale_()`
    or `step()`, they are unscaled while they are reduced.

    Args:
        min_scale: The floor. A scale that is stuck there raises NotFiniteError in `update()`.
        max_scale: The ceiling.
        hysteresis: The scale backs off from this many overflows in a row on.
        is_static: The scale never changes.
        comm: Its ranks skip together, even if no parameter is under `sync_gradients`.
    """

    def __init__(
        self,
        device: str = "cpu",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        min_scale: float | None = None,
        max_scale: float | None = None,
        hysteresis: int = 1,
        is_static: bool = False,
        comm: Communicator | None = None,
    ) -> None:
        if enabled and torch.device(device).type != "cpu":
            raise ArgumentError(
                f"device is {device!r}, and this libddp serves only CPU tensors. Pass 'cpu'."
            )
        super().__init__("cpu", enabled=enabled)
        bounds = {"min_scale": min_scale, "max_scale": max_scale}
        self._scaler = LossScaler(
            init_scale,
            growth_factor=growth_factor,
            backoff_factor=backoff_factor,
            growth_interval=growth_interval,
            hysteresis=hysteresis,
            is_static=is_static,
            **{name: bound for name, bound in bounds.items() if bound is not None},
        )
        self._comm = comm
        # By optimizer, since the last update. None stands for no gradient at all.
        self._found: dict[int, Statistics | None] = {}
        self._stepped: set[int] = set()
        Reduced.is_wanted |= enabled

    @_internals.never_compiled
    def scale(self, outputs: Any) -> Any:
        if not self.is_enabled():
            return outputs
        if isinstance(outputs, Tensor):
            scale = self._scaler.scale
            scaled = outputs * torch.tensor(scale, dtype=torch.float32, device="cpu")
            if scaled.requires_grad:
                scaled.register_hook(functools.partial(begin_scaled_backward, scale))  # type: ignore[no-untyped-call]
            return scaled
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise ArgumentError(
                f"outputs is a {type(outputs).__name__}. Pass a tensor, or an iterable of them."
            )
        each = map(self.scale, outputs)
        return type(outputs)(each) if isinstance(outputs, list | tuple) else each

    @_internals.never_compiled
    def unscale_(self, optimizer: Optimizer) -> None:
        if not self.is_enabled():
            return
        if id(optimizer) in self._found:
            called = "step" if id(optimizer) in self._stepped else "unscale_"
            raise StateError(
                f"unscale_() was called after {called}() on this optimizer. Call update() first."
            )
        shares = shares_of(p for group in optimizer.param_groups for p in group["params"])
        for share in shares:
            _refuse_float16(share)
        results = [self._unscale(share) for share in shares]
        worst = next((found for found in results if found.not_finite), Statistics())
        for team in self._teams(shares):
            worst = self._agree(team, shares, worst)
        self._found[id(optimizer)] = worst if shares or self._comm else None

    def _unscale(self, share: Share) -> Statistics:
        """Only whether and where a value is not finite holds for the whole share."""
        scale, reduced = self._scaler.scale, share.reduced
        if reduced is None:
            return _tensors.scale(gradients_of(share.parameters), 1 / scale)
        keys = set(map(id, share.parameters.values()))
        if reduced.unscaled_by == scale and keys <= reduced.early:
            reduced.early -= keys
            if share.is_unchanged and not reduced.statistics.not_finite:
                return reduced.statistics
            found = _tensors.measure(gradients_of(share.parameters))
        else:
            reduced.restore_scale(share.parameters.values())
            found = _tensors.scale(gradients_of(share.parameters), 1 / scale)
        is_from_step = found.not_finite and share.is_unchanged and reduced.statistics.not_finite
        return reduced.statistics if is_from_step else found

    def _teams(self, shares: list[Share]) -> list[Team]:
        teams = [share.replica.team for share in shares if share.replica]
        while self._comm is not None and self._comm.successor is not None:
            self._comm = self._comm.successor
        return list(dict.fromkeys(teams + ([team_of(self._comm)] if self._comm else [])))

    def _agree(self, team: Team, shares: list[Share], found: Statistics) -> Statistics:
        """A rank may have changed its gradients, or hold some of its own."""
        untouched = {
            s.replica.number: s.is_unchanged for s in shares if s.replica and s.replica.team is team
        }
        votes = team.vote([self._scaler.scale, found if found.not_finite else None], untouched)
        (first, (usual, _)), *_ = votes.items()
        for rank, (scale, _) in votes.items():
            if scale != usual:
                raise MismatchError(
                    f"Rank {rank} has the loss scale {scale:g}, but rank {first} has {usual:g}. "
                    "Pass the scaler to broadcast_state(), join() and recover()."
                )
        overflows = {rank: Statistics(*fields) for rank, (_, fields) in votes.items() if fields}
        if not overflows:
            return found
        rank, worst = next(iter(overflows.items()))
        is_local = worst.rank is None and len(overflows) < len(votes)
        return worst._replace(rank=rank) if is_local else worst

    @_internals.never_compiled
    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> float | None:
        if self.is_enabled():
            if "closure" in kwargs:
                raise ArgumentError(
                    "A closure's gradients would be scaled and unchecked. Call step() without one."
                )
            if id(optimizer) in self._stepped:
                raise StateError("step() was called twice on this optimizer. Call update() first.")
            if id(optimizer) not in self._found:
                self.unscale_(optimizer)
            self._stepped.add(id(optimizer))
            if (found := self._found[id(optimizer)]) and found.not_finite:
                return None
        result: float | None = optimizer.step(*args, **kwargs)
        return result

    @_internals.never_compiled
    def update(self, new_scale: float | Tensor | None = None) -> None:
        if not self.is_enabled():
            return
        if new_scale is not None:
            self._scaler.configure(scale=new_scale)
        elif not self._found:
            raise StateError("update() has no step to count. Call step() or unscale_() first.")
        results = [found for found in self._found.values() if found is not None]
        self._found, self._stepped = {}, set()
        if new_scale is None and results:
            self._scaler.update(max(results, key=lambda found: found.not_finite))

    def get_scale(self) -> float:
        return self._scaler.scale if self.is_enabled() else 1.0

    def get_growth_factor(self) -> float:
        return self._scaler.state.growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        self._scaler.configure(growth_factor=new_factor)

    def get_backoff_factor(self) -> float:
        return self._scaler.state.backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        self._scaler.configure(backoff_factor=new_factor)

    def get_growth_interval(self) -> int:
        return self._scaler.state.growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        self._scaler.configure(growth_interval=new_interval)

    def state_dict(self) -> dict[str, Any]:
        """torch.amp.GradScaler loads it too."""
        return self._scaler.state_dict() if self.is_enabled() else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes torch.amp.GradScaler's too. A step that has not been counted is forgotten."""
        if self.is_enabled():
            self._scaler.load_state_dict(state_dict)
            self._found, self._stepped = {}, set()

    def __getstate__(self) -> dict[str, Any]:
        if self._found or self._comm:
            raise StateError(
                "A GradScaler in mid-step or with a comm cannot be pickled. Save its state_dict()."
            )
        return self.__dict__.copy()


def _refuse_float16(share: Share) -> None:
    for name, parameter in share.parameters.items():
        if parameter.grad is not None and parameter.grad.dtype is torch.float16:
            raise ArgumentError(
                f"'{name}' has a float16 gradient, which would underflow if it were unscaled. Use "
                "torch.autocast with float32 parameters, or step float32 master weights."
            )
