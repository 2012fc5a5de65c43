"""Training without a distributed loop: `init()`, `get_loader(...)` and `Trainer(...).train(...)`.

Each name is imported on first use, so that JAX programs and Ray drivers do not load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from libddp._extras import needing_extra

if TYPE_CHECKING:
    from ._config import Config as Config
    from ._config import ConfigError as ConfigError
    from ._config import ConfigSection as ConfigSection
    from ._fit import Callback as Callback
    from ._history import EpochResult as EpochResult
    from ._init import Job as Job
    from ._init import init as init
    from ._jax.operator import JaxOperator as JaxOperator
    from ._loader import Batch as Batch
    from ._loader import Loader as Loader
    from ._loader import get_loader as get_loader
    from ._metrics import Mean as Mean
    from ._metrics import Sum as Sum
    from ._operator import MicroBatch as MicroBatch
    from ._operator import Operator as Operator
    from ._plot import plot as plot
    from ._randomness import seed_everything as seed_everything
    from ._run_files import StepRecord as StepRecord
    from ._torch.operator import TorchOperator as TorchOperator
    from ._torch.trainer import Trainer as Trainer
    from .checkpoint import Checkpoint as Checkpoint
    from .checkpoint import CheckpointError as CheckpointError
    from .checkpoint import Checkpoints as Checkpoints
    from .checkpoint import load_weights as load_weights

_MODULES = {
    "Batch": "_loader",
    "Callback": "_fit",
    "Checkpoint": "checkpoint",
    "CheckpointError": "checkpoint",
    "Checkpoints": "checkpoint",
    "Config": "_config",
    "ConfigError": "_config",
    "ConfigSection": "_config",
    "EpochResult": "_history",
    "JaxOperator": "_jax.operator",
    "Job": "_init",
    "Loader": "_loader",
    "Mean": "_metrics",
    "MicroBatch": "_operator",
    "Operator": "_operator",
    "StepRecord": "_run_files",
    "Sum": "_metrics",
    "TorchOperator": "_torch.operator",
    "Trainer": "_torch.trainer",
    "get_loader": "_loader",
    "init": "_init",
    "load_weights": "checkpoint",
    "plot": "_plot",
    "seed_everything": "_randomness",
}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needing_extra("trainer,jax" if name == "JaxOperator" else "trainer"):
        found = getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
    globals()[name] = found
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
