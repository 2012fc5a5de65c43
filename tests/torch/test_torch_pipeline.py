"""libddp.torch.Pipeline against a plain copy of the model, trained on whole batches."""

import copy
import math
import signal
import weakref

import pytest
import torch
from pipeline_support import accuracy_of_example, run_page
from spreading import spread
from torch import nn
from torch.nn import functional
from torch_support import Fail, assert_close, batch, rank, size

import libddp
from libddp.torch import GradScaler, Pipeline, count_flops, split_sequential


def make_model(*middle):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(6, 11),
        nn.ReLU(inplace=True),
        nn.Linear(11, 7),
        *middle,
        nn.Tanh(),
        nn.Linear(7, 13),
        nn.Tanh(),
        nn.Linear(13, 3),
    )


def adamw(parameters):
    return torch.optim.AdamW([{"params": list(parameters)}], lr=0.01)


def share_of(pipeline, data, step=0):
    """Unequal shares, of which the first replica's is empty in every fifth step."""
    cut = 0 if step % 5 == 4 else len(data[0]) // 3
    if pipeline.replicas == 1:
        return data
    if pipeline.replica == 0:
        return tuple(t[:cut] for t in data) if step % 10 != 9 else (None, None)
    return tuple(t[cut:] for t in data)


def assert_gradients(pipeline, oracle):
    expected = dict(oracle.named_parameters(remove_duplicate=False))
    for name, parameter in pipeline.module.named_parameters():
        assert_close(parameter.grad, expected[name].grad)


def batches():
    return (batch(step, samples=(14, 2, 1)[step % 3]) for step in range(100))


def one_process():
    model, losses = make_model(), []
    optimizer = adamw(model.parameters())
    for inputs, targets in batches():
        optimizer.zero_grad()
        loss = functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, model.state_dict()


@pytest.fixture(scope="module")
def expected(run_ranks):
    return run_ranks(1, one_process)[0]


def follow_one_process(expected, stages, schedule, enter):
    enter()
    pipeline = Pipeline(
        make_model(), functional.mse_loss, micro_batches=4, stages=stages, schedule=schedule
    )
    optimizer, losses = adamw(pipeline.parameters()), []
    for step, data in enumerate(batches()):
        losses.append(pipeline.step(*share_of(pipeline, data, step)))
        optimizer.step()
        assert pipeline.last_weight == len(data[0])
    assert losses == pytest.approx(expected[0], rel=1e-9)
    assert_close(pipeline.state_dict(), expected[1])
    return len({pipeline.comm.host(other) for other in range(size())})


@pytest.mark.parametrize(
    ("hosts", "stages", "schedule"),
    [
        ("aa", 2, "1f1b"),
        ("aaa", 3, "gpipe"),
        ("aaaa", 4, "1f1b"),
        ("ab", 2, "gpipe"),
        ("abc", 3, "1f1b"),
        ("aabb", 2, "1f1b"),
    ],
)
def test_100_steps_follow_one_process(run_ranks, expected, hosts, stages, schedule):
    with spread(hosts) as (enter, env):
        arguments = expected, stages, schedule, enter
        found = run_ranks(len(hosts), follow_one_process, *arguments, env=env)
    assert set(found) == {len(set(hosts))}


def run_examples():
    run_page("PyTorch")
    return accuracy_of_example("pipeline_torch.py")


def test_the_page_and_the_example_run(run_ranks):
    assert run_ranks(2, run_examples)[0] > 90


# ---- A language model: tuples, integers, changing shapes, token weights and tied weights


class Embed(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens), {"tokens": tokens, "mask": tokens > 1, "scale": 0.5}


class Mix(nn.Linear):
    def forward(self, inputs):
        hidden, extra = inputs
        mixed = super().forward(hidden).tanh() * extra["mask"][..., None] * extra["scale"]
        # Not contiguous, with an output that gets no gradient and one that is empty.
        hidden = (hidden + mixed).transpose(0, 1).contiguous().transpose(0, 1)
        return hidden, extra | {"unused": mixed.sum(1), "empty": mixed[:, :0]}


class Head(nn.Linear):
    def forward(self, inputs):
        hidden, extra = inputs
        return super().forward(hidden) + functional.one_hot(extra["tokens"], 9)


def make_language_model():
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    shared = Mix(5, 5)
    model = nn.Sequential(Embed(9, 5), shared, Mix(5, 5), shared, Head(5, 9, bias=False))
    model[4].weight = model[0].weight
    return model


def text(step, samples=7):
    generator = torch.Generator().manual_seed(step)
    shape = samples, (4, 900, 2, 30, 30)[step % 5]
    tokens, labels = torch.randint(9, (2, *shape), generator=generator)
    labels[labels < 3] = -100
    labels[-2:] = -100  # so that a micro-batch has a NaN loss and weight 0
    return tokens, labels


def token_loss(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), (labels >= 0).sum()


def train_language_model(cuts):
    model = make_language_model()
    oracle = copy.deepcopy(model)
    parts = [model[start:stop] for start, stop in zip((0, *cuts), (*cuts, None), strict=True)]
    pipeline = Pipeline(parts, token_loss, micro_batches=4, sample=text(0)[0])
    optimizer, oracle_optimizer = adamw(model.parameters()), adamw(oracle.parameters())
    scaler = GradScaler(init_scale=1024, growth_interval=3)
    for step in range(8):
        texts = [text(step), text(step + 11, samples=9)][: 1 + step % 2]
        for data in texts:
            own = share_of(pipeline, data, step)
            pipeline.step(*own, accumulate=data is not texts[-1], scaler=scaler)
        if step == 5 and pipeline.stage == 0:
            model[0].weight.grad[0, 0] = math.inf
        scaler.unscale_(optimizer)
        norm = pipeline.clip_grad_norm_(0.3, (2, math.inf)[step == 3])
        scaler.step(optimizer)
        scaler.update()
        if step == 5:
            assert norm == math.inf
            continue
        oracle_optimizer.zero_grad()
        losses = [token_loss(oracle(tokens), labels) for tokens, labels in texts]
        (sum(loss * count for loss, count in losses) / sum(n for _, n in losses)).backward()
        expected = nn.utils.clip_grad_norm_(oracle.parameters(), 0.3, (2, math.inf)[step == 3])
        assert_close(norm, expected)
        assert_gradients(pipeline, oracle)
        oracle_optimizer.step()
    assert_close(pipeline.state_dict(), oracle.state_dict())
    assert scaler.get_scale() == 1024

    tokens, labels = text(2)
    loss, count = token_loss(oracle(tokens), labels)
    assert pipeline.evaluate(*share_of(pipeline, (tokens, labels))) == pytest.approx(loss.item())
    assert pipeline.last_weight == count
    own = share_of(pipeline, (tokens, labels))[0]
    assert_close(pipeline.predict(own, everywhere=True), oracle(own))
    assert (pipeline.predict(own) is None) == (pipeline.stage < pipeline.stages - 1)
    assert pipeline.predict(None, everywhere=True) is None
    assert math.isnan(pipeline.step(None))
    assert all(parameter.grad is None for parameter in pipeline.parameters())

    saved = pipeline.optimizer_state_dict(optimizer)
    names = [name for name, _ in oracle.named_parameters()]
    assert saved["param_groups"][0]["params"] == names
    expected = {names[n]: state for n, state in oracle_optimizer.state_dict()["state"].items()}
    assert_close(saved["state"], expected)


@pytest.mark.parametrize(("ranks", "cuts"), [(3, (2, 4)), (4, (3,))])
def test_a_language_model_with_scaler_clipping_and_accumulation(run_ranks, ranks, cuts):
    run_ranks(ranks, train_language_model, cuts)


# ---- State


def grouped(module):
    named = list(module.named_parameters())
    groups = [
        {"params": [p for name, p in named if name.startswith("0.")], "lr": 0.1},
        {"params": [p for name, p in named if not name.startswith("0.")]},
    ]
    return torch.optim.Adam(groups, lr=0.01)


def move_between_layouts():
    oracle = make_model(nn.BatchNorm1d(7).eval())
    oracle[3].double()
    oracle_optimizer = grouped(oracle)
    state, optimizer_state = copy.deepcopy(oracle.state_dict()), None
    for step, stages in enumerate((4, 1, 2)):
        model = make_model(nn.BatchNorm1d(7).eval())
        nn.init.zeros_(model[0].weight)
        pipeline = Pipeline(model, functional.mse_loss, micro_batches=2, stages=stages)
        optimizer = grouped(pipeline.module)
        pipeline.load_state_dict(state)
        if optimizer_state:
            pipeline.load_optimizer_state_dict(optimizer, optimizer_state)
        data = batch(step)
        pipeline.step(*(t.tensor_split(pipeline.replicas)[pipeline.replica] for t in data))
        oracle_optimizer.zero_grad()
        functional.mse_loss(oracle(data[0]), data[1]).backward()
        for each in optimizer, oracle_optimizer:
            each.step()
            each.param_groups[1]["lr"] /= 2
        state, optimizer_state = pipeline.state_dict(), pipeline.optimizer_state_dict(optimizer)
        assert list(state) == list(oracle.state_dict())
        assert_close(state, oracle.state_dict())
        assert bool(pipeline.state_dict(root=1)) == (rank() == 1)
        with pytest.raises(libddp.ArgumentError, match=r"lacks '7\.bias'"):
            pipeline.load_state_dict({k: v for k, v in state.items() if k != "7.bias"})
        with pytest.raises(libddp.ArgumentError, match="has 2 parameter groups"):
            pipeline.load_optimizer_state_dict(adamw(model.parameters()), optimizer_state)
        pipeline.close()


def test_state_moves_between_numbers_of_stages(run_ranks):
    run_ranks(4, move_between_layouts)


# ---- What stages may be


class Census(nn.Module):
    """Counts the tensors that it has saved for backward and that are still alive."""

    def __init__(self):
        super().__init__()
        self.saved, self.most = weakref.WeakSet(), 0

    def forward(self, inputs):
        with torch.autograd.graph.saved_tensors_hooks(self.pack, lambda box: box.tensor):
            return inputs.sin()

    def pack(self, tensor):
        box = Box(tensor.detach())
        self.saved.add(box)
        self.most = max(self.most, len(self.saved))
        return box


class Box:
    def __init__(self, tensor):
        self.tensor = tensor


class Adjoint(nn.Module):
    def forward(self, inputs):
        adjoint = torch.complex(inputs[:, :3], inputs[:, 3:]).mH
        return [adjoint, adjoint]


class Product(nn.Module):
    def forward(self, pair):
        return (pair[0].real * pair[1].imag).T


def unusual_stages():
    held = {}
    for schedule in "1f1b", "gpipe":
        layers = [layer for _ in range(size()) for layer in (nn.Linear(6, 6), Census())]
        pipeline = Pipeline(
            nn.Sequential(*layers), lambda y, _: y.mean(), micro_batches=12, schedule=schedule
        )
        pipeline.step(batch(0)[0])
        held[schedule] = pipeline.module[1].most
        assert not pipeline.module[1].saved

    # The first stage is frozen, and the second has no parameters and works in place.
    for is_frozen in False, True:
        model = make_model()
        model[0].requires_grad_(not is_frozen)
        oracle = copy.deepcopy(model)
        parts = [model[:1], model[1:2], model[2:]]
        for stage, part in enumerate(parts):
            part.to("cpu" if stage == rank() else "meta")
        pipeline = Pipeline(parts, functional.mse_loss, micro_batches=3)
        inputs, targets = batch(0)
        pipeline.step(inputs if rank() == 0 else None, targets if rank() == 2 else None)
        functional.mse_loss(oracle(inputs), targets).backward()
        assert_gradients(pipeline, oracle)
        assert_close(
            pipeline.clip_grad_norm_(1e-3), nn.utils.clip_grad_norm_(oracle.parameters(), 1e-3)
        )

    # The second stage passes on what it gets, which is a conjugate view, twice.
    model = nn.Sequential(nn.Linear(6, 6), Adjoint(), nn.Identity(), Product())
    oracle = copy.deepcopy(model)
    pipeline = Pipeline([model[:2], model[2:3], model[3:]], functional.mse_loss, micro_batches=3)
    pipeline.step(inputs, targets)
    functional.mse_loss(oracle(inputs), targets).backward()
    assert_gradients(pipeline, oracle)

    model = make_model().float()
    oracle = copy.deepcopy(model)
    pipeline = Pipeline(model, functional.mse_loss, micro_batches=3)
    inputs, targets = (t.float() for t in batch(0))
    with torch.autocast("cpu", torch.bfloat16):
        pipeline.step(inputs, targets)
        loss = functional.mse_loss(oracle(inputs), targets)
    loss.backward()
    for name, parameter in pipeline.module.named_parameters():
        assert_close(parameter.grad, oracle.get_parameter(name).grad, rtol=0.05, atol=5e-3)
    return held


def test_activations_held_and_unusual_stages(run_ranks):
    assert run_ranks(3, unusual_stages) == [{"1f1b": n, "gpipe": 12} for n in (3, 2, 1)]


def split_models():
    model = nn.Sequential(
        nn.Conv1d(2, 2, 3), nn.Dropout(), nn.Flatten(), nn.Linear(196, 1), nn.Linear(1, 100)
    )
    names = [[name for name, _ in part.named_children()] for part in split_sequential(model, 2)]
    assert names == [["0", "1", "2", "3"], ["4"]]
    costs = count_flops(model, torch.zeros(1, 2, 100))
    assert costs == [2 * 196 * 6 + 196, 196, 196, 2 * 196 + 1, 200 + 100]
    assert model[1].training
    first, second = split_sequential(model, 2, costs)
    assert list(first) == [model[0]] and list(second.state_dict()) == list(model[1:].state_dict())
    with pytest.raises(libddp.ArgumentError, match="2 costs for 5 layers"):
        split_sequential(model, 2, [1, 2])


def test_a_model_is_split_by_parameters_or_by_operations(run_ranks):
    run_ranks(1, split_models)


# ---- Refusals and failures


def refusals():
    def refused(error, match, model, **options):
        with pytest.raises(error, match=match):
            Pipeline(model, functional.mse_loss, **{"micro_batches": 2} | options)

    model, (inputs, targets) = make_model(), batch(0)
    argument, mismatch = libddp.ArgumentError, libddp.MismatchError
    refused(argument, "2 stages but only 1 layers", model[:1])
    refused(argument, "3 stages for 2 ranks", model, stages=3)
    refused(argument, "micro-batches is 0", model, micro_batches=0)
    refused(argument, "schedule is 'zigzag'", model, schedule="zigzag")
    refused(argument, "no option 'microbatches'", model, microbatches=2)
    refused(argument, "Linear has a forward pass of its own", model[0])
    refused(argument, "both have a layer named '0'", [model[:2], nn.Sequential(*model[2:])])
    refused(
        mismatch, "Rank 1 has micro_batches=3, but rank 0 has 2", model, micro_batches=2 + rank()
    )
    refused(mismatch, "checksum", nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2 + rank())))
    refused((mismatch, argument)[rank()], "has a forward pass", (model, model[0])[rank()])
    refused(libddp.UnsupportedError, "SyncBatchNorm", make_model(nn.SyncBatchNorm(7)))

    twins = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    twins[1].weight = nn.Parameter(twins[0].weight.detach().T)
    refused(libddp.UnsupportedError, "two parameters in the same memory", twins)

    misfit = nn.Sequential(nn.Linear(6, 5), nn.Linear(4, 3))
    shapes = r"stage 1 \(rank 1\) raised .* given float64\[6, 5\] from stage 0: .*6x5 and 4x3"
    refused(mismatch, shapes, misfit, sample=inputs)
    with pytest.raises((libddp.StepCancelled, RuntimeError)[rank()], match="6x5 and 4x3"):
        Pipeline(misfit, functional.mse_loss, micro_batches=2).step(inputs, targets)

    norm = nn.BatchNorm1d(6)
    with pytest.raises(libddp.UnsupportedError, match="changed the buffer"):
        Pipeline(nn.Sequential(norm, norm), lambda y, _: y.mean(), micro_batches=2).step(inputs)

    def borrowing_loss(outputs, _):
        return (outputs @ twins[0].weight).mean()

    twins[1].weight = nn.Parameter(torch.ones(6, 6))
    with pytest.raises((libddp.StepCancelled, libddp.UnsupportedError)[rank()], match=r"0\.weight"):
        Pipeline(twins, borrowing_loss, micro_batches=2).step(inputs)

    pipeline = Pipeline(model, functional.mse_loss, micro_batches=2)
    pipeline.close()
    with pytest.raises(libddp.StateError, match="pipeline is closed"):
        pipeline.step(inputs, targets)

    pipeline = Pipeline(model, functional.mse_loss, micro_batches=2)
    with pytest.raises(mismatch, match=r"12 inputs on stage 0 .* 11 targets on stage 1"):
        pipeline.step(inputs, targets[1:])
    with pytest.raises((argument, mismatch)[rank()], match=r"lengths \[11, 12\]"):
        pipeline.step((inputs, inputs[1:]), targets)
    with pytest.raises(mismatch, match="Rank 1 has call='evaluate'"):
        (pipeline.step, pipeline.evaluate)[rank()](inputs, targets)
    with pytest.raises(argument, match="each stage would skip updates by itself"):
        pipeline.step(inputs, targets, scaler=torch.amp.GradScaler("cpu"))
    assert pipeline.step(inputs, targets) == pytest.approx(
        functional.mse_loss(make_model()(inputs), targets).item()
    )
    with pytest.raises((libddp.StepCancelled, argument)[rank()], match=r"loss is float64\[6, 3\]"):
        Pipeline(model, torch.sub, micro_batches=2).step(inputs, targets)


def test_impossible_set_ups_are_refused_on_all_ranks_and_harm_nothing(run_ranks):
    run_ranks(2, refusals)


class Trap(Fail):
    """Springs in the second forward pass from now."""

    action, passes = None, 0

    def forward(self, inputs):
        self.passes += self.action is not None
        if self.passes == 2:
            action, self.action, self.passes = self.action, None, 0
            action()
        return super().forward(inputs)


def trapped_pipeline(stages):
    model = make_model(Trap())
    model.insert(1, Trap())
    parts = [model[:3], model[3:]] if stages == 2 else [model[:3], model[3:6], model[6:]]
    pipeline = Pipeline(parts, functional.mse_loss, micro_batches=4)
    traps = [layer for layer in pipeline.module if isinstance(layer, Trap)]
    return pipeline, traps[0] if traps else None


def raise_and_go_on(stages):
    pipeline, trap = trapped_pipeline(stages)
    oracle = make_model(Trap())
    oracle.insert(1, Trap())
    data = batch(0, samples=24)
    functional.mse_loss(oracle(data[0]), data[1]).backward()
    for culprit in range(size() - (stages == 3)):
        for direction in "forward", "backward":
            stage, replica = divmod(culprit, pipeline.replicas)
            name = f"stage {stage}{f' of replica {replica}' * (stages == 2)} (rank {culprit})"
            if rank() == culprit:
                trap.action = (lambda: 1 / 0) if direction == "forward" else None
                trap.armed = direction == "backward"
            error = ZeroDivisionError if rank() == culprit else libddp.StepCancelled
            with pytest.raises(error) as caught:
                pipeline.step(*share_of(pipeline, data), accumulate=culprit % 2 == 1)
            message = f"{caught.value} {getattr(caught.value, '__notes__', '')}"
            assert name in message and "by zero" in message and f"the {direction} pass" in message
            assert all(parameter.grad is None for parameter in pipeline.parameters())
            if trap:
                trap.armed = False
            pipeline.step(*share_of(pipeline, data))
            assert_gradients(pipeline, oracle)


@pytest.mark.parametrize(("ranks", "stages"), [(3, 3), (4, 2)])
def test_a_stage_that_raises_is_named_and_the_next_step_is_right(run_ranks, ranks, stages):
    run_ranks(ranks, raise_and_go_on, stages)


def lose_a_stage(stages, culprit, signum):
    pipeline, trap = trapped_pipeline(stages)
    pipeline.step(*batch(0))
    libddp.world().barrier()
    if rank() == culprit and trap is None:
        signal.raise_signal(signum)  # between two steps
    if rank() == culprit:
        trap.action = lambda: signal.raise_signal(signum)
    with pytest.raises(KeyboardInterrupt if rank() == culprit else libddp.Error) as caught:
        pipeline.step(*batch(0))
    return str(caught.value)


@pytest.mark.parametrize(
    ("ranks", "stages", "culprit", "signum", "expected"),
    [
        (3, 3, 2, signal.SIGKILL, "lost stage 2 (rank 2)"),
        (4, 2, 2, signal.SIGKILL, "lost stage 1 of replica 0 (rank 2)"),
        (4, 2, 1, signal.SIGINT, "stage 0 of replica 1 (rank 1) stopped with KeyboardInterrupt"),
    ],
)
def test_a_lost_stage_is_named_on_every_rank(run_ranks, ranks, stages, culprit, signum, expected):
    killed = [culprit] if signum == signal.SIGKILL else []
    messages = run_ranks(ranks, lose_a_stage, stages, culprit, signum, killed=killed)
    del messages[culprit]
    assert all(expected in message for message in messages), messages
