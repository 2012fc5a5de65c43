"""Trains a variational autoencoder on handwritten digits, with a custom step and a config file.

ddp run -n 2 examples/vae.py
ddp run -n 2 examples/vae.py --config examples/vae.yaml --network.latent 2 --output_dir runs/flat

Interrupt it and start it again: it goes on from its last checkpoint.
"""

from pathlib import Path

import torch
from PIL import Image
from pydantic import Field
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

import libddp.trainer
from libddp.trainer import Config, ConfigSection, TorchOperator, get_loader


class NetworkConfig(ConfigSection):
    hidden: int = Field(default=128, ge=1, description="units of the hidden layers")
    latent: int = Field(default=8, ge=1, description="dimensions of the code")


class VaeConfig(Config):
    network: NetworkConfig = Field(default_factory=NetworkConfig)
    warm_up_steps: int = Field(default=100, ge=1, description="until the divergence counts fully")


class Vae(nn.Module):
    def __init__(self, hidden: int, latent: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 2 * latent)
        )
        self.decoder = nn.Sequential(nn.Linear(latent, hidden), nn.ReLU(), nn.Linear(hidden, 64))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """The two parts of the negative evidence bound, as means over the batch."""
        mean, log_variance = self.encoder(images).float().chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        error = functional.binary_cross_entropy_with_logits(
            self.decoder(code), images, reduction="none"
        )
        divergence = (mean.square() + log_variance.exp() - log_variance - 1) / 2
        return {"reconstruction": error.sum(1).mean(), "divergence": divergence.sum(1).mean()}


class VaeOperator(TorchOperator):
    config: VaeConfig
    model: Vae

    def setup(self) -> None:
        config = self.config
        images = torch.tensor(load_digits().data / 16, dtype=torch.float32)
        held_out, train = images[torch.randperm(len(images))].tensor_split([200])
        self.train_loader = get_loader(
            train, config.train_batch_size, shuffle=True, num_workers=config.loader_workers
        )
        self.validation_loader = get_loader(held_out, config.eval_batch_size)
        self.model = Vae(config.network.hidden, config.network.latent)

    def compute_gradients(self, batch: Tensor) -> dict[str, Tensor]:
        with self.autocast():
            parts = self.validate_batch(batch)
        share = min(1.0, (self.steps + 1) / self.config.warm_up_steps)
        self.backward(parts["reconstruction"] + share * parts["divergence"])
        return parts

    def validate_batch(self, batch: Tensor) -> dict[str, Tensor]:
        parts: dict[str, Tensor] = self.model(batch)
        return {"loss": parts["reconstruction"] + parts["divergence"], **parts}

    def draw_samples(self, path: Path) -> None:
        with torch.no_grad():
            codes = torch.randn(64, self.config.network.latent, device=self.device)
            tiles = self.model.decoder(codes).sigmoid().reshape(8, 8, 8, 8).transpose(1, 2)
        pixels = (255 * tiles.reshape(64, 64)).byte().cpu().numpy()
        Image.fromarray(pixels).resize((512, 512), Image.Resampling.NEAREST).save(path)


def main() -> None:
    config = VaeConfig.from_args(default=Path(__file__).with_suffix(".yaml"))
    job = libddp.trainer.init(config)
    operator = VaeOperator(config)
    best = min(operator.fit(), key=lambda result: result.validation["loss"])
    if config.output_dir:
        operator.load(config.output_dir / "checkpoints", "best")
    if job.rank == 0:
        print(f"held-out loss {best.validation['loss']:.2f} nats, after epoch {best.epoch}")
        if config.output_dir:
            operator.draw_samples(config.output_dir / "samples.png")
            print("see", libddp.trainer.plot(config.output_dir), "and samples.png beside it")


if __name__ == "__main__":
    main()
