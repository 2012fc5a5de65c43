"""Objects that are loaded in place, and objects that are rebuilt from their fields."""

import copy
import dataclasses
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ._modules import is_module, weights_of


class Stateful(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


class Record(NamedTuple):
    fields: dict[Any, Any]
    rebuild: Callable[[dict[Any, Any]], Any]


def as_stateful(value: Any) -> Stateful | None:
    if is_module(value):
        return Stateful(lambda: weights_of(value), value.load_state_dict)
    if hasattr(type(value), "state_dict") and hasattr(value, "load_state_dict"):
        return Stateful(value.state_dict, value.load_state_dict)
    if isinstance(value, random.Random):
        return Stateful(value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Stateful(lambda: bits.state, lambda state: setattr(bits, "state", state))
    torch = sys.modules.get("torch")
    if isinstance(value, np.random.RandomState) or (torch and isinstance(value, torch.Generator)):
        return Stateful(value.get_state, value.set_state)
    return None


def as_record(value: Any) -> Record | None:
    """For named tuples, dataclasses and JAX's registered nodes."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        fields = dict(zip(value._fields, value, strict=True))
        return Record(fields, lambda new: type(value)(**new))
    if value is None or isinstance(value, dict | list | tuple):
        return None
    if (jax := sys.modules.get("jax")) and not jax.tree_util.all_leaves([value]):
        children, node = jax.tree_util.tree_flatten_with_path(value, lambda part: part is not value)
        fields = {_key_name(path[0]): child for path, child in children}
        return Record(fields, lambda new: node.unflatten([new[name] for name in fields]))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return Record(fields, lambda new: _with_fields(value, new))
    return None


def _key_name(key: Any) -> Any:
    names = (getattr(key, part) for part in ("key", "name", "idx") if hasattr(key, part))
    name = next(names, key)
    return name if isinstance(name, int | str) else str(name)


def _with_fields(value: Any, fields: dict[str, Any]) -> Any:
    changed = copy.copy(value)
    for name, field in fields.items():
        object.__setattr__(changed, name, field)  # it may be frozen
    return changed
