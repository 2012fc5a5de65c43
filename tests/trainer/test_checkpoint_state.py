"""What a checkpoint holds: torch's objects, plain data, and the files of other writers."""

import collections
import copy
import dataclasses
import io
import math
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn
from trainer_support import PRELOAD

import libddp
import libddp.torch
from libddp.trainer import CheckpointError, Checkpoints, get_loader, load_weights
from libddp.trainer.checkpoint import dumps, loads

VERSION_1 = Path(__file__).parent / "checkpoint_version_1"


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert repr(found) == repr(expected)


def plain_data():
    """The committed checkpoint holds this, so change nothing here."""
    return {
        "numbers": [0, -(2**70), 0.1, -0.0, 1.0, math.inf, -math.inf, math.nan, True, None],
        "text": ("", 'naïve "\0\n', b"", b"\x00\xff"),
        (1, "key"): {3: {4}, None: collections.Counter(a=2), 0.5: collections.OrderedDict(b=[])},
        "a.b": np.arange(6, dtype=np.uint16).reshape(2, 3).T,
        "a": {"b": np.zeros((0, 2)), "c": np.array(True), "d": np.float32(0.1)},
        "__metadata__": torch.tensor([[1.5, -2]], dtype=torch.bfloat16),
        "torch": [torch.tensor(3), torch.zeros(2, 0), torch.float16, torch.eye(2).to_sparse()],
    }


def test_plain_data_comes_back_as_it_was():
    assert_same(loads(dumps(plain_data())), plain_data())
    base = torch.arange(24.0)
    views = [base[2::5], base[3::30], base.expand(2, 24), base.view(2, 3, 4).permute(2, 0, 1)]
    views += [torch.tensor([1 + 2j]).conj(), base > 3, base.to(torch.float8_e4m3fn)]
    assert_same(loads(dumps(views)), views)
    assert loads(dumps(np.arange(3, dtype=">i4"))).tolist() == [0, 1, 2]


class Tied(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.embedding = nn.Embedding(5, width)
        self.body = nn.Sequential(nn.BatchNorm1d(width), nn.Dropout(0.2))
        self.head = nn.Linear(width, 5, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.body(self.embedding(tokens)))


def assert_same_weights(model, other):
    assert_same(dict(model.state_dict()), dict(other.state_dict()))


def test_weights_load_into_the_plain_model_without_libddp(tmp_path):
    model = Tied()
    model(torch.arange(5))
    for wrapped in model, nn.DataParallel(model), torch.compile(nn.DataParallel(model)):
        path = Checkpoints(tmp_path).save({"model": wrapped}, 1).path
        plain = Tied()
        plain.load_state_dict(safetensors.torch.load_file(path / "model.safetensors"))
        assert_same_weights(plain, model)
        assert_same_weights(load_weights(Tied(), path), model)
        Checkpoints(tmp_path).load({"model": nn.DataParallel(plain := Tied())})
        assert_same_weights(plain, model)
        assert plain.head.weight is plain.embedding.weight


def test_other_writers_files_load_with_prefixes_and_one_tied_name(tmp_path):
    model, path = Tied(), tmp_path / "weights.safetensors"
    safetensors.torch.save_model(nn.DataParallel(model), path)
    names = safetensors.torch.load_file(path)
    assert all(name.startswith("module.") for name in names)
    assert len(names) == len(model.state_dict()) - 1
    assert_same_weights(load_weights(Tied(), path), model)
    compiled = torch.compile(nn.DataParallel(model)).state_dict()
    assert_same_weights(load_weights(Tied(), compiled), model)

    with_own_module = [nn.ModuleDict({"module": nn.Linear(1, 1)}) for _ in range(2)]
    assert list(loads(dumps(with_own_module[0]))) == ["module.weight", "module.bias"]
    assert_same_weights(loads(dumps(with_own_module[0]), with_own_module[1]), with_own_module[0])
    lazy = load_weights(nn.LazyLinear(1), with_own_module[0].state_dict())
    assert_same_weights(lazy, with_own_module[0].module)

    safetensors.numpy.save_file({"module.a.0": np.ones(2)}, path)
    assert_same(load_weights({"a": [np.zeros(2)]}, path), {"a": [np.ones(2)]})


def test_what_does_not_fit_changes_nothing(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    path = checkpoints.save({"first": Tied(), "model": Tied(), "tree": [np.ones(2)]}, 1).path
    first = Tied()
    before = copy.deepcopy(first)
    for name, value, message in [
        ("model", Tied(3), r"model.embedding.weight has shape \(5, 3\), but \(5, 4\) was saved"),
        ("model", nn.Linear(1, 1), r"lacks 'bias', 'weight', and also has 'body.0.bias'.*4 more"),
        ("tree", [np.ones(3)], r"tree\[0\] has shape \(3,\)"),
        ("tree", [np.ones(2)] * 2, "lacks 1"),
        ("tree", Tied(), "tree is a Tied, but a list was saved"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            checkpoints.load({"first": first, name: value})
        assert_same_weights(first, before)
    (path / "model.safetensors").write_bytes((path / "first.safetensors").read_bytes())
    with pytest.raises(CheckpointError, match="damaged"):
        load_weights(first, path)
    with pytest.raises(CheckpointError, match="No such file"):
        load_weights(first, tmp_path / "missing.safetensors")


class LeavesATrace:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_runs_no_code(tmp_path):
    trace, by_torch = LeavesATrace(tmp_path / "trace"), io.BytesIO()
    torch.save(trace, by_torch)
    for data in by_torch.getvalue(), pickle.dumps(trace):
        (tmp_path / "model.pt").write_bytes(data)
        with pytest.raises(CheckpointError, match="is a pickle"):
            load_weights(Tied(), tmp_path / "model.pt")
    assert not trace.path.exists()
    for structure in '["torch dtype", "load"]', '["pathlib.Path", "x"]':
        with pytest.raises(CheckpointError, match="The state holds"):
            loads(safetensors.numpy.save({}, {"libddp": structure}))
    for value in trace, np.array([trace]), nn.LazyLinear(1), torch.empty(1, device="meta"):
        with pytest.raises(CheckpointError, match="which a checkpoint cannot hold"):
            dumps(value)


@dataclasses.dataclass(frozen=True)
class Bundle:
    generators: tuple
    temperature: torch.Tensor
    scaler: libddp.LossScaler
    count: int


def test_objects_inside_containers_are_loaded_in_place():
    def bundle(n):
        generators = random.Random(n), np.random.default_rng(n), torch.Generator().manual_seed(n)
        return Bundle(generators, nn.Parameter(torch.tensor(n / 2)), libddp.LossScaler(2.0**n), n)

    def draws(of_python, of_numpy, of_torch):
        return of_python.random(), of_numpy.random(), torch.rand((), generator=of_torch)

    template = bundle(1)
    restored = loads(dumps(bundle(5)), template)
    assert (restored.count, template.count) == (5, 1)
    assert restored.temperature is template.temperature and template.temperature == 2.5
    assert template.scaler.scale == 32
    assert draws(*template.generators) == draws(*bundle(5).generators)


def test_torchs_optimizers_and_schedulers_come_back_as_they_were():
    schedules = torch.optim.lr_scheduler
    makers = [
        lambda o: schedules.OneCycleLR(o, 0.1, total_steps=9, cycle_momentum=False),
        lambda o: schedules.CyclicLR(o, 0.01, 0.1, cycle_momentum=False),
        lambda o: schedules.SequentialLR(o, [schedules.LinearLR(o), schedules.StepLR(o, 2)], [1]),
        lambda o: schedules.LambdaLR(o, lambda epoch: 0.9**epoch),
        lambda o: schedules.CosineAnnealingWarmRestarts(o, 3),
        lambda o: torch.optim.swa_utils.SWALR(o, 0.05),
        schedules.ReduceLROnPlateau,
    ]
    kinds = "SGD", "Adam", "RMSprop", "Adagrad", "NAdam", "Adafactor", "LBFGS"
    for make, kind in zip(makers, kinds, strict=True):
        optimizers = [getattr(torch.optim, kind)([torch.ones(2, 2)], lr=0.1) for _ in range(2)]
        used, fresh = ([optimizer, make(optimizer)] for optimizer in optimizers)
        used[0].param_groups[0]["params"][0].grad = torch.ones(2, 2)
        used[0].step(lambda: torch.tensor(1.0))
        used[1].step(*[0.5] * (make is schedules.ReduceLROnPlateau))
        loads(dumps(used), fresh)
        assert_same([part.state_dict() for part in fresh], [part.state_dict() for part in used])


def training_state(strategy="allreduce", batch_size=4):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 6], 0.5),
        "scaler": libddp.torch.GradScaler(init_scale=4.0, growth_interval=4),
        "loader": get_loader(torch.randn(50, 3).double(), batch_size, shuffle=True),
    }
    return state, libddp.torch.sync_gradients(model, strategy=strategy, optimizer=optimizer)


def train_by_hand(folder, strategy, until):
    state, sync = training_state(strategy, 12 // libddp.world().size)
    model, optimizer, scheduler, scaler, loader = state.values()
    checkpoints = Checkpoints(folder)
    step = resumed.step if (resumed := checkpoints.load(state)) else 0
    while True:
        for batch in loader.steps():
            optimizer.zero_grad()
            if batch.size:
                sync.set_weight(batch.size)
                loss = (model(batch.data) - batch.data.prod(1, keepdim=True)).square().mean()
                scaler.scale(loss).backward()
            else:
                sync.sit_out()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            if (step := step + 1) == until:
                checkpoints.save(state, step)
                return [p.tolist() for p in model.parameters()], scaler.get_scale()


def test_a_hand_written_loop_goes_on_at_other_sizes_and_strategies(run_ranks, tmp_path):
    ((expected, scale),) = run_ranks(
        1, train_by_hand, tmp_path / "alone", "allreduce", 12, preload=PRELOAD
    )
    for size, strategy, until in (3, "sharded", 3), (2, "sharded", 5), (4, "allreduce", 12):
        found = run_ranks(
            size, train_by_hand, tmp_path / "resumed", strategy, until, preload=PRELOAD
        )
    assert found[0][1] == scale == 32
    for ours, theirs in zip(found[0][0], expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9)


def version_1_model():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    return model


def open_version_1():
    model = version_1_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    loader = get_loader(range(10), 2, shuffle=True)
    state = {"model": model, "optimizer": optimizer, "loader": loader, "data": None}
    own = {"name": None}
    assert Checkpoints(VERSION_1).load(state, "best", own)[1:] == (7, 0.25, 1)
    assert model[1].weight.tolist() == [[0.5, 1.5], [2.5, 3.5]]
    assert optimizer.state[model[0].weight]["momentum_buffer"].tolist() == [[1, 1], [1, 1]]
    assert optimizer.param_groups[0]["lr"] == 0.5
    assert_same(state["data"], plain_data())
    assert own == {"name": "rank 0"}
    assert random.random() == random.Random(1).random()
    assert np.random.rand() == np.random.RandomState(2).rand()
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(3))
    assert [batch.tolist() for batch in loader] == [[2, 4], [5, 9], [6, 7]]


def test_a_version_1_checkpoint_opens(run_ranks):
    """Those files are never written again: every later libddp must open them."""
    run_ranks(1, open_version_1, preload=PRELOAD)
