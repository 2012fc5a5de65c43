"""Other people's training loops get the losses on "ddp" that they get on Gloo."""

import os
import random

import pytest
import torch
import torch.distributed as dist
from backend_support import communicator
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

pytestmark = pytest.mark.slow

STEPS = 8
PRELOAD = (
    "torch._dynamo",
    "accelerate",
    "lightning",
    "pythae.models",
    "pythae.trainers",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.trainer",
)


@pytest.fixture
def on_both(run_on_newest, tmp_path):
    """Runs a program on each backend, and compares the losses that it returns."""

    def run(program):
        found = {}
        for backend in "gloo", "ddp":
            folder = tmp_path / backend
            folder.mkdir()
            found[backend] = run_on_newest(2, program, backend, folder, preload=PRELOAD)
        for ours, theirs in zip(found["ddp"], found["gloo"], strict=True):
            assert len(ours) > 1 and ours[-1] < ours[0]
            assert ours == pytest.approx(theirs, rel=1e-5)
        return tmp_path

    return run


def check_synchronised(backend, model):
    """The ranks saw different data, so only an exchange of gradients keeps their models equal."""
    assert dist.get_backend() == backend and dist.get_world_size() == 2
    own = nn.utils.parameters_to_vector(model.parameters()).detach()
    if backend == "ddp":
        assert communicator().counters().bytes_read >= (STEPS + 1) * own.nbytes
    both = own.new_empty(2, len(own))
    dist.all_gather(list(both), own)
    assert torch.equal(*both)


def regression():
    torch.manual_seed(0)
    data = torch.randn(16, 8).repeat(STEPS, 1)
    return nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8)), DataLoader(data, 8)


def with_accelerate(backend, folder):
    from accelerate import Accelerator

    dist.init_process_group(backend)
    accelerator = Accelerator(cpu=True)
    model, loader = regression()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    losses = []
    for data in loader:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(data), data)
        accelerator.backward(loss)
        optimizer.step()
        losses.append(accelerator.gather(loss.detach()).mean().item())
    check_synchronised(backend, model)
    return losses


def test_accelerate(on_both):
    on_both(with_accelerate)


def with_lightning(backend, folder):
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    network, loader = regression()
    losses = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def training_step(self, data):
            loss = nn.functional.mse_loss(self.network(data), data)
            losses.append(loss.item())
            return loss

        def validation_step(self, data):
            self.log("loss", nn.functional.mse_loss(self.network(data), data), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.02)

    trainer = lightning.Trainer(
        strategy=DDPStrategy(process_group_backend=backend),
        accelerator="cpu",
        devices=2,
        max_epochs=1,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), loader, loader)
    check_synchronised(backend, network)
    return [*losses, trainer.callback_metrics["loss"].item()]


def test_lightning(on_both):
    on_both(with_lightning)


def rows_as_text():
    """Table rows as be_great writes them: "column is value", in a random order of columns."""
    choose = random.Random(0)
    for _ in range(8 * STEPS):
        row = {"age": choose.randrange(18, 90), "job": choose.choice(["nurse", "smith", "clerk"])}
        row["income"] = choose.randrange(10, 99)
        text = ", ".join(f"{name} is {row[name]}" for name in choose.sample(sorted(row), 3))
        tokens = torch.tensor(list(text.encode()))
        yield {"input_ids": tokens, "labels": tokens}


def with_trainer(backend, folder):
    import transformers

    dist.init_process_group(backend)
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "n_positions": 64, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    arguments = transformers.TrainingArguments(
        output_dir=folder,
        use_cpu=True,
        per_device_train_batch_size=4,
        num_train_epochs=1,
        learning_rate=0.01,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=list(rows_as_text()))
    trainer.train()
    check_synchronised(backend, model)
    trainer.save_model(folder / f"rank{dist.get_rank()}")
    if dist.get_rank() == 1:
        (folder / "loss").write_text(str(loss_of_first_row(model)))
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def loss_of_first_row(model):
    row = next(rows_as_text())
    return model.eval()(**{name: tokens[None] for name, tokens in row.items()}).loss.item()


def reload(folder):
    import transformers

    assert not dist.is_initialized()
    return loss_of_first_row(transformers.GPT2LMHeadModel.from_pretrained(folder))


def test_hugging_face_trainer(on_both, run_on_newest):
    folder = on_both(with_trainer) / "ddp"
    assert not list(folder.glob("rank1/*"))
    [loss] = run_on_newest(1, reload, folder / "rank0", preload=PRELOAD)
    assert loss == pytest.approx(float((folder / "loss").read_text()), rel=1e-6)


def with_pythae(backend, folder):
    from pythae.data.datasets import BaseDataset
    from pythae.models import VAE, VAEConfig
    from pythae.trainers import BaseTrainer, BaseTrainerConfig
    from pythae.trainers.base_trainer import base_trainer
    from pythae.trainers.training_callbacks import TrainingCallback

    dist.init_process_group(backend)
    base_trainer.DDP = lambda model, **_: DistributedDataParallel(model)

    losses = []

    class Record(TrainingCallback):
        def on_log(self, training_config, logs, **_):
            losses.append(logs["train_epoch_loss"])
            if len(losses) == training_config.num_epochs:  # the trainer then destroys the group
                check_synchronised(backend, model)

    torch.manual_seed(0)
    images = torch.rand(32, 1, 8, 8)
    model = VAE(VAEConfig(input_dim=(1, 8, 8), latent_dim=4))
    config = BaseTrainerConfig(
        output_dir=str(folder / os.environ["RANK"]),
        num_epochs=STEPS // 2,
        per_device_train_batch_size=8,
        learning_rate=1e-3,
        no_cuda=True,
        dist_backend=backend,
    )
    dataset = BaseDataset(images, torch.zeros(32))
    BaseTrainer(model, dataset, training_config=config, callbacks=[Record()]).train()
    return losses


def test_pythae(on_both):
    on_both(with_pythae)
