"""The strategies that spread the optimizer over the ranks or over servers."""

from ._asynchronous import AsynchronousReplica
from ._hooks import is_spread, only_local_state, restore_hook_order
from ._replica import SpreadReplica
from ._shares import SpreadShare, split_spread

__all__ = [
    "AsynchronousReplica",
    "SpreadReplica",
    "SpreadShare",
    "is_spread",
    "only_local_state",
    "restore_hook_order",
    "split_spread",
]
