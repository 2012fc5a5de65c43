"""A small model and its data, and the plain one-process loop that the Trainer must follow."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

PRELOAD = (
    "numpy",
    "torch",
    "torch._dynamo",
    "libddp.trainer._torch.trainer",
    "tensorboard.compat.proto.event_pb2",
    "tensorboard.summary.writer.record_writer",
    "tqdm.auto",
)
# BytePS differs from allreduce only below the Trainer, so it is in few of the tests.
STRATEGIES = ["allreduce", "sharded", "parameter_server", "pipeline"]
CLASSES = 4


def make_model(seed=0, dropout=0.0):
    torch.manual_seed(seed)
    hidden = [nn.Linear(7, 13), nn.Tanh(), nn.Dropout(dropout), nn.Linear(13, 11), nn.Tanh()]
    return nn.Sequential(*hidden, nn.Linear(11, 9), nn.Tanh(), nn.Linear(9, CLASSES))


def make_data(count, seed=1):
    inputs = torch.randn(count, 7, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :CLASSES].argmax(1))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)


def batches_of(data, size):
    return list(zip(*(tensor.split(size) for tensor in data.tensors), strict=True))


def train_plainly(
    model,
    optimizer,
    batches,
    epochs,
    *,
    loss_fn=nn.functional.cross_entropy,
    clip_norm=None,
    after_step=None,
    after_epoch=None,
):
    """Returns each step's loss."""
    losses = []
    for _ in range(epochs):
        for inputs, targets in batches:
            optimizer.zero_grad()
            loss = loss_fn(model(inputs), targets)
            loss.backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            optimizer.step()
            losses.append(loss.item())
            if after_step:
                after_step()
        if after_epoch:
            after_epoch()
    return losses


def assert_close(parameters, model, tolerance=2e-5, case=""):
    torch.testing.assert_close(
        dict(parameters),
        dict(model.state_dict()),
        rtol=0,
        atol=tolerance,
        msg=lambda text: f"{case}: {text}",
    )
