"""Keys set from the command line."""

from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pydantic
from pydantic.fields import FieldInfo

from libddp.trainer._config.errors import ConfigError
from libddp.trainer._config.files import parse_yaml
from libddp.trainer._config.section import all_fields, alternatives, section_of


def _pairs(words: Iterable[str], fields: dict[str, FieldInfo]) -> Iterator[tuple[str, str]]:
    waiting = deque(words)
    while waiting:
        word = waiting.popleft()
        key, equals, text = word.removeprefix("--").partition("=")
        key = key.strip().replace("-", "_")
        if not key or not (equals or word.startswith("--")):
            raise ConfigError(f"{word!r} sets no key. Write KEY=VALUE or --KEY VALUE.")
        if not equals:
            is_switch = key in fields and bool in alternatives(fields[key].annotation)
            if (
                waiting
                and not waiting[0].startswith("--")
                and not (is_switch and "=" in waiting[0])
            ):
                text = waiting.popleft()
            elif is_switch or key not in fields:
                text = "true"
            else:
                raise ConfigError(f"{word} has no value. Write {word} VALUE.")
        yield key, text


def _value(key: str, text: str, field: FieldInfo | None) -> Any:
    kinds = alternatives(field.annotation) if field else ()
    if text in ("null", "None") and (not field or type(None) in kinds):
        return None
    if not text.strip() and str not in kinds:
        raise ConfigError(f"{key} is set to nothing. Give it a value, or null to unset it.")
    if str in kinds or Path in kinds:
        return text
    try:
        return parse_yaml(text)
    except ValueError as error:
        raise ConfigError(f"{key} = {text!r}: It is no number, word or list: {error}.") from None


def apply_overrides(
    model: type[pydantic.BaseModel], tables: dict[str, Any], words: Iterable[str]
) -> None:
    fields = all_fields(model)
    for key, text in _pairs(words, fields):
        value = _value(key, text, fields.get(key))
        if isinstance(value, str) and f"{key}.name" in fields:
            key += ".name"  # another optimizer keeps the file's learning rate
        *outer, last = key.split(".")
        table = tables
        for depth, name in enumerate(outer, 1):
            inner, path = table.get(name), ".".join(outer[:depth])
            if isinstance(inner, str) and f"{path}.name" in fields:
                inner = {"name": inner}
            if not isinstance(inner, dict | None):
                raise ConfigError(f"{key} cannot be set: {path} is {inner!r}, which has no keys.")
            # A copy, since a YAML anchor may share the table with another key.
            table[name] = dict(inner or {})
            table = table[name]
        table[last] = value


def describe_keys(model: type[pydantic.BaseModel]) -> str:
    """The part of --help that lists the keys."""
    lines = ["keys, as --KEY VALUE or KEY=VALUE:"]
    for key, field in all_fields(model).items():
        if not section_of(field):
            has_default = not field.is_required() and not field.default_factory
            default = f" (default: {field.default})" if has_default else ""
            lines.append(f"  {key:28}{field.description or ''}{default}")
    return "\n".join(lines)
