"""What every table of a config has in common, and how to find one's way among its keys."""

import typing
from collections.abc import Iterator, Sequence
from typing import Any

import pydantic
from pydantic.fields import FieldInfo


def refuse_bool_as_number(given: object, result: object) -> None:
    if isinstance(given, bool) and isinstance(result, int | float) and type(result) is not bool:
        raise ValueError("It should be a number, not true or false")


class ConfigSection(pydantic.BaseModel):
    """A table of keys. It cannot be changed, and it refuses a key that it does not know."""

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        ser_json_inf_nan="constants",
        protected_namespaces=(),
        defer_build=True,
    )

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _check_field(
        cls, given: Any, check: pydantic.ValidatorFunctionWrapHandler, info: pydantic.ValidationInfo
    ) -> Any:
        field = cls.model_fields[info.field_name or ""]
        if given is None and section_of(field) is field.annotation:
            given = {}  # YAML's heading with nothing under it
        result = check(given)
        refuse_bool_as_number(given, result)
        return result


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or else the type itself."""
    origin = typing.get_origin(annotation)
    if origin is typing.Annotated:
        return alternatives(typing.get_args(annotation)[0])
    if origin in (typing.Union, type(int | str)):
        return tuple(kind for part in typing.get_args(annotation) for kind in alternatives(part))
    return (annotation,)


def section_of(field: FieldInfo) -> type[pydantic.BaseModel] | None:
    for kind in alternatives(field.annotation):
        if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
            return kind
    return None


def all_fields(model: type[pydantic.BaseModel]) -> dict[str, FieldInfo]:
    """Every key by its dotted name, the tables included."""

    def walk(inner: Any, prefix: str, outer: Sequence[type]) -> Iterator[tuple[str, FieldInfo]]:
        for name, field in inner.model_fields.items():
            yield prefix + name, field
            if (section := section_of(field)) and section not in outer:
                yield from walk(section, f"{prefix}{name}.", [*outer, section])

    return dict(walk(model, "", [model]))
