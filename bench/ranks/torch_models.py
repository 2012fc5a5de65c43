"""ResNet-18 and a small GPT-2, each the same on every rank, with a batch that differs by rank."""

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS = 8192, 64, 384, 6, 4


def convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.main = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3, 1)
        )
        self.skip = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        return functional.relu(self.main(images) + self.skip(images))


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        convolution(3, 64, 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        *map(Residual, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    )


class Gpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(VOCABULARY, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, text: Tensor) -> Tensor:
        state = functional.embedding(text, self.tokens) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for block in self.blocks:
            state = block(state, mask, is_causal=True)
        return functional.linear(self.norm(state).flatten(0, 1), self.tokens)


def make_model(name: str) -> nn.Module:
    torch.manual_seed(0)
    return resnet18() if name == "resnet18" else Gpt2()


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return [
        each for each in model.modules() if isinstance(each, Residual | nn.TransformerEncoderLayer)
    ]


def make_batch(name: str, rank: int) -> tuple[Tensor, Tensor]:
    torch.manual_seed(rank)
    if name == "resnet18":
        return torch.randn(4, 3, 64, 64), torch.randint(1000, (4,))
    text = torch.randint(VOCABULARY, (2, CONTEXT + 1))
    return text[:, :-1], text[:, 1:].flatten()
