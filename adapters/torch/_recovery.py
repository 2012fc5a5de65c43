"""Carries a team's models on after a rank is lost."""

from collections.abc import Sequence
from typing import Any, cast

import libddp
from libddp import StateError

from ._replica import Replica
from ._state import Model, send_state
from ._team import Team
from ._wire import exchange

_LABEL = "libddp.torch recovery"
_HALF_OVERWRITTEN = -1


def recover(team: Team, objects: Sequence[Any], timeout: float | None) -> None:
    """Starts again for as long as further ranks are lost meanwhile."""
    while True:
        comm, furthest = team.comm.shrink(team.progress, timeout=timeout)
        team.move_to(comm)
        try:
            with team.abort_on_error():
                _resume(team, furthest, objects)
        except libddp.PeerLostError:
            continue
        return


def _resume(team: Team, source: int, objects: Sequence[Any]) -> None:
    replicas = [cast("Replica", member) for _, member in sorted(team.members.items())]
    own = [team.progress, team.steps, team.should_stop, [r.step_count for r in replicas]]
    offers = exchange(team.comm, _LABEL, own)
    progress, steps, _, step_counts = offers[source]
    if progress == _HALF_OVERWRITTEN:
        raise StateError(
            "The last rank with a whole state was lost while it was sending it. Restart from a "
            "checkpoint."
        )
    if team.progress != progress:
        team.progress = _HALF_OVERWRITTEN
    models = [Model(replica.model.modules(), replica.sync_buffers) for replica in replicas]
    send_state(team.comm, source, objects, models)
    team.progress, team.steps = progress, steps
    team.should_stop = any(offer[2] for offer in offers)
    for replica, step_count in zip(replicas, step_counts, strict=True):
        replica.restart(step_count)
