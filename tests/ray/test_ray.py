"""Groups of actors on one real local Ray. It is one module so that Ray ends with these tests."""

import array
import concurrent.futures
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import ray
import same_model
from numpy_operator import INPUTS, TARGETS, ExactLine, Line
from quiet_ray import quiet_ray
from safetensors.numpy import load_file, save_file
from shared_support import eventually

import libddp
from libddp.ray import WorkerGroup
from libddp.ray.__main__ import run_script
from libddp.ray._environment import Site, rank_variables
from libddp.trainer import Config

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
CONFIG = Config(train_batch_size=2)
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def local_ray():
    """Its CPUs and GPUs are numbers in Ray's books."""
    with quiet_ray(num_cpus=8, num_gpus=2, resources={"spare": 1}) as environment:
        yield environment


def mark():
    os.environ["MARK"] = "hook of rank " + os.environ["RANK"]


@pytest.fixture(scope="module")
def group(local_ray):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIBDDP_TIMEOUT", "200")
        made = WorkerGroup(
            2, name="first", servers=1, resources_per_server={"spare": 1}, initialization_hook=mark
        )
    with made:
        yield made


def describe(*names):
    total = array.array("q", [os.getpid()])
    libddp.world().allreduce(total)
    resources = ray.get_runtime_context().get_assigned_resources()
    return {"pid": os.getpid(), "sum": total[0], **resources, **{n: os.getenv(n) for n in names}}


def test_training_follows_one_process_and_state_comes_back(group, tmp_path):
    weights = same_model.plain_numpy(batch_size=4, steps=8)
    group.setup(ExactLine, CONFIG)
    assert group.train(1)["loss"] == pytest.approx(np.mean(TARGETS[:4] ** 2))
    group.save(tmp_path / "checkpoints")
    group.train(7)
    assert group.get_parameters()["weights"] == pytest.approx(weights)
    assert group.validate()["loss"] == pytest.approx(np.mean((INPUTS @ weights - TARGETS) ** 2))

    group.save_parameters(tmp_path / "own.safetensors")
    saved = load_file(tmp_path / "own.safetensors")["weights"]
    assert saved == pytest.approx(weights)
    save_file({"module.weights": np.ones(3)}, tmp_path / "other.safetensors")
    group.load_parameters(tmp_path / "other.safetensors")
    assert group.apply(lambda line: line.weights.tolist()) == [[1, 1, 1]] * 2

    assert group.load(tmp_path / "checkpoints") and not group.load(tmp_path / "none")
    group.train(7)
    assert group.get_parameters()["weights"].tolist() == saved.tolist()
    assert [result.epoch for result in group.fit(1)] == [1, 2]


def test_a_mistake_that_all_ranks_refuse_costs_no_state(group):
    group.setup(Line, CONFIG)
    group.train(2)
    with pytest.raises(libddp.ArgumentError, match="num_steps is -1"):
        group.train(-1)
    assert group.apply(lambda line: line.steps) == [2, 2]


def test_named_groups_work_at_once_and_free_what_they_held(group):
    names = "MARK", "LIBDDP_TIMEOUT", "LIBDDP_TOKEN", "CUDA_VISIBLE_DEVICES", "LOCAL_RANK"
    with pytest.raises(libddp.ArgumentError, match="'first' already"):
        WorkerGroup(1, name="first")
    with WorkerGroup(2, name="second", cpus_per_worker=0.5, gpus_per_worker=1) as other:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            first, second = pool.map(lambda each: each.run(describe, *names), [group, other])
        own_gpus = other.run(lambda: str(ray.get_gpu_ids()[0]))
        assert ray.util.placement_group_table(ray.util.get_placement_group("second"))["bundles"]

    for ranks in (first, second):
        assert [rank["sum"] for rank in ranks] == [sum(rank["pid"] for rank in ranks)] * 2
    assert [rank["MARK"] for rank in first] == ["hook of rank 0", "hook of rank 1"]
    assert (first[1]["LIBDDP_TIMEOUT"], first[1]["CUDA_VISIBLE_DEVICES"]) == ("200", "")
    assert first[0]["LIBDDP_TOKEN"] == first[1]["LIBDDP_TOKEN"] != second[0]["LIBDDP_TOKEN"]
    assert [(rank["CPU"], rank["GPU"]) for rank in second] == [(0.5, 1)] * 2
    assert [rank["CUDA_VISIBLE_DEVICES"] for rank in second] == [",".join(own_gpus)] * 2
    assert sorted(own_gpus) == ["0", "1"]

    eventually(lambda: ray.available_resources().get("GPU") == 2)
    eventually(lambda: not any(os.path.exists(f"/proc/{rank['pid']}") for rank in second))
    other.shutdown()
    with pytest.raises(libddp.StateError, match="second is shut down"):
        other.train(1)


def test_impossible_groups_are_refused(local_ray):
    for options in ({"world_size": 0}, {"cpus_per_worker": 0}, {"gpus_per_worker": 0.5}):
        with pytest.raises(libddp.ArgumentError, match=next(iter(options))):
            WorkerGroup(**{"world_size": 1, **options})
    for _ in range(2):  # the name is free again
        with pytest.raises(libddp.ResourceError, match=r"large: 3 times .*'GPU': 1.*'GPU': 2"):
            WorkerGroup(3, gpus_per_worker=1, name="large", start_timeout=0.2)


def test_ranks_on_several_nodes_get_their_places():
    sites = [Site("a", "10.1.0.1", 7, ["2", "3"]), Site("b", "10.1.0.2", 8, ["0"])]
    found = rank_variables([*sites, Site("a", "10.1.0.1", 9, ["0", "1"])])
    names = "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "CUDA_VISIBLE_DEVICES"
    rows = [" ".join(rank[name] for name in names) for rank in found]
    assert rows == ["0 2 0 2,0,3,1", "0 1 1 0", "1 2 0 2,0,3,1"]
    assert {(rank["MASTER_ADDR"], rank["MASTER_PORT"]) for rank in found} == {("10.1.0.1", "7")}


class Mortal(Line):
    def train_step(self, batches):
        doom = self.comm.rank, self.steps, os.environ["LIBDDP_GENERATION"]
        if doom in [(0, 9, "0"), (1, 20, "1")]:
            signal.raise_signal(signal.SIGKILL)
        return super().train_step(batches)


def test_a_dead_actor_is_replaced_and_training_resumes_to_the_same_bits(group, caplog):
    def train(workers, kind):
        workers.setup(kind, CONFIG)
        metrics = [workers.train(4), workers.train(10)]
        return metrics, workers.apply(lambda line: (line.weights.tolist(), line.seen, line.epoch))

    with WorkerGroup(2, max_retries=1, initialization_hook=mark) as mortals:
        assert train(mortals, Mortal) == train(group, Line)
        assert mortals.retries == 1 and "worker 0 died" in caplog.text
        assert mortals.run(lambda: os.getenv("MARK")) == ["hook of rank 0", "hook of rank 1"]
        with pytest.raises(libddp.PeerLostError, match=r"worker 1 died.* all are used up"):
            mortals.train(10)


def fail_alone():
    if libddp.world().rank == 1:
        raise KeyError("bad sample")
    libddp.world().barrier()


def test_an_exception_on_one_rank_is_raised_and_frees_the_others(local_ray):
    with WorkerGroup(2) as workers:
        workers.setup(Line, CONFIG)
        pids = workers.run(os.getpid)
        with pytest.raises(KeyError, match="bad sample") as caught:
            workers.run(fail_alone)
        assert re.search("rank 1 failed first.*fail_alone", str(caught.value.__cause__), re.DOTALL)
        eventually(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in pids))
        with pytest.raises(libddp.StateError, match="lost it in a failure"):
            workers.train(1)


def torch_operator(config):
    import torch
    from torch_script import make

    from libddp.trainer import TorchOperator, get_loader

    class Network(TorchOperator):
        def setup(self):
            data, self.model = make()
            self.loss_fn = torch.nn.MSELoss()
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.02, momentum=0.9)
            self.train_loader = get_loader(data, config.train_batch_size, shuffle=True)

    return Network(config)


@pytest.mark.parametrize(
    "strategy", ["allreduce", "sharded", "parameter_server", "byteps", "pipeline"]
)
def test_every_strategy_follows_plain_pytorch(group, strategy):
    batch_size = 8 if strategy == "pipeline" else 4
    group.setup(torch_operator, Config(strategy=strategy, train_batch_size=batch_size))
    group.train(15)
    found = np.concatenate([np.ravel(part) for part in group.get_parameters().values()])
    assert found == pytest.approx(same_model.plain_pytorch(), abs=1e-5)


def test_a_script_of_the_trainer_follows_plain_pytorch(group, tmp_path):
    group.run(run_script, os.getcwd(), same_model.arguments(tmp_path, 2, "torch"))
    same_model.assert_same_model(tmp_path, 2, "torch")


def test_one_script_gives_the_same_model(local_ray, tmp_path):
    command = [sys.executable, "-m", "libddp.ray", "-n", "2", *same_model.arguments(tmp_path, 2)]
    subprocess.run(command, env=local_ray, check=True, timeout=250)
    same_model.assert_same_model(tmp_path, 2)


def test_the_jax_example_learns(local_ray):
    command = [sys.executable, ROOT / "examples" / "jax_on_ray.py", "--epochs", "1"]
    output = subprocess.check_output(command, env=local_ray, text=True, timeout=280)
    assert float(re.search(r"test accuracy:? ([\d.]+)%", output)[1]) > 50


def example_of_the_page(number):
    return re.findall("```python\n(.*?)```", (ROOT / "docs/ray.md").read_text(), re.DOTALL)[number]


def test_the_pages_group_finds_the_line(local_ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(example_of_the_page(0), {"MyOperator": ExactLine, "config": CONFIG})
    assert load_file("model.safetensors")["weights"] == pytest.approx([1, -2, 0.5])


def test_the_backend_of_ray_train(local_ray, tmp_path):
    import ray.train

    def train():
        job = libddp.trainer.init(CONFIG)
        assert job.rank == ray.train.get_context().get_world_rank()
        with Line(CONFIG) as line:
            line.train(1)
            (tmp_path / f"rank-{job.rank}").write_text(str(line.seen))

    exec(example_of_the_page(1), {"train": train, "folder": str(tmp_path / "runs")})
    assert [path.read_text() for path in tmp_path.glob("rank-*")] == ["4", "4"]


def test_a_dead_server_is_named(group):
    """Last, since it ends the shared group's actors."""
    group.setup(torch_operator, Config(strategy="parameter_server"))
    group.train(1)
    ray.kill(group._crew.servers[0])
    with pytest.raises(libddp.PeerLostError, match="server 0 died, and max_retries is 0"):
        group.train(10_000)
