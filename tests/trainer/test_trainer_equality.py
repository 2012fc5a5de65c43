"""With each strategy and option, the Trainer follows a plain loop in one process."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import IterableDataset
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
from libddp.trainer import Mean, Sum, Trainer, get_loader, init

BATCH, EPOCHS = 4, 3


def adamw_in_groups(model):
    weights, biases = ([p for p in model.parameters() if p.dim() == d] for d in (2, 1))
    groups = [{"params": weights, "weight_decay": 0.1}, {"params": biases, "lr": 0.003}]
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0, eps=1e-4)


def rmsprop(model):
    return torch.optim.RMSprop(model.parameters(), lr=0.003, eps=1e-3)


def follows_one_process(
    case,
    settings,
    replicas,
    *,
    optimizer=sgd,
    scheduler=None,
    interval=None,
    loss_fn=nn.functional.cross_entropy,
    tolerance=2e-5,
    **more,
):
    """The last batch of an epoch has one sample, so all replicas but one have none."""
    whole = replicas * BATCH * more.get("accumulation_steps", 1)
    data, test = make_data(3 * whole + 1), make_data(21, seed=2)
    plain = make_model()
    plain_optimizer = optimizer(plain)
    plain_scheduler, tested = scheduler and scheduler(plain_optimizer), []

    def after_epoch():
        tested.append(loss_fn(plain(test.tensors[0]), test.tensors[1]).item())
        if isinstance(plain_scheduler, lr_scheduler.ReduceLROnPlateau):
            plain_scheduler.step(tested[-1])
        elif plain_scheduler and interval is None:
            plain_scheduler.step()

    train_plainly(
        plain,
        plain_optimizer,
        batches_of(data, whole),
        EPOCHS,
        loss_fn=loss_fn,
        clip_norm=more.get("clip_norm"),
        after_step=plain_scheduler.step if interval == "step" else None,
        after_epoch=after_epoch,
    )

    model = make_model()
    own = optimizer(model)
    with Trainer(
        model,
        loss_fn,
        own,
        scheduler=scheduler and scheduler(own),
        scheduler_interval=interval,
        progress=False,
        **settings,
        **more,
    ) as trainer:
        history = trainer.train(EPOCHS, get_loader(data, BATCH), get_loader(test, BATCH))
        assert_close(model.state_dict(), plain, tolerance, case)
    assert_close(model.state_dict(), plain, tolerance, f"{case}, once closed")
    assert [result.steps for result in history] == [4, 8, 12], case
    found = [result.validation["loss"] for result in history]
    assert found == pytest.approx(tested, abs=tolerance), case
    assert own.param_groups[0]["lr"] == pytest.approx(plain_optimizer.param_groups[0]["lr"]), case
    return history


def with_each_option(settings, replicas):
    init()

    def check(case, **options):
        return follows_one_process(case, settings, replicas, **options)

    def plateau(optimizer):
        return lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)

    def one_cycle(optimizer):
        return lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=13)

    weighted = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.5, 2.0]))
    histories = [
        check("SGD"),
        check("AdamW in groups", optimizer=adamw_in_groups),
        check("an optimizer that the core lacks", optimizer=rmsprop)
        if settings["strategy"] != "parameter_server"
        else None,
        check("accumulation and clipping", accumulation_steps=3, clip_norm=0.1),
        check("each epoch", scheduler=lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5)),
        check("each step", scheduler=one_cycle, interval="step"),
        check("on a plateau", scheduler=plateau),
        check("class weights", loss_fn=weighted, accumulation_steps=2),
        check("bfloat16", precision="bfloat16", tolerance=0.04),
        check("float16", precision="float16", clip_norm=0.5, tolerance=0.005),
    ]
    return histories


@pytest.mark.parametrize(
    ("size", "settings", "replicas"),
    [
        (1, {"strategy": "allreduce"}, 1),
        (3, {"strategy": "allreduce"}, 3),
        (3, {"strategy": "sharded", "sharded": {"stage": 1}}, 3),
        (2, {"strategy": "sharded", "sharded": {"stage": 2}}, 2),
        (2, {"strategy": "parameter_server"}, 2),
        (2, {"strategy": "byteps"}, 2),
        (3, {"strategy": "pipeline", "pipeline": {"micro_batches": 3}}, 1),
        (4, {"strategy": "pipeline", "pipeline": {"stages": 2, "schedule": "gpipe"}}, 2),
    ],
    ids=lambda value: value["strategy"] if isinstance(value, dict) else str(value),
)
def test_each_option_follows_one_process(run_ranks, size, settings, replicas):
    # On one host, BytePS would not use its servers.
    env = {"LIBDDP_HOST_RANKS": 1} if settings["strategy"] == "byteps" else {}
    first, *others = run_ranks(size, with_each_option, settings, replicas, env=env, preload=PRELOAD)
    assert all(other == first for other in others)


def replicas_of(strategy):
    return 1 if strategy == "pipeline" else libddp.world().size


def validate_and_predict(strategy):
    metrics = {
        "correct": lambda scores, labels: Sum((scores.argmax(1) == labels).sum()),
        "beyond float64": lambda _, labels: Sum(len(labels) * (2**53 + 1)),
        "accuracy": lambda scores, labels: (scores.argmax(1) == labels).float().mean(),
        "of class 0": lambda scores, labels: Mean(
            scores[labels == 0, 0].mean(), (labels == 0).sum()
        ),
    }
    model, plain = make_model(dropout=0.5), make_model().eval()
    model[0].eval()
    loss_fn = nn.CrossEntropyLoss()
    trainer = Trainer(model, loss_fn, sgd(model), metrics=metrics, strategy=strategy)
    for count in 21, 2:
        inputs, labels = make_data(count).tensors
        scores = plain(inputs)
        correct = int((scores.argmax(1) == labels).sum())
        found = trainer.validate(get_loader(make_data(count), 4))
        assert (found.pop("correct"), found.pop("beyond float64")) == (correct, count * (2**53 + 1))
        expected = {"loss": loss_fn(scores, labels).item(), "accuracy": correct / count}
        if (labels == 0).any():
            expected["of class 0"] = scores[labels == 0, 0].mean().item()
        assert found == pytest.approx(expected, abs=1e-6)
    assert trainer.validate([]) == {}

    data = make_data(101)
    scores = plain(data.tensors[0]).detach()
    torch.testing.assert_close(trainer.predict(get_loader(data, 6, shuffle=True)), scores)
    picked = trainer.predict(
        get_loader(data, 50), lambda s: {"best": s.argmax(1), "rest": (s, None)}
    )
    assert picked["best"].equal(scores.argmax(1)) and picked["rest"][1] is None
    assert len(trainer.predict([])) == 0
    assert [layer.training for layer in model[:3]] == [False, True, True]


@pytest.mark.parametrize("strategy", ["allreduce", "pipeline"])
def test_each_sample_counts_once_and_predictions_come_in_order(run_ranks, strategy):
    run_ranks(4, validate_and_predict, strategy, preload=PRELOAD)


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(zip(*self.data.tensors, strict=True))


def with_unequal_batches(strategy):
    """The ranks have 5, 2 and no batches of their own, of different sizes."""
    rank = libddp.world().rank
    shares = [batches_of(make_data(14), 3), batches_of(make_data(7, seed=5), 5), []]
    for accumulation in 1, 2:
        steps = [
            [batch for share in shares for batch in share[start : start + accumulation]]
            for start in range(0, 5, accumulation)
        ]
        plain, model = make_model(), make_model(seed=rank)
        whole = [tuple(map(torch.cat, zip(*step, strict=True))) for step in steps]
        losses = train_plainly(plain, sgd(plain), whole, 2)
        settings = {"strategy": strategy, "accumulation_steps": accumulation, "progress": False}
        with Trainer(model, nn.CrossEntropyLoss(), sgd(model), **settings) as trainer:
            history = trainer.train(2, shares[rank], shares[2 - rank])
        assert_close(model.state_dict(), plain)
        total = sum(loss * len(labels) for loss, (_, labels) in zip(losses, whole, strict=False))
        assert history[0].train["loss"] == pytest.approx(total / 21)

    plain, model, data = make_model(), make_model(), make_data(7)
    train_plainly(plain, sgd(plain), batches_of(data, 6), 2)
    trainer = Trainer(model, nn.CrossEntropyLoss(), sgd(model), strategy=strategy, progress=False)
    trainer.train(2, get_loader(Stream(data), 2))
    assert_close(model.state_dict(), plain)
    torch.testing.assert_close(trainer.predict(get_loader(Stream(data), 2)), plain(data.tensors[0]))


@pytest.mark.parametrize("strategy", [name for name in STRATEGIES if name != "pipeline"])
def test_ranks_may_have_unequal_numbers_of_batches_or_none(run_ranks, strategy):
    run_ranks(3, with_unequal_batches, strategy, preload=PRELOAD)


def with_few_labels(strategy):
    """One replica's batches have one label or none, and one step has no label at all."""
    inputs, labels = make_data(32).tensors
    labels[[0, 1, 2, 8, 9, 10, 11, *range(16, 24)]] = -100
    data = torch.utils.data.TensorDataset(inputs, labels)
    plain, model = make_model(), make_model()
    labelled = [batch for batch in batches_of(data, 8) if (batch[1] >= 0).any()]
    train_plainly(plain, sgd(plain), labelled, 2)
    trainer = Trainer(
        model,
        lambda scores, labels: nn.functional.cross_entropy(scores, labels),
        sgd(model),
        weight=lambda batch: (batch[1] >= 0).sum(),
        strategy=strategy,
        progress=False,
    )
    loader = get_loader(data, 8 // replicas_of(strategy))
    history = trainer.train(2, loader, loader)
    assert_close(model.state_dict(), plain)
    expected = nn.functional.cross_entropy(plain(inputs), labels).item()
    assert history[-1].validation["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_weights_give_the_gradient_of_all_labelled_tokens(run_ranks, strategy):
    run_ranks(2, with_few_labels, strategy, preload=PRELOAD)


def with_an_overflow(strategy):
    """The second of three steps overflows on one replica."""
    inputs, labels = make_data(24).tensors
    good = batches_of(torch.utils.data.TensorDataset(inputs.clone(), labels), 8)[::2]
    inputs[15] = torch.inf
    plain, model = make_model(), make_model()
    train_plainly(plain, sgd(plain), good, 1)
    settings = {"strategy": strategy, "precision": "float16", "progress": False}
    trainer = Trainer(model, nn.CrossEntropyLoss(), sgd(model), **settings)
    data = torch.utils.data.TensorDataset(inputs, labels)
    trainer.train(1, get_loader(data, 8 // replicas_of(strategy)))
    assert_close(model.state_dict(), plain, 0.002)
    assert trainer.operator.scaler.get_scale() == 2**15


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_all_ranks_skip_a_step_that_overflows_on_one(run_ranks, strategy):
    run_ranks(2, with_an_overflow, strategy, preload=PRELOAD)


def asynchronously(staleness):
    model, data = make_model(), make_data(401)
    trainer = Trainer(
        model,
        nn.CrossEntropyLoss(),
        torch.optim.SGD(model.parameters(), lr=0.05),
        metrics={"accuracy": lambda scores, labels: (scores.argmax(1) == labels).float().mean()},
        strategy="parameter_server",
        parameter_server={"staleness": staleness},
        progress=False,
    )
    history = trainer.train(4, get_loader(data, 4, shuffle=True), get_loader(data, 64))
    assert history[-1].validation["accuracy"] > 0.8
    return [parameter.tolist() for parameter in model.parameters()]


@pytest.mark.parametrize("staleness", [2, "unbounded"])
def test_asynchronous_workers_learn_and_end_with_one_model(run_ranks, staleness):
    first, second = run_ranks(2, asynchronously, staleness, preload=PRELOAD)
    assert first == second
