"""Puts state together again. A file only chooses among the types here, and so runs no code."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ._arrays import from_stored, kind_of
from ._encode import MAPPINGS, SEQUENCES
from ._errors import CheckpointError
from ._files import Saved
from ._modules import REMEDY, fit_weights, is_module, require_same_names, require_same_shape
from ._objects import as_record, as_stateful

_ARRAY_TAGS = ("numpy", "torch", "jax", "jax weak")


class Restored:
    """What was saved, in the types of a template, which changes only when `apply` is called."""

    def __init__(self, saved: Saved, template: Any, what: str) -> None:
        self._arrays = saved.arrays
        self._loads: list[Callable[[], object]] = []
        self._value = self._restore(saved.structure, template, what)
        self._arrays = {}

    def apply(self) -> Any:
        while self._loads:
            self._loads.pop(0)()
        return self._value

    def _restore(self, node: Any, template: Any, what: str) -> Any:
        if _is_plain(template):
            return self._decode(node)
        if kind := kind_of(template):
            return self._restore_array(node, template, kind, what)
        if stateful := as_stateful(template):
            state = self._decode(node, "torch" if is_module(template) else None)
            if is_module(template):
                _require_tag(node, MAPPINGS, template, what)
                state = fit_weights(template, state, what)
            self._loads.append(partial(stateful.set, state))
            return template
        if record := as_record(template):
            _require_tag(node, MAPPINGS, template, what)
            return record.rebuild(self._restore_fields(node, record.fields, what))
        if isinstance(template, Mapping):
            _require_tag(node, MAPPINGS, template, what)
            return MAPPINGS[node[0]](self._restore_fields(node, template, what))
        _require_tag(node, SEQUENCES, template, what)
        pairs = [node[0], *enumerate(node[1:])]
        items = self._restore_fields(pairs, dict(enumerate(template)), what)
        return SEQUENCES[node[0]](items.values())

    def _restore_fields(self, node: Any, fields: Mapping[Any, Any], what: str) -> dict[Any, Any]:
        saved = {self._decode(key): item for key, item in node[1:]}
        require_same_names(what, fields.keys() - saved.keys(), saved.keys() - fields.keys())
        return {key: self._restore(saved[key], fields[key], f"{what}[{key!r}]") for key in fields}

    def _restore_array(self, node: Any, template: Any, kind: str, what: str) -> Any:
        array = self._decode(node, kind)
        if not hasattr(array, "shape") and not template.shape:
            return array  # a counter may be a number at one time and an array at another
        require_same_shape(what, template.shape, getattr(array, "shape", None))
        if kind == "torch" and template.requires_grad:  # an optimizer holds this very tensor
            self._loads.append(partial(template.detach().copy_, array))
            return template
        if kind_of(array) == "torch":
            return array if template.is_meta else array.to(template.device)
        if kind == "jax" and getattr(template, "committed", True) and template.sharding:
            return sys.modules["jax"].device_put(array, template.sharding)
        return array

    def _decode(self, node: Any, kind: str | None = None) -> Any:
        if not isinstance(node, list):
            return node
        tag, *fields = node
        if tag in MAPPINGS:
            return MAPPINGS[tag]({self._decode(k): self._decode(item, kind) for k, item in fields})
        if tag in SEQUENCES:
            return SEQUENCES[tag](self._decode(item, kind) for item in fields)
        if tag in _ARRAY_TAGS:
            array = from_stored(self._arrays[fields[0]], kind or tag.split()[0])
            if tag == "jax weak" and kind_of(array) == "jax":
                return sys.modules["jax"].numpy.asarray(array.item())
            return array
        if tag == "scalar":
            return from_stored(self._arrays[fields[0]], "numpy")[()]
        if tag == "bytes":
            return bytes(self._arrays[fields[0]].data)
        if tag == "float":
            return float(fields[0])
        if tag == "jax key":
            bits, jax = self._decode(fields[0]), sys.modules.get("jax")
            return jax.random.wrap_key_data(bits, impl=fields[1]) if jax else bits
        if tag in ("torch dtype", "torch sparse"):
            return self._decode_for_torch(tag, fields)
        raise CheckpointError(f"The state holds a {tag!r}, which this libddp does not know.")

    def _decode_for_torch(self, tag: str, fields: list[Any]) -> Any:
        if (torch := sys.modules.get("torch")) is None:
            raise CheckpointError(f"The state holds a {tag}. Import torch before loading it.")
        if tag == "torch sparse":
            indices, values, shape, coalesced = *map(self._decode, fields[:2]), *fields[2:]
            return torch.sparse_coo_tensor(
                indices, values, shape, is_coalesced=coalesced, check_invariants=True
            )
        if not isinstance(dtype := vars(torch).get(fields[0]), torch.dtype):
            raise CheckpointError(f"The state holds the dtype {fields[0]!r}, which torch lacks.")
        return dtype


def _is_plain(template: Any) -> bool:
    """Whether it has nothing that the saved value must fit."""
    if kind_of(template) or as_stateful(template) or as_record(template):
        return False
    if isinstance(template, Mapping):
        return all(map(_is_plain, template.values()))
    return not isinstance(template, list | tuple) or all(map(_is_plain, template))


def _require_tag(node: Any, tags: Mapping[str, Any], template: Any, what: str) -> None:
    tag = node[0] if isinstance(node, list) else type(node).__name__
    if tag not in tags:
        found = f"{tag} array" if tag in _ARRAY_TAGS else tag
        raise CheckpointError(
            f"{what} is a {type(template).__name__}, but a {found} was saved. {REMEDY}"
        )
