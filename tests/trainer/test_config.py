"""Configs load alike from every form, and a wrong one is refused with its key and a remedy."""

import json
import os
import pickle
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from libddp.trainer import Config, ConfigError, ConfigSection
from libddp.trainer._config.section import all_fields, section_of

PAGE = Path(__file__).parents[2] / "docs" / "config.md"
FILES = {
    "toml": """epochs = 10
output_dir = "läufe/1"
clip_norm = 5e-1
[optimizer]
name = "adamw"
params = {lr = 1e-3, betas = [0.8, 0.9], amsgrad = false}
""",
    "yaml": """epochs: 010
output_dir: läufe/1
clip_norm: 5e-1
checkpoint:
optimizer:
  name: AdamW
  params:
    lr: 1e-3
    betas: [0.8, 0.9]
    amsgrad: no
""",
    "json": """{"epochs": 10, "output_dir": "läufe/1", "clip_norm": 0.5, "eval_batch_size": null,
"optimizer": {"name": "AdamW", "params": {"lr": "1e-3", "betas": [0.8, 0.9], "amsgrad": false}}}
""",
}


class Model(ConfigSection):
    latent: int = 8
    tied: bool = False
    label: str = ""


class OwnConfig(Config):
    data: Path
    model: Model = Model()


def refusal(function, *args, **keys):
    with pytest.raises(ConfigError) as caught:
        function(*args, **keys)
    return str(caught.value)


@pytest.mark.parametrize("suffix", FILES)
def test_files_as_editors_save_them_load_the_same(tmp_path, suffix):
    path = tmp_path / f"run.{suffix}"
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            path.write_text(FILES[suffix], encoding, newline=newline)
            config = Config.load(path)
            assert (config.epochs, config.clip_norm, config.eval_batch_size) == (10, 0.5, 32)
            assert (config.output_dir, config.optimizer.name) == (Path("läufe/1"), "AdamW")
            assert config.optimizer.params == {"lr": 0.001, "betas": (0.8, 0.9), "amsgrad": False}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.toml", "seed = 1\n# é".encode("cp1252"), "line 2 is not UTF-8.*Save the file as UTF-8"),
        ("a.toml", b"seed = 1\nepochs: 2", "not valid TOML.*line 2"),
        ("a.toml", b"seed = 1\nseed = 2", "overwrite.*line 2"),
        ("a.yaml", b"seed: 1\nseed: 2", 'duplicate key "seed".*line 2'),
        ("a.json", b'{"seed": 1, "seed": 2}', "'seed' is given 2 times"),
        ("a.json", b'{"seed": 1,\n}', "not valid JSON.*line"),
        ("a.json", b"[" * 100_000, "not valid JSON"),
        ("a.yaml", b"checkpoint:\n\tkeep: 2", "not valid YAML.*line 2"),
        ("a.yaml", b"seed: !!python/name:os.getpid", "tag.*line 1"),
        ("a.yaml", b"epochs = 3", "holds a str.*`epochs: 3`"),
        ("a.yaml", b"checkpoint.keep: 3", "Write it as a table"),
        ("a.yaml", b"output_dir: 2024", "output_dir = 2024: .*in quotes"),
        ("a.toml", "seed =\xa01".encode(), r"That line is 'seed =\\xa01'"),
        ("a.yaml", b"\xef\xbb\xbf\r\n", "is empty"),
        ("a.ini", b"", r"must end in one of \.toml"),
        ("a.toml", None, "No such file"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    message = refusal(Config.load, tmp_path / name)
    assert name in message and re.search(cause, message), message


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("epoch=3", "epoch = 3: There is no such key. Did you mean 'epochs'?"),
        ("batch_size=3", "Did you mean 'train_batch_size'?"),
        ("lr=3", "Did you mean 'optimizer.params.lr'?"),
        ("keep=3", "Did you mean 'checkpoint.keep'?"),
        ("checkpoint.kep=3", "Did you mean 'checkpoint.keep'?"),
        ("checkpoint=3", "table of keys. The keys here are every_steps,"),
        ("train_batch_size=0", "train_batch_size = 0: It should be greater than or equal to 1."),
        ("epochs=true", "epochs = True: It should be a number, not true or false."),
        ("epochs=2.5", "epochs = 2.5: It should be a valid integer"),
        ("clip_norm=0,5", "clip_norm = '0,5': It should be a valid number"),
        ("clip_norm=.nan", "clip_norm = nan: It should be a finite number."),
        ("precision=fp16", "Did you mean 'float16'?"),
        ("precision=bf16", "Did you mean 'bfloat16'?"),
        ("strategy=shard", "Did you mean 'sharded'?"),
        ("sharded.stage=3", "sharded.stage = 3: It should be 1 or 2."),
        ("parameter_server.staleness=-1", "staleness = -1: It should be 0 (synchronous)"),
        ("checkpoint.signals=KILL", "'KILL' is no signal that can be caught."),
        ("device=gpu", "device = 'gpu': It should be 'cpu', 'cuda'"),
        ("master_addr=127.0.0.1:80", "The port goes in master_port."),
        ("rank=2 world_size=2", "rank = 2: With world_size = 2, the last is 1."),
        ("rank=0", "rank = 0: It needs world_size."),
        (f"output_dir={os.path.realpath(sys.executable)}/run", "is a file. Name a folder."),
        ("output_dir=", "output_dir is set to nothing."),
        ("--epochs --seed 3", "--epochs has no value."),
        ("epochs", "'epochs' sets no key."),
        ("seed=1 seed.x=2", "seed is 1, which has no keys."),
        ("optimizer=AdamWW", "optimizer.name = 'AdamWW': There is none of that name. Did you mean"),
        ("optimizer=os.system", "There is none of that name."),
        ("optimizer.params.lr=1", "optimizer.name is missing."),
        ("optimizer=SGD optimizer.lr=1", "Did you mean 'optimizer.params.lr'?"),
        ("optimizer=SGD optimizer.params.moment=1", "moment = 1: SGD has no such parameter. Did"),
        ("optimizer=SGD optimizer.params.lr=fast", "optimizer.params.lr = 'fast': It should be"),
        ("optimizer=SGD optimizer.params.lr=-1", "SGD says: Invalid learning rate: -1"),
        ("scheduler=StepLR", "scheduler.params = {}: StepLR says: "),
    ],
    ids=lambda value: value[:24],
)
def test_a_wrong_key_or_value_is_explained(overrides, expected):
    assert expected in refusal(Config.load, None, overrides.split())


def test_all_problems_are_listed_at_once():
    lines = refusal(OwnConfig, train_batch_size=-1, model={"latnt": 3}).splitlines()
    assert [line.split()[0] for line in lines] == ["train_batch_size", "data", "model.latnt"]


def test_the_command_line_wins_over_the_file(tmp_path):
    path = tmp_path / "run.yml"
    path.write_text("epochs: 2\nseed: 5\npatience: 3\noptimizer: {name: Adam, params: {lr: 0.5}}")
    words = "--epochs 3 --train-batch-size=7 --optimizer sgd optimizer.params.momentum=9e-1"
    words += " --model.tied data=007 model.label=[a:#b patience=null checkpoint.signals=[usr1,15]"
    config = OwnConfig.from_args(["--config", str(path), *words.split()], default="other.toml")
    assert (config.epochs, config.seed, config.patience, config.eval_batch_size) == (3, 5, None, 7)
    assert (config.optimizer.name, config.optimizer.params) == ("SGD", {"lr": 0.5, "momentum": 0.9})
    assert (config.data, config.model) == (Path("007"), Model(tied=True, label="[a:#b"))
    assert config.checkpoint.signal_numbers == (signal.SIGUSR1, signal.SIGTERM)
    assert Config.from_args([], default=path).epochs == 2


@pytest.mark.parametrize(("word", "code"), [("--help", 0), ("--model.latnt=2", 2)])
def test_the_command_line_answers_as_argparse_does(capsys, word, code):
    with pytest.raises(SystemExit) as caught:
        OwnConfig.from_args([word, "data=x"])
    assert caught.value.code == code
    assert "model.latent" in capsys.readouterr()[code > 0]


def test_the_saved_config_is_whole_and_loads_on_any_rank(tmp_path):
    keys = {"data": 'a "b"\n', "optimizer": "Adam", "train_batch_size": 5, "world_size": 2}
    config = OwnConfig(**keys, rank=1, local_rank=1)
    path = config.save(tmp_path / "new")
    saved = json.loads(path.read_text())
    assert (saved["eval_batch_size"], saved["checkpoint"]["keep"]) == (5, 3)
    assert OwnConfig.load(path).model_dump() == OwnConfig(**keys).model_dump()
    assert os.listdir(path.parent) == ["config.json"]
    assert pickle.loads(pickle.dumps(config)) == config


def test_a_config_that_version_1_saved_loads_whole():
    def assert_within(saved, loaded):
        for key, value in saved.items():
            if isinstance(value, dict):
                assert_within(value, loaded[key])
            else:
                assert loaded[key] == value, key

    path = Path(__file__).parent / "config_version_1" / "config.json"
    assert_within(json.loads(path.read_text()), Config.load(path).model_dump(mode="json"))


def test_a_copy_is_checked_and_defaults_follow():
    config = Config(train_batch_size=4, seed=3)
    copy = config.replace(train_batch_size=6)
    assert (copy.eval_batch_size, copy.seed, config.train_batch_size) == (6, 3, 4)
    assert "epochs = 0" in refusal(config.replace, epochs=0)


def test_named_objects_of_pytorch_are_built_with_their_params():
    import torch

    scheduler = {"name": "MultiStepLR", "params": {"milestones": [1], "gamma": 0.5}}
    config = Config(optimizer={"name": "SGD", "params": {"lr": 2}}, scheduler=scheduler)
    weight = torch.zeros(1, requires_grad=True)
    optimizer = config.optimizer.build([weight])
    schedule = config.scheduler.build(optimizer)
    weight.grad = torch.ones(1)
    for _ in range(2):
        optimizer.step()
        schedule.step()
    assert weight.item() == -3
    unsaveable = {"name": "LambdaLR", "params": {"lr_lambda": abs}}
    assert "cannot be saved" in refusal(Config, scheduler=unsaveable)


def test_keys_set_by_hand_become_variables_unless_a_launcher_disagrees(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    config = Config(world_size=3, rank=2, local_rank=0, master_addr="::1", master_port=29500)
    place = {"WORLD_SIZE": "3", "RANK": "2", "LOCAL_RANK": "0"}
    assert config.launcher_variables() == place | {"MASTER_ADDR": "::1", "MASTER_PORT": "29500"}
    assert Config().launcher_variables() == Config(world_size=1).launcher_variables() == {}
    assert "rank is not set" in refusal(Config(world_size=2).launcher_variables)
    os.environ["OMPI_COMM_WORLD_SIZE"] = "2"
    for config in (config, Config(world_size=1)):  # noqa: B020
        assert "set OMPI_COMM_WORLD_SIZE to 2" in refusal(config.launcher_variables)


def test_a_config_needs_no_framework():
    program = """import sys
from libddp.trainer import Config
Config.from_args(["strategy=sharded"])
assert not {"torch", "jax"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)


def test_the_page_lists_every_key_and_its_examples_run(tmp_path, monkeypatch):
    text = PAGE.read_text()
    first_cells = "".join(re.findall(r"^\| (`.*?) \|", text, re.MULTILINE))
    keys = {key for key, field in all_fields(Config).items() if not section_of(field)}
    assert keys - set(re.findall("`(.*?)`", first_cells)) == set()
    (tmp_path / "run.toml").write_text(re.search("```toml\n(.*?)```", text, re.DOTALL)[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    names = {"__name__": "page"}
    exec("".join(re.findall("```python\n(.*?)```", text, re.DOTALL)), names)
    assert names["config"].scheduler.params == {"T_max": 10}
    assert names["VaeConfig"].load(None, "model.latent_size=3").model.latent_size == 3
