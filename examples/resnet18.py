"""Trains ResNet-18 on your images, or on scikit-learn's handwritten digits.

python examples/resnet18.py
ddp run -n 2 examples/resnet18.py --data ~/cifar-10-batches-py --strategy sharded --output_dir run

--data is an unpacked CIFAR-10, in its Python or its binary version, or a folder with a folder of
images for each class. A tenth of those is held out. --help lists the other keys.
"""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from pydantic import DirectoryPath, Field
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset, TensorDataset, random_split

import libddp.torch
import libddp.trainer
from libddp.trainer import Config, Sum, Trainer, get_loader

Images = Dataset[Any]  # of bytes with the shape (3, height, width), and their classes


class ResNetConfig(Config):
    data: DirectoryPath | None = Field(default=None, description="CIFAR-10, or folders of images")
    image_size: int = Field(default=64, ge=8, description="to which a folder's images are cut")
    width: int = Field(default=64, ge=1, description="channels of the first stage")
    epochs: int = Field(default=5, ge=1, description="passes over the training data")


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = convolution(inputs, outputs, 3, stride)
        self.second = convolution(outputs, outputs, 3)
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        return functional.relu(self.second(self.first(images).relu()) + self.shortcut(images))


class FromBytes(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images / 127.5 - 1


def resnet18(classes: int, width: int, image_size: int) -> nn.Sequential:
    """A Sequential, so that the pipeline strategy can split it."""
    stem = [convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    if image_size <= 32:  # small images keep their resolution
        stem = [convolution(3, width, 3), nn.ReLU()]
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes)]
    return nn.Sequential(FromBytes(), *stem, *map(Block, widths, widths[1:]), *head)


class ImageFolder(Dataset[tuple[Tensor, int]]):
    def __init__(self, folder: Path, size: int) -> None:
        suffixes = {s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN}
        paths = sorted(
            path.relative_to(folder)
            for path in folder.glob("*/**/*")
            if path.suffix.lower() in suffixes
        )
        self.paths = [path for path in paths if not any(p.startswith(".") for p in path.parts)]
        self.classes = sorted({path.parts[0] for path in self.paths})
        self.folder, self.size = folder, size
        if len(self.classes) < 2:
            raise SystemExit(f"{folder} needs a folder of images for each of two or more classes.")

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path = self.paths[index]
        with Image.open(self.folder / path) as image:
            upright = ImageOps.exif_transpose(image).convert("RGB")
        pixels = np.array(ImageOps.fit(upright, (self.size, self.size)))
        return torch.from_numpy(pixels).permute(2, 0, 1), self.classes.index(path.parts[0])


class ArraysOnly(pickle.Unpickler):
    """CIFAR-10's Python version is a pickle, which could otherwise run any code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "numpy" or name not in ("_reconstruct", "ndarray", "dtype"):
            raise SystemExit(f"This is not CIFAR-10: its pickle asks for {module}.{name}.")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def read_cifar(paths: list[Path]) -> Images:
    images, labels = [], []
    for path in paths:
        if path.suffix == ".bin":
            rows = np.fromfile(path, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
            batch = {b"data": rows[:, 1:], b"labels": rows[:, 0]}
        else:
            with path.open("rb") as file:
                batch = ArraysOnly(file, encoding="bytes").load()
        images.append(torch.tensor(batch[b"data"]).reshape(-1, 3, 32, 32))
        labels.append(torch.tensor(batch[b"labels"]).long())
    return TensorDataset(torch.cat(images), torch.cat(labels))


def read_digits() -> Images:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images * 15).byte().unsqueeze(1).expand(-1, 3, -1, -1)
    return TensorDataset(images, torch.tensor(digits.target))


def read_data(config: ResNetConfig) -> tuple[Images, Images, int]:
    """The training images, the held-out ones, and the number of classes."""
    if config.data is None:
        images, classes = read_digits(), 10
    elif tests := sorted(config.data.glob("**/test_batch*")):
        return read_cifar(sorted(tests[0].parent.glob("data_batch_*"))), read_cifar(tests[:1]), 10
    else:
        images = folder = ImageFolder(config.data, config.image_size)
        classes = len(folder.classes)
    held_out, train = random_split(images, [0.1, 0.9])  # init() has seeded all ranks alike
    return train, held_out, classes


def main() -> None:
    config = ResNetConfig.from_args()
    job = libddp.trainer.init(config)
    train, held_out, classes = read_data(config)
    workers = config.loader_workers
    train_loader = get_loader(train, config.train_batch_size, shuffle=True, num_workers=workers)
    test_loader = get_loader(held_out, config.eval_batch_size, num_workers=workers)

    model: nn.Module = resnet18(classes, config.width, image_size=train[0][0].shape[-1])
    if config.strategy != "pipeline":  # so that a rank's last batch may be a single image
        model = libddp.torch.SyncBatchNorm.convert_sync_batchnorm(model)
    optimizer = None if config.optimizer else torch.optim.AdamW(model.parameters(), lr=2e-3)
    metrics = {
        "accuracy": lambda scores, labels: (scores.argmax(1) == labels).float().mean(),
        "images": lambda _, labels: Sum(len(labels)),
    }
    trainer = Trainer(model, nn.CrossEntropyLoss(), optimizer, metrics=metrics)
    found = trainer.train(config.epochs, train_loader, test_loader)[-1].validation
    if config.output_dir:
        trainer.plot()
    if job.rank == 0:
        print(f"accuracy {found['accuracy']:.1%} on {found['images']} held-out images")


if __name__ == "__main__":
    main()
