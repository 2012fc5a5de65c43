"""The oracle for the strategies: one process with torch's own optimizer, on all ranks' batches."""

import torch
from torch import nn
from torch_support import assert_close, batch, digest, loss, plain_copy, rank, shard, start

import libddp.torch

SHARDED = ["sharded", "sharded_gradients"]
SPREAD = [*SHARDED, "parameter_server"]
SYNCHRONOUS = [*SPREAD, "byteps"]


def uneven_model():
    """No tensor divides by 2, 3 or 4, and with small buckets the largest spans all ranks."""
    return nn.Sequential(
        nn.Linear(6, 13), nn.Tanh(), nn.Linear(13, 37), nn.Tanh(), nn.Linear(37, 3)
    )


def in_groups(model):
    named = list(model.named_parameters())
    return [
        {"params": [p for name, p in named if "bias" not in name]},
        {"params": [p for name, p in named if "bias" in name], "weight_decay": 0.0, "lr": 0.003},
    ]


def sgd(model):
    return torch.optim.SGD(in_groups(model), 0.02, momentum=0.9, weight_decay=0.01, nesterov=True)


def adam(model):
    return torch.optim.Adam(in_groups(model), 0.01, betas=(0.8, 0.99), weight_decay=0.02)


def adamw(model):
    return torch.optim.AdamW(in_groups(model), 0.01, eps=1e-6, weight_decay=0.1)


def amsgrad(model):
    return torch.optim.AdamW(in_groups(model), 0.01, betas=(0.9, 0.9), amsgrad=True)


# The sharded strategies have two ways to update: the library's kernels, and torch's on the shard.
WAYS = [
    ("sharded", adamw),
    ("sharded", amsgrad),
    ("sharded_gradients", sgd),
    ("parameter_server", adam),
]


def run_each_way(*checks, dtype=torch.float64):
    """Several checks share a job, since starting one is what costs time."""
    start(dtype)
    digests = []
    for check in checks:
        for strategy, optimizer in WAYS:
            print(check, strategy, optimizer.__name__)
            digests.append(check(strategy, optimizer))
    return digests


class Pair:
    """A model under a strategy, beside its oracle."""

    def __init__(self, strategy, optimizer=adamw, model=None, **options):
        self.model = model or uneven_model()
        self.optimizer = optimizer(self.model)
        self.sync = libddp.torch.sync_gradients(
            self.model, strategy=strategy, optimizer=self.optimizer, bucket_bytes=1024, **options
        )
        self.oracle = plain_copy(self.model)
        self.oracle_optimizer = optimizer(self.oracle)
        self.models = self.model, self.oracle
        self.optimizers = self.optimizer, self.oracle_optimizer

    def backward(self, data, loss=loss):
        own = shard(data)
        self.sync.set_weight(len(own[0]))
        loss(self.model, own).backward()
        loss(self.oracle, data).backward()

    def update(self, set_to_none=True):
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none)

    def train(self, steps=3, loss=loss):
        for step in range(steps):
            self.backward(batch(step, 13), loss)
            self.update()
        return self.check()

    def check(self, **tolerance):
        """Compares with the oracle, and returns what must be the same on all ranks."""
        assert_close(self.model.state_dict(), self.oracle.state_dict(), **tolerance)
        saved, expected = self.optimizer.state_dict(), self.oracle_optimizer.state_dict()
        assert saved["param_groups"] == expected["param_groups"]
        assert_close(saved["state"], expected["state"], **tolerance)
        return digest(self.model, saved)


def follow_one_process(strategy, optimizer, steps=100):
    """With two groups, a schedule that also moves the momentum, and unequal shares of a batch."""
    pair = Pair(strategy, optimizer)

    def train(model, its_optimizer, cut):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(its_optimizer, [0.02, 0.01], steps + 1)
        for step in range(steps):
            loss(model, cut(batch(step, 13))).backward()
            its_optimizer.step()
            its_optimizer.zero_grad()
            scheduler.step()

    def weigh(data):
        own = shard(data)
        pair.sync.set_weight(len(own[0]))
        return own

    train(pair.model, pair.optimizer, weigh)
    saved = pair.optimizer.state_dict()
    if rank() == 0:  # the others must have its bits
        train(pair.oracle, pair.oracle_optimizer, tuple)
        assert_close(pair.model.state_dict(), pair.oracle.state_dict())
        assert_close(saved["state"], pair.oracle_optimizer.state_dict()["state"])
    return digest(pair.model, saved)
