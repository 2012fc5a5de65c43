"""Says what is wrong with a config: the key, the value and a suggestion."""

import difflib
import reprlib
import typing
from collections.abc import Iterable

import pydantic
from pydantic_core import ErrorDetails, PydanticCustomError

from libddp.trainer._config.section import all_fields, alternatives

# What other libraries call the same thing, where the spelling is too far off to guess.
_SYNONYMS = {
    "batch_size": "train_batch_size",
    "per_device_train_batch_size": "train_batch_size",
    "per_device_eval_batch_size": "eval_batch_size",
    "num_workers": "loader_workers",
    "num_train_epochs": "epochs",
    "max_grad_norm": "clip_norm",
    "lr": "optimizer.params.lr",
    "learning_rate": "optimizer.params.lr",
    "weight_decay": "optimizer.params.weight_decay",
    "fp32": "float32",
    "fp16": "float16",
    "ddp": "allreduce",
    "zero": "sharded",
}

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 100


class ConfigError(ValueError):
    """A config cannot be read, or has keys or values that cannot be right."""

    __module__ = "libddp.trainer"


def problem(key: str, value: object, message: str) -> PydanticCustomError:
    """For a validator of a whole table, to blame one of its keys."""
    context = {"key": key, "value": value, "message": message}
    return PydanticCustomError("key_problem", "{message}", context)


def suggest(word: object, choices: Iterable[str]) -> str:
    """A question to add to a message, or nothing if no choice is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    word = str(word).lower()
    near = difflib.get_close_matches(_SYNONYMS.get(word, word), by_lower, n=1)
    return f" Did you mean {by_lower[near[0]]!r}?" if near else ""


def explain(model: type[pydantic.BaseModel], error: pydantic.ValidationError) -> str:
    # A default that follows another key is missing only because that key is wrong.
    found = [entry for entry in error.errors() if entry["type"] != "default_factory_not_called"]
    return "\n".join(_describe(model, entry) for entry in found)


def _describe(model: type[pydantic.BaseModel], entry: ErrorDetails) -> str:
    path, value = [str(part) for part in entry["loc"]], entry["input"]
    context = entry.get("ctx", {})
    if entry["type"] == "key_problem":
        path, value = [*path, context["key"]], context["value"]
    key = ".".join(path)
    if entry["type"] == "missing":
        return f"{key} is missing. It has no default: give it a value."
    return f"{key} = {_short.repr(value)}: {_advice(model, key, entry)}"


def _advice(model: type[pydantic.BaseModel], key: str, entry: ErrorDetails) -> str:
    kind = entry["type"]
    if kind == "extra_forbidden":
        return "There is no such key." + _other_key(model, key)
    if kind == "model_type":
        return "It should be a table of keys." + _keys_under(model, key)
    if kind in ("string_type", "path_type"):
        return "It should be text. Put it in quotes."
    message = entry["msg"].removeprefix("Value error, ").replace("Input should", "It should", 1)
    if not message.endswith((".", "?")):
        message += "."
    field = all_fields(model).get(key)
    if kind == "literal_error" and field:
        choices = [c for part in alternatives(field.annotation) for c in typing.get_args(part)]
        message += suggest(entry["input"], (c for c in choices if isinstance(c, str)))
    return message


def _keys_under(model: type[pydantic.BaseModel], table: str) -> str:
    parts = (key.rpartition(".") for key in all_fields(model))
    names = [name for outer, _, name in parts if outer == table]
    return f" The keys here are {', '.join(names)}." if names else ""


def _other_key(model: type[pydantic.BaseModel], key: str) -> str:
    keys = all_fields(model)
    if key in keys:
        return " Write it as a table: dots in a key count only in TOML and on the command line."
    table, _, name = key.rpartition(".")
    misplaced = [other for other in keys if other.rpartition(".")[2] == name]
    if f"{table}.params" in keys and not difflib.get_close_matches(name, ["name", "params"]):
        misplaced.append(f"{table}.params.{name}")
    elif "." in _SYNONYMS.get(name, ""):
        misplaced.append(_SYNONYMS[name])
    if misplaced:
        return f" Did you mean {misplaced[0]!r}?"
    return suggest(key, keys) or _keys_under(model, table)
