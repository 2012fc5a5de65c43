"""A user's script, which knows of no launcher. Each rank writes its model to output_dir."""

import json

import torch

import libddp.trainer
from libddp.trainer import Config, Trainer, get_loader


def make():
    """The data, and the model before training."""
    random = torch.Generator().manual_seed(1)
    inputs = torch.randn(37, 3, generator=random)
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape, generator=random)
    return torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True).sin()), model


if __name__ == "__main__":
    config = Config.from_args()
    job = libddp.trainer.init(config)
    data, model = make()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    loader = get_loader(data, batch_size=config.train_batch_size, shuffle=True)
    Trainer(model, torch.nn.MSELoss(), optimizer).train(config.epochs, loader)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    (config.output_dir / f"rank-{job.rank}.json").write_text(json.dumps(weights))
