"""Fine-tunes GPT-2 on a text file, or by default on Python's own help topics.

ddp run -n 2 examples/gpt2.py --text book.txt --strategy sharded --output_dir runs/gpt2

--model is a name on the Hugging Face hub, or a folder. The result is in the folder `model` of the
output folder, for `from_pretrained`. --help lists the other keys.
"""

import math
from pydoc_data.topics import topics
from typing import Any

import torch
from pydantic import Field, FilePath
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import libddp.trainer
from libddp.trainer import Config, Trainer, get_loader

IGNORED = -100


class Gpt2Config(Config):
    model: str = Field(default="openai-community/gpt2", description="a hub name or a folder")
    text: FilePath | None = Field(default=None, description="to learn from, in UTF-8")
    context: int = Field(default=128, ge=2, description="tokens in a sample")
    train_batch_size: int = Field(default=4, ge=1, description="samples in a batch, per device")
    clip_norm: float | None = Field(default=1.0, gt=0, description="the largest gradient norm")


def samples_of(tokens: list[int], context: int) -> list[dict[str, Tensor]]:
    """The last is padded at its end, which no earlier token of a causal model sees."""
    padded = torch.tensor(tokens + [IGNORED] * (-len(tokens) % context)).reshape(-1, context)
    return [{"input_ids": row.clamp(min=0), "labels": row} for row in padded if row[1] != IGNORED]


def predicted_tokens(batch: dict[str, Tensor]) -> int:
    return int((batch["labels"][:, 1:] != IGNORED).sum())


def main() -> None:
    config = Gpt2Config.from_args()
    job = libddp.trainer.init(config)
    with job.comm.rank_zero_first():  # one download, which the others find in the cache
        tokenizer: Any = AutoTokenizer.from_pretrained(config.model)
        model: Any = AutoModelForCausalLM.from_pretrained(config.model).train()

    text = config.text.read_text("utf-8-sig") if config.text else "\n".join(topics.values())
    samples = samples_of(tokenizer(text, verbose=False)["input_ids"], config.context)
    if len(samples) < 2:
        raise SystemExit(f"The text is too short: it needs over {config.context + 1} tokens.")
    held_out = max(1, len(samples) // 10)
    train_loader = get_loader(samples[:-held_out], config.train_batch_size, shuffle=True)
    test_loader = get_loader(samples[-held_out:], config.eval_batch_size)

    optimizer = None if config.optimizer else torch.optim.AdamW(model.parameters(), lr=5e-5)
    trainer = Trainer(model, lambda outputs, _: outputs.loss, optimizer, weight=predicted_tokens)
    before = trainer.validate(test_loader)["loss"]
    after = trainer.train(config.epochs, train_loader, test_loader)[-1].validation["loss"]
    if job.rank == 0:
        print(f"held-out perplexity {math.exp(before):.2f} before, {math.exp(after):.2f} after")
        if config.output_dir:
            model.save_pretrained(config.output_dir / "model")
            tokenizer.save_pretrained(config.output_dir / "model")


if __name__ == "__main__":
    main()
