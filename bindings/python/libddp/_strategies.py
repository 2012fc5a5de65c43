"""The adapters' arguments `strategy` and `staleness`."""

from typing import Literal, TypeAlias, get_args

from libddp._errors import ArgumentError

StrategyName: TypeAlias = Literal[
    "allreduce", "sharded", "sharded_gradients", "parameter_server", "byteps"
]
NAMES: tuple[str, ...] = get_args(StrategyName)  # in the order of ddp_strategy


def check_strategy(name: object, staleness: object) -> None:
    if not isinstance(name, str) or name not in NAMES:
        raise ArgumentError(
            f"strategy is {name!r}. It must be one of {', '.join(map(repr, NAMES))}."
        )
    if staleness is not None and (type(staleness) is not int or not 0 <= staleness < 2**31):
        raise ArgumentError(
            f"staleness is {staleness!r}. Give 0 for synchronous training, a number of updates, or "
            "None for no bound."
        )
    if staleness != 0 and name != "parameter_server":
        raise ArgumentError(
            f"staleness is {staleness}, but the strategy {name!r} is always synchronous. Leave it "
            "out, or use 'parameter_server'."
        )
