"""The weights of torch modules, whatever wrapped them."""

import collections
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ._arrays import kind_of
from ._errors import CheckpointError

_COMPILED = "_orig_mod"
_WRAPPED = "module."


def is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def weights_of(model: Any) -> dict[str, Any]:
    """Under the names that the plain model gives them. Tied weights appear under each name."""
    nn = sys.modules["torch"].nn
    model = getattr(model, _COMPILED, model)
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = getattr(model.module, _COMPILED, model.module)
    return {_uncompiled(name): value for name, value in model.state_dict().items()}


def fit_weights(model: Any, saved: Mapping[str, Any], what: str) -> dict[str, Any]:
    """What the model's load_state_dict takes. Changes nothing, and raises if they do not fit."""
    own = model.state_dict()
    saved = {plain: saved[name] for name, plain in plain_names(saved).items()}
    plain_of = plain_names(own)
    by_memory = {
        _memory(own[name]): saved[plain] for name, plain in plain_of.items() if plain in saved
    }
    fitted: Any = collections.OrderedDict()
    for name, plain in plain_of.items():
        if plain in saved:
            fitted[name] = saved[plain]
        elif _memory(own[name]) in by_memory:  # other writers keep one name of tied weights
            fitted[name] = by_memory[_memory(own[name])]
    require_same_names(what, own.keys() - fitted.keys(), saved.keys() - set(plain_of.values()))
    for name, value in own.items():
        if kind_of(value) == "torch" and not sys.modules["torch"].nn.parameter.is_lazy(value):
            require_same_shape(f"{what}.{name}", value.shape, getattr(fitted[name], "shape", None))
    fitted._metadata = getattr(own, "_metadata", None)  # or layers take the weights for old ones
    return fitted  # type: ignore[no-any-return]


def plain_names(names: Iterable[str]) -> dict[str, str]:
    plain = {name: _uncompiled(name) for name in names}
    while plain and all(short.startswith(_WRAPPED) for short in plain.values()):
        plain = {name: short.removeprefix(_WRAPPED) for name, short in plain.items()}
    return plain


def require_same_names(what: str, lacking: Collection[Any], extra: Collection[Any]) -> None:
    def some(names: Collection[Any]) -> str:
        shown = sorted(map(repr, names))
        return ", ".join(shown[:3]) + (f" and {len(shown) - 3} more" if len(shown) > 3 else "")

    found = [f"lacks {some(lacking)}"] if lacking else []
    found += [f"also has {some(extra)}"] if extra else []
    if found:
        raise CheckpointError(f"The saved {what} {', and '.join(found)}. {REMEDY}")


def require_same_shape(what: str, own: Iterable[int], saved: Iterable[int] | None) -> None:
    if saved is None or tuple(own) != tuple(saved):
        found = "no array" if saved is None else tuple(saved)
        raise CheckpointError(f"{what} has shape {tuple(own)}, but {found} was saved. {REMEDY}")


REMEDY = "Build it as it was when it was saved, or load into None to get what was saved."


def _uncompiled(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def _memory(value: Any) -> object:
    """Equal for tied tensors only."""
    torch = sys.modules["torch"]
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return id(value)
    if not value.data_ptr():
        return id(value)
    return value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
