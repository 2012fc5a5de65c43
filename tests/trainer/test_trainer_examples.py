"""The trainer's examples and its page, at a small size. Ranks are forked, to import torch once."""

import contextlib
import io
import json
import math
import os
import pickle
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from trainer_support import PRELOAD

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def run_script(path, folder, *arguments):
    os.chdir(folder)
    sys.argv = [str(path), *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as ended:
            return f"exit: {ended}"
    return output.getvalue()


@pytest.fixture
def example(run_ranks, tmp_path):
    def run(size, name, *arguments):
        path = ROOT / "examples" / name
        return run_ranks(
            size, run_script, path, tmp_path, *arguments, preload=PRELOAD, timeout=280
        )[0]

    return run


def accuracy_and_images(output):
    accuracy, images = re.search(r"accuracy ([\d.]+)% on (\d+) ", output).groups()
    return float(accuracy), int(images)


def test_resnet_learns_the_digits(example):
    output = example(2, "resnet18.py", "--width=8", "--epochs=2", "--strategy=sharded")
    accuracy, images = accuracy_and_images(output)
    assert accuracy > 80 and images == 180


def test_resnet_tells_folders_of_images_apart(example, tmp_path):
    random = np.random.default_rng(0)
    for name, colour in ("red", [200, 0, 0]), ("blue é", [0, 0, 200]):
        folder = tmp_path / "images" / name
        folder.mkdir(parents=True)
        (folder / "notes.txt").write_text("no image")
        (folder / "._0.png").write_text("no image either")
        for number in range(30):
            pixels = (random.integers(50, size=(9 + number, 20, 3)) + colour).astype(np.uint8)
            mode, suffix = ("RGBA", "png") if number % 2 else ("RGB", "JPG")
            Image.fromarray(pixels).convert(mode).save(folder / f"{number}.{suffix}")
    options = "--data=images", "--width=4", "--image_size=40", "--epochs=3", "--train_batch_size=6"
    pipelined = "--strategy=pipeline", "--pipeline.micro_batches=1"
    assert accuracy_and_images(example(2, "resnet18.py", *options, *pipelined)) == (100, 6)
    assert "two or more classes" in example(1, "resnet18.py", "--data=images/red")


def reading_cifar(folder):
    resnet = runpy.run_path(str(ROOT / "examples" / "resnet18.py"))
    assert sum(p.numel() for p in resnet["resnet18"](1000, 64, 224).parameters()) == 11_689_512
    pixels = np.random.default_rng(0).integers(256, size=(18, 3072), dtype=np.uint8)
    labels = np.arange(18, dtype=np.uint8) % 10
    names = [f"data_batch_{number}" for number in range(1, 6)] + ["test_batch"]
    for version in "py", "bin":
        place = folder / version / f"cifar-10-batches-{version}"
        place.mkdir(parents=True)
        for name, rows in zip(names, np.split(np.arange(18), 6), strict=True):
            if version == "bin":
                np.column_stack([labels[rows], pixels[rows]]).tofile(place / f"{name}.bin")
            else:
                batch = {b"data": pixels[rows], b"labels": labels[rows].tolist()}
                (place / name).write_bytes(pickle.dumps(batch, 3))
        train, test, _ = resnet["read_data"](resnet["ResNetConfig"](data=place.parent))
        assert (len(train), len(test)) == (15, 3)
        image, label = test[1]
        assert label == 6 and image[2, 1, 5] == pixels[16, 2 * 1024 + 32 + 5]
    (folder / "test_batch").write_bytes(pickle.dumps(os.getcwd))
    with pytest.raises(SystemExit, match="not CIFAR-10"):
        resnet["read_cifar"]([folder / "test_batch"])


def test_resnet_has_its_published_size_and_reads_both_formats_of_cifar(run_ranks, tmp_path):
    run_ranks(1, reading_cifar, tmp_path, preload=PRELOAD)


def test_the_vae_learns_from_its_config_file(example, tmp_path):
    output = example(2, "vae.py", "--epochs=6", "network.latent=4")
    # Guessing one half for each pixel costs 64 ln 2 = 44 nats.
    assert float(re.search(r"loss ([\d.]+) nats", output)[1]) < 30
    folder = tmp_path / "runs" / "vae"
    saved = json.loads((folder / "config.json").read_text())
    assert (saved["network"]["latent"], saved["optimizer"]["params"]["lr"]) == (4, 0.003)
    for name in "run.png", "samples.png":
        with Image.open(folder / name) as picture:
            assert np.array(picture).std() > 10


TEXT = "the quick brown fox jumps over a lazy dog . " * 41


def fine_tuning(folder):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    import libddp

    words = {word: number for number, word in enumerate(sorted(set(TEXT.split())))}
    if libddp.world().rank == 0:
        (folder / "text").write_text(TEXT)
        tokenizer = Tokenizer(models.WordLevel(words, unk_token="."))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
        fast.save_pretrained(folder / "tiny")
        sizes = {
            "n_embd": 16,
            "n_layer": 1,
            "n_head": 2,
            "n_positions": 16,
            "vocab_size": len(words),
        }
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder / "tiny")
    libddp.world().barrier()
    options = "--model=tiny", "--text=text", "--context=16", "--epochs=8", "--output_dir=run"
    more = "--strategy=sharded", "optimizer.name=adamw", "optimizer.params.lr=0.01"
    output = run_script(ROOT / "examples" / "gpt2.py", folder, *options, *more)
    if libddp.world().rank == 0:
        before, after = map(float, re.findall(r"\d+\.\d+", output))
        assert before > 8 and after < 2
        # The last two of the 26 samples are held out, and have 15 and 9 tokens to predict.
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "run" / "model")
        held_out = torch.tensor([[words[word] for word in TEXT.split()]]).split(16, dim=1)[-2:]
        whole, rest = (model(tokens, labels=tokens).loss.item() for tokens in held_out)
        assert after == pytest.approx(math.exp((15 * whole + 9 * rest) / 24), abs=0.006)


def test_gpt2_learns_a_text_and_its_result_loads(run_ranks, tmp_path):
    run_ranks(2, fine_tuning, tmp_path, preload=PRELOAD, timeout=280)


def test_the_pages_program_passes_its_assertions(run_ranks, tmp_path):
    page = (ROOT / "docs" / "trainer.md").read_text()
    script = tmp_path / "page.py"
    script.write_text("".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)))
    assert run_ranks(2, run_script, script, tmp_path, preload=PRELOAD) == ["", ""]
    assert (tmp_path / "run" / "run.png").exists()
