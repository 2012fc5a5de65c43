"""torch.amp.GradScaler's interface over the library's loss scaler and fused pass."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from libddp import ArgumentError, Communicator, LossScaler, MismatchError, StateError, Statistics

from . import _backward, _internals, _tensors
from ._device import DeviceScale, DeviceStatistics, Found, are_equal, stream_of
from ._reduced import Reduced, gradients_of
from ._replica import begin_scaled_backward
from ._shares import Share, shares_of
from ._slot import tensor_over
from ._spread import SpreadShare, is_spread, split_spread
from ._team import Team, team_of
from ._wire import capsule_of


class GradScaler(torch.amp.GradScaler):
    """As torch.amp.GradScaler, and all ranks always take the same decision to skip a step.

    Once it has seen that nothing touches a model's gradients between `backward()` and `unscale_()`
    or `step()`, they are unscaled while they are reduced. It follows the loss to a GPU, and then
    waits for that only in `step()`, and only if the optimizer is not fused.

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
        if enabled and torch.device(device).type not in ("cpu", "cuda"):
            raise ArgumentError(f"device is {device!r}. Pass 'cpu' or 'cuda'.")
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
        self._found: dict[int, Found | None] = {}
        self._stepped: set[int] = set()
        # Once the scaler is on a GPU: where it keeps the scale, and that of this step.
        self._live_scale: Tensor | None = None
        self._gpu_scale: DeviceScale | None = None
        Reduced.is_wanted |= enabled

    def _scale_on(self, device: torch.device) -> DeviceScale:
        if self._gpu_scale is None:
            known = self._scaler.scale
            live = self._scaler.move(device.index, stream=stream_of(device))
            self._live_scale = tensor_over(live)[0]
            self._gpu_scale = DeviceScale(self._scaler, self._live_scale, known)
        if self._gpu_scale.value.device != device:
            raise ArgumentError(
                f"This scaler is on {self._gpu_scale.value.device}, but got a tensor on {device}. "
                "Start a rank for each GPU."
            )
        return self._gpu_scale

    def _note_new_scale(self, known: float | None) -> None:
        if self._gpu_scale is not None and self._live_scale is not None:
            self._gpu_scale.scaler = None
            self._gpu_scale = DeviceScale(self._scaler, self._live_scale, known)

    @_internals.never_compiled
    def scale(self, outputs: Any) -> Any:
        if not self.is_enabled():
            return outputs
        if isinstance(outputs, Tensor):
            scale: float | DeviceScale
            if outputs.is_cuda:
                scale = self._scale_on(outputs.device)
                scaled = outputs * scale.value
            else:
                scale = self._scaler.scale
                scaled = outputs * _as_factor(scale, outputs.dtype)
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
        if _internals.backward_id() == -1:
            _backward.settle()
        spread, whole = split_spread(p for group in optimizer.param_groups for p in group["params"])
        shares = shares_of(whole)
        for share in shares:
            _refuse_float16(share)
        on_gpu = [self._unscale_on_gpu(share) for share in shares if share.device.type == "cuda"]
        results = [self._unscale(share) for share in shares if share.device.type != "cuda"]
        results += [share.unscale(self._gpu_scale or self._scaler.scale) for share in spread]
        worst = next((found for found in results if found.not_finite), Statistics())
        merged = None
        if self._gpu_scale is not None:
            merged = DeviceStatistics.overflow_of(self._gpu_scale.value.device, on_gpu)
        for team in self._teams(shares, spread):
            worst = self._agree(team, shares, worst, merged)
        if merged is not None and worst.not_finite:
            merged.not_finite.fill_(1)
        self._found[id(optimizer)] = (merged or worst) if shares or spread or self._comm else None

    def _unscale(self, share: Share) -> Statistics:
        """Only whether and where a value is not finite holds for the whole share."""
        scale, reduced = self._scaler.scale, share.reduced
        if reduced is None:
            return _tensors.scale(gradients_of(share.parameters), 1 / scale)
        of_step = reduced.statistics
        assert isinstance(of_step, Statistics)
        if _claim_early(share, scale):
            if share.is_unchanged and not of_step.not_finite:
                return of_step
            found = _tensors.measure(gradients_of(share.parameters))
        else:
            found = _tensors.scale(gradients_of(share.parameters), 1 / scale)
        return of_step if found.not_finite and share.is_unchanged and of_step.not_finite else found

    def _unscale_on_gpu(self, share: Share) -> Found:
        is_early = _claim_early(share, self._scale_on(share.device))
        if share.reduced is not None and is_early and share.is_whole and share.is_unchanged:
            return share.reduced.statistics
        unscale = None if is_early else self._scaler
        return _tensors.measure_on_gpu(gradients_of(share.parameters), share.device, unscale)

    def _teams(self, shares: list[Share], spread: list[SpreadShare]) -> list[Team]:
        teams = [share.replica.team for share in shares if share.replica]
        teams += [share.replica.team for share in spread]
        while self._comm is not None and self._comm.successor is not None:
            self._comm = self._comm.successor
        return list(dict.fromkeys(teams + ([team_of(self._comm)] if self._comm else [])))

    def _agree(
        self, team: Team, shares: list[Share], found: Statistics, on_gpu: DeviceStatistics | None
    ) -> Statistics:
        """A rank may have changed its gradients, or hold some of its own. Updates `on_gpu`."""
        untouched = {
            s.replica.number: s.is_unchanged for s in shares if s.replica and s.replica.team is team
        }
        is_common = 0 < len(shares) == sum(untouched.values())
        own_scale = self._scaler.scale if self._gpu_scale is None else self._gpu_scale.known
        votes = team.vote(
            [own_scale, found if found.not_finite else None],
            untouched,
            None if on_gpu is None else on_gpu.not_finite,
            on_gpu is not None and not is_common,
        )
        scales = [(rank, scale) for rank, (scale, _) in votes.items() if scale is not None]
        for rank, scale in scales:
            first, usual = scales[0]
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
            found = self._found[id(optimizer)]
            # A rank that has joined would still update its part of a spread optimizer.
            if (
                isinstance(found, DeviceStatistics)
                and _internals.skips_on_device(optimizer)
                and not is_spread(optimizer)
            ):
                return _step_unless(found.not_finite, optimizer, args, kwargs)
            if found is not None and found.not_finite:
                return None
        result: float | None = optimizer.step(*args, **kwargs)
        return result

    @_internals.never_compiled
    def update(self, new_scale: float | Tensor | None = None) -> None:
        if not self.is_enabled():
            return
        if new_scale is not None:
            self._scaler.configure(scale=new_scale)
            self._note_new_scale(self._scaler.scale)
        elif not self._found:
            raise StateError("update() has no step to count. Call step() or unscale_() first.")
        results = [found for found in self._found.values() if found is not None]
        self._found, self._stepped = {}, set()
        if new_scale is not None or not results:
            return
        if self._gpu_scale is None:
            on_host = [found for found in results if isinstance(found, Statistics)]
            self._scaler.update(max(on_host, key=lambda found: found.not_finite))
            return
        device, worst = self._gpu_scale.value.device, results[0]
        if len(results) > 1 or isinstance(worst, Statistics):
            worst = DeviceStatistics.overflow_of(device, results)
        try:
            self._scaler.update_on_device(capsule_of(worst.values), stream=stream_of(device))
        finally:  # an error is of an earlier step, and this one counts all the same
            self._note_new_scale(None)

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
            self._note_new_scale(self._scaler.scale)
            self._found, self._stepped = {}, set()

    def __getstate__(self) -> dict[str, Any]:
        if self._found or self._comm:
            raise StateError(
                "A GradScaler in mid-step or with a comm cannot be pickled. Save its state_dict()."
            )
        return self.__dict__ | {"_live_scale": None, "_gpu_scale": None}


def _as_factor(scale: float, dtype: torch.dtype) -> float | Tensor:
    """As torch's, it is a float32 and widens a 16-bit loss. For float32 a number does the same."""
    if dtype is torch.float32:
        return scale
    return torch.tensor(scale, dtype=torch.float32, device="cpu")


def _claim_early(share: Share, scale: float | DeviceScale) -> bool:
    """Whether the reduction has taken this scale off. If not, the gradients have theirs again."""
    reduced, keys = share.reduced, set(map(id, share.parameters.values()))
    if reduced is None:
        return False
    if keys <= reduced.early and are_equal(reduced.unscaled_by, scale):
        reduced.early -= keys
        return True
    reduced.restore_scale(share.parameters.values())
    return False


def _step_unless(
    overflow: Tensor, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> float | None:
    vars(optimizer).update(found_inf=overflow, grad_scale=None)
    try:
        result: float | None = optimizer.step(*args, **kwargs)
    finally:
        del vars(optimizer)["found_inf"], vars(optimizer)["grad_scale"]
    return result


def _refuse_float16(share: Share) -> None:
    for name, parameter in share.parameters.items():
        if parameter.grad is not None and parameter.grad.dtype is torch.float16:
            raise ArgumentError(
                f"'{name}' has a float16 gradient, which would underflow if it were unscaled. Use "
                "torch.autocast with float32 parameters, or step float32 master weights."
            )
