"""Ranks as Ray actors: a `WorkerGroup` of your own, or `BackendConfig` for Ray Train."""

from typing import TYPE_CHECKING, Any

from libddp._extras import needing_extra

with needing_extra("ray"):
    from ._group import WorkerGroup

if TYPE_CHECKING:
    from ._train_backend import BackendConfig

__all__ = ["BackendConfig", "WorkerGroup"]


def __getattr__(name: str) -> Any:
    if name != "BackendConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Ray Train takes seconds to import, and every actor imports this package.
    from ._train_backend import BackendConfig

    return BackendConfig
