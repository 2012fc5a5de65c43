"""The keys of a config."""

import argparse
import os
import re
import signal
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import pydantic
from pydantic import Field

from libddp.trainer._config.errors import ConfigError, explain, problem, suggest
from libddp.trainer._config.files import read_file
from libddp.trainer._config.named import OptimizerConfig, SchedulerConfig, try_building
from libddp.trainer._config.overrides import apply_overrides, describe_keys
from libddp.trainer._config.section import ConfigSection

# The variable that each key sets, then those through which other launchers say the same.
_PLACE_VARIABLES = {
    "world_size": ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"),
    "rank": ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"),
    "local_rank": ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"),
}


class ShardedConfig(ConfigSection):
    stage: Literal[1, 2] = Field(default=2, description="the ZeRO stage")


class ParameterServerConfig(ConfigSection):
    staleness: int | Literal["unbounded"] = Field(
        default=0, description="steps that a worker may run ahead, or unbounded"
    )

    @pydantic.field_validator("staleness", mode="before")
    @classmethod
    def _check_staleness(cls, given: object) -> object:
        if given != "unbounded" and not str(given).isdecimal():
            raise ValueError("It should be 0 (synchronous), a number of steps, or 'unbounded'")
        return given

    @property
    def bound(self) -> int | None:
        """The staleness as a number, or None without a bound."""
        return None if self.staleness == "unbounded" else self.staleness


class PipelineConfig(ConfigSection):
    stages: int | None = Field(default=None, ge=1, description="by default one for each rank")
    micro_batches: int = Field(default=4, ge=1, description="parts of each batch")
    schedule: Literal["1f1b", "gpipe"] = Field(default="1f1b", description="1f1b or gpipe")


class CheckpointConfig(ConfigSection):
    every_steps: int | None = Field(default=None, ge=1, description="save after so many steps")
    every_epochs: int | None = Field(default=1, ge=1, description="save after so many epochs")
    keep: int = Field(default=3, ge=1, description="how many to keep, besides the best")
    resume: bool = Field(default=True, description="go on from the latest in output_dir")
    signals: tuple[str, ...] = Field(default=("SIGTERM",), description="save and exit on these")

    @pydantic.field_validator("signals", mode="before")
    @classmethod
    def _name_signals(cls, given: Any) -> tuple[str, ...]:
        known = {s.name: s for s in signal.Signals if s not in (signal.SIGKILL, signal.SIGSTOP)}
        by_number = {str(int(number)): name for name, number in known.items()}
        names = []
        for one in given if isinstance(given, list | tuple) else [given]:
            name = by_number.get(str(one), "SIG" + str(one).upper().removeprefix("SIG"))
            if name not in known:
                others = suggest(name, known) or " Name one such as 'SIGUSR1'."
                raise ValueError(f"{one!r} is no signal that can be caught.{others}")
            names.append(name)
        return tuple(names)

    @property
    def signal_numbers(self) -> tuple[signal.Signals, ...]:
        return tuple(signal.Signals[name] for name in self.signals)


class Config(ConfigSection):
    """The settings of a run, checked when it is made. Subclass it to add keys of your own."""

    train_batch_size: int = Field(default=32, ge=1, description="samples in a batch, per device")
    eval_batch_size: int = Field(
        default_factory=lambda keys: keys.get("train_batch_size", 1),
        ge=1,
        description="the same in validation (default: train_batch_size)",
    )
    epochs: int = Field(default=1, ge=1, description="passes over the training data")
    optimizer: OptimizerConfig | None = None
    scheduler: SchedulerConfig | None = None
    loader_workers: int = Field(default=0, ge=0, description="loading processes of each rank")
    device: str | None = Field(default=None, description="cpu, cuda or cuda:N")
    precision: Literal["float32", "bfloat16", "float16"] = Field(
        default="float32", description="float32, bfloat16 or float16"
    )
    accumulation_steps: int = Field(default=1, ge=1, description="batches in an optimizer step")
    clip_norm: float | None = Field(default=None, gt=0, description="the largest gradient norm")
    seed: int = Field(default=0, ge=0, lt=2**64, description="of shuffling and random streams")
    output_dir: Path | None = Field(default=None, description="for checkpoints, logs and config")

    monitor: str = Field(default="loss", min_length=1, description="the metric that says 'best'")
    monitor_mode: Literal["min", "max"] = Field(default="min", description="min or max")
    patience: int | None = Field(default=None, ge=1, description="epochs without a new best")
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)

    strategy: Literal["allreduce", "sharded", "parameter_server", "byteps", "pipeline"] = Field(
        default="allreduce", description="allreduce, sharded, parameter_server, byteps or pipeline"
    )
    sharded: ShardedConfig = Field(default_factory=ShardedConfig)
    parameter_server: ParameterServerConfig = Field(default_factory=ParameterServerConfig)
    pipeline: PipelineConfig = Field(default_factory=PipelineConfig)

    world_size: int | None = Field(default=None, ge=1, description="without a launcher: ranks")
    rank: int | None = Field(default=None, ge=0, description="this process among them")
    local_rank: int | None = Field(default=None, ge=0, description="and among those of its host")
    master_addr: str | None = Field(default=None, description="rank 0's host")
    master_port: int | None = Field(default=None, ge=1, le=65535, description="the job's port")

    def __init__(self, /, **keys: Any) -> None:
        if keys.get("eval_batch_size") is None:
            keys.pop("eval_batch_size", None)
        try:
            super().__init__(**keys)
        except pydantic.ValidationError as error:
            raise ConfigError(explain(type(self), error)) from None

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None, overrides: Iterable[str] = ()) -> Self:
        """Reads a TOML, YAML or JSON file, then applies overrides such as "epochs=3"."""
        tables = {} if path is None else read_file(Path(path).expanduser())
        words = [overrides] if isinstance(overrides, str) else list(overrides)
        apply_overrides(cls, tables, words)
        try:
            return cls(**tables)
        except ConfigError as error:
            if path is None:
                raise
            source = f"{path} with its overrides" if words else path
            raise ConfigError(f"In {source}:\n{error}") from None

    @classmethod
    def from_args(
        cls, argv: Sequence[str] | None = None, default: str | os.PathLike[str] | None = None
    ) -> Self:
        """Reads `--config FILE`, or else `default`, and takes the other arguments as overrides.

        Like argparse, it answers --help, and exits with 2 and a message if anything is wrong.
        """
        parser = argparse.ArgumentParser(
            usage="%(prog)s [--config FILE] [--KEY VALUE | KEY=VALUE]...",
            epilog=describe_keys(cls).replace("%", "%%"),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        parser.add_argument("--config", metavar="FILE", default=default, help="TOML, YAML or JSON")
        known, overrides = parser.parse_known_args(argv)
        try:
            return cls.load(known.config, overrides)
        except ConfigError as error:
            parser.exit(2, f"{parser.prog}: {error}\n")

    def replace(self, **keys: Any) -> Self:
        """A checked copy with other values for these keys."""
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | keys)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes config.json with every default filled in, but not this process's own rank."""
        path = Path(folder, "config.json")
        text = self.model_dump_json(indent=2, by_alias=True, exclude={"rank", "local_rank"})
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".config-{uuid.uuid4().hex}")
        try:
            partial.write_text(text + "\n", encoding="utf-8")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return path

    def launcher_variables(self) -> dict[str, str]:
        """What to add to the environment before joining, for the keys that are set by hand."""
        wanted = {"MASTER_ADDR": self.master_addr, "MASTER_PORT": self.master_port}
        for key, names in _PLACE_VARIABLES.items():
            value = getattr(self, key)
            name = next(filter(os.environ.get, names), None)
            if value is not None and name and os.environ[name] != str(value):
                raise ConfigError(
                    f"{key} = {value}: The launcher set {name} to {os.environ[name]}. "
                    "Leave this key out when a launcher starts the ranks."
                )
            wanted[names[0]] = value
        if self.world_size == 1:
            return {}
        if self.world_size and self.rank is None and not self._is_launched():
            raise ConfigError(
                f"world_size = {self.world_size}: No launcher started this process, and rank is "
                f"not set. Set rank as well, or use `ddp run -n {self.world_size}`."
            )
        return {
            name: str(value)
            for name, value in wanted.items()
            if value is not None and not os.environ.get(name)
        }

    @staticmethod
    def _is_launched() -> bool:
        return any(map(os.environ.get, ["RANK", *_PLACE_VARIABLES["world_size"]]))

    @pydantic.field_validator("device")
    @classmethod
    def _check_device(cls, device: str | None) -> str | None:
        if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", device):
            raise ValueError("It should be 'cpu', 'cuda' or a GPU such as 'cuda:0'")
        return device

    @pydantic.field_validator("master_addr")
    @classmethod
    def _check_host(cls, host: str | None) -> str | None:
        if host is not None and (not re.fullmatch(r"[\w.:%-]+", host) or host.count(":") == 1):
            raise ValueError("It should be a host's name or address. The port goes in master_port")
        return host

    @pydantic.field_validator("output_dir")
    @classmethod
    def _check_folder(cls, folder: Path | None) -> Path | None:
        if folder is None:
            return None
        folder = Path(os.path.expanduser(folder))
        if "\0" in str(folder):
            raise ValueError("A path cannot hold a NUL character")
        for part in (folder, *folder.parents):
            if os.path.isfile(part):
                raise ValueError(f"{part} is a file. Name a folder")
        return folder

    @pydantic.model_validator(mode="after")
    def _check_together(self) -> Self:
        for key in ("rank", "local_rank"):
            number = getattr(self, key)
            if number is not None and self.world_size and number >= self.world_size:
                message = f"With world_size = {self.world_size}, the last is {self.world_size - 1}."
                raise problem(key, number, message)
        if self.rank is not None and self.world_size is None:
            raise problem("rank", self.rank, "It needs world_size. Set both, or neither.")
        try_building(self.optimizer, self.scheduler)
        return self
