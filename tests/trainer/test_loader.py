"""get_loader on real ranks, against torch's DataLoader in one process."""

import itertools
import multiprocessing.util
import os
import random
import signal
import time
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data
from trainer_support import PRELOAD

import libddp
import libddp.torch
from libddp import ArgumentError, MismatchError, StateError
from libddp.trainer import get_loader, seed_everything
from libddp.trainer._loader import drawing


class Stream(data.IterableDataset):
    """Shuffles by the global generator and splits itself among workers, as many streams do."""

    def __init__(self, samples, shuffle=False):
        self.samples, self.shuffle = list(samples), shuffle

    def __iter__(self):
        samples, info = list(self.samples), data.get_worker_info()
        if info is not None:
            samples = samples[info.id :: info.num_workers]
        while samples:
            yield samples.pop(random.randrange(len(samples)) if self.shuffle else 0)


class Augmented:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])


def lists(loader):
    return [batch.tolist() for batch in loader]


def steps(loader, count=None):
    return [
        batch._replace(data=[] if batch.data is None else batch.data.tolist())
        for batch in itertools.islice(loader.steps(), count)
    ]


def joined(ranks):
    """Each step's samples, in rank order. Checks all that a step says about itself."""
    whole = []
    for number, parts in enumerate(zip(*ranks, strict=True)):
        whole.append([sample for part in parts for sample in part.data])
        for part in parts:
            assert part.size == len(part.data) == len(part.indices)
            assert part.total == len(whole[-1])
            assert not part.last or number == len(ranks[0]) - 1
    return whole


def flat(batches):
    return [sample for batch in batches for sample in batch]


def epochs_of_each_kind():
    found = {}
    for count in (0, 2, 21, 101):
        loader = get_loader(range(count), 3, shuffle=True, seed=5)
        found[count] = len(loader), steps(loader), steps(loader), lists(loader)
    found["dropped"] = steps(get_loader(range(30), 3, drop_last=True))
    for workers in (0, 2):
        loader = get_loader(Stream(range(26), shuffle=True), 3, num_workers=workers)
        found["stream", workers] = steps(loader), steps(loader)
    found["dropped stream"] = steps(get_loader(Stream(range(30)), 3, drop_last=True))
    found["empty stream"] = steps(get_loader(Stream([]), 3))
    rank = libddp.world().rank
    shard = Stream(range(100 * rank, 100 * rank + [7, 0, 2, 12][rank]))
    found["shards"] = steps(get_loader(shard, 3, presharded=True, num_workers=2))
    found["stages"] = steps(get_loader(range(9), 2, shuffle=True, replica=(rank // 2, 2)))
    shard = Stream(range([3, 5][rank // 2]))
    found["staged shards"] = steps(get_loader(shard, 2, presharded=True, replica=(rank // 2, 2)))
    return found


@pytest.fixture(scope="module")
def four_ranks(run_ranks):
    return run_ranks(4, epochs_of_each_kind, preload=PRELOAD)


@pytest.mark.parametrize("count", [0, 2, 21, 101])
def test_ranks_see_the_batches_of_one_process(four_ranks, count):
    lengths, first, second, plain = zip(*(found[count] for found in four_ranks), strict=True)
    alone = get_loader(range(count), 12, shuffle=True, seed=5)
    for epoch in (first, second):
        assert joined(epoch) == lists(alone)
        assert sorted(flat(joined(epoch))) == list(range(count))
        assert all(part.data == part.indices for rank in epoch for part in rank)
        assert all(rank[-1].last for rank in epoch if count)
    assert set(lengths) == {len(data.DataLoader(range(count), 12))}
    assert count < 3 or joined(first) != joined(second)
    assert sorted(flat(flat(plain))) == list(range(count)) and all(flat(plain))


def test_drop_last_leaves_out_only_the_short_step(four_ranks):
    expected = lists(data.DataLoader(range(30), 12, drop_last=True))
    for kind in ("dropped", "dropped stream"):
        assert joined([found[kind] for found in four_ranks]) == expected
        assert four_ranks[3][kind][-1].last


def test_a_stream_is_dealt_out_whatever_the_workers(four_ranks):
    alone = get_loader(Stream(range(26), shuffle=True), 12)
    epochs = lists(alone), lists(alone)
    assert epochs[0] != epochs[1] and sorted(flat(epochs[1])) == list(range(26))
    for workers, epoch in itertools.product((0, 2), (0, 1)):
        ranks = [found["stream", workers][epoch] for found in four_ranks]
        assert joined(ranks) == epochs[epoch]
        assert [part.indices for part in next(zip(*ranks, strict=True))][2] == [6, 7, 8]
        assert [(rank[-1].size, rank[-1].last) for rank in ranks] == [(1, 1)] * 2 + [(0, 1)] * 2
    assert [found["empty stream"] for found in four_ranks] == [[]] * 4


def test_shards_of_unequal_length_end_together(four_ranks):
    ranks = [found["shards"] for found in four_ranks]
    assert sorted(flat(joined(ranks))) == [*range(7), 200, 201, *range(300, 312)]
    assert sorted(flat(part.indices for part in flat(ranks))) == list(range(21))
    assert all(rank[-1].last for rank in ranks)


def test_the_stages_of_a_replica_get_the_same_batches(four_ranks):
    for kind, expected in ("stages", range(9)), ("staged shards", [0, 0, 1, 1, 2, 2, 3, 4]):
        ranks = [found[kind] for found in four_ranks]
        assert ranks[0] == ranks[1] and ranks[2] == ranks[3]
        assert sorted(flat(joined(ranks[::2]))) == list(expected)


class Unseeded:
    def __init__(self):
        self.draws = []

    def __len__(self):
        return 30

    def __iter__(self):
        self.draws.append(np.random.default_rng().integers(1000, size=30).tolist())
        return iter(self.draws[-1])


def balancing_sampler():
    generator = torch.Generator().manual_seed(3)
    return data.WeightedRandomSampler([9.0] * 5 + [1.0] * 45, 30, generator=generator)


RAGGED = [[0, 1, 2], [3], [], [4, 5], [6], [7, 8, 9]]


def draw_samplers():
    unseeded = Unseeded()
    balanced = get_loader(range(50), 2, sampler=balancing_sampler())
    found = {
        "unseeded": steps(get_loader(range(1000), 2, sampler=unseeded)),
        "draws": unseeded.draws,
        "balanced": steps(balanced) + steps(balanced),
        "ragged": steps(get_loader(range(10), batch_sampler=RAGGED)),
    }
    with pytest.raises(libddp.Error, match="must give whole numbers"):
        list(get_loader(range(5), sampler=[0, 1.5]))
    return found


def test_a_users_sampler_is_drawn_once_and_dealt_out(run_ranks):
    ranks = run_ranks(4, draw_samplers, preload=PRELOAD)
    assert [len(found["draws"]) for found in ranks] == [1, 0, 0, 0]
    assert flat(joined([found["unseeded"] for found in ranks])) == ranks[0]["draws"][0]
    alone = data.DataLoader(range(50), 8, sampler=balancing_sampler())
    for half in slice(0, 4), slice(4, 8):
        assert joined([found["balanced"][half] for found in ranks]) == lists(alone)
    assert joined([found["ragged"] for found in ranks]) == [list(range(7)), [7, 8, 9]]
    assert [found["ragged"][0].data for found in ranks] == [[0, 1, 2], [3], [4, 5], [6]]


def augment():
    def draws():
        return [random.random(), np.random.rand(), torch.rand(()).item()]

    seed_everything(1)  # the same on all ranks, which is what goes wrong elsewhere
    undisturbed = draws()
    seed_everything(1)
    found = []
    for options in {}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}:
        loader = get_loader(Augmented(), 2, **options)
        found.append(lists(loader) + lists(loader))
    assert draws() == undisturbed
    assert found[0] == found[1] == found[2] != lists(get_loader(Augmented(), 2, seed=2)) * 2
    seed_everything(1, libddp.world().rank)
    return flat(flat(found[0])) + draws()


def test_random_streams_are_distinct_and_repeatable(run_ranks):
    ranks = run_ranks(2, augment, preload=PRELOAD)
    assert len(set(flat(ranks))) == 2 * 12 * 3 + 2 * 3
    assert run_ranks(2, augment, preload=PRELOAD) == ranks


def resumable(batch_size):
    return {
        "shuffled": get_loader(range(50), batch_size, shuffle=True),
        "stream": get_loader(Stream(range(50), shuffle=True), batch_size),
        "balanced": get_loader(range(50), batch_size, sampler=balancing_sampler()),
        "unseeded": get_loader(range(1000), batch_size, sampler=Unseeded()),
        "shards": get_loader(Stream(range(20)), batch_size, presharded=True),
    }


def interrupt():
    seed_everything(9)
    found = {}
    for kind, loader in resumable(2).items():
        steps(loader)
        second = loader.steps()
        next(second), next(second)
        state = loader.state_dict()
        rest = [batch._replace(data=batch.data.tolist() if batch.size else []) for batch in second]
        found[kind] = state, rest, steps(loader)
    return found


def resume(states, batch_size):
    found = {}
    for kind, loader in resumable(batch_size).items():
        loader.load_state_dict(states[kind])
        assert (loader.epoch, loader.step) == (1, 2)
        loader.set_epoch(1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found[kind] = [str(w.message) for w in caught], steps(loader), steps(loader)
            found[kind][0].extend(str(warning.message) for warning in caught)
    return found


def test_an_epoch_goes_on_at_any_world_size(run_ranks):
    before = run_ranks(3, interrupt, preload=PRELOAD)
    states = {kind: found[0] for kind, found in before[0].items()}
    for size, batch_size in (3, 2), (2, 5):
        after = run_ranks(size, resume, states, batch_size, preload=PRELOAD)
        for kind in states:
            if kind == "shards" and size == 2:
                assert "Epoch 1 starts over" in after[0][kind][0][0]
                assert len(flat(joined([found[kind][1] for found in after]))) == 40
                continue
            assert after[0][kind][0] == []
            for part in (1,) if kind == "unseeded" else (1, 2):
                expected = flat(joined([found[kind][part] for found in before]))
                assert flat(joined([found[kind][part] for found in after])) == expected


def test_each_pass_is_a_new_epoch():
    loader = get_loader(range(20), 4, shuffle=True)
    epochs = [lists(loader) for _ in range(3)]
    loader.set_epoch(0)
    assert next(iter(loader)).tolist() == epochs[0][0]
    assert lists(loader) == epochs[1]
    outer = []
    for batch in loader:
        outer.append(batch.tolist())
        assert len(lists(loader)) == 5
    assert outer == epochs[2] and loader.epoch == 3


def train_on_five_streamed_samples(by_steps):
    model = torch.nn.Linear(1, 1, bias=False)
    sync = libddp.torch.sync_gradients(model)
    loader = get_loader(Stream(torch.arange(1.0, 6.0)[:, None]), 2)
    gradients = []

    def step(batch, size):
        model.zero_grad()
        if size:
            sync.set_weight(size)
            model(batch).mean().backward()
        else:
            sync.sit_out()
        gradients.append(model.weight.grad.item())

    if by_steps:
        for batch in loader.steps():
            step(batch.data, batch.size)
    else:
        with sync.join():
            for batch in loader:
                step(batch, len(batch))
    return gradients


def test_a_rank_that_runs_out_adds_weight_zero(run_ranks):
    assert run_ranks(2, train_on_five_streamed_samples, True, preload=PRELOAD) == [[2.5, 5]] * 2
    assert run_ranks(2, train_on_five_streamed_samples, False, preload=PRELOAD) == [[2.5, 5], [2.5]]


def disagree():
    rank = libddp.world().rank
    with pytest.raises(MismatchError, match=r"'10 samples, in order' on rank 0, but '11 samples"):
        steps(get_loader(range(10 + rank)))
    with pytest.raises(MismatchError, match="seed is 0 on rank 0, but 1 on rank 1"):
        steps(get_loader(range(10), seed=rank))
    for extra in (1, 2):
        with pytest.raises(MismatchError, match=r"differ in length.*presharded=True"):
            steps(get_loader(Stream(range(10 + extra * rank))))
    with pytest.warns(UserWarning, match="begin differently"):
        steps(get_loader(Stream(range(rank, 10 + rank))))
    loader = get_loader(range(10))
    if rank == 0:
        assert len(lists(loader)) == 5  # alone, so this must not communicate
    with pytest.raises(MismatchError, match="epoch is 1 on rank 0, but 0 on rank 1"):
        steps(loader)


def test_ranks_that_disagree_are_told_how(run_ranks):
    run_ranks(2, disagree, preload=PRELOAD)


class Pids:
    offset = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return os.getpid(), self.offset


def set_offset(worker):
    data.get_worker_info().dataset.offset = 10 + worker


def signal_while_starting(_):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # as torch is about to make it fatal
    os.kill(os.getpid(), signal.SIGTERM)


def signal_the_workers():
    comm = libddp.world()
    comm.stop_on_signal(signal.SIGTERM, signal.SIGUSR2)
    multiprocessing.util.register_after_fork(set_offset, signal_while_starting)
    offsets = []
    for pid, offset in get_loader(Pids(), num_workers=2, worker_init_fn=set_offset):
        offsets.append(offset.item())
        if len(offsets) < 5:
            os.kill(pid.item(), signal.SIGTERM if len(offsets) < 3 else signal.SIGUSR2)
            time.sleep(0.02)
    global unfinished  # whose workers the exit handlers must still be able to end
    next(unfinished := iter(get_loader(range(100), num_workers=1)))
    return offsets


def test_workers_see_their_dataset_and_outlive_a_signal_to_the_job(run_ranks):
    assert run_ranks(1, signal_the_workers, preload=PRELOAD) == [[10, 11] * 6]


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (range(4), {"batch_size": 0}, "batch_size is 0"),
        (range(4), {"batch_size": None}, "batch_size is None"),
        (range(4), {"seed": -1}, "seed is -1"),
        (range(4), {"num_workers": -1}, "num_workers is -1"),
        (range(4), {"shuffle": True, "sampler": [0]}, "shuffle and sampler"),
        (range(4), {"batch_size": 2, "batch_sampler": [[0]]}, "Leave batch_size out"),
        (range(4), {"sampler": iter([0])}, "cannot be iterated in each epoch"),
        (range(4), {"sampler": data.DistributedSampler(range(4), 2, 0)}, "already splits"),
        (range(4), {"presharded": True}, "for iterable datasets"),
        (range(4), {"framework": "tf"}, "Pass 'torch', or 'numpy'"),
        (range(4), {"replica": (2, 2)}, "replicas are 0 to 1"),
        (range(4), {"pin_memroy": True}, "pin_memroy"),
        (range(4), {"in_order": False}, "unrepeatable"),
        (range(4), {"generator": torch.Generator()}, "Pass seed="),
        (range(4), {"framework": "numpy", "pin_memory": True}, "no option of the NumPy loader"),
        (4, {}, "needs __getitem__ and __len__"),
        (data.DataLoader(range(4)), {}, "not a DataLoader"),
        (Stream([]), {"shuffle": True}, "takes no shuffle"),
        (iter([]), {"num_workers": 1}, "cannot share"),
        (Stream([]), {"framework": "numpy", "presharded": True, "num_workers": 2}, "apart"),
    ],
)
def test_bad_options_name_the_cause(dataset, options, message):
    with pytest.raises(ArgumentError, match=message):
        get_loader(dataset, **options)


class Endless:
    def __iter__(self):
        return itertools.cycle([0, 1])


def test_what_cannot_give_epochs_is_an_error(monkeypatch):
    loader = get_loader(n for n in range(3))
    assert lists(loader) == [[0], [1], [2]]
    with pytest.raises(StateError, match="read only once"):
        lists(loader)
    monkeypatch.setattr(drawing, "MOST_UNSIZED_INDICES", 1000)
    with pytest.raises(ArgumentError, match="seems endless"):
        lists(get_loader(range(2), sampler=Endless()))
    with pytest.raises(ArgumentError, match="not the state of a libddp loader"):
        loader.load_state_dict({"epoch": 1})
