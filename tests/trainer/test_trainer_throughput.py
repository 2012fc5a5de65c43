"""The CSV files, TensorBoard's events, the picture, and memory over many steps."""

import csv
import gc
import sys
import time

import pytest
import torch
from torch import nn
from trainer_support import PRELOAD, batches_of, make_data, make_model, sgd, train_plainly

import libddp
from libddp.trainer import Callback, Trainer, get_loader, plot

ODD_NAME = '=1+1, "é"\nnext'
NAP = 0.02


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


class Crash(Callback):
    def on_step(self, operator):
        if operator.steps == 19:
            raise InterruptedError


def logged_run(folder, *callbacks):
    comm, model = libddp.world().split(0), make_model()
    optimizer = sgd(model)
    trainer = Trainer(
        model,
        nn.CrossEntropyLoss(),
        optimizer,
        scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        metrics={ODD_NAME: lambda *_: 2.5},
        callbacks=callbacks,
        output_dir=folder,
        progress=False,
        comm=comm,
    )
    loader = get_loader(make_data(27), 2, comm=comm)
    return trainer.train(3, loader, get_loader(make_data(5), 2, comm=comm))


def crash_and_resume(folder):
    class Flusher(Callback):
        def on_step(self, operator):
            operator.state_dict()  # so that steps beyond the checkpoint reach the files

    with pytest.raises((InterruptedError, libddp.AbortedError)):
        logged_run(folder, Flusher(), Crash())
    if libddp.world().rank == 0:
        with (folder / "steps.csv").open("a") as file:
            file.write("1,1,0.5,0.1,4,9,1,1,0.")  # as a kill leaves it
    return logged_run(folder)


def test_each_step_is_logged_once_after_a_resume(run_ranks, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (tmp_path / "steps.csv").write_text("an earlier run")
    history, _ = run_ranks(2, crash_and_resume, tmp_path, preload=PRELOAD)
    plain = make_model()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := sgd(plain), 1, 0.5)
    batches = batches_of(make_data(27), 4)
    losses = train_plainly(plain, optimizer, batches, 3, after_epoch=scheduler.step)

    rows = rows_of(tmp_path / "steps.csv")
    steps = {name: [float(row[name]) for row in rows] for name in rows[0]}
    assert steps["step"] == list(range(1, 22))
    assert steps["epoch"] == [1] * 7 + [2] * 7 + [3] * 7
    assert steps["samples"] == [4, 4, 4, 4, 4, 4, 3] * 3
    assert steps["learning_rate"] == [0.2] * 7 + [0.1] * 7 + [0.05] * 7
    assert steps["loss"] == pytest.approx(losses, abs=1e-4)
    for row in rows:
        seconds = sum(float(row[f"{part}_seconds"]) for part in ("data", "compute", "waiting"))
        assert float(row["samples_per_second"]) == pytest.approx(int(row["samples"]) / seconds)
    assert (tmp_path / "steps.1.csv").read_text() == "an earlier run"

    tested = [result.validation["loss"] for result in history]
    epochs = [row for row in rows_of(tmp_path / "epochs.csv") if row["data"] == "validation"]
    assert [float(row["value"]) for row in epochs if row["metric"] == "loss"] == tested
    assert {row["metric"] for row in epochs} == {"loss", f"'{ODD_NAME}"}

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for tag, column in ("step/loss", "loss"), ("seconds/waiting", "waiting_seconds"):
        assert [event.step for event in events.Scalars(tag)] == steps["step"]
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(steps[column])
    assert [event.value for event in events.Scalars("validation/loss")] == pytest.approx(tested)

    picture = plot(tmp_path, tmp_path / "run.svg").read_text()
    total = sum(sum(steps[f"{part}_seconds"]) for part in ("data", "compute", "waiting"))
    for text in "validation", f"waiting {sum(steps['waiting_seconds']) / total:.0%}":
        assert f"<!-- {text} -->" in picture
    with pytest.raises(libddp.ArgumentError, match="no steps"):
        plot(tmp_path / "elsewhere")


def with_one_slow_rank(folder):
    """Rank 1 naps in its loader in step 2, and in its forward pass in step 3."""
    rank, model = libddp.world().rank, make_model()

    def nap_before(step):
        if rank == 1 and trainer.operator.steps == step - 1:
            # Not until rank 0 waits, however loaded the machine is.
            while not (folder / f"at {step}").exists():
                time.sleep(0.001)
            time.sleep(10 * NAP)

    class Slow:
        def __iter__(self):
            for batch in batches_of(make_data(16), 4):
                nap_before(2)
                yield batch

    class Marker(Callback):
        def on_step(self, operator):
            if rank == 0:
                (folder / f"at {operator.steps + 1}").touch()

    model.register_forward_hook(lambda *_: nap_before(3))
    options = {"output_dir": folder, "callbacks": [Marker()], "progress": False}
    trainer = Trainer(model, nn.CrossEntropyLoss(), sgd(model), **options)
    trainer.train(1, Slow())


def test_a_slow_loader_shows_as_data_and_a_slow_peer_as_waiting(run_ranks, tmp_path):
    run_ranks(2, with_one_slow_rank, tmp_path, preload=PRELOAD)
    _, loading, computing, _ = rows_of(tmp_path / "steps.csv")
    assert float(loading["data_seconds"]) >= 5 * NAP
    assert float(computing["compute_seconds"]) >= 5 * NAP
    assert float(loading["waiting_seconds"]) > 0 and float(computing["waiting_seconds"]) > 0


def with_a_full_disk(folder):
    class Filler(Callback):
        def on_step(self, operator):
            if operator.steps == 2:
                (folder / "steps.csv").unlink()
                (folder / "steps.csv").symlink_to("/dev/full")

    with pytest.warns(RuntimeWarning, match="No space left") as warned:
        assert len(logged_run(folder, Filler())) == 3
    assert len(warned) == 1


def test_a_log_that_cannot_be_written_does_not_end_the_training(run_ranks, tmp_path):
    run_ranks(1, with_a_full_disk, tmp_path, preload=PRELOAD)


def objects_over_time(folder):
    """The benchmark measures resident memory over 10,000 steps. This counts Python's blocks."""
    model, blocks = nn.Linear(7, 4), []

    class Gauge(Callback):
        def on_step(self, operator):
            if operator.steps in (300, 1000):
                gc.collect()
                blocks.append(sys.getallocatedblocks())

    options = {"output_dir": folder, "callbacks": [Gauge()], "progress": False}
    Trainer(model, nn.CrossEntropyLoss(), sgd(model), **options).train(
        1, get_loader(make_data(2000), 1)
    )
    return blocks[1] - blocks[0]


def test_steps_leave_no_objects_behind(run_ranks, tmp_path):
    assert max(run_ranks(2, objects_over_time, tmp_path, preload=PRELOAD)) < 350
