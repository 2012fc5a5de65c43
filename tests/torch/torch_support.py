"""The oracle for the adapter's tests: a plain copy of the model, trained on all ranks' batches."""

import copy
import hashlib

import torch
from torch import nn

import libddp
import libddp.torch

FEATURES = 6
OUTPUTS = 3


def rank():
    return libddp.world().rank


def size():
    return libddp.world().size


def operations():
    return libddp.world().counters().operations


def start(dtype=torch.float64):
    """Seeds each rank differently. In float64 any error beyond rounding stands out."""
    torch.set_default_dtype(dtype)
    torch.manual_seed(100 + rank())


def mlp(*middle):
    return nn.Sequential(nn.Linear(FEATURES, 8), *middle, nn.Tanh(), nn.Linear(8, OUTPUTS))


def batch(step, samples=12, shape=(FEATURES,)):
    generator = torch.Generator().manual_seed(step)
    inputs = torch.randn(samples, *shape, generator=generator)
    return inputs, torch.randn(samples, OUTPUTS, generator=generator)


def shard(data, owner=None):
    return tuple(t.tensor_split(size())[rank() if owner is None else owner] for t in data)


def split(data, counts):
    return list(zip(*(t.split(counts) for t in data), strict=True))


def merge(batches):
    return tuple(torch.cat(parts) for parts in zip(*batches, strict=True))


def loss(model, data):
    inputs, targets = data
    return (model(inputs) - targets).square().mean()


def momentum_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def plain_copy(model):
    """With torch's own BatchNorm, so that the oracle shares no code with the adapter."""
    result = copy.deepcopy(model)
    for module in result.modules():
        if isinstance(module, libddp.torch.SyncBatchNorm):
            module.__class__ = AnyBatchNorm
    return result


class AnyBatchNorm(nn.BatchNorm1d):
    def _check_input_dim(self, input):
        pass


def assert_close(actual, expected, **tolerance):
    if not tolerance and torch.get_default_dtype() == torch.float64:
        tolerance = {"rtol": 1e-9, "atol": 1e-11}
    torch.testing.assert_close(actual, expected, **tolerance)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def digest(*values):
    """Equal only for equal bits."""

    def text(value):
        if isinstance(value, torch.Tensor):
            flat = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach().to_dense())
            return f"{value.dtype}{value.shape}{flat.view(-1).view(torch.uint8).numpy().tobytes()}"
        if hasattr(value, "state_dict"):
            return text(value.state_dict())
        if isinstance(value, dict):
            return str(sorted((str(key), text(item)) for key, item in value.items()))
        if isinstance(value, list | tuple):
            return str([text(item) for item in value])
        return repr(value)

    return hashlib.sha256(text(values).encode()).hexdigest()


def assert_identical(results):
    assert results[0] is not None
    assert results == [results[0]] * len(results)


class Twins:
    """A synchronised model beside its oracle, each with an optimizer."""

    def __init__(self, model, optimizer=momentum_sgd, **options):
        self.model = model
        self.sync = libddp.torch.sync_gradients(model, **options)
        self.oracle = plain_copy(model)
        self.optimizer = optimizer(model)
        self.oracle_optimizer = optimizer(self.oracle)

    def __iter__(self):
        return iter((self.model, self.oracle))

    def step(self, data, loss=loss, set_to_none=True):
        """One step in which each rank takes its share of `data`."""
        own = shard(data)
        self.sync.set_weight(len(own[0]))
        loss(self.model, own).backward()
        loss(self.oracle, data).backward()
        self.update(set_to_none)

    def train(self, steps=4, loss=loss, set_to_none=True):
        for step in range(steps):
            self.step(batch(step), loss, set_to_none)
        return self.check()

    def update(self, set_to_none=True):
        assert_close(gradients(self.model), gradients(self.oracle))
        for optimizer in self.optimizer, self.oracle_optimizer:
            optimizer.step()
            optimizer.zero_grad(set_to_none)

    def check(self):
        """Compares with the oracle, and returns what must be the same on all ranks."""
        assert_close(self.model.state_dict(), self.oracle.state_dict())
        return digest(self.model, self.optimizer)


class Fail(nn.Module):
    """An identity whose backward raises when told to."""

    armed = False

    def forward(self, inputs):
        result = inputs.clone()
        if self.armed and result.requires_grad:
            result.register_hook(lambda _: 1 / 0)
        return result
