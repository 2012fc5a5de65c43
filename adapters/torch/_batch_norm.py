"""Batch normalisation over the batches of all ranks."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from libddp import UnsupportedError

from . import _backward, _internals
from ._inventory import require_sendable
from ._replica import Replica, owners, replicas


class SyncBatchNorm(_internals.BatchNormBase):
    """BatchNorm whose training statistics are those of all ranks' batches together.

    It takes the arguments of `torch.nn.BatchNorm1d`, and input of shape (N, C, ...). It
    communicates only in training mode, as a part of a model given to `sync_gradients`; anywhere
    else it is a plain BatchNorm.
    """

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"SyncBatchNorm expected input of shape (N, {self.num_features}, ...), "
                f"but got {tuple(input.shape)}."
            )

    def forward(self, input: Tensor) -> Tensor:
        return self._train(input) if self.training else super().forward(input)

    @_internals.never_compiled
    def _train(self, input: Tensor) -> Tensor:
        replica = self._replica()
        if replica is None or replica.comm.size == 1:
            return super().forward(input)
        self._check_input_dim(input)
        require_sendable("The input of SyncBatchNorm", input)
        layer = f"'{replica.layer_names[id(self)]}' of model {replica.number}"
        if _internals.backward_id() == -1:
            _backward.settle()
        batch = _whole_batch(replica, layer, input.detach())
        # Reading the count waits for a GPU, so a rank that has added more than 1 does not.
        adds_more = input.is_cuda and input.numel() > self.num_features and replica.weight.current
        if not adds_more and batch.count == 1:
            raise ValueError(
                f"SyncBatchNorm {layer} needs more than 1 value per channel over all ranks."
            )
        self._track(batch)
        output: Tensor = _Normalise.apply(
            input, self.weight, self.bias, self.eps, batch, replica, layer
        )
        return output

    def _replica(self) -> Replica | None:
        replica = owners.get(self)
        if replica is None or id(self) not in replica.layer_names:
            for candidate in list(replicas):  # the layer may be new
                candidate.scan()
            replica = owners.get(self)
        return replica if replica is not None and id(self) in replica.layer_names else None

    def _track(self, batch: "_Batch") -> None:
        if not self.track_running_stats or self.num_batches_tracked is None:
            return
        assert self.running_mean is not None and self.running_var is not None
        self.num_batches_tracked.add_(1)
        rate = 1 / self.num_batches_tracked.double() if self.momentum is None else self.momentum
        unbiased = batch.variance * (batch.count / (batch.count - 1).clamp(min=1))
        for running, value in (self.running_mean, batch.mean), (self.running_var, unbiased):
            old = running.double()
            running.data.copy_(old.lerp(value, rate).where(batch.count > 0, old))

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module) -> nn.Module:
        """Replaces the BatchNorm layers in `module`, torch's SyncBatchNorm too, and returns it.

        The new layers hold the same parameters and buffers, so an existing optimizer stays valid.
        """
        layers: dict[nn.Module, nn.Module] = {}
        for name, layer in module.named_modules():
            if isinstance(layer, _internals.BatchNormBase) and not isinstance(layer, cls):
                layers[layer] = cls._from(name, layer)
        for parent in list(module.modules()):
            for name, child in list(_internals.children(parent)):
                if child in layers:
                    setattr(parent, name, layers[child])
        return layers.get(module, module)

    @classmethod
    def _from(cls, name: str, layer: _internals.BatchNormBase) -> "SyncBatchNorm":
        if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
            raise UnsupportedError(f"'{name}' is a lazy module. Run one forward pass first.")
        if type(layer).forward not in (_internals.BatchNormBase.forward, nn.SyncBatchNorm.forward):
            raise UnsupportedError(
                f"'{name}' is a {type(layer).__name__} with a forward method of its own, which "
                "converting would lose. Derive that class from libddp.torch.SyncBatchNorm."
            )
        converted = cls.__new__(cls)
        for key, value in layer.__getstate__().items():  # type: ignore[no-untyped-call]
            if key != "process_group":
                vars(converted)[key] = copy.copy(value) if isinstance(value, dict | set) else value
        return converted


class _Batch(NamedTuple):
    """The statistics of all ranks, for each channel, in float64, and all on the input's device."""

    count: Tensor  # type: ignore[assignment]
    mean: Tensor
    variance: Tensor
    includes_this_rank: Tensor


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_dims(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.dtype).view(-1, *[1] * (like.dim() - 2))


def _whole_batch(replica: Replica, layer: str, input: Tensor) -> _Batch:
    channels = input.shape[1]
    own = input.new_zeros(1 + 2 * channels, dtype=torch.float64)
    if input.numel():
        variance, mean = torch.var_mean(_widened(input), _other_dims(input), correction=0)
        own[1:] = torch.cat([mean, variance])
        own[0].fill_(input.numel() // channels)
    # A batch that its rank leaves out, or is about to, must not spoil the others' statistics.
    included = own.isfinite().all() & (replica.weight.current > 0)
    rows = replica.team.gather_for_layer(f"the forward pass of {layer}", own.where(included, 0))
    counts, means, variances = rows.tensor_split([1, 1 + channels], dim=1)
    count = counts.sum()
    # Merging deviations, unlike sums of squares, loses nothing when the mean is large.
    mean = (counts * means).sum(0) / count
    variance = (counts * (variances + (means - mean).square())).sum(0) / count
    has_any = count > 0
    return _Batch(
        count,
        mean.where(has_any, own[1 : 1 + channels]),
        variance.where(has_any, own[1 + channels :]),
        included & has_any,
    )


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        batch: _Batch,
        replica: Replica,
        layer: str,
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.batch, ctx.replica, ctx.layer = batch, replica, layer
        ctx.inverse_deviation = (batch.variance + eps).rsqrt()
        scale = ctx.inverse_deviation if weight is None else ctx.inverse_deviation * weight
        wide = _widened(input)
        output = (wide - _per_channel(batch.mean, wide)).mul_(_per_channel(scale, wide))
        if bias is not None:
            output.add_(_per_channel(bias, wide))
        return output.to(input.dtype)

    @staticmethod
    @once_differentiable
    @_internals.never_compiled
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        batch, inverse_deviation = ctx.batch, ctx.inverse_deviation
        gradient, wide = _widened(grad_output), _widened(input)
        normalised = wide - _per_channel(batch.mean, wide)
        normalised.mul_(_per_channel(inverse_deviation, wide))
        grad_bias = gradient.sum(_other_dims(input))
        grad_weight = (gradient * normalised).sum(_other_dims(input))

        grad_input = None
        if ctx.needs_input_grad[0]:
            # The buckets will multiply this rank's gradients by its weight. So the other ranks'
            # sums count by their weights, over this rank's.
            own_weight = ctx.replica.weight.current
            included = batch.includes_this_rank & (own_weight > 0)
            sums = (torch.cat([grad_bias, grad_weight]).double() * own_weight).where(included, 0)
            sums = ctx.replica.team.gather_for_layer(f"the backward pass of {ctx.layer}", sums)
            divisor = (batch.count * own_weight).where(included, torch.inf)
            shift, slope = (sums.sum(0) / divisor).chunk(2)
            scale = inverse_deviation if weight is None else inverse_deviation * weight
            grad_input = normalised.mul_(_per_channel(-slope, wide)).add_(gradient)
            grad_input.sub_(_per_channel(shift, wide)).mul_(_per_channel(scale, wide))
        return (
            grad_input,
            grad_weight if ctx.needs_input_grad[1] else None,
            grad_bias if ctx.needs_input_grad[2] else None,
            *[None] * 4,
        )
