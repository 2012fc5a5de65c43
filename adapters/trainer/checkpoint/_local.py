"""What one process can do alone."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from . import _folder
from ._decode import Restored
from ._encode import encode
from ._errors import CheckpointError
from ._files import Saved, from_bytes, to_bytes
from ._modules import is_module, plain_names, require_same_names

_Model = TypeVar("_Model")


def dumps(value: Any) -> bytes:
    """Anything that a checkpoint can hold, as the bytes of a safetensors file."""
    return to_bytes(encode(value, "value"))


def loads(data: bytes | bytearray, template: Any = None) -> Any:
    """Undoes `dumps`. The template is as a value in `Checkpoints.load`."""
    return Restored(from_bytes(bytes(data), "The data"), template, "value").apply()


def load_weights(model: _Model, source: str | os.PathLike[str] | Mapping[str, Any]) -> _Model:
    """Loads a torch module in place, or gives a new pytree like `model`. Does not communicate.

    The source is any safetensors file, a checkpoint with a "model", or a dict of arrays. Prefixes
    from DistributedDataParallel and torch.compile do not matter, and one name of tied weights is
    enough. If the weights do not fit, nothing is changed.
    """
    if isinstance(source, Mapping):
        saved = from_bytes(dumps(source), "The dict")
    else:
        saved = _read(Path(source).expanduser())
    if not is_module(model):
        wanted = encode(model, "model")
        arrays = {plain: saved.arrays[name] for name, plain in plain_names(saved.arrays).items()}
        own = plain_names(wanted.arrays)
        require_same_names("model", {*own.values()} - {*arrays}, {*arrays} - {*own.values()})
        saved = Saved(wanted.structure, {name: arrays[plain] for name, plain in own.items()})
    elif saved.structure is None:
        saved = Saved(["dict", *([name, ["torch", name]] for name in saved.arrays)], saved.arrays)
    loaded: _Model = Restored(saved, model, "model").apply()
    return loaded


def _read(path: Path) -> Saved:
    if path.is_dir():
        path /= _folder.entry_file("model")
    try:
        sums = _folder.read_sums(path.parent) if (path.parent / _folder.SUMS).exists() else {}
        if path.name in sums and (path.parent / _folder.MANIFEST).exists():
            _folder.read_manifest(path.parent)
            data = _folder.read_verified(path.parent, path.name, sums)
        else:
            data = path.read_bytes()
    except (OSError, CheckpointError) as error:
        raise CheckpointError(f"Cannot load {path}. {error}") from error
    return from_bytes(data, path)
