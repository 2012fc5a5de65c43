"""The loss scaler, whose logic is the C library's."""

import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from libddp import _ext
from libddp._errors import ArgumentError, StateError
from libddp._records import Statistics


class ScalerState(NamedTuple):
    """A scaler's scale, and the fields of ddp_scaler_state."""

    scale: float = 65536.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    min_scale: float = 2.0**-126
    max_scale: float = math.inf
    growth_interval: int = 2000
    good_steps: int = 0
    overflows: int = 0
    hysteresis: int = 1
    is_static: bool = False


_COUNTERS = ("good_steps", "overflows")
_VERSION = 1
# The keys of torch.amp.GradScaler's state_dict, and their fields.
_TORCH_KEYS = {
    "scale": "scale",
    "growth_factor": "growth_factor",
    "backoff_factor": "backoff_factor",
    "growth_interval": "growth_interval",
    "_growth_tracker": "good_steps",
}
_OWN_KEYS = {field: field for field in ScalerState._fields if field not in _TORCH_KEYS.values()}


class LossScaler:
    """Multiply the loss by `scale`, give that to `Buckets.begin`, and call `update` after the step.

    The keywords are the fields of ScalerState. The defaults are those of torch.amp.GradScaler.
    """

    _device: int | None = None

    def __init__(self, scale: float = 65536.0, **fields: Any) -> None:
        self._handle = _ext.scaler_create()
        self.configure(scale=scale, **fields)

    @property
    def state(self) -> ScalerState:
        return ScalerState(*_ext.scaler_get(self._handle))

    @property
    def scale(self) -> float:
        return self.state.scale

    def configure(self, **fields: Any) -> None:
        """Changes these fields of `state`: all of them, or if one is refused, none."""
        state = self.state._replace(**{k: _read(k, value) for k, value in fields.items()})
        _ext.scaler_set(self._handle, state)

    def update(self, statistics: Statistics) -> bool:
        """Counts a step, and returns whether to apply it. Raises NotFiniteError when stuck."""
        _ext.scaler_update(self._handle, statistics)
        return not statistics.not_finite

    def move(self, device: int, *, stream: Any = None) -> _ext.Memory:
        """Keeps the state on that CUDA device from now on. Returns its scale, only to be read."""
        scale = _ext.scaler_move(self._handle, device, stream)
        self._device = device
        return scale

    def update_on_device(self, statistics: Any, *, stream: Any = None) -> None:
        """Counts a step by statistics in the device's memory, and does not wait for them."""
        if self._device is None:
            raise StateError("The scaler is on the host. Call move() first.")
        _ext.scaler_update_on_device(self._handle, statistics, self._device, stream)

    def save(self) -> bytes:
        """The versioned form that every language's binding loads."""
        return _ext.scaler_save(self._handle)

    def load(self, saved: bytes) -> None:
        if not isinstance(saved, bytes | bytearray | memoryview):
            raise ArgumentError(f"saved is a {type(saved).__name__}. Pass what save() returned.")
        _ext.scaler_load(self._handle, bytes(saved))

    def state_dict(self) -> dict[str, Any]:
        """What torch.amp.GradScaler loads, with further keys that it ignores."""
        state = self.state._asdict()
        keys = _TORCH_KEYS | _OWN_KEYS
        return {key: state[field] for key, field in keys.items()} | {"version": _VERSION}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes its own or torch's, which leaves the floor, ceiling and hysteresis as they are."""
        if not isinstance(state, Mapping):
            raise ArgumentError(f"The state is a {type(state).__name__}. Pass a state_dict().")
        if state.get("version", _VERSION) != _VERSION:
            raise ArgumentError(
                f"version is {state['version']!r}, but this libddp reads only {_VERSION}. Upgrade "
                "it, unless the state is damaged."
            )
        keys = _TORCH_KEYS | (_OWN_KEYS if "version" in state else {})
        for key in keys:
            if key not in state:
                raise ArgumentError(
                    f"The state has no {key}. It is damaged, or from a scaler that was disabled."
                )
        fields = {field: _read(field, state[key], key) for key, field in keys.items()}
        self.configure(**{"overflows": 0} | fields)

    def __getstate__(self) -> bytes:
        return self.save()

    def __setstate__(self, saved: bytes) -> None:
        self._handle = _ext.scaler_create()
        self.load(saved)

    def __repr__(self) -> str:
        return f"<libddp.LossScaler at {self.scale:g}>"


def _read(field: str, value: Any, key: str = "") -> Any:
    """Refuses what C cannot take, or would take for "the default". It checks the rest."""
    if field not in ScalerState._fields:
        raise ArgumentError(f"A scaler has no {field}, only {', '.join(ScalerState._fields)}.")
    kind = type(ScalerState._field_defaults[field])
    expected = "a number above 0"
    try:
        if kind is float:
            if not isinstance(value, str | bytes) and (number := float(value)) != 0:
                return number
        else:
            least = 0 if kind is bool or field in _COUNTERS else 1
            most = 1 if kind is bool else 2 ** (31 if field == "hysteresis" else 63) - 1
            expected = f"a whole number from {least} to {most}"
            if least <= (whole := operator.index(value)) <= most:
                return whole
    except (TypeError, ValueError, OverflowError):
        pass
    raise ArgumentError(f"{key or field} is {value!r}. It must be {expected}.")
