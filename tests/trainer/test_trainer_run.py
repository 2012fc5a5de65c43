"""Callbacks, early stopping, checkpoints, signals, the progress bar and bad arguments."""

import contextlib
import io
import json
import os
import signal

import pytest
import torch
from torch import nn
from trainer_support import (
    PRELOAD,
    STRATEGIES,
    assert_close,
    batches_of,
    make_data,
    make_model,
    sgd,
    train_plainly,
)

import libddp
from libddp import ArgumentError, StateError
from libddp.trainer import Callback, Config, ConfigError, Trainer, get_loader, init


def trainer_of(model=None, **options):
    model = model or make_model()
    return Trainer(model, nn.CrossEntropyLoss(), sgd(model), **{"progress": False, **options})


class Recorder(Callback):
    def __init__(self):
        self.calls = []

    def on_start(self, operator):
        self.calls.append(f"start {operator.steps}")

    def on_step(self, operator):
        self.calls.append(f"step {operator.steps}")

    def on_epoch(self, operator, result):
        self.calls.append(f"epoch {result.epoch}")

    def on_end(self, operator):
        self.calls.append("end")


class AtStep(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, operator):
        if operator.steps == self.step:
            self.action(operator)


def with_callbacks():
    rank, data = init().rank, make_data(16)
    recorder, plain, model = Recorder(), make_model(), make_model()
    callbacks = [recorder, AtStep(3, lambda operator: operator.stop())] if rank == 1 else []
    trainer, loader = trainer_of(model, callbacks=callbacks), get_loader(data, 4)
    assert len(trainer.train(5, loader)) == 1 and trainer.operator.steps == 3
    assert len(trainer.train(1, loader)) == 2
    assert len(trainer.train(1, loader)) == 3
    train_plainly(plain, sgd(plain), batches_of(data, 8), 3)
    assert_close(model.state_dict(), plain)
    return recorder.calls


def test_one_ranks_callback_stops_all_and_later_calls_go_on(run_ranks):
    _, calls = run_ranks(2, with_callbacks, preload=PRELOAD)
    assert ", ".join(calls) == (
        "start 0, step 1, step 2, epoch 1, step 3, end, start 3, step 4, epoch 2, end, "
        "start 4, step 5, step 6, epoch 3, end"
    )


def stopping_early(folder):
    scores, models = [1.0, 3.0, 2.0, 4.0, 4.0, float("nan"), 3.0, 9.0, 9.0], {}

    class Keeper(Callback):
        def on_epoch(self, operator, result):
            models[result.epoch] = operator.get_parameters()

    def make():
        trainer = trainer_of(
            metrics={"score": lambda *_: scores[trainer.operator.epoch]},
            callbacks=[Keeper()],
            monitor="score",
            monitor_mode="max",
            patience=3,
            output_dir=folder,
            checkpoint={"keep": 1, "every_epochs": 5},
        )
        return trainer

    loaders = get_loader(make_data(8), 4), get_loader(make_data(3), 4)
    trainer = make()
    assert len(trainer.train(9, *loaders)) == 7
    assert len(make().train(9, *loaders)) == 7  # a run that has ended stays so
    trainer.load("best")
    assert trainer.operator.epoch == 4
    assert_close(models[4], trainer.operator.model, 0)


def test_early_stopping_keeps_the_best_epoch(run_ranks, tmp_path):
    run_ranks(2, stopping_early, tmp_path, preload=PRELOAD)


class Counter(Callback):
    seen = 0

    def on_step(self, operator):
        self.seen += 1

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def long_run(strategy, folder, *callbacks, plain_loader=False):
    job = init(seed=3)
    model, counter = make_model(dropout=0.2), Counter()
    trainer = Trainer(
        model,
        nn.CrossEntropyLoss(),
        callbacks=[counter, *callbacks],
        progress=False,
        optimizer=(optimizer := torch.optim.AdamW(model.parameters(), lr=0.01)),
        scheduler=torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5),
        strategy=strategy,
        accumulation_steps=2,
        clip_norm=0.3,
        output_dir=folder,
        checkpoint={"every_steps": 5, "every_epochs": None, "signals": ["SIGUSR1"]},
    )
    data = make_data(70, seed=job.rank if plain_loader else 0)
    loader = batches_of(data, 7 + job.rank) if plain_loader else get_loader(data, 4, shuffle=True)
    with trainer:
        history = trainer.train(3, loader, get_loader(make_data(9), 4))
    assert counter.seen == history[-1].steps
    return model, history


def interrupted_and_resumed(strategy, folder):
    rank = libddp.world().rank
    for plain_loader in [False, True] if strategy == "allreduce" else [False]:
        base = folder / str(plain_loader)
        whole, expected = long_run(strategy, base / "whole", plain_loader=plain_loader)
        places = expected[0].steps + 2, expected[0].steps, 3
        for step in places if strategy == "allreduce" else places[:1]:
            warn = AtStep(step - 1, lambda _: rank == 1 and os.kill(os.getpid(), signal.SIGUSR1))
            with pytest.raises(SystemExit) as ended:
                long_run(strategy, base / str(step), warn, plain_loader=plain_loader)
            assert ended.value.code == 0
            assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL
            recorder = Recorder()
            model, history = long_run(
                strategy, base / str(step), recorder, plain_loader=plain_loader
            )
            assert recorder.calls[0] in (f"start {step - 1}", f"start {step}")
            assert_close(model.state_dict(), whole, 0, f"resumed at {step}")
            for found, result in zip(history, expected, strict=True):
                assert found.validation == result.validation
                assert found.train == pytest.approx(result.train, rel=1e-12)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_signal_to_one_rank_saves_and_the_run_resumes_to_the_same_bits(
    run_ranks, tmp_path, strategy
):
    run_ranks(2, interrupted_and_resumed, strategy, tmp_path, preload=PRELOAD)


def stopped_once():
    settings = {"strategy": "parameter_server", "parameter_server": {"staleness": 1}}
    trainer, loader = trainer_of(**settings), get_loader(make_data(64), 4)
    libddp.world().request_stop()
    with pytest.raises(SystemExit):
        trainer.train(1, loader)
    assert len(trainer.train(2, loader)) >= 2


def test_a_request_to_stop_ends_only_one_call_of_an_asynchronous_worker(run_ranks):
    run_ranks(1, stopped_once, preload=PRELOAD)


def one_leg(strategy, folder, last_step):
    """Every leg has batches of 12 in all."""
    replicas = 1 if strategy == "pipeline" else libddp.world().size
    model, data = make_model(), make_data(50)
    trainer = Trainer(
        model,
        nn.CrossEntropyLoss(),
        torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-4),
        callbacks=[AtStep(last_step, lambda operator: operator.stop())],
        strategy=strategy,
        output_dir=folder,
        progress=False,
    )
    trainer.train(3, get_loader(data, 12 // replicas))
    assert trainer.operator.steps == last_step
    return model.state_dict()


def test_a_run_resumes_with_another_strategy_and_number_of_ranks(run_ranks, tmp_path):
    legs = [
        ("sharded", 3),
        ("pipeline", 2),
        ("parameter_server", 2),
        ("byteps", 2),
        ("allreduce", 1),
    ]
    for (strategy, size), last_step in zip(legs, [3, 7, 10, 12, 15], strict=True):
        found = run_ranks(size, one_leg, strategy, tmp_path, last_step, preload=PRELOAD)
    plain = make_model()
    optimizer = torch.optim.Adam(plain.parameters(), lr=0.01, eps=1e-4)
    train_plainly(plain, optimizer, batches_of(make_data(50), 12), 3)
    assert_close(found[0], plain)


def from_a_config(folder):
    job = init(
        Config(optimizer={"name": "sgd", "params": {"lr": 0.2}}, output_dir=folder),
        scheduler={"name": "ExponentialLR", "params": {"gamma": 0.7}, "interval": "step"},
    )
    assert (job.size, job.local_rank, job.device.type) == (2, job.rank, "cpu")
    split = torch.randperm(100).tolist()
    plain, model, data = make_model(), make_model(), make_data(20)
    noise = []
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        callback = AtStep(1, lambda _: noise.append(torch.rand(()).item()))
        Trainer(model, nn.CrossEntropyLoss(), callbacks=[callback], clip_norm=0.5).train(
            2, get_loader(data, 4), get_loader(data, 4)
        )
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    train_plainly(
        plain, optimizer, batches_of(data, 8), 2, clip_norm=0.5, after_step=scheduler.step
    )
    assert_close(model.state_dict(), plain)

    with pytest.raises(ArgumentError, match="another run's checkpoints"):
        trainer_of(checkpoint={"resume": False}).train(1, get_loader(data, 4))
    return split, noise, shown.getvalue()


def test_the_config_builds_the_optimizer_and_is_saved_and_one_rank_shows_a_bar(run_ranks, tmp_path):
    first, second = run_ranks(2, from_a_config, tmp_path, preload=PRELOAD)
    assert first[0] == second[0] and first[1] != second[1]
    assert "epoch 2/2" in first[2] and "6/6" in first[2] and "validation loss=" in first[2]
    assert second[2] == ""
    saved = json.loads((tmp_path / "config.json").read_text())
    assert (saved["clip_norm"], saved["scheduler"]["params"]) == (0.5, {"gamma": 0.7})


def with_bad_arguments(folder):
    model, loss_fn, loader = make_model(), nn.CrossEntropyLoss(), get_loader(make_data(8), 4)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(sgd(model))
    refused = [
        (ConfigError, "sharded", lambda: trainer_of(strategy="shard")),
        (ConfigError, "clip_norm", lambda: trainer_of(clip_nrom=1)),
        (ArgumentError, "is a dict", lambda: trainer_of(config={"epochs": 2})),
        (ArgumentError, "torch sees", lambda: trainer_of(device="cuda:99")),
        (ArgumentError, "torch.nn.Module", lambda: Trainer(len, loss_fn, sgd(model))),
        (ArgumentError, "no PyTorch optimizer", lambda: Trainer(model, loss_fn)),
        (ArgumentError, "not in the model", lambda: Trainer(model, loss_fn, sgd(make_model()))),
        (ArgumentError, "function of outputs", lambda: Trainer(model, sgd(model), loss_fn)),
        (ArgumentError, "an instance", lambda: Trainer(model, nn.MSELoss, sgd(model))),
        (ArgumentError, "reduction", lambda: Trainer(model, nn.MSELoss(reduction="sum"))),
        (ArgumentError, "dict of functions", lambda: trainer_of(metrics=["accuracy"])),
        (ArgumentError, "'epoch' or 'step'", lambda: trainer_of(scheduler_interval="batch")),
        (
            ArgumentError,
            "Plateau",
            lambda: trainer_of(scheduler=plateau, scheduler_interval="step"),
        ),
        (ArgumentError, "whole number", lambda: trainer_of().train(loader, loader)),
        (ArgumentError, "get_loader", lambda: trainer_of().train(1, make_data(8))),
        (ArgumentError, "not a callback", lambda: trainer_of(callbacks=[print]).train(1, loader)),
        (ArgumentError, "no batch on any rank", lambda: trainer_of().train(1, [])),
        (ArgumentError, "generator", lambda: trainer_of().train(2, iter(loader))),
        (ArgumentError, "'loss'", lambda: trainer_of(monitor="f1", patience=1).train(2, loader)),
        (
            ArgumentError,
            "'all'",
            lambda: trainer_of(metrics={"all": lambda s, _: s}).validate(loader),
        ),
        (ArgumentError, "each sample", lambda: trainer_of().predict(loader, torch.sum)),
        (
            ArgumentError,
            "shape",
            lambda: Trainer(model, lambda s, _: s, sgd(model)).train(1, loader),
        ),
        (StateError, "no output_dir", lambda: trainer_of().save()),
        (StateError, "no latest checkpoint", lambda: trainer_of(output_dir=folder).load()),
    ]
    for error, text, call in refused:
        with pytest.raises(error, match=text):
            call()

    earlier = trainer_of(model)
    assert len(trainer_of(model).train(1, loader)) == 1
    with pytest.raises(StateError, match="taken over"):
        earlier.train(1, loader)


def test_bad_arguments_are_refused_with_a_remedy(run_ranks, tmp_path):
    run_ranks(1, with_bad_arguments, tmp_path, preload=PRELOAD)
