"""Reads a config file into plain tables."""

import io
import json
import re
import tomllib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from libddp.trainer._config.errors import ConfigError


def parse_yaml(text: str) -> Any:
    """YAML 1.2, in which 1e-3 is a number and 010 is ten. No tag can run code."""
    try:
        return YAML(typ="safe", pure=True).load(text)
    except MarkedYAMLError as error:
        mark = error.problem_mark
        place = f" (at line {mark.line + 1}, column {mark.column + 1})" if mark else ""
        raise ValueError(
            f"{', '.join(filter(None, [error.context, error.problem]))}{place}"
        ) from None
    except (YAMLError, TypeError) as error:
        raise ValueError(str(error)) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is given {count} times. Keep one")
    return dict(pairs)


def _parse_toml(text: str) -> Any:
    return tomllib.loads(text + "\n")  # so that an error in the last line has a line number


def _parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_without_repeats)


_FORMATS: dict[str, tuple[str, Callable[[str], Any]]] = {
    ".toml": ("TOML", _parse_toml),
    ".yaml": ("YAML", parse_yaml),
    ".yml": ("YAML", parse_yaml),
    ".json": ("JSON", _parse_json),
}


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        # Despite its home, this tells UTF-8, -16 and -32 apart for any text that starts in ASCII.
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path.absolute()}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{path}: line {line} is not {error.encoding.upper()}: it has the byte "
            f"{error.object[error.start]:#x}. Save the file as UTF-8."
        ) from None


def _quote(text: str, error: Exception) -> str:
    """The line that a parser blames, with its invisible characters shown."""
    numbers = re.findall(r"\bline (\d+),? column", str(error))
    lines = text.split("\n")[int(numbers[-1]) - 1 :] if numbers else []
    return f" That line is {lines[0][:200]!r}." if lines else ""


def read_file(path: Path) -> dict[str, Any]:
    if path.suffix.lower() not in _FORMATS:
        raise ConfigError(f"{path}: a config's name must end in one of {', '.join(_FORMATS)}.")
    name, parse = _FORMATS[path.suffix.lower()]
    text = _read_text(path)
    if not text.strip():
        raise ConfigError(f"{path} is empty. Put keys in it, or name no file to get the defaults.")
    try:
        tables = parse(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid {name}: {error}.{_quote(text, error)}") from None
    if tables is None:
        return {}
    if not isinstance(tables, dict):
        raise ConfigError(
            f"{path} holds a {type(tables).__name__}, not keys with values. In {name}, write "
            + ("`epochs: 3`." if name == "YAML" else '`{"epochs": 3}`.')
        )
    return {str(key): value for key, value in tables.items()}
