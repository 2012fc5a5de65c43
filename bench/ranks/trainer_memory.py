"""Resident memory after a tenth of a long run and at its end. Arguments: STEPS FOLDER"""

import array
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from libddp.trainer import Callback, Operator, Trainer, get_loader, init

BATCH, EPOCHS = 8, 20


class Gauge(Callback):
    def __init__(self, steps: tuple[int, int]) -> None:
        self.steps, self.resident = steps, array.array("d")

    def on_step(self, operator: Operator) -> None:
        if operator.steps in self.steps:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            self.resident.append(pages * os.sysconf("SC_PAGE_SIZE"))


def main(steps: str, folder: str) -> None:
    job, each = init(output_dir=folder), int(steps) // EPOCHS
    inputs = torch.randn(each * BATCH * job.size, 32)
    data = TensorDataset(inputs, inputs[:, :10].argmax(1))
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
    gauge = Gauge((2 * each + 1, EPOCHS * each))
    optimizer = torch.optim.AdamW(model.parameters())
    trainer = Trainer(model, nn.CrossEntropyLoss(), optimizer, callbacks=[gauge], clip_norm=1)
    history = trainer.train(EPOCHS, get_loader(data, BATCH, shuffle=True), get_loader(data, 256))
    assert history[-1].validation["loss"] < history[0].validation["loss"]
    early, late = gauge.resident
    found = array.array("d", [early, late - early])
    job.comm.allreduce(found, "max")
    if job.rank == 0:
        print(f"resident {found[0]}\ngrowth {found[1]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
