"""Makes one libddp job of Ray Train's workers."""

from dataclasses import dataclass, field
from typing import Any

import ray
from libddp._ext import shut_down
from ray.train import backend

from ._environment import callers_settings, find_site, job_variables, rank_variables, set_variables


class _Backend(backend.Backend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        job = job_variables(backend_config.settings)
        ranks = enumerate(rank_variables(worker_group.execute(find_site)))
        ray.get(
            [worker_group.execute_single_async(n, set_variables, job | own) for n, own in ranks]
        )

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(_leave)


def _leave() -> None:
    shut_down()


@dataclass
class BackendConfig(backend.BackendConfig):
    """The `backend_config` of a DataParallelTrainer, in whose workers `libddp.world()` then joins.

    `settings` are variables for the workers; by default the LIBDDP_* ones of this process.
    """

    settings: dict[str, str] = field(default_factory=callers_settings, repr=False)

    @property
    def backend_cls(self) -> type[backend.Backend]:
        return _Backend
